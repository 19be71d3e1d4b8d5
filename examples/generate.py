"""Prompts in, text out, from a model of the DeepSeek V2/V3 family.

    pip install ".[examples]"
    python examples/smollm2_to_mla.py smollm2-mla
    python examples/generate.py smollm2-mla "The capital of France is" "def fibonacci(n):"

Prompts go into a paged cache a chunk at a time, and all sequences then decode greedily together.
Each of the two phases has one shape, so it compiles once. model/decoder.py has the model.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

import mla_jax as mla

from model.calibration import SCALED_CACHES, find_cache_scale
from model.decoder import PAGE_SIZE, Batch, Decoder
from model.tokenizer import Tokenizer


class Completion(NamedTuple):
    tokens: list[int]
    logits: list[np.ndarray]  # These chose each token. They are kept only on request.


class Speed(NamedTuple):
    tokens: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.tokens} tokens, {self.tokens / self.seconds:,.1f} tokens a second"


class Generator:
    """Owns a cache for `sequences` sequences of up to `capacity` tokens."""

    def __init__(
        self,
        model: Decoder,
        sequences: int,
        capacity: int,
        chunk: int = 256,
        cache_dtype: DTypeLike | None = None,
        cache_scale: float | np.ndarray | None = None,
        page_size: int = PAGE_SIZE,
        layout: str | None = None,
    ) -> None:
        self.model, self.capacity = model, capacity
        self.shares = model.parallel.mesh.shape["data"]
        self.per_share, pages_each = -(-sequences // self.shares), -(-capacity // page_size)
        self.chunk = min(chunk, self.per_share * capacity)
        # Each share numbers its own pages. A server would hand them out as sequences grow.
        pages = np.arange(self.per_share * pages_each, dtype=np.int32).reshape(-1, pages_each)
        self.page_table = np.tile(pages, (self.shares, 1))
        self.cache = model.init_cache(
            self.page_table.size, cache_dtype or model.dtype, cache_scale, page_size, layout
        )
        self.speeds: dict[str, Speed] = {}

    def compile(self) -> None:
        """Steps with nothing but padding, which writes nothing."""
        idle: list[list[int]] = [[] for _ in self.page_table]
        for rows in (self.chunk, self.per_share):
            self._step(idle, np.zeros(len(idle), np.int32), rows)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        stop_tokens: Sequence[int] = (),
        keep_logits: bool = False,
        is_cached: bool = False,
    ) -> list[Completion]:
        """With `is_cached`, the cache has all but the last token of each prompt already."""
        self._check(prompts, new_tokens)
        pending = [list(prompt) for prompt in prompts]
        pending += [[] for _ in range(len(self.page_table) - len(prompts))]
        kv_lens = np.zeros(len(pending), np.int32)
        if is_cached:
            for i, prompt in enumerate(prompts):
                kv_lens[i], pending[i] = len(prompt) - 1, pending[i][-1:]
        completions = [Completion([], []) for _ in prompts]

        def run(pending: list[list[int]], rows: int) -> list[list[int]]:
            """Feeds all that is pending, and returns what each sequence has to feed next."""
            following: list[list[int]] = [[] for _ in pending]
            while any(pending):
                for i, logits in self._step(pending, kv_lens, rows).items():
                    if not np.isfinite(logits).all():  # argmax would still choose a token.
                        raise ValueError(f"prompt {i} got logits with NaN or Inf, expected finite")
                    token, completion = int(logits.argmax()), completions[i]
                    completion.tokens.append(token)
                    if keep_logits:
                        completion.logits.append(logits)
                    if token not in stop_tokens and len(completion.tokens) < new_tokens:
                        following[i] = [token]
            return following

        start = time.perf_counter()
        pending = run(pending, self.chunk)
        prefilled = time.perf_counter()
        while any(pending):
            pending = run(pending, self.per_share)
        decoded = sum(len(completion.tokens) - 1 for completion in completions)
        self.speeds = {"Prefill": Speed(sum(map(len, prompts)), prefilled - start)}
        if decoded:
            self.speeds["Decode"] = Speed(decoded, time.perf_counter() - prefilled)
        return completions

    def _check(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
        """Inside a jitted step lengths are traced, so a sequence that is too long cannot raise."""
        if len(prompts) > len(self.page_table):
            raise ValueError(f"got {len(prompts)} prompts, expected at most {len(self.page_table)}")
        vocabulary = self.model.fields["vocab_size"]
        for i, prompt in enumerate(prompts):
            if not prompt:
                raise ValueError(f"prompt {i} is empty, expected at least one token")
            if unknown := [token for token in prompt if not 0 <= token < vocabulary]:
                raise ValueError(
                    f"prompt {i} has token {unknown[0]}, expected 0 to {vocabulary - 1}"
                )
        check_lengths(prompts, new_tokens, self.capacity, "the cache holds")
        if (limit := self.model.rope_limit) is not None:
            what = "without Decoder(longest=), LongRoPE's short factors serve"
            check_lengths(prompts, new_tokens, limit, what)

    def _step(
        self, pending: list[list[int]], kv_lens: np.ndarray, rows: int
    ) -> dict[int, np.ndarray]:
        """Moves up to `rows` tokens a share from `pending` into the cache, and updates `kv_lens`.

        Returns the logits of the sequences that now have nothing pending.
        """
        tokens = np.zeros((self.shares, rows), np.int32)
        cu_q_lens = np.zeros((self.shares, self.per_share + 1), np.int32)
        finished = []
        for i, queue in enumerate(pending):
            share, at = divmod(i, self.per_share)
            start = cu_q_lens[share, at]
            count = min(len(queue), rows - start)
            tokens[share, start : start + count] = queue[:count]
            del queue[:count]
            cu_q_lens[share, at + 1] = start + count
            kv_lens[i] += count
            if count and not queue:
                finished.append(i)
        last_rows = np.maximum(cu_q_lens[:, 1:] - 1, 0).ravel()
        batch = Batch(tokens.ravel(), self.page_table, kv_lens, cu_q_lens, last_rows)
        logits, self.cache = self.model.step(self.cache, batch)
        on_host = np.asarray(logits)
        return {i: on_host[i] for i in finished}


def check_lengths(prompts: Sequence[Sequence[int]], new_tokens: int, most: int, what: str) -> None:
    for i, prompt in enumerate(prompts):
        if len(prompt) + new_tokens > most:
            raise ValueError(
                f"prompt {i} has {len(prompt)} tokens, and {new_tokens} new ones make "
                f"{len(prompt) + new_tokens}, but {what} {most} a sequence"
            )


def make_parallel(data: int, model: int) -> mla.Parallel:
    if data * model > jax.device_count():
        raise ValueError(
            f"the mesh is {data} x {model}, but JAX has {jax.device_count()} devices. "
            f"On a CPU, set JAX_NUM_CPU_DEVICES={data * model} for virtual ones"
        )
    devices = np.reshape(jax.devices()[: data * model], (data, model))
    return mla.Parallel(jax.sharding.Mesh(devices, ("data", "model")), heads="model", data="data")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer")
    return int(text)


@contextlib.contextmanager
def errors_as_messages(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        parser.exit(2, f'error: {error}. In a clone, run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


def read_prompts(options: argparse.Namespace) -> tuple[Tokenizer, list[list[int]]]:
    """A prompt that is too long is refused before the weights are read."""
    checkpoint = mla.CheckpointReader(options.model)
    tokenizer = Tokenizer(checkpoint)
    prompts = [tokenizer.encode(text) for text in options.prompts]
    if trained := checkpoint.fields.get("max_position_embeddings"):
        what = "the model's max_position_embeddings is"
        check_lengths(prompts, options.new_tokens, trained, what)
    return tokenizer, prompts


def run(options: argparse.Namespace) -> None:
    (tokenizer, prompts), new_tokens = read_prompts(options), options.new_tokens
    longest = max(map(len, prompts)) + new_tokens
    capacity = options.capacity or longest
    check_lengths(prompts, new_tokens, capacity, "the cache holds")

    parallel = make_parallel(*options.mesh)
    model = Decoder(options.model, parallel, options.dtype, options.quant, longest)
    scale = None
    if options.cache in SCALED_CACHES:
        print("Finding the cache's scales.", file=sys.stderr)
        scale = find_cache_scale(model, tokenizer, options.cache)
    generator = Generator(model, len(prompts), capacity, options.chunk, options.cache, scale)
    print("Compiling.", file=sys.stderr)
    generator.compile()
    completions = generator.generate(prompts, new_tokens, tokenizer.stop_tokens)
    for prompt, completion in zip(prompts, completions, strict=True):
        print(tokenizer.decode(prompt + completion.tokens), end="\n\n")
    for phase, speed in generator.speeds.items():
        print(f"{phase}: {speed}")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder or hub id")
    add("prompts", nargs="+", help="taken as they are, with no chat template")
    add("--new-tokens", type=count, default=48, metavar="N", help="at most (default: 48)")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    quants = "float", "int8", "fp8", "fp8_block", "fp8_block_w8a8", "mxfp8"
    add("--quant", choices=quants, help="of attention's weights")
    caches = "bfloat16", "float32", "float8_e4m3fn", "int8", "fp8_ds_mla"
    add("--cache", choices=caches, help="its dtype")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continues each prompt, greedily.")
    add_model_options(parser)
    add = parser.add_argument
    add("--capacity", type=count, metavar="N", help="cached tokens a sequence (default: enough)")
    add("--chunk", type=count, default=256, metavar="N", help="tokens a prefill step")
    split = "how many devices split the sequences, and how many the heads (default: 1 1)"
    add("--mesh", type=count, nargs=2, default=(1, 1), metavar=("DATA", "MODEL"), help=split)
    options = parser.parse_args(arguments)
    with errors_as_messages(parser):
        run(options)


if __name__ == "__main__":
    main()
