"""Text to tokens and back. This needs the `examples` extra."""

import mla_jax as mla


class Tokenizer:
    """A checkpoint's tokenizer.json, with its start and stop tokens."""

    def __init__(self, checkpoint: mla.CheckpointReader) -> None:
        import tokenizers

        if (path := checkpoint.find_file("tokenizer.json")) is None:
            raise FileNotFoundError(f"{checkpoint} has no tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        adds_start = checkpoint.read_json("tokenizer_config.json").get("add_bos_token")
        if adds_start and "bos_token_id" not in checkpoint.fields:
            raise ValueError(
                "tokenizer_config.json sets add_bos_token, but config.json has no bos_token_id"
            )
        self._start = [checkpoint.fields["bos_token_id"]] if adds_start else []
        stop = checkpoint.read_json("generation_config.json", optional=True).get("eos_token_id")
        stop = checkpoint.fields.get("eos_token_id", []) if stop is None else stop
        self.stop_tokens = stop if isinstance(stop, list) else [stop]

    def encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text).ids
        return tokens if tokens[:1] == self._start else self._start + tokens

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)
