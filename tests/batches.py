"""Ragged batches over caches that hold NaN wherever no sequence has a key."""

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax import reference
from tests.support import BF16, F32, normal, token_errors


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
    scale = 0.03 if jnp.dtype(dtype).itemsize == 1 else None
    cache = mla.init_cache(config, pages, page_size, dtype, scale=scale, **options)
    arrays = [
        np.full(a.shape, 127 if a.dtype == np.int8 else np.nan, a.dtype) for a in cache.arrays
    ]
    slots = [
        table[position // page_size] * page_size + position % page_size
        for table, (new, keys) in zip(batch[0], sequences, strict=True)
        for position in range(keys if with_new else keys - new)
    ]
    rows = (normal(len(slots), width, seed=seed) for width in cache.widths)
    cache = mla.wrap_cache(config, *arrays, layout=cache.layout, scale=scale)
    return jax.tree.map(jnp.array, reference.write_cache(cache, *rows, slots)), batch


def queries(config, tokens, dtype=BF16, seed=0):
    widths = config.kv_lora_rank, config.qk_rope_head_dim
    return [normal(tokens, config.num_attention_heads, n, dtype=dtype, seed=seed) for n in widths]


def assert_attends(q, cache, batch, backend, sm_scale=0.2):
    """In 16 bits both the softmax's weights and the result are rounded, each by up to 2e-3."""
    got = mla.paged_attention(*q, cache, *batch, sm_scale=sm_scale, **backend)
    want = reference.paged_attention(*q, cache, *batch, sm_scale=sm_scale)
    assert (got.out.dtype, got.lse.dtype) == (q[0].dtype, F32)
    assert token_errors(got.out, want.out).max() < (1e-5 if q[0].dtype == F32 else 4e-3)
    np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)
    return got
