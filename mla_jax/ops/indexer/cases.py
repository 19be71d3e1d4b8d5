"""What `check` runs of `indexer`."""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.models.config import indexer_shape
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.indexer import reference
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.runtime.types import BF16, F32
from mla_jax.tools.cases import (
    PAGE_SIZE,
    SCALED_ROWS,
    SPARSE_BATCH,
    Backend,
    CacheDtype,
    Case,
    Trial,
    flash,
    full_cache,
    full_state,
    layer_weights,
    normal,
    on_device,
    random_tables,
    with_heads,
)
from mla_jax.tuning import limits

_SUMS_LIMITS = limits.Limits(1e-5, 1e-5)  # The products are exact, and the sums float32.
_BATCHES = {"mixed": SPARSE_BATCH, "decode": ((1, 9000), (1, 1), (1, 2049))}


def cases() -> Iterator[Case]:
    for model, dtype in (("deepseek-v3.2", BF16), ("deepseek-v3.2", SCALED_ROWS), ("glm-5", BF16)):
        config, keys = with_heads(16, model), "bfloat16" if dtype is BF16 else "fp8"
        for name, sequences in _BATCHES.items():
            trial = functools.partial(_scores, config, dtype, sequences)
            yield Case(f"indexer scores {model}, {keys} keys, {name}", _SUMS_LIMITS, trial)
        trial = functools.partial(_selection, config, dtype)
        yield Case(f"indexer {model}, {keys} keys", limits.HALF, trial, is_large=True)
    trial = functools.partial(_selection, flash(4, share=8), SCALED_ROWS)
    yield Case("indexer deepseek-v4, fp8 keys", limits.HALF, trial, is_large=True)


def _scores(
    config: mla.Config,
    dtype: CacheDtype,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    batch, shape = random_batch(sequences, PAGE_SIZE, seed), indexer_shape(config)
    keys = on_device(full_cache(config, batch[0].size, dtype, seed).indexer)
    assert shape is not None and keys is not None
    q, head_weights = normal(seed, batch[2][-1], *shape), normal(seed, batch[2][-1], shape[0])
    page_table, kv_lens, cu_q_lens = batch
    arguments = q, head_weights.astype(F32), keys, page_table, kv_lens, cu_q_lens
    want = reference.index_scores(*arguments)
    is_seen = np.isfinite(want)

    def run() -> list[Array]:
        scores = backend.bind(run_scores)(*arguments)
        return [jnp.where(is_seen, scores[:, : want.shape[1]], 0)]

    return Trial(run, [np.where(is_seen, want, 0)])


def _selection(config: mla.Config, dtype: CacheDtype, seed: int, backend: Backend) -> Trial:
    """Rounding may swap keys that almost tie. So the picks' true scores are compared."""
    batch: tuple[np.ndarray, ...]
    if config.compress_ratio:
        tables = random_tables(SPARSE_BATCH, seed)
        batch, cache = tables.batch, full_state(config, tables, dtype, seed, backend.layout)
    else:
        batch = random_batch(SPARSE_BATCH, PAGE_SIZE, seed)
        cache = full_cache(config, batch[0].size, dtype, seed)
    weights, tokens = layer_weights(config, None, 0), batch[2][-1]
    inputs = normal(seed, tokens, config.hidden_size), normal(seed, tokens, config.q_lora_rank or 0)
    want = reference.indexer(*inputs, weights, cache, *batch)

    def scores_of(indices: np.ndarray) -> np.ndarray:
        return np.sort(np.where(indices < 0, 0, np.take_along_axis(want.scores, indices, axis=1)))

    def run() -> list[Array]:
        got = backend.bind(mla.indexer)(*inputs, weights, on_device(cache), *batch)
        return [jnp.asarray(scores_of(np.asarray(got.indices)), F32)]

    return Trial(run, [scores_of(want.indices)])
