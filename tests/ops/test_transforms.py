"""The ops inside callers' own programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
    used_cache,
)


@SLOW_ON_GPU
def test_new_slots_positions_and_scales_do_not_recompile(backend, compiles):
    weights, x = small_weights(quant="int8_static"), normal(2, 256)
    counts = []
    for step in range(1, 4):
        weights = jax.tree.map(lambda leaf: leaf * 2 if leaf.size == 1 else leaf, weights)
        cache = mla.init_cache(SMALL_V3, 3, dtype=FP8, layout="packed", scale=0.1 * step)
        cos, sin = mla.rope_tables(SMALL_V3, [step, 100 * step])
        cache = mla.mla_preprocess(x, weights, cos, sin, cache, [step, -1], **backend).cache
        cache = mla.write_cache(cache, x[:, :128], x[:, :32], np.array([7, step]), **backend)
        mla.read_cache(cache, [step, 0])
        mla.mla_preprocess(x, weights, cos, sin, kv_dtype=FP8, kv_scale=step, implementation="xla")
        counts.append(len(compiles))
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("dtype", [BF16, F16, F32, FP8, INT8], ids=str)
def test_the_cache_stays_in_its_buffer_on_cpu(dtype):
    cache = mla.init_cache(SMALL_V3, 256, dtype=dtype, scale=0.1 if dtype.itemsize == 1 else None)
    arguments = normal(4, 128), normal(4, 32), jnp.arange(4)
    memory = (
        jax.jit(mla.write_cache, donate_argnums=0)
        .lower(cache, *arguments)
        .compile()
        .memory_analysis()
    )
    assert memory.alias_size_in_bytes >= sum(array.nbytes for array in cache.arrays)
    assert memory.temp_size_in_bytes < 2**16
    addresses = [array.unsafe_buffer_pointer() for array in cache.arrays]
    written = mla.write_cache(cache, *arguments)
    assert [array.unsafe_buffer_pointer() for array in written.arrays] == addresses


def test_donating_a_cache_spares_a_shared_scale():
    scale = jnp.float32(0.5)
    first, second = (mla.init_cache(SMALL_V3, 1, dtype=FP8, scale=scale) for _ in range(2))
    mla.write_cache(first, normal(1, 128), normal(1, 32), [0])
    assert scale == second.scale == 0.5


@SLOW_ON_GPU
def test_a_scan_over_stacked_layers(backend):
    layers, scales, slots = (
        [small_weights(seed=seed) for seed in range(3)],
        [0.1, 0.2, 0.05],
        [4, 384, -1, 383],
    )
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    x, cos, sin = inputs(SMALL_V3, 4)
    cache = mla.init_cache(SMALL_V3, 3, dtype=FP8, layout="packed", scale=scales, num_layers=3)

    def step(cache, layer):
        out = mla.mla_preprocess(
            x, stacked, cos, sin, cache, jnp.array(slots), layer=layer, **backend
        )
        return out.cache, out.q_nope

    # Layers that do not exist write nothing, and slot 384 must not spill into the next layer.
    cache, q = jax.lax.scan(step, cache, jnp.array([0, 1, 2, 3, -1]))
    for layer, (weights, scale) in enumerate(zip(layers, scales, strict=True)):
        want = reference.mla_preprocess(x, weights, cos, sin)
        empty = mla.init_cache(SMALL_V3, 3, dtype=FP8, layout="packed", scale=scale)
        rows = reference.read_cache(
            reference.write_cache(empty, want.latent, want.k_rope, slots), range(384)
        )
        assert_close(q[layer], want.q_nope, has_codes=True)
        assert_close(mla.read_cache(cache, range(384), layer=layer)[0], rows[0], has_codes=True)


@pytest.mark.parametrize("layout", ["split", "nz"])
def test_a_write_to_one_stacked_layer(backend, layout):
    cache, want = used_cache(SMALL_V3, layout=layout, num_layers=2)
    row, slots = (normal(3, 128), normal(3, 32)), [0, 383, 130]
    got = mla.write_cache(cache, *row, slots, layer=1, **backend)
    second = reference.write_cache(jax.tree.map(lambda array: array[1], want), *row, slots)
    assert_same_bytes(got, jax.tree.map(lambda all_, one: np.stack([all_[0], one]), want, second))


@pytest.mark.parametrize("dtype", [F32, FP8], ids=str)
def test_inside_a_shard_map_slots_are_local(backend, dtype):
    if jax.device_count() < 2:
        pytest.skip("with --device, this needs two of them")
    mesh, P = jax.make_mesh((2,), ("data",)), jax.P
    cache, before = used_cache(SMALL_V3, 4, dtype, layout="packed")
    row, slots = (normal(4, 128), normal(4, 32)), np.array([1, 256, 1, 255], np.int32)
    specs = jax.tree.map(lambda leaf: P("data") if leaf.ndim else P(), (cache, *row, slots))
    write = jax.shard_map(
        lambda *arguments: mla.write_cache(*arguments, **backend),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs[0],
        check_vma=not backend["interpret"],
    )
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    got = jax.jit(write, donate_argnums=0)(*jax.device_put((cache, *row, slots), shardings))
    assert_same_bytes(got, reference.write_cache(before, *row, [1, -1, 257, 511]))


@pytest.mark.parametrize(
    "axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_sharded_operands_run_on_xla_and_keep_their_sharding(axis_type, compiles):
    config = changed(SMALL_V3, num_attention_heads=4)
    mesh = jax.make_mesh((2,), ("data",), axis_types=(axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    weights, (x, cos, sin), slots = (
        small_weights(config),
        inputs(config, 4),
        np.array([1, 300, 2, 511]),
    )
    want = mla.mla_preprocess(x, weights, cos, sin, mla.init_cache(config, 4), slots)
    x, cache = jax.device_put((x, mla.init_cache(config, 4)), sharding)
    assert "shard_map" in mla.explain(mla.mla_preprocess, x, weights, cos, sin, cache, slots).reason
    got = mla.mla_preprocess(x, weights, cos, sin, cache, slots)
    count = len(compiles)
    got = mla.mla_preprocess(x, weights, cos, sin, got.cache, slots)
    assert len(compiles) == count
    assert got.cache.arrays[0].sharding.is_equivalent_to(sharding, 3)
    assert_close(got.q_nope, want.q_nope)
    assert_same_bytes(mla.read_cache(got.cache, slots), mla.read_cache(want.cache, slots))


@pytest.mark.parametrize("config", [SMALL_V3, SMALL_V4], ids=["preprocess", "prolog"])
def test_x64_and_strict_promotion_change_nothing(config):
    op = mla.mla_prolog if config is SMALL_V4 else mla.mla_preprocess
    weights, (x, cos, sin) = small_weights(config, input_norm=True), inputs(config, 3)
    want = on_host(op(x, weights, cos, sin, mla.init_cache(config, 1), [5, -1, 6]))
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        slots = jnp.array([5, 2**32 + 1, 6], jnp.int64)
        assert_same_bytes(op(x, weights, cos, sin, mla.init_cache(config, 1), slots), want)


def layer_step(backend):
    def step(x):
        cache = mla.init_cache(SMALL_V3, 1, layout="packed")
        return mla.attention_layer(x, small_weights(), cache, [[0]], [2], [0, 2], **backend).out

    return step


def test_the_layer_in_x64_with_strict_promotion_and_by_shape(backend):
    step, x = layer_step(backend), normal(2, 256)
    want = step(x)
    assert jax.eval_shape(step, x).shape == want.shape
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        assert_same_bytes(step(x), want)


def test_grad_and_vmap_say_why_they_cannot_work(backend):
    small_weights()  # made outside the traces
    step, x = layer_step(backend), normal(2, 256)
    with pytest.raises(TypeError, match="for inference, and jax.grad"):
        jax.grad(lambda x: step(x).sum())(jnp.array(x))
    with pytest.raises(TypeError, match="jax.vmap cannot map"):
        jax.vmap(step)(x[None])


def test_vmap_on_xla_without_a_cache():
    weights, x = small_weights(), normal(2, 3, 256)
    mapped = jax.vmap(lambda x: mla.mla_preprocess(x, weights, None, None).q_nope)(x)
    flat = mla.mla_preprocess(x.reshape(6, 256), weights, None, None).q_nope
    assert_close(mapped.reshape(flat.shape), flat)
