"""What `check` runs of `prepare_batch`. The cases of V3.2's and V4's layers use it too."""

import functools
from collections.abc import Iterator

from jax import Array

import mla_jax as mla
from mla_jax.ops.prepare_batch import reference
from mla_jax.runtime.types import BF16
from mla_jax.tools.cases import (
    V4_BATCH,
    Backend,
    Case,
    Trial,
    flash,
    full_state,
    layer_weights,
    normal,
    random_tables,
)
from mla_jax.tuning.limits import EXACT


def cases() -> Iterator[Case]:
    trial = functools.partial(_trial, flash(4, share=8))
    yield Case("prepare_batch V4 ratio 4, mixed", EXACT, trial)


def _trial(config: mla.Config, seed: int, backend: Backend) -> Trial:
    tables, weights = random_tables(V4_BATCH, seed), layer_weights(config, "fp8_block", 0)
    cache = full_state(config, tables, BF16, seed, backend.layout)
    x = normal(seed, int(tables.cu_q_lens[-1]) + 1, config.hidden_size)

    def run() -> list[Array]:
        prepare = backend.bind(mla.prepare_batch)
        batch = prepare(x, weights, cache, *tables.batch, window_table=tables.window_table)
        return [batch.positions, batch.slots]

    lengths = tables.kv_lens, tables.cu_q_lens
    return Trial(run, list(reference.prepare_batch(len(x), cache, tables.window_table, *lengths)))
