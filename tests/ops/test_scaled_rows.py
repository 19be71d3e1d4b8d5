"""Rows that carry their own scales: FlashMLA's 656 bytes, and the indexer's 8-bit keys."""

import math
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import assert_attends, filled, layout_for, queries
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    random_bytes,
    small_weights,
    targeting,
    token_errors,
)

V32 = mla.preset("deepseek-v3.2")
ROWS = "fp8_ds_mla"
SLOTS = [0, 5, 1, 2, 130, 5, -1, 255]
# e4m3 has a sign, four bits of exponent with a bias of 7, and three of fraction. 0x7F is NaN.
E4M3 = [(b & 7) / 512 if b < 8 else (1 + (b & 7) / 8) * 2.0 ** ((b >> 3) - 7) for b in range(127)]


def e4m3_byte(value):
    """The nearest, and of two the even one."""
    nearest = min(range(127), key=lambda byte: (abs(E4M3[byte] - abs(value)), byte % 2))
    return nearest | (0x80 if math.copysign(1, value) < 0 else 0)


def row_bytes(latent, k_rope, scale_of):
    """512 codes, a little-endian float32 scale for each 128, and 64 bfloat16."""
    tiles = [latent[at : at + 128] for at in range(0, 512, 128)]
    scales = [float(np.float32(scale_of(max(map(abs, tile))))) for tile in tiles]
    codes = [e4m3_byte(v / scale) for tile, scale in zip(tiles, scales, strict=True) for v in tile]
    rope = b"".join(struct.pack("<f", value)[2:] for value in k_rope)
    return bytes(codes) + struct.pack("<4f", *scales) + rope


def flashmla_scale(amax):
    return 2.0 ** math.ceil(math.log2(max(amax / 448, 1e-4)))


def vllm_scale(amax):
    return max(amax / 448, 2.0**-126)


def awkward_latents():
    """Tiles of very unlike sizes, of zeros, and with peaks at and just past a power of two."""
    latent = normal(3, 512, dtype=F32) * np.repeat([1e-6, 0.3, 40, 1e9], 128).astype(F32)
    latent[1, :128], latent[2] = 0, normal(512, dtype=F32)
    latent[2, [0, 128, 256]] = 448, np.nextafter(np.float32(448), 449), -896
    return latent


def test_the_656_bytes_are_those_of_flashmlas_writer(backend):
    latent, k_rope = awkward_latents(), normal(3, 64)
    cache = mla.init_cache(V32, 2, dtype=ROWS, layout="rows")
    (array,) = mla.write_cache(cache, latent, k_rope, [3, 128, 255], **backend).arrays
    assert (array.shape, array.dtype) == ((2, 128, 656), np.uint8)
    want = bytearray(2 * 128 * 656)
    for slot, *row in zip([3, 128, 255], latent.tolist(), k_rope.astype(F32).tolist(), strict=True):
        want[656 * slot : 656 * (slot + 1)] = row_bytes(*row, flashmla_scale)
    assert np.asarray(array).tobytes() == want


def test_rows_with_vllms_scales_are_read_as_they_are(backend):
    latent, k_rope = normal(9, 512, dtype=F32), normal(9, 64).astype(F32)
    stored = [row_bytes(*row, vllm_scale) for row in zip(latent.tolist(), k_rope, strict=True)]
    page = np.frombuffer(b"".join(stored).ljust(64 * 656, b"\xff"), np.uint8)
    cache = mla.wrap_cache(V32, page.reshape(1, 64, 656), layout="rows")
    got = mla.read_cache(cache, np.arange(9))
    for row, own in zip(stored, got[0], strict=True):
        scales = np.repeat(struct.unpack("<4f", row[512:528]), 128)
        codes = [E4M3[byte & 0x7F] * (-1 if byte > 127 else 1) for byte in row[:512]]
        np.testing.assert_array_equal(own, (codes * scales).astype(F32))
    np.testing.assert_array_equal(got[1], k_rope)

    if backend["implementation"] == "tpu":  # Its attention takes the same numbers packed.
        return
    # Keys are rounded to q's dtype, which under these scales is not exact.
    rounded = mla.write_cache(mla.init_cache(V32, 1, 64), *got, np.arange(9))
    q, batch = queries(changed(V32, num_attention_heads=8), 2), ([[0]], [9], [0, 2])
    got = mla.paged_attention(*q, cache, *batch, sm_scale=0.1, **backend)
    want = reference.paged_attention(*q, rounded, *batch, sm_scale=0.1)
    assert token_errors(got.out, want.out).max() < 4e-3


