"""Ragged batches over caches that hold NaN wherever no sequence has a key."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from tests import reference
from tests.support import BF16, F32, normal, on_host, token_errors


def describe(sequences, page_size, seed=0):
    """For `(new tokens, keys)` pairs: the page count, and a description with shuffled pages."""
    q_lens, kv_lens = np.array(sequences, np.int32).reshape(-1, 2).T
    needs, rng = -(-kv_lens // page_size), np.random.default_rng(seed)
    pages = iter(rng.permutation(needs.sum() + 2))
    garbage = [-1, -(2**31), 2**31 - 1, 0, needs.sum() + 2]
    table = rng.choice(garbage, (len(needs), needs.max(initial=0) + 1)).astype(np.int32)
    for row, count in zip(table, needs, strict=True):
        row[:count] = [next(pages) for _ in range(count)]
    return int(needs.sum()) + 2, (table, kv_lens, np.append(0, q_lens.cumsum()).astype(np.int32))


def filled(config, sequences, dtype=BF16, page_size=128, *, with_new=True, seed=0, **options):
    """A cache with every sequence's keys, or only its earlier ones, and the description."""
    pages, batch = describe(sequences, page_size, seed)
    scale = 0.03 if dtype != "fp8_ds_mla" and jnp.dtype(dtype).itemsize == 1 else None
    cache = mla.init_cache(config, pages, page_size, dtype, scale=scale, **options)
    cache = dataclasses.replace(jax.tree.map(poison, cache), scale=cache.scale)
    slots = [
        table[position // page_size] * page_size + position % page_size
        for table, (new, keys) in zip(batch[0], sequences, strict=True)
        for position in range(keys if with_new else keys - new)
    ]
    rows = (normal(len(slots), width, seed=seed) for width in cache.widths)
    if cache.tails is not None:
        cache = with_pooled_keys(cache, np.array(slots, int), seed)
    elif cache.indexer is not None:
        keys = normal(len(slots), *cache.indexer.widths, seed=seed + 1)
        indexer = reference.write_cache(cache.indexer, keys, None, slots)
        cache = dataclasses.replace(cache, indexer=indexer)
    return jax.tree.map(jnp.array, reference.write_cache(cache, *rows, slots)), batch


def with_pooled_keys(cache, slots, seed):
    """Only a pool whose last token is among the slots has a key."""
    size, (width,) = cache.indexer.compress_ratio, cache.indexer.widths
    tails = (normal(len(slots), width, seed=seed + n) for n in (1, 2))
    whole = slots[slots % size == size - 1] // size
    keys = reference.write_cache(cache.indexer, normal(len(whole), width, seed=seed), None, whole)
    tails = reference.write_cache(cache.tails, *tails, slots)
    return dataclasses.replace(cache, indexer=keys, tails=tails)


def poison(like):
    """All ones are a NaN in every field of a row with its own scales."""
    value = {"int8": 127, "uint8": 255, "int16": -1}.get(like.dtype.name, np.nan)
    return np.full(like.shape, value, like.dtype)


def layout_for(backend):
    """The default layout on that backend's device."""
    return "packed" if backend["implementation"] == "tpu" else "rows"


def queries(config, tokens, dtype=BF16, seed=0):
    widths = config.kv_lora_rank, config.qk_rope_head_dim
    return [normal(tokens, config.num_attention_heads, n, dtype=dtype, seed=seed) for n in widths]


def assert_attends(q, cache, batch, backend, sm_scale=0.2, **options):
    """In 16 bits both the softmax's weights and the result are rounded, each by up to 2e-3."""
    got = mla.paged_attention(*q, cache, *batch, sm_scale=sm_scale, **options, **backend)
    want = reference.paged_attention(*q, cache, *batch, sm_scale=sm_scale, **options)
    assert (got.out.dtype, got.lse.dtype) == (q[0].dtype, F32)
    assert token_errors(got.out, want.out).max() < (1e-5 if q[0].dtype == F32 else 4e-3)
    np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)
    return got


def assert_layer_matches(x, weights, cache, batch, backend, limit, form=None, expanded=()):
    """`expanded` lists the sequences that are expected to take that form."""
    want = reference.attention_layer(x, weights, on_host(cache), *batch, expanded)
    got = mla.attention_layer(x, weights, cache, *batch, form=form, **backend)
    assert got.out.dtype == x.dtype
    assert token_errors(got.out, want.out).max() < limit
    for a, b in zip(on_host(got.cache.arrays), want.cache.arrays, strict=True):
        a, b = a.astype(F32), b.astype(F32)
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert token_errors(np.nan_to_num(a), np.nan_to_num(b)).max() < limit
    return got
