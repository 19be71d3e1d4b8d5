"""Ops in a caller's own `jit` or `shard_map`, over sharded arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.runtime.partitioning import with_all_axes_manual
from tests.mesh.cases import parallel
from tests.support import BF16, FP8, SMALL_V3, assert_same_bytes, normal


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_jit_with_in_shardings_writes_each_share_of_a_cache(dtype):
    by_page = NamedSharding(parallel(2, 1).mesh, P("data"))
    rows = normal(4, 128), normal(4, 32), np.array([7, 1, 2, 4])
    empty = mla.init_cache(SMALL_V3, 2, 4, dtype, scale=0.05 if dtype == FP8 else None)

    def write(array, *rows):
        cache = mla.wrap_cache(SMALL_V3, array, layout="rows", scale=empty.scale)
        return mla.write_cache(cache, *rows).arrays

    arguments = np.array(empty.arrays[0]), *rows
    sharded = jax.jit(write, in_shardings=by_page)
    assert "callback" not in sharded.lower(*arguments).as_text()
    assert_same_bytes(sharded(*arguments), write(*arguments))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_such_a_shard_map_gives_the_right_rows_on_a_cpu(axis_type):
    mesh, rows = parallel(1, 2, axis_type).mesh, (normal(2, 128), normal(2, 32), jnp.array([3, 1]))
    empty = functools.partial(mla.init_cache, SMALL_V3, 1, dtype=FP8, scale=0.05, layout="packed")
    write = jax.shard_map(
        lambda *arguments: with_all_axes_manual(lambda own: mla.write_cache(*own), arguments),
        mesh=mesh,
        in_specs=P(),
        out_specs=P(),
        axis_names={"model"},
    )
    arguments = jax.device_put((empty(), *rows), NamedSharding(mesh, P()))
    assert_same_bytes(jax.jit(write)(*arguments), mla.write_cache(empty(), *rows))


@pytest.mark.parametrize("shares", [1, 2])
def test_padded_rows_that_are_split_over_an_explicit_axis(shares):
    by_token = NamedSharding(parallel(shares, 1, AxisType.Explicit).mesh, P("data"))
    rows = normal(2, 128), normal(2, 32), jnp.array([3, 1])
    got, want = (
        mla.write_cache(mla.init_cache(SMALL_V3, 1, layout="packed"), *own)
        for own in (jax.device_put(rows, by_token), rows)
    )
    assert_same_bytes(got, want)