def garbage(cache):
    return jax.tree.map(lambda array: jnp.array(random_bytes(array.shape, array.dtype)), cache)


@pytest.mark.parametrize("layout", ["rows", "packed"])
def test_the_write_rules_hold_and_both_layouts_keep_the_same_numbers(layout, backend):
    cache = garbage(mla.init_cache(V32, 2, dtype=ROWS, layout=layout))
    latent, k_rope = np.concatenate([awkward_latents(), normal(5, 512, dtype=F32)]), normal(8, 64)
    want = reference.write_cache(on_host(cache), latent, k_rope, SLOTS)
    cache = mla.write_cache(cache, latent, k_rope, SLOTS, **backend)
    codes, scales = map(np.array, want.indexer.arrays)
    scales.reshape(-1)[[slot for slot in SLOTS if slot >= 0]] = np.nan
    assert_same_bytes((cache.arrays, cache.indexer.arrays), (want.arrays, (codes, scales)))
    in_bytes = reference.write_cache(mla.init_cache(V32, 2, dtype=ROWS), latent, k_rope, SLOTS)
    assert_same_bytes(mla.read_cache(cache, SLOTS), reference.read_cache(in_bytes, SLOTS))
    assert_same_bytes(reference.read_cache(want, SLOTS), reference.read_cache(in_bytes, SLOTS))


def test_the_indexers_8_bit_keys(backend):
    cache = mla.init_cache(V32, 2, dtype=ROWS, layout=layout_for(backend)).indexer
    cache, keys = garbage(cache), awkward_latents().reshape(12, 128)[[0, 1, 2, 3, 4, 8, 9, 10]]
    want = reference.write_cache(on_host(cache), keys, None, SLOTS)
    cache = mla.write_cache(cache, keys, None, SLOTS, **backend)
    assert_same_bytes(cache, want)
    assert_same_bytes(mla.read_cache(cache, SLOTS), reference.read_cache(want, SLOTS))

    codes, scales = (np.asarray(array).reshape(256, -1) for array in cache.arrays)
    for slot, key in ((0, keys[0]), (130, keys[4]), (255, keys[7])):
        scale = 2.0 ** math.ceil(math.log2(max(float(np.abs(key).max()), 1e-4) / 448))
        assert scales[slot] == scale
        assert codes[slot].tobytes() == bytes(e4m3_byte(value / scale) for value in key.tolist())


def test_a_value_that_is_not_finite_stays_in_its_row():
    latent = normal(3, 128, dtype=F32)
    latent[0, 7], latent[1, 9] = np.nan, np.inf
    cache = mla.write_cache(
        mla.init_cache(SMALL_V3, 1, dtype=ROWS), latent, normal(3, 32), [0, 1, 2]
    )
    assert np.isfinite(mla.read_cache(cache, [0, 1, 2])[0]).all(axis=1).tolist() == [0, 0, 1]


def test_preprocess_writes_them(backend):
    config = changed(SMALL_V3, kv_lora_rank=256)
    weights, (x, cos, sin) = small_weights(config), inputs(config, 8)
    cache = garbage(mla.init_cache(config, 2, dtype=ROWS, layout=layout_for(backend)))
    rows = mla.mla_preprocess(x, weights, cos, sin, kv_dtype=F32, **backend)
    want = reference.write_cache(on_host(cache), rows.latent, rows.k_rope, SLOTS)
    assert_same_bytes(mla.mla_preprocess(x, weights, cos, sin, cache, SLOTS, **backend).cache, want)


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "page_size"),
    [
        (3, 512, 64, 128),
        pytest.param(32, 128, 32, 8, marks=SLOW_IN_KERNELS),
        pytest.param(8, 256, 0, 64, marks=SLOW_ON_GPU),
    ],
)
def test_dense_attention_reads_them(heads, latent, rope, page_size, backend):
    config = changed(
        SMALL_V3, num_attention_heads=heads, kv_lora_rank=latent, qk_rope_head_dim=rope
    )
    cache, batch = filled(config, [(1, 300), (5, 70)], ROWS, page_size, layout=layout_for(backend))
    assert_attends(queries(config, 7), cache, batch, backend)


