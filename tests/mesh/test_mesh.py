import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.batches import queries
from tests.mesh.cases import CONFIG, PAGE_SIZE, PAGES, TOKENS, batch, parallel, two_steps
from tests.support import (
    BF16,
    F32,
    FP8,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    sampled,
    small_weights,
    token_errors,
    used_cache,
)


@functools.cache
def on_one_device(weights):
    return two_steps(mla, weights)


def assert_matches(got, want):
    """Each device's term of the sum over heads is rounded to bfloat16, by up to 2e-3."""
    assert token_errors(got.out, want.out).max() < 6e-3
    assert_close(got.cache.arrays[0], want.cache.arrays[0])


def assert_matches_one_device(got, weights):
    assert_matches(got, on_one_device(weights))


@sampled(3, shape=[(8, 1), (1, 8), (2, 4)], quant=["int8", "fp8", "fp8_block"])
def test_the_layer_matches_one_device(shape, quant):
    data, heads = shape
    ops = parallel(data, heads, AxisType.Explicit if quant == "fp8" else AxisType.Auto)
    weights = small_weights(CONFIG, quant)
    got = two_steps(ops, ops.shard(weights), data)
    assert_matches_one_device(got, weights)
    (array,) = got.cache.arrays
    assert {len(shard.data) for shard in array.addressable_shards} == {PAGES // data}


def test_o_proj_s_inputs_are_scaled_by_block_whatever_the_mesh():
    """Both sides have the same shares of tokens: with others, sums round apart and codes flip."""
    weights = small_weights(CONFIG, "fp8_block_w8a8")
    assert_matches_one_device(two_steps(parallel(1, 4), weights), weights)
    assert_matches(*(two_steps(parallel(2, heads), weights, 2) for heads in (4, 1)))


def test_a_bias_and_an_offset_are_added_once():
    arrays = random_arrays(jax.random.key(0), CONFIG, BF16, False)
    options = dict(input_scale=0.03, input_offset=9, bias=normal(256))
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], "int8", **options)
    weights = mla.make_weights(CONFIG, **arrays)
    assert_matches_one_device(two_steps(parallel(1, 4), weights), weights)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_operands_outside_a_shard_map(axis_type):
    ops, weights = parallel(1, 4, axis_type), small_weights(CONFIG)
    got = two_steps(mla, ops.shard(weights))
    assert_matches_one_device(got, weights)
    q, by_head = queries(CONFIG, TOKENS), jax.NamedSharding(ops.mesh, P(None, "model"))
    want = mla.paged_attention(*q, on_one_device(weights).cache, *batch(1), sm_scale=0.1)
    got = mla.paged_attention(*jax.device_put(q, by_head), got.cache, *batch(1), sm_scale=0.1)
    assert_close(got.out, want.out)


def test_a_callers_own_shard_map_and_scan():
    ops, weights = parallel(2, 4), small_weights(CONFIG)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf * 0, leaf]), weights)
    cache = ops.init_cache(CONFIG, PAGES, PAGE_SIZE, layout="packed", num_layers=2)

    def model(x, weights, cache, *description):
        def layer(cache, index):
            result = mla.attention_layer(x, weights, cache, *description, layer=index)
            return result.cache, jax.lax.psum(result.out, "model")

        cache, outs = jax.lax.scan(layer, cache, jnp.arange(2))
        return outs[1], cache

    rows = P("data")
    in_specs = rows, ops.specs(stacked), ops.specs(cache), rows, rows, rows
    mapped = jax.shard_map(model, mesh=ops.mesh, in_specs=in_specs, out_specs=(rows, in_specs[2]))
    step = jax.jit(mapped, donate_argnums=2)
    for index in range(2):
        out, cache = step(normal(TOKENS, 256, seed=index), stacked, cache, *batch(index, 2))
    assert token_errors(out, on_one_device(weights).out).max() < 6e-3


