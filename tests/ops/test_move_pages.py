"""`export_pages` and `import_pages`. tests/families has V4's window, and tests/mesh the meshes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.pages import xla as page_moves
from mla_jax.ops.pages.xla import PageOperands
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.records import nbytes
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    random_bytes,
    sampled,
    used_cache,
)

LAYOUTS = "packed", "rows", "transposed", "split", "nz"
ROWS = "fp8_ds_mla"
NO_ROPE, VECTORS = changed(SMALL_V3, qk_rope_head_dim=0), changed(SMALL_V4, qk_rope_head_dim=64)


def filled(config, pages, page_size, dtype, seed=0, **options):
    """One layer on the host, with rows and keys in every slot."""
    if dtype in (FP8, INT8):
        options.setdefault("scale", 0.05)

    def fill(cache):
        slots = np.arange(pages * page_size)
        latent, *rope = (normal(len(slots), n, dtype=F32, seed=seed) for n in cache.widths)
        return reference.write_cache(cache, latent, rope[0] if rope else None, slots)

    cache = mla.init_cache(config, pages, page_size, dtype, **options)
    return changed(fill(cache), indexer=cache.indexer and fill(cache.indexer))


def on_device(cache):
    return jax.tree.map(jnp.array, cache)


@pytest.mark.parametrize(
    ("layout", "dtype", "num_layers"),
    [("packed", BF16, 3), ("rows", FP8, None), ("transposed", F16, 2), ("nz", INT8, 2)],
    ids=str,
)
def test_any_bits_leave_and_come_back_in_place(layout, dtype, num_layers):
    options = dict(page_size=4, layout=layout, num_layers=num_layers)
    cache, before = used_cache(SMALL_V3, 8, dtype, **options)
    part = mla.export_pages(cache, [5, 0, -1, 7])
    assert_same_bytes(part, reference.export_pages(before, [5, 0, -1, 7]))
    assert_same_bytes(on_host(cache), before)
    addresses = [array.unsafe_buffer_pointer() for array in cache.arrays]
    got = mla.import_pages(cache, pickle.loads(pickle.dumps(jax.device_get(part))), [0, 2, -1, 2])
    assert [array.unsafe_buffer_pointer() for array in got.arrays] == addresses
    assert_same_bytes(got, reference.copy_pages(before, [5, 7], [0, 2]))


def assert_moves(config, dtype, source, target):
    """Each is a layout and a page size."""
    origin = filled(config, 6, source[1], dtype, layout=source[0])
    cache = filled(config, 12, target[1], dtype, seed=1, layout=target[0])
    part, pages = mla.export_pages(on_device(origin), [4, 1, 3]), [7, 2, -1, 11, 0, 5, 9, 3, 8, 1]
    got = mla.import_pages(on_device(cache), part, pages)
    want = reference.import_pages(cache, on_host(part), pages)
    if dtype != ROWS:
        assert_same_bytes(got.arrays, want.arrays)
    # The reference finds scales anew, and may halve one whose peak was rounded down.
    for ours, theirs in ((got, want), (got.indexer, want.indexer)):
        if theirs is not None:
            slots = range(12 * target[1])
            assert_same_bytes(*(reference.read_cache(on_host(c), slots) for c in (ours, theirs)))


@sampled(5, source=LAYOUTS, target=LAYOUTS, sizes=[(4, 16), (12, 4), (8, 8)], dtype=[BF16, FP8])
def test_another_layout_and_page_size(source, target, sizes, dtype):
    assert_moves(SMALL_V3, dtype, (source, sizes[0]), (target, sizes[1]))


@pytest.mark.parametrize(
    ("config", "dtype", "source", "target"),
    [
        (SMALL_V3, INT8, ("split", 6), ("nz", 4)),
        (NO_ROPE, F32, ("split", 6), ("packed", 4)),
        (SMALL_V32, BF16, ("packed", 6), ("nz", 8)),
        (SMALL_V32, ROWS, ("rows", 6), ("packed", 4)),
        (SMALL_V32, ROWS, ("packed", 6), ("rows", 16)),
        (VECTORS, ROWS, ("rows", 30), ("packed", 16)),
        (VECTORS, ROWS, ("packed", 10), ("rows", 28)),
    ],
    ids=["int8", "no rope", "keys", "to a TPU", "from a TPU", "V4 to a TPU", "V4 from a TPU"],
)
def test_every_row_format(config, dtype, source, target):
    assert_moves(config, dtype, source, target)


def test_codes_and_scales_are_not_found_anew():
    """Other writers choose scales that are no power of two."""
    rows = random_bytes((2, 4, 196), np.uint8)
    other = mla.init_cache(SMALL_V3, 1, 8, ROWS, layout="rows")
    got = mla.import_pages(other, mla.wrap_cache(SMALL_V3, rows, layout="rows"), [0])
    assert_same_bytes(got.arrays[0], rows.reshape(1, 8, 196))


@pytest.mark.parametrize(("dtype", "scales"), [(FP8, (1, 2)), (ROWS, (None, None))], ids=str)
def test_each_layer_of_a_stack_goes_its_own_way(dtype, scales):
    parts, caches = (
        [
            filled(SMALL_V32, 3, size, dtype, i + size, layout=own, scale=s)
            for i, s in enumerate(scales)
        ]
        for size, own in ((2, "packed"), (4, "rows"))
    )

    def stack(layers):
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)

    want = [mla.import_pages(on_device(c), p, [2, 0]) for c, p in zip(caches, parts, strict=True)]
    assert_same_bytes(mla.import_pages(stack(caches), stack(parts), [2, 0]), stack(want))


@pytest.mark.parametrize(
    ("platform", "dtype"), [("tpu", BF16), ("gpu", F32), ("cpu", FP8)], ids=str
)
@pytest.mark.parametrize("stacked", [False, True])
def test_each_platform_s_form_skips_the_pages_that_do_not_exist(platform, dtype, stacked):
    """At this shape a TPU's physical order is a transpose."""
    array = random_bytes((2, 4, 128, 48), dtype)[slice(None) if stacked else 0]
    rng, target = np.random.default_rng(0), Target(platform, platform)

    @jax.jit
    def move(array, sources, targets):
        cache = CacheArray(array, (1,), stacked)
        part = page_moves.read_pages(PageOperands(cache, sources), target)
        return part, page_moves.write_pages(PageOperands(cache, targets, part), target)

    for _ in range(10):
        sources, targets = rng.choice([0, 1, 2, 3, 0, 1, -1, 4, -(2**31), 2**31 - 1], (2, 5))
        part, want = np.zeros((*array.shape[:-3], 5, 128, 48), dtype), array.copy()
        for index, (source, page) in enumerate(zip(sources, targets, strict=True)):
            if 0 <= source < 4:
                part[..., index, :, :] = array[..., source, :, :]
            if 0 <= page < 4:
                want[..., page, :, :] = part[..., index, :, :]
        got = move(array, sources, targets)
        # The CPU's stand-in for a TPU's update passes bfloat16 through float32, and quiets NaNs.
        same = assert_same_bytes if platform != "tpu" else assert_same_values
        same(got, (part, want))


