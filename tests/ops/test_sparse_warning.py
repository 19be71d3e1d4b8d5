"""A call that cannot select its keys runs dense, and warns if that may be wrong."""

import warnings

import pytest

import mla_jax as mla
from mla_jax.cache import batch
from tests.batches import queries
from tests.checkpoint.writing import config_fields, layer_tensors, plain, save
from tests.support import SMALL_V3, changed, normal, small_weights

SPARSE = changed(SMALL_V3, model_type="deepseek_v32")


def without_an_indexer(config, table):
    weights = changed(small_weights(config), indexer=None)
    arguments = normal(1, 256), weights, mla.init_cache(config, 1), table, [1], [0, 1]
    mla.explain(mla.attention_layer, *arguments)


def without_its_keys(config, table):
    cache = mla.wrap_cache(config, *mla.init_cache(config, 1).arrays, layout="rows")
    arguments = normal(1, 256), small_weights(config), cache, table, [1], [0, 1]
    mla.explain(mla.attention_layer, *arguments)


def attention(config, table):
    arguments = *queries(config, 1), mla.init_cache(config, 1), table, [1], [0, 1]
    mla.explain(mla.paged_attention, *arguments, sm_scale=1)


@pytest.mark.parametrize("call", [without_an_indexer, without_its_keys, attention])
@pytest.mark.parametrize(
    ("config", "pages", "count"),
    [(SPARSE, 17, 1), (SPARSE, 16, 0), (SMALL_V3, 17, 0)],
    ids=["past the limit", "at the limit", "dense"],
)
def test_a_table_past_index_topk_warns_once(call, config, pages, count):
    batch._warn_of_dense_attention.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(config, [[0] * pages])
        call(config, [[0] * pages])
    assert ["index_topk=2048" in str(warning.message) for warning in caught] == [True] * count


def test_the_limit_comes_from_the_preset_or_the_checkpoint(tmp_path):
    limits = [mla.preset(name).index_topk for name in ("deepseek-v3.2", "glm-5", "glm-4.7-flash")]
    assert limits == [2048, 2048, None]
    fields = config_fields(SPARSE) | {"index_topk": 512}
    folder = save(tmp_path, fields, layer_tensors(SPARSE, plain)[0])
    assert mla.load_layer(folder, 0).config.index_topk == 512
