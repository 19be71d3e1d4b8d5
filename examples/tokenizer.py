"""Text to tokens and back. This needs the `examples` extra."""

from pathlib import Path
from typing import Any

from mla_jax.checkpoint.files import read_json
from mla_jax.checkpoint.load import Checkpoint


class Tokenizer:
    """A checkpoint's tokenizer.json, with its start and stop tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import tokenizers

        def settings(path: Path | None) -> dict[str, Any]:
            return {} if path is None else read_json(path)

        if (path := checkpoint.files.find("tokenizer.json")) is None:
            raise FileNotFoundError(f"{checkpoint.files} has no tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        adds_start = settings(checkpoint.files.find("tokenizer_config.json")).get("add_bos_token")
        if adds_start and "bos_token_id" not in checkpoint.fields:
            raise ValueError(
                "tokenizer_config.json sets add_bos_token, but config.json has no bos_token_id"
            )
        self._start = [checkpoint.fields["bos_token_id"]] if adds_start else []
        stop = settings(checkpoint.files.find_optional("generation_config.json")).get(
            "eos_token_id"
        )
        stop = checkpoint.fields.get("eos_token_id", []) if stop is None else stop
        self.stop_tokens = stop if isinstance(stop, list) else [stop]

    def encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text).ids
        return tokens if tokens[:1] == self._start else self._start + tokens

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)
