import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.copy_pages import xla as page_copy
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SMALL_V3,
    SMALL_V4,
    assert_same_bytes,
    on_host,
    used_cache,
)

# These hold a swap, a fork, a chain, two copies to one target, a page onto itself and padding.
SOURCES, TARGETS = [0, 1, 2, 2, 3, 5, 6, 7, -1], [1, 0, 3, 4, 5, 4, 6, -1, -1]
ORIGINS = [1, 0, 2, 2, 5, 3, 6, 7]


@pytest.mark.parametrize(
    ("config", "layout", "dtype", "num_layers"),
    [
        (SMALL_V3, "packed", BF16, 3),
        (SMALL_V3, "rows", FP8, None),
        (SMALL_V3, "transposed", F16, 2),
        (SMALL_V3, "split", INT8, 2),
        (SMALL_V3, "nz", F32, None),
        (SMALL_V4, "rows", FP8, 2),
    ],
    ids=["packed", "rows", "transposed", "split", "nz", "v4"],
)
def test_pages_move_in_place_and_byte_for_byte(config, layout, dtype, num_layers):
    cache, before = used_cache(config, 8, dtype, page_size=4, layout=layout, num_layers=num_layers)
    addresses = [array.unsafe_buffer_pointer() for array in cache.arrays]
    got = mla.copy_pages(cache, SOURCES, TARGETS)
    assert [array.unsafe_buffer_pointer() for array in got.arrays] == addresses
    want = [array.take(ORIGINS, axis=0 if num_layers is None else 1) for array in before.arrays]
    assert_same_bytes((got.arrays, got.scale), (want, before.scale))
    assert_same_bytes(reference.copy_pages(before, SOURCES, TARGETS), got)


@pytest.mark.parametrize("route", ["scatter", "slices", "numpy"])
def test_traced_pages_that_do_not_exist_are_skipped(monkeypatch, route):
    """A TPU copies by slices, and a CPU copies fp8 with NumPy."""
    if route == "slices":
        monkeypatch.setattr(page_copy, "_by_scatter", page_copy._by_slices)
    dtype, size = FP8 if route == "numpy" else F32, len(route)  # Each route traces afresh.
    cache, want = used_cache(SMALL_V3, 4, dtype, page_size=size, layout="rows", num_layers=2)
    rng, pages = np.random.default_rng(0), [0, 1, 2, 3, 0, 1, 2, 3, -1, 4, -(2**31), 2**31 - 1]
    for _ in range(20):
        sources, targets = jnp.array(rng.choice(pages, (2, 5)))
        want = reference.copy_pages(want, sources, targets)
        cache = mla.copy_pages(cache, sources, targets)
        assert_same_bytes(on_host(cache), want)


def test_no_pages():
    cache, before = used_cache(SMALL_V3)
    assert_same_bytes(mla.copy_pages(cache, [], []), before)


@pytest.mark.parametrize("dtype", [BF16, F32, FP8, INT8], ids=str)
def test_the_temporary_is_one_layers_pages(dtype):
    scale = 0.1 if dtype.itemsize == 1 else None
    cache = jax.eval_shape(
        lambda: mla.init_cache(SMALL_V3, 512, dtype=dtype, scale=scale, num_layers=8)
    )
    pairs = jnp.arange(4)
    compiled = jax.jit(mla.copy_pages, donate_argnums=0).lower(cache, pairs, pairs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * 4 * 128 * 160 * 4


@pytest.mark.parametrize(
    ("sources", "targets", "error", "message"),
    [
        ([3], [0], ValueError, "sources holds 3, expected less than 3, the cache's number of"),
        ([0], [2**40], ValueError, "targets holds 1099511627776, expected less than 3"),
        ([0, -1], [1, 2], ValueError, r"sources\[1\] is -1, expected 0 to 2"),
        ([0, 1], [2], ValueError, r"targets has shape \(1,\), expected \[pages=2\]"),
        (0, 1, ValueError, r"sources has shape \(\)"),
        ([0.0], [1], TypeError, "sources has dtype float64"),
        ([0], jnp.ones(1), TypeError, "targets has dtype float32"),
        (None, [1], TypeError, "sources must be an array"),
    ],
)
def test_a_refused_call_leaves_the_cache(sources, targets, error, message):
    cache, before = used_cache(SMALL_V3)
    with pytest.raises(error, match=message):
        mla.copy_pages(cache, sources, targets)
    assert_same_bytes(cache, before)
