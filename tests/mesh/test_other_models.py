"""Each other model's options, stacked and on a mesh."""

import numpy as np
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.config import input_width
from tests.mesh.cases import PAGE_SIZE, PAGES, TOKENS, batch, parallel
from tests.support import F32, changed, normal, sampled, small_weights, token_errors
from tests.weights import OTHERS, stack

MODELS = dict.fromkeys(["Hy4", "GLM-5.3-Flash", *OTHERS])
AXIS_TYPES = AxisType.Auto, AxisType.Explicit


def two_layers(model):
    config = changed(OTHERS[model], num_attention_heads=8)
    if config.index_topk is not None:
        config = changed(config, index_topk=4)
    return stack([small_weights(config, None, n, dtype=F32, input_norm=True) for n in range(2)])


def two_steps(ops, weights, shares=1, place=lambda value: value):
    config = weights.config
    cache, weights = ops.init_cache(config, PAGES, PAGE_SIZE, F32, num_layers=2), place(weights)
    cache = place(cache)
    for step in range(2):
        x = normal(TOKENS, input_width(config), dtype=F32, seed=step)
        prepared = ops.prepare_batch(x, weights, cache, *batch(step, shares))
        result = ops.attention_layer(x, weights, cache, batch=prepared, layer=1)
        cache = result.cache
    return result


def assert_same(got, want):
    np.testing.assert_array_equal(got.indices, want.indices)
    assert token_errors(got.out, want.out).max() < 1e-5


@sampled(2, model=MODELS, axis_type=AXIS_TYPES)
def test_the_layer(model, axis_type):
    weights = two_layers(model)
    assert_same(two_steps(parallel(2, 4, axis_type), weights, shares=2), two_steps(mla, weights))


@sampled(0, model=MODELS, axis_type=AXIS_TYPES)
def test_sharded_outside_a_shard_map(model, axis_type):
    weights, shard = two_layers(model), parallel(1, 4, axis_type).shard
    assert_same(two_steps(mla, weights, place=shard), two_steps(mla, weights))


@sampled(1, model=["Ling", "Mistral 4", "A.X-K2"], axis_type=AXIS_TYPES)
def test_each_op_alone(model, axis_type):
    weights, positions = two_layers(model), np.arange(TOKENS)
    x, tables = normal(TOKENS, 256, dtype=F32), mla.rope_tables(weights.config, positions)

    def run(ops):
        front = ops.mla_preprocess(x, weights, *tables, positions=positions, layer=1)
        return ops.project_out(front.q_nope, weights, 1, gate=front.gate)

    assert token_errors(run(parallel(2, 4, axis_type)), run(mla)).max() < 1e-5
