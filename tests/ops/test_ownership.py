"""Who owns a cache's buffers, on one device and on a mesh."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.tools.workers import Worker
from tests.mesh.cases import CONFIG, parallel
from tests.support import BF16, F32, FP8, SMALL_V3, changed, normal, small_weights
from tests.v4 import v4_config

ROWS = np.ones((2, 128), F32), np.ones((2, 32), F32)
KEY = normal(2, 2, 8, dtype=F32)
MESHES = pytest.mark.parametrize("shape", [(2, 1), (1, 2)], ids=["data", "heads"])
ANYWHERE = pytest.mark.parametrize("shape", [None, (2, 1), (1, 2)], ids=["alone", "data", "heads"])


def ops_on(shape):
    return mla if shape is None else parallel(*shape)


def scaled_cache(ops=mla, scale=0.5):
    return ops.init_cache(SMALL_V3, 2, 4, FP8, scale=scale)


def assert_takes_a_write(ops, cache):
    latent, _ = ops.read_cache(ops.write_cache(cache, *ROWS, [0, 1]), [0, 1])
    np.testing.assert_array_equal(np.asarray(latent, F32), ROWS[0])


def is_alive(tree):
    return not any(leaf.is_deleted() for leaf in jax.tree.leaves(tree))


@MESHES
def test_a_cache_that_parallel_had_to_move_is_stale(shape):
    ops, old = parallel(*shape), scaled_cache()
    assert_takes_a_write(ops, old)
    for runner in ops, mla:
        with pytest.raises(ValueError, match="cache was already donated"):
            runner.write_cache(old, *ROWS, [1, 1])
    with pytest.raises(ValueError, match="value was already donated"):
        ops.shard(old)


def test_a_cache_that_jit_had_to_move_is_stale():
    ops, old = parallel(2, 1), scaled_cache()
    rows = jax.device_put(ROWS, jax.NamedSharding(ops.mesh, jax.P("data")))
    mla.write_cache(old, *rows, [0, 1])
    assert old.arrays[0].is_deleted()


def test_every_part_of_a_moved_cache_is_stale():
    ops, old = parallel(2, 1), mla.init_cache(v4_config(4), 2, 4, window_pages=2)
    assert is_alive(ops.copy_pages(old, [0, 0], [0, 0]))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old))


@ANYWHERE
def test_a_call_that_does_not_run_leaves_the_cache(shape):
    ops, cache = ops_on(shape), scaled_cache()
    with pytest.raises(ValueError, match="latent has shape"):
        ops.write_cache(cache, ROWS[1], ROWS[1], [0, 1])
    with pytest.raises(ValueError, match='implementation="tpu" cannot run'):
        ops.write_cache(cache, *ROWS, [0, 1], implementation="tpu")
    mla.explain(ops.write_cache, cache, *ROWS, [0, 1])
    jax.eval_shape(lambda: ops.write_cache(cache, *ROWS, [0, 1]))
    assert_takes_a_write(ops, cache)


@ANYWHERE
def test_caches_may_share_a_scale(shape):
    ops = ops_on(shape)
    first = scaled_cache(ops)
    second = dataclasses.replace(scaled_cache(ops), scale=first.scale)
    for cache in first, second:
        assert_takes_a_write(ops, cache)
    assert first.scale == 0.5


@MESHES
@pytest.mark.parametrize("way", ["shard", "init_cache"])
def test_caches_of_one_origin_can_each_be_donated_to_a_callers_jit(shape, way):
    ops, origin = parallel(*shape), scaled_cache()
    caches = [
        ops.shard(origin) if way == "shard" else scaled_cache(ops, origin.scale) for _ in "ab"
    ]
    write = jax.jit(lambda cache: ops.write_cache(cache, *ROWS, [2, 3]), donate_argnums=0)
    for cache in caches:
        assert_takes_a_write(ops, write(cache))
    assert not np.asarray(origin.arrays[0], F32).any()
    assert_takes_a_write(mla, origin)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_cache_that_is_on_the_mesh_is_not_copied(axis_type):
    ops = parallel(2, 2, axis_type)
    cache = scaled_cache(ops)
    assert ops.shard(cache).arrays[0] is cache.arrays[0]


@ANYWHERE
def test_one_array_as_two_caches_is_refused(shape):
    both = jnp.zeros((2, 4, 2, 8))
    with pytest.raises(ValueError, match="key_cache and value_cache are one array"):
        ops_on(shape).reshape_and_cache(KEY, KEY, both, both, [0, 1])
    assert is_alive(both)


@ANYWHERE
def test_one_array_as_two_parts_of_a_cache_is_refused(shape):
    ops = ops_on(shape)
    cache = ops.init_cache(v4_config(128), 2, window_pages=2)
    cache = dataclasses.replace(cache, arrays=cache.window_rows.arrays)
    with pytest.raises(
        ValueError, match=r"cache.arrays\[0\] and cache.window_rows.arrays\[0\] are one"
    ):
        ops.copy_pages(cache, [0, 0], [0, 0])
    assert is_alive(cache)


@ANYWHERE
@pytest.mark.parametrize("zeros", [jnp.zeros, np.zeros], ids=["device", "host"])
def test_two_caches_over_one_buffer_each_get_their_own_rows(shape, zeros):
    ops, origin = ops_on(shape), zeros((2, 4, 2, 8), F32)
    where = None if shape is None else jax.NamedSharding(ops.mesh, jax.P("data", None, "model"))
    caches = jax.device_put(origin, where), jax.device_put(origin, where, may_alias=True)
    if caches[0] is caches[1]:
        caches = caches[0], caches[0].addressable_data(0)
    keys, values = ops.reshape_and_cache(KEY, -KEY, *caches, [3, -1], layout="nd")
    np.testing.assert_array_equal(np.asarray(keys)[0, 3], KEY[0])
    np.testing.assert_array_equal(values, -np.asarray(keys))
    assert all(cache.is_deleted() for cache in caches)


def in_memory(kind, tree):
    return jax.tree.map(lambda a: jax.device_put(a, a.sharding.with_memory_kind(kind)), tree)


@pytest.mark.parametrize("dtype", [F32, BF16, FP8], ids=str)
def test_a_cache_in_host_memory_is_read_but_not_written(backend, dtype):
    cache = mla.init_cache(SMALL_V3, 1, dtype=dtype, scale=0.5 if dtype == FP8 else None)
    cache = in_memory("pinned_host", mla.write_cache(cache, *ROWS, [0, 1]))

    def write(cache):
        return mla.write_cache(cache, *ROWS, [2, 3], **backend)

    for call in write, jax.jit(write, donate_argnums=0):
        with pytest.raises(ValueError, match=r"cache.arrays\[0\] is in host memory"):
            call(cache)
    assert (np.asarray(mla.read_cache(cache, [0, 1])[0], F32) == 1).all()


@ANYWHERE
@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_either_kind_of_host_memory_is_refused_on_a_mesh_too(shape, kind):
    cache = in_memory(kind, scaled_cache())
    with pytest.raises(ValueError, match="is in host memory"):
        ops_on(shape).write_cache(cache, *ROWS, [0, 1])
    assert is_alive(cache)


def test_weights_in_host_memory_are_brought_to_the_device():
    weights, x = small_weights(CONFIG), normal(2, 256)
    got = mla.mla_preprocess(x, in_memory("pinned_host", weights), None, None)
    np.testing.assert_array_equal(got.q_nope, mla.mla_preprocess(x, weights, None, None).q_nope)


def write_copies_behind_a_slow_program():
    config, x = changed(SMALL_V3, kv_lora_rank=32), jnp.eye(1024)
    cache = mla.init_cache(config, 2, dtype=FP8, layout="split", scale=1.0)
    late_row = jax.jit(lambda x: (x @ x @ x)[:1, :32])
    for slot in range(4):
        row = late_row(x)
        cache = jax.tree.map(jnp.copy, mla.write_cache(cache, row, row, [slot]))
    return float(mla.read_cache(cache, range(4))[0].sum())


def test_the_search_for_aliases_lets_an_earlier_write_s_callback_run():
    """Two arrays of one shape are compared by address. A deadlock would stop pytest's timer too."""
    worker = Worker(hides_devices=True)
    total = worker.run(write_copies_behind_a_slow_program, timeout=60)
    worker.stop()
    assert total == 4