def assert_same_values(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.asarray(a, F32), b.astype(F32))


def test_padded_lists_cause_no_recompile(compiles):
    source, cache = used_cache(SMALL_V3, 8, FP8)[0], used_cache(SMALL_V3, 8, FP8, page_size=64)[0]
    for length in (1, 3, 2):
        pages = np.where(np.arange(3) < length, np.arange(3) + length, -1)
        part = jax.device_get(mla.export_pages(source, pages))
        cache = mla.import_pages(cache, part, np.where(np.arange(6) < 2 * length, range(6), -1))
        if length == 1:
            compiles.clear()
    assert not compiles


@pytest.mark.parametrize("dtype", [BF16, FP8, INT8], ids=str)
def test_temporaries_follow_the_pages_and_not_the_cache(dtype):
    def temporaries(num_pages):
        options = dict(dtype=dtype, scale=0.1 if dtype.itemsize == 1 else None, num_layers=4)
        cache = jax.eval_shape(lambda: mla.init_cache(SMALL_V3, num_pages, **options))
        part = jax.eval_shape(lambda: mla.init_cache(SMALL_V3, 7, 64, layout="nz", **options))
        programs = (
            jax.jit(mla.export_pages).lower(cache, jnp.arange(4)),
            jax.jit(mla.import_pages, donate_argnums=0).lower(cache, part, jnp.arange(4)),
        )
        sizes = [program.compile().memory_analysis().temp_size_in_bytes for program in programs]
        assert max(sizes) <= 5 * nbytes(part)
        return sizes

    assert temporaries(64) == temporaries(64 * 64)


def test_no_pages():
    cache, before = used_cache(SMALL_V3)
    part = mla.export_pages(cache, [])
    assert part.num_pages == 0
    assert_same_bytes(mla.import_pages(cache, part, []), before)


def test_a_part_may_lie_on_another_device_or_in_host_memory():
    source, before = used_cache(SMALL_V3, 3, FP8)
    part, devices = mla.export_pages(source, [2, 1, 0]), jax.devices()
    pinned = jax.sharding.SingleDeviceSharding(devices[0], memory_kind="pinned_host")
    for place in (devices[2], pinned):
        cache = jax.device_put(mla.init_cache(SMALL_V3, 3, dtype=FP8, scale=0.05), devices[1])
        cache = mla.import_pages(cache, jax.device_put(part, place), [2, 1, 0])
        assert cache.arrays[0].devices() == {devices[1]}
        assert_same_bytes(cache, before)


