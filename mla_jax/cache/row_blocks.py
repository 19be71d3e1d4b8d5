"""Takes a batch a block of rows at a time, where a row needs memory for its whole context."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import to_bits
from pallas_kernels.common.varying import varying_axes, varying_over

Inputs = TypeVar("Inputs")
Results = TypeVar("Results")

# A block has this many pairs of a row and a key. Their float32 scores take 64 MiB.
_BLOCK_PAIRS = 2**24
_FEWEST_ROWS = 8


def rows_at_a_time(capacity: int) -> int:
    """`capacity` is the longest context that the page table can hold."""
    return max(_BLOCK_PAIRS // max(capacity, 1), _FEWEST_ROWS)


def in_row_blocks(
    run: Callable[[RaggedMask, Inputs], Results],
    mask: RaggedMask,
    inputs: Inputs,
    most_rows: int,
    padding: Callable[[], Results],
) -> Results:
    """Joins `run(mask, inputs)` over the blocks. Blocks past the last sequence get `padding()`.

    In a `shard_map`, `padding()` declares the mesh axes of all else that `run` reads.
    """
    tokens = len(jax.tree.leaves(inputs)[0])
    if tokens <= most_rows:
        return run(mask, inputs)
    blocks = -(-tokens // most_rows)
    size = -(-tokens // blocks)

    def run_block(index: Array, bits: Results) -> Results:
        start = jnp.minimum(index * size, tokens - size)  # The last may repeat a few rows.
        own = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, size), inputs)
        return jax.tree.map(
            lambda whole, rows: lax.dynamic_update_slice_in_dim(whole, to_bits(rows), start, 0),
            bits,
            run(dataclasses.replace(mask.slice_rows(start, size), call_tokens=tokens), own),
        )

    # Results are kept as bits, since the CPU would widen all of a bfloat16 array to update it.
    empty = padding()
    bits = varying_over(varying_axes(mask, inputs), jax.tree.map(to_bits, empty))
    bits = lax.fori_loop(jnp.int32(0), -(-mask.cu_q_lens[-1] // size), run_block, bits)
    return jax.tree.map(
        lambda whole, like: lax.bitcast_convert_type(whole, like.dtype), bits, empty
    )
