"""What `check` runs of `compressor`."""

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.compressor import reference
from mla_jax.runtime.types import F32
from mla_jax.tools.cases import (
    V4_BATCH,
    Backend,
    Case,
    Trial,
    flash,
    full_state,
    layer_weights,
    normal,
    on_device,
    random_tables,
)
from mla_jax.tools.compare import as_rows
from mla_jax.tuning.limits import Limits

# All is float32, but a device may round a normed input the other way, to bfloat16.
_LIMITS = Limits(5e-4, 2e-3)
_BATCHES = {"mixed": V4_BATCH, "chunks": ((700, 1001), (1, 128), (300, 300))}


def cases() -> Iterator[Case]:
    for ratio in (4, 128):
        for name, sequences in _BATCHES.items():
            trial = functools.partial(_trial, flash(ratio, share=8), sequences)
            yield Case(
                f"compressor ratio {ratio}, {name}", _LIMITS, trial, is_large=name != "mixed"
            )


def _trial(
    config: mla.Config, sequences: Sequence[tuple[int, int]], seed: int, backend: Backend
) -> Trial:
    """The changes are compared, since all that stays would hide a fault in them."""
    tables, weights = random_tables(sequences, seed), layer_weights(config, "fp8_block", 0)
    cache = full_state(config, tables, F32, seed, backend.layout)
    x = normal(seed, int(tables.cu_q_lens[-1]) + 1, config.hidden_size)
    want = jax.tree.leaves(reference.compressor(x, weights, cache, *tables))
    before = jax.tree.leaves(cache)

    def run() -> list[Array]:
        compress = backend.bind(mla.compressor)
        got = compress(
            x, weights, on_device(cache), *tables.batch, window_table=tables.window_table
        )
        return [as_rows(new - old) for new, old in zip(jax.tree.leaves(got), before, strict=True)]

    return Trial(
        run, [as_rows(np.subtract(new, old)) for new, old in zip(want, before, strict=True)]
    )
