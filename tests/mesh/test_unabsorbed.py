"""The ops of a prefill without absorption, on a mesh."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.mesh.cases import CONFIG, parallel
from tests.support import F32, assert_close, inputs, normal, small_weights

AXIS_TYPES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def place(ops, array, *spec):
    return jax.device_put(array, jax.NamedSharding(ops.mesh, P(*spec)))


def second_of_a_stack(weights):
    return jax.tree.map(lambda leaf: jnp.stack([leaf * 0, leaf]), weights)


def assert_split(got, want, shard_shape):
    assert_close(got, want)
    assert got.addressable_shards[0].data.shape == shard_shape


@AXIS_TYPES
def test_preprocess(axis_type):
    ops, weights, (x, cos, sin) = (
        parallel(2, 4, axis_type),
        small_weights(CONFIG),
        inputs(CONFIG, 6),
    )
    want = mla.mla_preprocess(x, weights, cos, sin, absorbed=False).q_nope
    assert_split(ops.mla_preprocess(x, weights, cos, sin, absorbed=False).q_nope, want, (3, 2, 48))
    got = ops.mla_preprocess(x, weights, cos, sin, absorbed=False, head_major=True)
    assert_split(got.q_nope, want.swapaxes(0, 1), (2, 3, 48))
    got = mla.mla_preprocess(x, ops.shard(weights), cos, sin, absorbed=False)
    assert_split(got.q_nope, want, (6, 2, 48))


@AXIS_TYPES
def test_expand_kv(axis_type):
    ops, weights, latent = parallel(2, 4, axis_type), small_weights(CONFIG), normal(6, 128)
    stack, want = ops.shard(second_of_a_stack(weights)), reference.expand_kv(latent, weights)
    for expand in (ops.expand_kv, mla.expand_kv):
        k_nope, values = expand(place(ops, latent, "data"), stack, 1)
        assert_split(k_nope, want[0], (3, 2, 48))
        assert_split(values, want[1], (3, 2, 128))


@AXIS_TYPES
def test_merge_attention(axis_type):
    ops, parts = parallel(2, 4, axis_type), (normal(4, 6, 8, 16), normal(4, 6, 8, dtype=F32))
    out, lse = reference.merge_attention(*parts)
    by_row = [place(ops, array, None, "data", "model") for array in parts]
    for got in (ops.merge_attention(*parts), mla.merge_attention(*by_row)):
        assert_split(got.out, out, (3, 2, 16))
        assert_split(got.lse, lse, (3, 2))
    assert_close(mla.merge_attention(*(place(ops, array, "model") for array in parts)).out, out)


@AXIS_TYPES
def test_project_out_sums_over_heads_and_adds_its_bias_once(axis_type):
    arrays = random_arrays(jax.random.key(0), CONFIG, F32, False)
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], None, bias=normal(256))
    weights, values = mla.make_weights(CONFIG, **arrays), normal(4, 8, 128, dtype=F32)
    ops, want = parallel(2, 4, axis_type), reference.project_out(values, weights, absorbed=False)
    stack, values = ops.shard(second_of_a_stack(weights)), place(ops, values, "data", "model")
    for project_out in (ops.project_out, mla.project_out):
        assert_close(project_out(values, stack, 1, absorbed=False), want)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.expand_kv(normal(5, 128), small_weights(CONFIG)), "latent has 5 rows"),
        (lambda ops: ops.expand_kv(normal(6, 128), small_weights()), "weights have 3 heads"),
        (lambda ops: ops.merge_attention(normal(2, 5, 8, 4), normal(2, 5, 8)), "out has 5 rows"),
        (lambda ops: ops.merge_attention(normal(2, 6, 3, 4), normal(2, 6, 3)), "out has 3 heads"),
        (lambda ops: ops.merge_attention(normal(2, 6, 8, 4), normal(2, 6)), "tokens=6, heads=8"),
    ],
)
def test_what_does_not_divide(call, message):
    with pytest.raises(ValueError, match=message):
        call(parallel(2, 4))
