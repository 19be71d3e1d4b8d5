"""`Parallel` follows from each op's rule, and sharded tensors stay sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.runtime.mesh import Sharding, by_token, mesh_method
from tests import reference
from tests.support import (
    BF16,
    F32,
    INTERPRETED,
    SMALL_V3,
    SMALL_V4,
    assert_same_bytes,
    changed,
    normal,
    small_weights,
)

EIGHT_HEADS = changed(SMALL_V3, num_attention_heads=8, v_head_dim=64)
AXIS_TYPES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(axis_type=AxisType.Explicit, size=2):
    return jax.make_mesh((size,), ("model",), axis_types=(axis_type,))


def test_explain_takes_a_method_and_plans_for_one_share():
    parallel = mla.Parallel(mesh_of(), data="model")
    cache = parallel.init_cache(SMALL_V3, 2, layout="packed")
    arguments = normal(32, 256), small_weights(), cache, [[0], [0]], [16, 16], [[0, 16], [0, 16]]
    choice = mla.explain(parallel.attention_layer, *arguments, **INTERPRETED)
    assert [stage.implementation for stage in choice.stages] == ["tpu"] * 4
    assert choice.stages[0].tiling.block_m == 16
    assert not cache.arrays[0].is_deleted()


def test_an_array_keyword_needs_no_line_in_the_rule(compiles):
    def add(x, *, offset=None, interpret=False):
        return x + offset

    def rule(axes, x):
        return Sharding([by_token(axes, "x", x)], result_specs=jax.P(axes.data))

    method, parallel, counts = mesh_method(add, rule), mla.Parallel(mesh_of(), data="model"), []
    for offset in (1, 2):
        got = method(parallel, np.zeros((4, 3), F32), offset=np.full(3, offset, F32))
        np.testing.assert_array_equal(got, offset)
        counts.append(len(compiles))
    assert counts[0] == counts[1]


def test_a_wrong_keyword_is_refused_ahead_of_the_mesh():
    with pytest.raises(TypeError, match="unexpected keyword argument 'layers'"):
        mla.Parallel(mesh_of()).read_cache(mla.init_cache(SMALL_V3, 1), [0], layers=0)
    with pytest.raises(TypeError, match="^implementation is list, expected one value"):
        mla.Parallel(mesh_of()).read_cache(mla.init_cache(SMALL_V3, 1), [0], implementation=["xla"])


@pytest.mark.parametrize(
    ("width", "cache_shape", "layout"),
    [(32, (2, 8, 128, 16), "nz"), (32, (2, 8, 4, 32), "nd")],
    ids=["nz", "nd"],
)
def test_reshape_and_cache_infers_its_layout(width, cache_shape, layout):
    key, parallel = normal(2, 4, width), mla.Parallel(mesh_of(), heads="model")
    got = parallel.reshape_and_cache(key, None, jnp.zeros(cache_shape, BF16), None, [0, 5])
    want = reference.reshape_and_cache(
        key, None, np.zeros(cache_shape, BF16), None, [0, 5], layout=layout
    )
    assert_same_bytes(got, want)


def assert_laid_out_alike(got, want):
    assert_same_bytes(got, want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@AXIS_TYPES
@pytest.mark.parametrize(
    ("config", "quant", "spec"),
    [
        (EIGHT_HEADS, "int8", jax.P("model")),
        (EIGHT_HEADS, "fp8_block", jax.P(None, "model")),
        (changed(SMALL_V4, num_attention_heads=4, rope_order="halves"), None, jax.P("model")),
    ],
    ids=["by head", "by input", "v4"],
)
def test_make_weights_splits_the_heads_of_sharded_tensors(axis_type, config, quant, spec):
    mesh, arrays = mesh_of(axis_type), random_arrays(jax.random.key(0), config, BF16, True)
    sharded = {
        name: jax.device_put(array, jax.NamedSharding(mesh, spec if array.ndim == 2 else jax.P()))
        for name, array in arrays.items()
    }
    want = mla.Parallel(mesh, heads="model").shard(mla.make_weights(config, quant=quant, **arrays))
    assert_laid_out_alike(mla.make_weights(config, quant=quant, **sharded), want)


@AXIS_TYPES
def test_make_weights_inside_jit_and_with_heads_that_do_not_divide(axis_type):
    mesh, arrays = mesh_of(axis_type), random_arrays(jax.random.key(0), SMALL_V3, BF16, False)
    q_up = jax.device_put(arrays["q_b_proj"], jax.NamedSharding(mesh, jax.P("model")))

    def make(q_up):
        return mla.make_weights(SMALL_V3, **arrays | {"q_b_proj": q_up})

    assert_same_bytes((make(q_up), jax.jit(make)(q_up)), [make(arrays["q_b_proj"])] * 2)


@AXIS_TYPES
@pytest.mark.parametrize("quant", ["int8", "fp8_block"])
def test_quantize_keeps_a_matrix_s_sharding(axis_type, quant):
    mesh, w, bias = mesh_of(axis_type), normal(200, 256), normal(200)
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P("model")))
    want = mla.Parallel(mesh, heads="model").shard(mla.quantize(w, quant, bias=bias))
    assert_laid_out_alike(mla.quantize(sharded, quant, bias=bias), want)
