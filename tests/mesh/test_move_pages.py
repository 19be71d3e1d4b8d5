"""Pages that cross shares, and go from one mesh to another."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from tests import reference
from tests.mesh.cases import parallel
from tests.ops.test_move_pages import filled, on_device
from tests.support import BF16, FP8, SMALL_V3, SMALL_V32, assert_same_bytes, on_host, random_bytes
from tests.v4 import v4_config


@pytest.mark.parametrize(
    ("axis_type", "as_list"), [(AxisType.Auto, list), (AxisType.Explicit, jnp.array)]
)
def test_pages_go_to_other_shares_of_another_mesh(axis_type, as_list):
    old, new = parallel(4, 1, axis_type), parallel(2, 3, axis_type)
    source = filled(SMALL_V32, 8, 4, FP8, layout="packed")
    before = filled(SMALL_V32, 6, 6, FP8, seed=1, layout="rows")
    pages, targets = [7, 0, -1, 3], [4, 0, 5, -1]
    part = old.export_pages(old.shard(on_device(source)), as_list(pages))
    assert_same_bytes(part, reference.export_pages(source, pages))
    want = mla.import_pages(on_device(before), on_host(part), targets)

    cache = new.shard(on_device(before))
    shardings = jax.tree.map(lambda array: array.sharding, cache)
    got = new.import_pages(cache, part, as_list(targets))
    assert_same_bytes(got, want)
    for array, sharding in zip(*map(jax.tree.leaves, (got, shardings)), strict=True):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
    # The plain functions count pages as the methods do.
    assert_same_bytes(mla.export_pages(got, [5, 1]), reference.export_pages(on_host(want), [5, 1]))
    assert_same_bytes(mla.import_pages(new.shard(on_device(before)), part, targets), want)
    assert_same_bytes(mla.import_pages(on_device(before), part, targets), want)


@pytest.mark.parametrize("ratio", [0, 4])
def test_a_v4_state_crosses_shares(ratio):
    ops, options = parallel(2, 2), dict(window_pages=4, window_page_size=32, num_layers=2)
    shapes = jax.eval_shape(lambda: mla.init_cache(v4_config(ratio), 4, 4, "fp8_ds_mla", **options))
    before = jax.tree.map(lambda like: random_bytes(like.shape, like.dtype), shapes)

    def move(cache, sources, targets):
        part = ops.export_pages(cache, sources, window_pages=targets)
        return ops.import_pages(cache, part, targets, window_pages=sources)

    got = jax.jit(move)(ops.shard(on_device(before)), jnp.array([0, 3]), jnp.array([2, 1]))
    want = reference.copy_pages(before, [0, 3], [2, 1])
    assert_same_bytes(got, reference.copy_pages(want, [2, 1], [0, 3], in_window=True))


def test_only_the_pages_travel():
    ops = parallel(4, 2)
    cache, pages = ops.init_cache(SMALL_V3, 4096, 4, BF16), jnp.arange(3)
    part = ops.export_pages(cache, pages)
    for call, arguments, expected in (
        (ops.export_pages, (cache, pages), [3 * 4 * 160]),
        (ops.import_pages, (cache, part, pages), []),
    ):
        text = jax.jit(call).lower(*arguments).compile().as_text()
        found = re.findall(r"= \w+\[([\d,]+)\]\S* (?:all-|collective-)[\w-]+\(", text)
        assert [np.prod(list(map(int, shape.split(",")))) for shape in found] == expected


def test_a_refused_part_leaves_the_cache():
    ops = parallel(2, 2)
    cache = ops.init_cache(SMALL_V3, 4, 4, FP8, scale=0.5)
    with pytest.raises(ValueError, match="the scale 0.25, expected the cache's 0.5"):
        ops.import_pages(cache, mla.init_cache(SMALL_V3, 1, 4, FP8, scale=0.25), [3])
    with pytest.raises(ValueError, match="pages holds 4, expected less than 4"):
        ops.import_pages(cache, ops.export_pages(cache, [0]), [4])
    assert not cache.arrays[0].is_deleted()
