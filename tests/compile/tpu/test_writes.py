"""Cache writes through the real TPU compiler. Nothing runs."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.cache.layouts import LAYOUTS
from mla_jax.checkpoint.stack import set_layer
from mla_jax.tools.bench.tpu_compiler import compile_for, compile_jitted, devices, kernels
from pallas_kernels.common.records import nbytes
from pallas_kernels.tpu.placement import physical_order
from tests.chips import CHIPS
from tests.shapes import spec, weight_shapes
from tests.support import BF16, F16, F32, FP8, INT8, sampled

V3 = mla.preset("deepseek-v3")
CACHES = [
    (layout, dtype)
    for layout, dtype in itertools.product(LAYOUTS, (BF16, FP8, INT8))
    if dtype != INT8 or not LAYOUTS[layout].joined
]


def cache_shapes(pages, dtype=BF16, config=V3, **options):
    scale = 0.1 if dtype.itemsize == 1 else None
    return jax.eval_shape(
        lambda: mla.init_cache(config, pages, dtype=dtype, scale=scale, **options)
    )


def row_shapes(tokens, cache):
    return *(spec((tokens, width), BF16) for width in cache.widths), spec((tokens,), jnp.int32)


def assert_in_place(executable, caches):
    """The smallest cache array here is 32 MiB."""
    memory = executable.memory_analysis()
    assert memory.alias_size_in_bytes >= nbytes(caches)
    assert memory.temp_size_in_bytes < 4e6


@pytest.mark.parametrize(("layout", "dtype"), CACHES, ids=str)
@sampled(1, chip=CHIPS[::-1])
def test_no_temporary_grows_with_the_cache(chip, layout, dtype):
    for pages, tokens in ((4096, 1), (30_001, 300)):
        cache = cache_shapes(pages, dtype, layout=layout)
        executable = compile_for(
            chip, mla.write_cache, cache, *row_shapes(tokens, cache), donate=(0,)
        )
        assert len(kernels(executable)) == len(cache.arrays)
        assert_in_place(executable, cache)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scan_carries_a_stacked_cache_without_a_copy(layout):
    def write_all(cache, *rows):
        def write(cache, layer):
            return mla.write_cache(cache, *rows, layer=layer), None

        return jax.lax.scan(write, cache, jnp.arange(8))[0]

    cache = cache_shapes(1024, layout=layout, num_layers=8)
    assert_in_place(compile_for("v6e", write_all, cache, *row_shapes(8, cache), donate=(0,)), cache)


def test_inside_a_shard_map():
    mesh = jax.sharding.Mesh(devices("v6e"), ("data",))
    sharding, cache = jax.NamedSharding(mesh, jax.P("data")), cache_shapes(4096, layout="packed")
    arguments = jax.tree.map(
        lambda a: spec(a.shape, a.dtype, sharding=sharding), (cache, *row_shapes(32, cache))
    )
    write = jax.shard_map(
        mla.write_cache, mesh=mesh, in_specs=sharding.spec, out_specs=sharding.spec
    )
    executable = compile_jitted(jax.jit(write, donate_argnums=0), *arguments)
    assert len(kernels(executable)) == 1
    assert_in_place(executable, cache_shapes(1024, layout="packed"))


def test_an_op_that_falls_back_to_xla_still_writes_in_place():
    config = mla.preset("deepseek-v3", hidden_size=37, num_attention_heads=2)
    weights = jax.eval_shape(lambda: mla.random_weights(jax.random.key(0), config))
    cache = cache_shapes(4096, layout="rows")
    arguments = spec((8, 37), BF16), weights, None, None, cache, spec((8,), jnp.int32)
    executable = compile_for("v6e", mla.mla_preprocess, *arguments, donate=(4,))
    assert [kernel.name.startswith("cache_write") for kernel in kernels(executable)] == [True]
    assert_in_place(executable, cache)


def test_float16_compiles_on_xla():
    cache = cache_shapes(2048, F16, layout="packed")
    with pytest.warns(UserWarning, match="float16"):
        executable = compile_for("v6e", mla.write_cache, cache, *row_shapes(8, cache), donate=(0,))
    assert not kernels(executable)


@pytest.mark.parametrize(
    ("row", "shape", "dtype"),
    [
        ((1, 512), (53_535, 16, 128, 32), INT8),
        ((1, 64), (53_535, 4, 128, 16), BF16),
        ((8, 128), (4096, 16, 8, 128), BF16),
        ((3, 128), (4096, 128, 3, 128), FP8),
        ((8, 64), (4096, 128, 8, 64), BF16),
        ((32, 128), (1024, 256, 128, 16), BF16),
    ],
    ids=str,
)
@pytest.mark.parametrize("chip", ["v5e", "v7x"])
def test_reshape_and_cache(chip, row, shape, dtype):
    cache = spec(shape, dtype)
    arguments = spec((14, *row), dtype), None, cache, None, spec((14,), jnp.int32)
    executable = compile_for(chip, mla.reshape_and_cache, *arguments, donate=(2,))
    assert len(kernels(executable)) == 1
    assert_in_place(executable, cache)


@pytest.mark.parametrize("dtype", [F32, BF16, INT8], ids=str)
@pytest.mark.parametrize("chip", CHIPS)
def test_physical_order_is_the_compilers(chip, dtype):
    rows = [
        (576,),
        (64,),
        (200,),
        (512,),
        (1, 64),
        (2, 640),
        (3, 128),
        (8, 128),
        (12, 37),
        (128, 16),
    ]
    for pages, page_size in itertools.product((3, 100, 256), (1, 16, 128)):
        arrays = [spec((pages, page_size, *row), dtype) for row in rows]
        formats = compile_for(chip, lambda *a: a, *arrays, donate=range(len(rows))).input_formats[0]
        for array, found in zip(arrays, formats, strict=True):
            orders = physical_order(array.shape, dtype), found.layout.major_to_minor
            ours, xlas = ([axis for axis in order if array.shape[axis] > 1] for order in orders)
            assert ours == xlas, array


@sampled(
    4,
    chip=["v5e", "v7x"],
    layout=["packed", "rows", "transposed", "split", "nz"],
    dtype=[BF16, FP8],
    num_layers=[None, 4],
)
def test_copy_pages_leaves_the_rest_where_it_is(chip, layout, dtype, num_layers):
    cache, pairs = (
        cache_shapes(4096, dtype, layout=layout, num_layers=num_layers),
        spec((8,), jnp.int32),
    )
    memory = compile_for(chip, mla.copy_pages, cache, pairs, pairs, donate=(0,)).memory_analysis()
    assert memory.alias_size_in_bytes >= nbytes(cache)
    assert memory.temp_size_in_bytes <= 4e6


@sampled(4, chip=["v5e", "v7x"], layout=["packed", "rows", "nz"], dtype=[BF16, FP8])
def test_pages_that_move_leave_the_rest_where_it_is(chip, layout, dtype):
    cache, pages = cache_shapes(4096, dtype, layout=layout, num_layers=4), spec((8,), jnp.int32)
    part = cache_shapes(8, dtype, layout="transposed", num_layers=4)
    exported = compile_for(chip, mla.export_pages, cache, pages).memory_analysis()
    imported = compile_for(
        chip, mla.import_pages, cache, part, pages, donate=(0,)
    ).memory_analysis()
    assert imported.alias_size_in_bytes >= nbytes(cache)
    assert max(exported.temp_size_in_bytes, imported.temp_size_in_bytes) <= 5 * nbytes(part)


def test_load_layers_fills_a_stack_in_place():
    weights = weight_shapes(V3, "fp8_block")
    for leaf in (weights.value_up, *jax.tree.leaves(weights.down.kv_down)):
        arguments = spec((61, *leaf.shape), leaf.dtype), leaf, spec((), jnp.int32)
        memory = compile_for("v6e", set_layer, *arguments, donate=(0,)).memory_analysis()
        assert memory.temp_size_in_bytes <= nbytes(leaf) + 1e6
