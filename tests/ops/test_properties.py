"""Properties that hold for any config, batch and slots, and a long run."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import mla_jax as mla
from mla_jax.tools.compare import draw_without_ties, qkv_op
from tests import reference
from tests.batches import assert_attends, filled, queries
from tests.support import (
    BF16,
    FP8,
    INT8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    sampled,
    small_weights,
    used_cache,
)

# The slow runs draw many more examples than the quick ones.
EXAMPLES = pytest.mark.parametrize(
    "examples",
    [3, pytest.param(20, marks=SLOW)],
)
SEEDS = st.integers(0, 1000)


def for_examples(count, **strategies):
    """Runs a function on the same `count` examples every time. Each compiles, so none is shrunk."""
    options = settings(
        max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )
    return lambda check: options(given(**strategies)(check))()


def one_of(*options):
    return st.sampled_from(options)


def configs(base, **sizes):
    return st.builds(
        functools.partial(changed, base),
        hidden_size=one_of(96, 128, 416),
        num_attention_heads=one_of(1, 2, 7, 9),
        qk_rope_head_dim=one_of(16, 32, 64),
        rope_order=one_of("halves", "pairs"),
        **sizes,
    )


CONFIGS = st.one_of(
    configs(
        SMALL_V3,
        kv_lora_rank=one_of(64, 192),
        qk_nope_head_dim=one_of(16, 80),
        q_lora_rank=one_of(None, 32, 160),
    ),
    configs(SMALL_V4, q_lora_rank=one_of(32, 160), head_dim=one_of(64, 256)),
)


@SLOW_IN_KERNELS
@EXAMPLES
def test_any_config_gives_the_reference_s_q_and_rows(backend, examples):
    @for_examples(
        examples,
        config=CONFIGS,
        quant=one_of(None, "int8", "int8_static", "fp8", "fp8_block"),
        input_norm=st.booleans(),
        slots=st.lists(one_of(0, -1, 1, 127, 128, 255), min_size=3, max_size=13),
        layout=one_of("packed", "rows", "transposed", "split", "nz"),
        seed=SEEDS,
    )
    def check(config, quant, input_norm, slots, layout, seed):
        weights = small_weights(config, quant, seed, input_norm=input_norm)
        x, (_, cos, sin) = draw_without_ties(weights, len(slots), seed), inputs(config, len(slots))
        got = assert_matches_reference(x, weights, cos, sin, backend)

        cache = mla.init_cache(config, 2, layout=layout)
        rows = (got.kv, None) if isinstance(got, mla.PrologResult) else (got.latent, got.k_rope)
        want = reference.write_cache(cache, *rows, slots)
        written = qkv_op(weights)(x, weights, cos, sin, cache, slots, **backend).cache
        jax.tree.map(assert_close, written.arrays, want.arrays)


@SLOW_ON_GPU
@EXAMPLES
def test_any_batch_attends_as_the_reference_does(backend, examples):
    @for_examples(
        examples,
        heads=one_of(1, 8, 12, 40),
        new_and_old=st.lists(st.tuples(one_of(1, 0, 2, 9), one_of(0, 1, 63, 127, 300)), max_size=4),
        stored=one_of((BF16, "packed", 8), (FP8, "packed", 64), (INT8, "split", 128)),
        padding=one_of(0, 2),
        seed=SEEDS,
    )
    def check(heads, new_and_old, stored, padding, seed):
        config, (dtype, layout, page_size) = changed(SMALL_V3, num_attention_heads=heads), stored
        sequences = [(new, new + old) for new, old in (*new_and_old, (1, 1))]
        cache, batch = filled(config, sequences, dtype, page_size, layout=layout, seed=seed)
        assert_attends(queries(config, batch[2][-1] + padding, seed=seed), cache, batch, backend)


@pytest.mark.parametrize("layout", ["packed", "transposed"])
def test_any_writes_leave_the_reference_s_bytes(backend, layout):
    """The shapes are fixed, so these examples compile once. Some slots do not exist."""
    slots = st.lists(
        st.integers(-2, 6) | st.integers(125, 130) | st.integers(254, 258), min_size=6, max_size=6
    )

    @for_examples(8, writes=st.lists(slots, min_size=1, max_size=2))
    def check(writes):
        cache, want = used_cache(SMALL_V3, 2, layout=layout)
        for seed, slots in enumerate(writes):
            rows = normal(6, 128, seed=seed), normal(6, 32, seed=seed)
            cache = mla.write_cache(cache, *rows, jnp.array(slots), **backend)
            want = reference.write_cache(want, *rows, slots)
        assert_same_bytes(cache, want)


@sampled(1, steps=[1000, 10_000])
def test_many_decode_steps_hold_no_memory_and_never_recompile(compiles, steps):
    weights, x = small_weights(), normal(2, 256)
    cache = mla.init_cache(SMALL_V3, 8, 16)
    address, seen = cache.arrays[0].unsafe_buffer_pointer(), []
    for step in range(steps):
        table, lengths = np.roll(np.arange(8), step // 64).reshape(2, 4), [1 + step % 64] * 2
        result = mla.attention_layer(x, weights, cache, table, lengths, [0, 1, 2])
        cache = jax.block_until_ready(result.cache)
        if step in (100, steps - 1):
            gc.collect()
            seen.append((len(compiles), sum(array.nbytes for array in jax.live_arrays())))
    assert seen[0] == seen[1]
    assert cache.arrays[0].unsafe_buffer_pointer() == address
    assert np.isfinite(np.asarray(result.out, np.float32)).all()