def test_preprocess_attention_and_the_cache_ops():
    ops, weights, (x, cos, sin) = parallel(2, 4), small_weights(CONFIG), inputs(CONFIG, TOKENS)
    slots = np.arange(TOKENS) * 5 + 8  # each half lies in its own share
    results = []
    for runner, shares in ((mla, 1), (ops, 2)):
        local = slots % (PAGES * PAGE_SIZE // shares)
        cache = runner.init_cache(CONFIG, PAGES, PAGE_SIZE, FP8, scale=0.05)
        front = runner.mla_preprocess(x, weights, cos, sin, cache, local)
        assert cache.arrays[0].is_deleted()
        rows = runner.mla_preprocess(
            x, weights, cos, sin, head_major=True, kv_dtype=FP8, kv_scale=0.1
        )
        cache = runner.write_cache(front.cache, x[:, :128], x[:, :32], local + 1)
        q = front.q_nope, front.q_rope
        attended = runner.paged_attention(*q, cache, *batch(1, shares), sm_scale=0.1)
        found = runner.read_cache(cache, local)
        results.append((*q, rows.q_nope, rows.latent, attended.out, attended.lse[:-2], *found))
    for got, want in zip(*results, strict=True):
        assert_close(got, want)


def test_prolog_matmul_and_reshape_and_cache():
    config = changed(SMALL_V4, num_attention_heads=4)
    ops, weights, (x, cos, sin) = parallel(2, 4), small_weights(config), inputs(config, 4)
    got, want = (runner.mla_prolog(x, weights, cos, sin) for runner in (ops, mla))
    jax.tree.map(assert_close, got, want)
    projection = mla.quantize(normal(64, 256), "fp8_block", bias=normal(64))
    assert_close(ops.quant_matmul(x, projection), mla.quant_matmul(x, projection))
    key, before = normal(4, 8, 16), normal(4, 2, 8, 16)
    got = ops.reshape_and_cache(key, None, jnp.array(before), None, [3, -1, 0, 2])
    assert_same_bytes(got, mla.reshape_and_cache(key, None, jnp.array(before), None, [3, -1, 4, 6]))


def test_project_out_sums_over_heads_and_adds_its_bias_once():
    arrays = random_arrays(jax.random.key(0), CONFIG, F32, False)
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], None, bias=normal(256))
    weights, latents = mla.make_weights(CONFIG, **arrays), normal(4, 8, 128, dtype=F32)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf * 0, leaf]), weights)
    want = reference.project_out(latents, weights)
    assert_close(parallel(2, 4).project_out(latents, stacked, 1), want)
    ops = parallel(2, 4, AxisType.Explicit)
    sharded = jax.device_put(latents, jax.NamedSharding(ops.mesh, P("data", "model")))
    assert_close(mla.project_out(sharded, ops.shard(weights)), want)


@pytest.mark.parametrize("dtype", [F32, FP8], ids=str)
def test_each_share_copies_its_own_pages(dtype):
    ops = parallel(2, 4, AxisType.Explicit)
    cache, before = used_cache(CONFIG, 6, dtype, page_size=4, num_layers=2)
    cache = ops.shard(cache)
    with pytest.raises(ValueError, match="targets holds 3, expected less than 3"):
        ops.copy_pages(cache, [0, 0], [1, 3])
    got = ops.copy_pages(cache, [0, 1, 2, 0], [1, 0, 1, -1])
    assert_same_bytes(got, reference.copy_pages(before, [0, 1, 5], [1, 0, 4]))


def test_a_cache_is_never_whole_on_one_device():
    ops = parallel(8, 1)
    compiled = jax.jit(lambda: ops.init_cache(CONFIG, 8000)).lower().compile().memory_analysis()
    assert compiled.temp_size_in_bytes + compiled.output_size_in_bytes < 1001 * 128 * 160 * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: mla.Parallel(ops.mesh, "tp"), "heads is 'tp', expected an axis .*'model': 4"),
        (lambda ops: mla.Parallel(ops.mesh, "data", "data"), "both have the axis 'data'"),
        (lambda ops: ops.shard(small_weights()), "weights have 3 heads, .* the 4 devices along"),
        (lambda ops: ops.init_cache(CONFIG, 7), "num_pages is 7, .* the 2 devices along 'data'"),
        (lambda ops: ops.shard(mla.init_cache(CONFIG, 3)), "cache has 3 pages"),
        (
            lambda ops: ops.shard(
                small_weights(changed(SMALL_V3, num_attention_heads=4), "fp8_block")
            ),
            "each of 4 devices 32 inputs of o_proj",
        ),
    ],
)
def test_what_does_not_divide(call, message):
    with pytest.raises(ValueError, match=message):
        call(parallel(2, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(47, 256)}, "x has 47 rows"),
        ({"page_table": batch(0)[0]}, r"page_table\[4, 0\] is 18, expected one of .* 16 pages"),
        ({"cu_q_lens": batch(0)[2][0]}, r"expected \[shares=2, sequences \+ 1=5\]"),
        ({"cu_q_lens": batch(0, 2)[2] + 1}, r"cu_q_lens\[0, 0\] is 1"),
        ({"x": normal(TOKENS, 8)}, "hidden_size=256"),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    ops = parallel(2, 4)
    cache = ops.init_cache(CONFIG, PAGES, PAGE_SIZE)
    arguments = dict(zip(("page_table", "kv_lens", "cu_q_lens"), batch(0, 2), strict=True))
    arguments |= dict(x=normal(TOKENS, 256), weights=small_weights(CONFIG), cache=cache)
    with pytest.raises(ValueError, match=message):
        ops.attention_layer(**arguments | change)
    assert not cache.arrays[0].is_deleted()
