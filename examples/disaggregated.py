"""One process prefills each prompt, and hands its pages to another, which decodes.

    pip install ".[examples]"
    python examples/smollm2_to_mla.py smollm2-mla
    python examples/disaggregated.py smollm2-mla "The capital of France is" "def fibonacci(n):"

The two caches differ in layout and in page size. The pages travel as they are stored, here over a
pipe, which pickles them. Between hosts, send each array's bytes, and join them with `wrap_cache`.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax
import numpy as np

import mla_jax as mla

from generate import (
    Generator,
    add_model_options,
    count,
    errors_as_messages,
    make_parallel,
    read_prompts,
)
from model.calibration import SCALED_CACHES, find_cache_scale
from model.decoder import PAGE_SIZE, Decoder


class Prefilled(NamedTuple):
    first_token: int
    parts: list[mla.Cache]  # one for each stack of layers, with NumPy arrays


def load_model(options: argparse.Namespace, prompts: list[list[int]]) -> tuple[Decoder, int]:
    """Also the most tokens that a sequence will have."""
    longest = max(map(len, prompts)) + options.new_tokens
    return Decoder(
        options.model, make_parallel(1, 1), options.dtype, options.quant, longest
    ), longest


def pages_of(table_row: np.ndarray, tokens: int, page_size: int, length: int) -> np.ndarray:
    """Those that hold a prompt. With -1 up to one `length`, every prompt takes the same program."""
    used = table_row[: -(-tokens // page_size)]
    return np.pad(used, (0, length - len(used)), constant_values=-1)


def prefill(options: argparse.Namespace, pipe: Connection) -> None:
    """The first process. It sends a `Prefilled` for each prompt, or else its error."""
    try:
        tokenizer, prompts = read_prompts(options)
        model, longest = load_model(options, prompts)
        scale = None
        if options.cache in SCALED_CACHES:
            scale = find_cache_scale(model, tokenizer, options.cache)
        pipe.send(scale)  # Codes move as they are, so both caches need the same.
        generator = Generator(model, 1, longest, cache_dtype=options.cache, cache_scale=scale)
        (table_row,) = generator.page_table
        for prompt in prompts:
            (completion,) = generator.generate([prompt], 1)
            pages = pages_of(table_row, len(prompt), PAGE_SIZE, len(table_row))
            parts = [model.parallel.export_pages(cache, pages) for cache in generator.cache]
            pipe.send(Prefilled(completion.tokens[0], jax.device_get(parts)))
    except (OSError, ValueError) as error:
        pipe.send(error)


def receive(pipe: Connection) -> Prefilled | np.ndarray | None:
    try:
        message = pipe.recv()
    except EOFError:
        raise OSError("the prefill process ended before it had sent every prompt") from None
    if isinstance(message, Exception):
        raise message
    return message


def decode(
    options: argparse.Namespace, prompts: list[list[int]], stop_tokens: list[int], pipe: Connection
) -> list[list[int]]:
    """The second process. It gives each prompt's new tokens."""
    (model, longest), size = load_model(options, prompts), options.page_size
    layout = options.layout or ("nz" if options.cache == "int8" else "packed")
    sequences = len(prompts)  # A step has one token of each.
    generator = Generator(
        model, sequences, longest, sequences, options.cache, receive(pipe), size, layout
    )
    new = []
    for prompt, table_row in zip(prompts, generator.page_table, strict=True):
        first_token, parts = receive(pipe)
        length = -(-parts[0].num_pages * parts[0].page_size // size)
        pages = pages_of(table_row, len(prompt), size, length)
        generator.cache = [
            model.parallel.import_pages(cache, part, pages)
            for cache, part in zip(generator.cache, parts, strict=True)
        ]
        print(f"Took {parts[0]}", file=sys.stderr)
        new.append([first_token])
    if options.new_tokens == 1:
        return new
    started = [prompt + own for prompt, own in zip(prompts, new, strict=True)]
    rest = generator.generate(started, options.new_tokens - 1, stop_tokens, is_cached=True)
    return [
        own if own[0] in stop_tokens else own + more.tokens
        for own, more in zip(new, rest, strict=True)
    ]


def run(options: argparse.Namespace) -> list[list[int]]:
    tokenizer, prompts = read_prompts(options)
    # Each process would otherwise take most of a GPU that they share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=prefill, args=(options, sender))
    process.start()
    sender.close()
    try:
        new = decode(options, prompts, tokenizer.stop_tokens, receiver)
    finally:
        process.kill()
        process.join()
    for prompt, tokens in zip(prompts, new, strict=True):
        print(tokenizer.decode(prompt + tokens), end="\n\n")
    return new


def main(arguments: Sequence[str] | None = None) -> list[list[int]]:
    parser = argparse.ArgumentParser(description="Prefills in one process, and decodes in another.")
    add_model_options(parser)
    layouts = "packed", "rows", "transposed", "split", "nz"
    parser.add_argument(
        "--layout",
        choices=layouts,
        help="of the decode process's cache (default: packed, or nz for int8)",
    )
    parser.add_argument(
        "--page-size", type=count, default=64, metavar="N", help="likewise (default: 64)"
    )
    options = parser.parse_args(arguments)
    with errors_as_messages(parser):
        return run(options)


if __name__ == "__main__":
    main()