def test_a_part_outlives_its_cache():
    cache, before = used_cache(SMALL_V3, 3, FP8)
    part = mla.export_pages(cache, range(3))
    jax.tree.map(lambda array: array.delete(), cache)
    assert_same_bytes(part, before)


def test_a_traced_scale_that_differs_gives_nan():
    cache, part = filled(SMALL_V3, 2, 4, FP8), filled(SMALL_V3, 1, 4, FP8, scale=0.1)
    latent, _ = mla.read_cache(jax.jit(mla.import_pages)(cache, part, jnp.array([1])), range(8))
    assert np.isfinite(latent[:4]).all() and np.isnan(latent[4:]).all()


def test_where_no_code_is_nan_the_scale_becomes_nan():
    for scale in (0.05, 0.1):
        cache, part = filled(NO_ROPE, 2, 4, INT8), filled(NO_ROPE, 1, 4, INT8, scale=scale)
        latent, _ = mla.read_cache(jax.jit(mla.import_pages)(cache, part, jnp.array([1])), [4])
        assert np.isnan(latent).all() == (scale == 0.1)


def make_part(config=SMALL_V32, dtype=FP8, **options):
    scale = dict(scale=[0.5, 0.25]) if dtype == FP8 else {}
    return mla.init_cache(config, 2, 8, dtype, **dict(num_layers=2) | scale | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(scale=[0.5, 0.3]), "part has the scale 0.3 in layer 1, expected the cache's 0.25"),
        (dict(dtype=BF16), "the row format bfloat16, expected the cache's float8_e4m3fn"),
        (dict(dtype=ROWS), "the row format fp8_ds_mla, expected the cache's float8_e4m3fn"),
        (dict(config=changed(SMALL_V32, kv_lora_rank=64)), r"widths \(64, 32\), .* \(128, 32\)"),
        (dict(num_layers=3, scale=0.5), "num_layers 3, expected the cache's 2"),
        (dict(num_layers=None, scale=0.5), "num_layers None, expected the cache's 2"),
        (dict(config=changed(SMALL_V32, rope_order="pairs")), "rope_order 'pairs', .* 'halves'"),
        (dict(config=SMALL_V3), r"indexer keys of None, expected the cache's float8_e4m3fn\[128\]"),
        (dict(indexer_dtype=BF16), r"indexer keys of bfloat16\[128\], expected"),
    ],
)
def test_a_part_that_does_not_suit_is_refused(options, message):
    cache = make_part()
    with pytest.raises(ValueError, match=message):
        mla.import_pages(cache, make_part(**options), [0, 1])
    assert not any(array.is_deleted() for array in jax.tree.leaves(cache))


def test_rows_of_longrope_s_other_list_are_refused():
    factors = dict(short_factor=[1] * 16, long_factor=[2] * 16, original_max_position_embeddings=64)
    short = changed(
        SMALL_V3, rope_scaling=mla.RopeScaling(rope_type="longrope", factor=2, **factors)
    )
    cache = mla.init_cache(changed(short, use_long_factor=True), 1)
    with pytest.raises(ValueError, match="position_limit 64, expected the cache's None"):
        mla.import_pages(cache, mla.init_cache(short, 1), [0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, p: mla.import_pages(c, p, [0]), ValueError, "pages has 1 pages, expected at le"),
        (lambda c, p: mla.import_pages(c, p, [0, 3]), ValueError, "holds 3, expected less than 3"),
        (lambda c, p: mla.import_pages(c, p, None), TypeError, "pages is None"),
        (lambda c, p: mla.import_pages(c, p, jnp.ones(2)), TypeError, "pages has dtype float32"),
        (lambda c, p: mla.import_pages(c, p.arrays, [0, 1]), TypeError, "part must be a Cache"),
        (lambda c, p: mla.import_pages(c, c, [0, 1, 2]), ValueError, "have one array"),
        (lambda c, p: mla.export_pages(c, [[0, 1]]), ValueError, r"pages has shape \(1, 2\)"),
        (lambda c, p: mla.export_pages(c, [3]), ValueError, "holds 3, expected less than 3"),
        (lambda c, p: mla.export_pages(c, [0], window_pages=[0]), ValueError, "only a V4 layer's"),
    ],
)
def test_a_refused_call_leaves_the_cache(call, error, message):
    cache, before = used_cache(SMALL_V3)
    with pytest.raises(error, match=message):
        call(cache, mla.init_cache(SMALL_V3, 2))
    assert_same_bytes(cache, before)
