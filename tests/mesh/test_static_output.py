"""A static int8 output projection whose inputs are split, and whose offset is large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.mesh.cases import CONFIG, parallel, two_steps
from tests.support import BF16, F32, assert_close, assert_same_bytes, normal, token_errors
from tests.v4 import v4_config

V4 = v4_config(0, num_attention_heads=8, o_groups=4)
LOPSIDED = {"input_scale": 31 / 255, "input_offset": -120}  # calibrated to -1..30
ROUNDED_TERMS = 6e-3  # Each device's term is rounded to bfloat16, as with any weights.


def static_weights(config=CONFIG, seed=0, place=lambda matrix: matrix):
    arrays = random_arrays(jax.random.key(seed), config, BF16, False)
    name = "o_proj" if "o_proj" in arrays else "o_b_proj"
    arrays[name] = mla.quantize(place(arrays[name]), "int8", **LOPSIDED)
    return mla.make_weights(config, **arrays)


def attended(config, dtype=BF16):
    """Latents, and the tables that `project_out` needs for them."""
    tables = dict(zip(("cos", "sin"), mla.rope_tables(config, range(4)), strict=True))
    return (0.3 * normal(4, 8, 128)).astype(dtype), tables if config is V4 else {}


@pytest.mark.parametrize("config", [CONFIG, V4], ids=["v3", "v4"])
def test_a_layer_of_a_stack_is_as_exact_as_on_one_device(config):
    layers, (latents, tables) = [static_weights(config, seed) for seed in (0, 1)], attended(config)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    got = parallel(2, 4).project_out(latents, stacked, jnp.int32(1), **tables)
    want = reference.project_out(latents, layers[1], **tables)
    assert token_errors(got, want).max() < ROUNDED_TERMS


def test_the_whole_layer():
    weights = static_weights()
    got, want = two_steps(parallel(1, 4), weights), two_steps(mla, weights)
    assert token_errors(got.out, want.out).max() < ROUNDED_TERMS


def test_a_shard_s_term_is_the_product_of_its_own_heads(backend):
    """A head of zeros adds nothing, whatever the offset."""
    weights, values = static_weights(), 0.3 * normal(4, 8, 128, dtype=F32)
    sharded = parallel(1, 2).shard(weights)
    second = jax.tree.map(lambda array: np.asarray(array.addressable_shards[1].data), sharded)
    got = mla.project_out(values[:, 4:], second, absorbed=False, **backend)
    values[:, :4] = 0
    assert_close(got, reference.project_out(values, weights, absorbed=False))


def test_a_callers_own_shard_map():
    ops, weights, (latents, _) = parallel(1, 8), static_weights(), attended(CONFIG)

    def total(latents, weights):
        return jax.lax.psum(mla.project_out(latents, weights), "model")

    specs = {"in_specs": (P(None, "model"), ops.specs(weights)), "out_specs": P()}
    got = jax.jit(jax.shard_map(total, mesh=ops.mesh, **specs))(latents, weights)
    assert token_errors(got, reference.project_out(latents, weights)).max() < ROUNDED_TERMS


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_weights_that_are_made_on_the_mesh(axis_type):
    ops, (latents, _) = parallel(1, 4, axis_type), attended(CONFIG, F32)
    by_input = jax.NamedSharding(ops.mesh, P(None, "model"))
    weights = static_weights(place=lambda matrix: jax.device_put(matrix, by_input))
    assert_same_bytes(weights.output_corrections, static_weights().output_corrections)
    want = reference.project_out(latents, jax.device_get(weights))
    for runner in (ops, mla):
        assert_close(runner.project_out(latents, weights), want)
