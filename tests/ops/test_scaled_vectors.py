"""V4's "fp8_ds_mla": the pages of vLLM and FlashMLA, and the same numbers for a TPU."""

import math
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import assert_attends, layout_for
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW,
    assert_same_bytes,
    inputs,
    normal,
    on_host,
    random_bytes,
    small_weights,
    token_errors,
)
from tests.v4 import v4_config

ROWS, V4 = "fp8_ds_mla", mla.preset("deepseek-v4")


def page_as_published(vectors, page_size, least_amax=1e-4):
    """One page, a value at a time: 576 bytes a token, 8 of scales a token, and padding."""
    rows, scales = b"", b""
    for vector in vectors.astype(np.float64):
        for tile in vector[:448].reshape(7, 64):
            exponent = math.ceil(math.log2(max(abs(tile).max(), least_amax) / 448))
            rows += (tile / 2.0**exponent).astype(FP8).tobytes()
            scales += struct.pack("B", exponent + 127)
        rows, scales = rows + vector[448:].astype(BF16).tobytes(), scales + b"\0"
    page = rows.ljust(576 * page_size, b"\0") + scales.ljust(8 * page_size, b"\0")
    return np.frombuffer(page + b"\0" * (-len(page) % 576), np.uint8)


def vectors_of_many_sizes(count):
    vectors = normal(count, 8, 64, dtype=F32) * 2.0 ** np.arange(-21, 19, 5, dtype=F32)[:, None]
    vectors[0], vectors[1, 3, 5] = 0, 448 * 2**4
    return vectors.reshape(count, 512).astype(BF16)


@pytest.mark.parametrize("page_size", [2, 64, 72, 73, 256])
def test_the_bytes_are_vllms(page_size):
    vectors, cache = vectors_of_many_sizes(page_size), mla.init_cache(V4, 2, page_size, ROWS)
    assert cache.page_size == page_size
    cache = mla.write_cache(cache, vectors, None, page_size + np.arange(page_size))
    pages = np.asarray(cache.arrays[0]).reshape(2, -1)
    np.testing.assert_array_equal(pages[1], page_as_published(vectors, page_size))
    assert not pages[0].any()


def test_pages_with_flashmlas_scales_are_wrapped_and_read():
    vectors = vectors_of_many_sizes(64)
    page = page_as_published(vectors, 64, least_amax=448e-4)
    cache = mla.wrap_cache(V4, page.reshape(1, -1, 576), layout="rows")
    got, _ = mla.read_cache(cache, range(64))
    assert cache.page_size == 64 and token_errors(got, vectors).max() < 0.03
    assert_same_bytes(got[:, 448:].astype(BF16), vectors[:, 448:])
    np.testing.assert_array_equal(got, reference.read_cache(cache, range(64))[0])


@pytest.mark.parametrize("layout", ["rows", "packed"])
def test_a_write_changes_no_other_byte(layout, backend):
    (like,) = mla.init_cache(V4, 3, 64, ROWS, layout=layout).arrays
    garbage = random_bytes(like.shape, like.dtype)
    before, vectors = mla.wrap_cache(V4, garbage, layout=layout), vectors_of_many_sizes(8)
    slots = np.array([0, 63, 64, 5, 5, -1, 191, 192], np.int32)
    want = reference.write_cache(on_host(before), vectors, None, slots)
    got = mla.write_cache(before, vectors, None, jnp.asarray(slots), **backend)
    assert_same_bytes(got, want)
    assert_same_bytes(mla.read_cache(got, jnp.asarray(slots)), reference.read_cache(want, slots))


def test_both_layouts_hold_the_same_numbers():
    vectors = vectors_of_many_sizes(8)
    caches = (mla.init_cache(V4, 1, 8, ROWS, layout=layout) for layout in ("rows", "packed"))
    written = (mla.write_cache(cache, vectors, None, range(8)) for cache in caches)
    assert_same_bytes(*(mla.read_cache(cache, range(8)) for cache in written))


def test_the_prolog_writes_it(backend):
    config = v4_config(0)
    weights, (x, cos, sin) = small_weights(config, None), inputs(config, 5)
    cache = mla.init_cache(config, 2, 4, ROWS, layout=layout_for(backend))
    cache = mla.mla_prolog(x, weights, cos, sin, cache, range(5), **backend).cache
    want = reference.mla_prolog(x, weights, cos, sin).kv
    assert token_errors(mla.read_cache(cache, range(5))[0], want).max() < 0.03


@pytest.mark.parametrize("heads", [pytest.param(64, marks=SLOW), 8])
def test_attention_at_full_width(heads, backend):
    """A page of 80 has two rows of scales."""
    cache = mla.init_cache(V4, 3, 80, ROWS, layout=layout_for(backend))
    vectors = normal(230, 8, 64, dtype=F32) * 2.0 ** -np.arange(8, dtype=F32)[:, None]
    cache = mla.write_cache(cache, vectors.reshape(230, 512), None, np.r_[80:240, :70])
    assert_attends((normal(3, heads, 512), None), cache, ([[1, 2, 0]], [230], [0, 2]), backend)


def test_a_copied_page_brings_its_scales():
    cache = mla.write_cache(mla.init_cache(V4, 2, 4, ROWS), normal(4, 512), None, range(4))
    cache = mla.copy_pages(cache, [0], [1])
    assert_same_bytes(mla.read_cache(cache, range(4)), mla.read_cache(cache, range(4, 8)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: mla.wrap_cache(V4, np.zeros((2, 64, 584), np.uint8), layout="rows"),
            r"shape \(2, 64, 584\), expected \[pages, rows, 576\]: V4's scales follow",
        ),
        (lambda: mla.wrap_cache(V4, np.zeros((2, 74, 576), np.uint8), layout="rows"), "rows=73"),
        (lambda: mla.init_cache(v4_config(0, qk_rope_head_dim=32), 1, dtype=ROWS), "96 channels"),
        (lambda: jax.eval_shape(lambda: mla.init_cache(V4, 2**18, dtype=ROWS)), "bytes a layer"),
    ],
    ids=["584", "no page size", "widths", "too large"],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
