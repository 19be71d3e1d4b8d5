"""Seeded random configs, batches and slots, and a long run."""

import gc

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import reference
from mla_jax.cli.compare import draw_without_ties
from tests.batches import assert_attends, filled, queries
from tests.support import (
    BF16,
    FP8,
    INT8,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    changed,
    inputs,
    normal,
    small_weights,
)

SEEDS = [
    0,
    *(pytest.param(seed, marks=pytest.mark.slow_on_gpu) for seed in (1, 2)),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20)),
]


def chooser(seed):
    rng = np.random.default_rng(seed)
    return lambda *options: options[rng.integers(len(options))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_front(backend, seed):
    pick = chooser(seed)
    fields = dict(
        hidden_size=pick(96, 128, 416),
        num_attention_heads=pick(1, 2, 7, 9),
        qk_rope_head_dim=pick(16, 32, 64),
        rope_order=pick("halves", "pairs"),
    )
    if seed % 3 == 2:
        config = changed(SMALL_V4, **fields, q_lora_rank=pick(32, 160), head_dim=pick(64, 256))
    else:
        fields |= dict(kv_lora_rank=pick(64, 192), qk_nope_head_dim=pick(16, 80))
        config = changed(SMALL_V3, **fields, q_lora_rank=pick(None, 32, 160))
    quant = pick(None, "int8", "int8_static", "fp8", "fp8_block")
    weights = small_weights(config, quant, seed, input_norm=pick(False, True))
    x, cos, sin = inputs(config, pick(3, 8, 13), seed=seed)
    x = draw_without_ties(weights, len(x), seed)
    got = assert_matches_reference(x, weights, cos, sin, backend)

    slots = [pick(-1, 0, 1, 127, 128, 255) for _ in x]
    cache = mla.init_cache(config, 2, layout=pick("packed", "rows", "transposed", "split", "nz"))
    rows = (got.kv, None) if seed % 3 == 2 else (got.latent, got.k_rope)
    want = reference.write_cache(cache, *rows, slots)
    op = mla.mla_prolog if seed % 3 == 2 else mla.mla_preprocess
    written = op(x, weights, cos, sin, cache, slots, **backend).cache
    jax.tree.map(assert_close, written.arrays, want.arrays)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_batch(backend, seed):
    pick = chooser(seed)
    config = changed(SMALL_V3, num_attention_heads=pick(1, 8, 12, 40))
    new = [pick(0, 1, 1, 2, 9) for _ in range(pick(1, 4))] + [1]
    sequences = [(count, count + pick(0, 1, 63, 127, 300)) for count in new]
    dtype, layout, size = pick((BF16, "packed", 8), (FP8, "packed", 64), (INT8, "split", 128))
    cache, batch = filled(config, sequences, dtype, size, layout=layout, seed=seed)
    assert_attends(queries(config, sum(new) + pick(0, 2), seed=seed), cache, batch, backend)


@pytest.mark.long
def test_ten_thousand_decode_steps_hold_no_memory_and_never_recompile(compiles):
    weights, x = small_weights(), normal(2, 256)
    cache = mla.init_cache(SMALL_V3, 8, 16)
    address, seen = cache.arrays[0].unsafe_buffer_pointer(), []
    for step in range(10_000):
        table, lengths = np.roll(np.arange(8), step // 64).reshape(2, 4), [1 + step % 64] * 2
        result = mla.attention_layer(x, weights, cache, table, lengths, [0, 1, 2])
        cache = jax.block_until_ready(result.cache)
        if step in (100, 9_999):
            gc.collect()
            seen.append((len(compiles), sum(array.nbytes for array in jax.live_arrays())))
    assert seen[0] == seen[1]
    assert cache.arrays[0].unsafe_buffer_pointer() == address
    assert np.isfinite(np.asarray(result.out, np.float32)).all()