def test_pages_are_copied_with_their_keys_and_scales():
    cache = garbage(mla.init_cache(SMALL_V32, 3, 8, ROWS, num_layers=2))
    before = on_host(cache)
    want = jax.tree.map(lambda array: array[:, [1, 0, 2]], before)
    assert_same_bytes(reference.copy_pages(before, [0, 1], [1, 0]), want)
    assert_same_bytes(mla.copy_pages(cache, [0, 1], [1, 0]), want)


def test_what_init_cache_makes_and_wrap_cache_takes_back():
    def shapes(config, **options):
        cache = mla.init_cache(config, 2, 64, **options)
        keys = cache.indexer and cache.indexer.arrays
        again = mla.wrap_cache(config, *cache.arrays, layout=cache.layout, indexer=keys)
        assert jax.tree.structure(again) == jax.tree.structure(cache)
        return [f"{array.dtype}{list(array.shape)}" for array in jax.tree.leaves(again)]

    fp8_keys = ["float8_e4m3fn[2, 64, 128]", "float32[2, 64]"]
    assert shapes(V32) == ["bfloat16[2, 64, 576]", "bfloat16[2, 64, 128]"]
    assert shapes(V32, indexer_dtype=FP8) == ["bfloat16[2, 64, 576]", *fp8_keys]
    assert shapes(V32, dtype=ROWS) == ["uint8[2, 64, 656]", *fp8_keys]
    assert shapes(mla.preset("glm-5.2-shared"), dtype=ROWS) == ["uint8[2, 64, 656]"]
    with targeting("TPU v6e"):
        on_tpu = jax.eval_shape(lambda: mla.init_cache(V32, 2, 64, ROWS, indexer_dtype=BF16))
    assert [array.shape for array in jax.tree.leaves(on_tpu)] == [(2, 32, 2, 384), (2, 32, 2, 128)]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        *(
            (V32, {"layout": layout}, f"layout is '{layout}', .* expected 'rows' .* or 'packed'")
            for layout in ("split", "nz", "transposed")
        ),
        (V32, {"scale": 0.1}, "scale was given, but these rows carry their own scales: drop it"),
        (
            SMALL_V4,
            {},
            "96 channels and 32 of rope, but fp8_ds_mla holds .*: use dtype=jnp.float8_e4m3fn",
        ),
        (changed(V32, kv_lora_rank=96), {}, "a latent of a multiple of 128"),
        (V32, {"indexer_dtype": np.int8}, "indexer_dtype is int8, expected bfloat16"),
        (SMALL_V3, {"indexer_dtype": FP8}, "indexer_dtype was given, but config has no indexer"),
    ],
)
def test_what_cannot_be_held_is_refused_with_the_cure(config, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.init_cache(config, 1, dtype=ROWS, **options)


@pytest.mark.parametrize(
    ("width", "indexer", "message"),
    [
        (584, None, r"arrays\[0\] has shape \(2, 8, 584\), expected .*row=656"),
        (656, np.zeros((2, 8, 128), BF16), r"indexer is an array .*, expected \[keys\] or"),
        (
            656,
            [np.zeros((2, 8, 132), np.uint8)],
            r"indexer\[0\] has dtype uint8, expected bfloat16",
        ),
        (656, [np.zeros((3, 8, 128), BF16)], r"indexer\[0\] has shape .*, expected \[pages=2"),
        (656, [np.zeros((2, 8, 128), FP8), np.zeros((2, 8), BF16)], r"\[1\] has dtype bfloat16"),
    ],
)
def test_arrays_that_cannot_be_wrapped(width, indexer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.wrap_cache(V32, np.zeros((2, 8, width), np.uint8), layout="rows", indexer=indexer)
