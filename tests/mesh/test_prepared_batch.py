"""`prepare_batch` on a mesh."""

import pytest
from jax.sharding import AxisType

import mla_jax as mla
from tests.mesh import cases, test_sparse, test_v4
from tests.mesh.cases import PAGE_SIZE, PAGES, TOKENS, parallel
from tests.support import SLOW, assert_same_bytes, normal, sampled, small_weights


def assert_prepared_is_the_same(ops, config, x, tables, cache_options, **window):
    weights = small_weights(config, None)

    def layer(*tables, **options):
        return ops.attention_layer(x, weights, cache(), *tables, **options)

    def cache():
        return ops.init_cache(config, PAGES, PAGE_SIZE, **cache_options)

    batch = ops.prepare_batch(x, weights, cache(), *tables, **window)
    assert_same_bytes(layer(batch=batch), layer(*tables, **window))


@sampled(1, config=[cases.CONFIG, test_sparse.FULL], axis_type=[AxisType.Explicit, AxisType.Auto])
def test_each_share_prepares_its_own(config, axis_type):
    ops, tables = parallel(2, 2, axis_type), cases.batch(1, shares=2)
    assert_prepared_is_the_same(ops, config, normal(TOKENS, 256), tables, {})


@SLOW
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_each_share_of_v4_prepares_its_own(ratio):
    (tables, window_table), config = test_v4.batch(0, shares=2), test_v4.config_of(ratio)
    x, options = normal(280, 256), {"window_pages": test_v4.WINDOW_PAGES}
    assert_prepared_is_the_same(
        parallel(2, 2), config, x, tables, options, window_table=window_table
    )


def test_a_batch_for_other_shares_is_refused():
    ops, x, weights = parallel(2, 2), normal(TOKENS, 256), small_weights(cases.CONFIG, None)
    whole = mla.init_cache(cases.CONFIG, PAGES, PAGE_SIZE)
    batch = mla.prepare_batch(x, weights, whole, *cases.batch(0))
    with pytest.raises(ValueError, match="batch was prepared for 1 shares of the data, expected 2"):
        ops.attention_layer(x, weights, ops.init_cache(cases.CONFIG, PAGES, PAGE_SIZE), batch=batch)
