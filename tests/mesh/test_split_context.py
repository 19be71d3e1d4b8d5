"""One sequence whose pages lie on several devices, as docs/serving.md describes it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import mla_jax as mla
from tests import reference
from tests.support import (
    BF16,
    F32,
    FP8,
    SMALL_V3,
    XLA,
    changed,
    normal,
    small_weights,
    token_errors,
)

DEVICES, PAGE, OWN_PAGES = 4, 8, 4
# The device of each of the sequence's pages, and its number there. Device 2 never has a key.
OWNERS, LOCAL_PAGES = np.array([0, 3, 0, 0, 1]), np.array([2, 1, 0, 3, 2])
TABLES = np.array([[2, 0, 3], [2, -1, -1], [-1, -1, -1], [1, -1, -1]])
# Two chunks cross pages. Then one decode fills a page, and the next is its device's first key.
STEPS = [(0, 14), (14, 28), (28, 31), (31, 32), (32, 33)]
TOKENS, MOST_DRAFTS = STEPS[-1][1], 3


def slots_on(device, positions):
    page = positions // PAGE
    slots = jnp.asarray(LOCAL_PAGES)[page] * PAGE + positions % PAGE
    return jnp.where(jnp.asarray(OWNERS)[page] == device, slots, -1)


def step(x, start, weights, cache, *, new_cache, options):
    config, device, tokens = weights.config, lax.axis_index("context"), len(x)
    positions, table = start + jnp.arange(tokens), jnp.asarray(TABLES)[device]
    front = mla.mla_preprocess(x, weights, *mla.rope_tables(config, positions), **XLA)
    rows = front.latent, front.k_rope
    cache = mla.write_cache(cache, *rows, slots_on(device, positions), **XLA)
    attend = functools.partial(
        mla.paged_attention, front.q_nope, front.q_rope, sm_scale=config.softmax_scale, **options
    )
    held_before = jnp.cumsum(slots_on(device, jnp.arange(TOKENS)) >= 0)
    held_before = jnp.append(0, held_before)

    if tokens <= MOST_DRAFTS:  # Each token is a sequence of its own.
        batch = jnp.tile(table, (tokens, 1)), held_before[positions + 1], range(tokens + 1)
    else:
        batch = table[None], held_before[start][None], [0, tokens]
    parts = lax.all_gather(attend(cache, *batch, causal=False), "context", to="invarying")
    if tokens > MOST_DRAFTS:
        chunk = mla.write_cache(new_cache(2), *rows, range(tokens), **XLA)
        own = attend(chunk, [[0, 1]], [tokens], [0, tokens])
        parts = jax.tree.map(lambda many, one: jnp.concatenate([many, one[None]]), parts, own)
    return mla.merge_attention(parts.out, parts.lse, **options), parts.lse, front, cache


def assert_matches_one_device(config, dtype, cache_dtype, options):
    mesh = jax.make_mesh((DEVICES,), ("context",), devices=jax.devices()[:DEVICES])
    parallel, weights = mla.Parallel(mesh, data="context"), small_weights(config, None, dtype=dtype)
    # A power of two divides exactly, so the codes are the reference's.
    form = dict(dtype=cache_dtype, layout="packed", scale=2**-5 if cache_dtype == FP8 else None)
    new_cache = functools.partial(mla.init_cache, config, page_size=PAGE, **form)
    cache = parallel.init_cache(config, DEVICES * OWN_PAGES, PAGE, **form)
    specs = parallel.specs(cache)
    mapped = jax.shard_map(
        functools.partial(step, new_cache=new_cache, options=options),
        mesh=mesh,
        in_specs=(P(), P(), P(), specs),
        out_specs=(P(), P(), P(), specs),
        check_vma=not options.get("interpret"),
    )
    run, x = jax.jit(mapped, donate_argnums=3), normal(TOKENS, 256, dtype=dtype)
    whole = new_cache(len(OWNERS))
    for start, end in STEPS:
        *results, cache = run(x[start:end], start, weights, cache)
        got, lses, front = jax.device_get(results)
        whole = reference.write_cache(whole, front.latent, front.k_rope, range(start, end))
        batch = [range(len(OWNERS))], [end], [0, end - start]
        want = reference.paged_attention(
            front.q_nope, front.q_rope, whole, *batch, sm_scale=config.softmax_scale
        )
        # In 16 bits the softmax's weights, the parts and their sum are rounded, each by up to 2e-3.
        assert token_errors(got.out, want.out).max() < (1e-5 if dtype == F32 else 6e-3)
        np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)
        assert (lses[2] == -np.inf).all()

    rows = np.asarray(cache.arrays[0]).astype(F32).reshape(DEVICES, OWN_PAGES * PAGE, -1)
    assert rows.any(axis=2).sum(axis=1).tolist() == [24, 1, 0, 8]


@pytest.mark.parametrize(
    ("config", "dtype", "cache_dtype"),
    [(SMALL_V3, F32, F32), (changed(SMALL_V3, qk_rope_head_dim=0, q_lora_rank=None), BF16, FP8)],
    ids=["float32", "fp8 without rope"],
)
def test_uneven_shares_and_a_device_without_keys(config, dtype, cache_dtype):
    assert_matches_one_device(config, dtype, cache_dtype, {})
