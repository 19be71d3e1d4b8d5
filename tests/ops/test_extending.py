"""What needs no kernel code of its own runs on every backend."""

import numpy as np

import mla_jax as mla
from mla_jax.cache.row_formats import ROW_FORMATS, Field, RowFormat
from mla_jax.quant.schemes import SCHEMES, QuantScheme
from tests import reference
from tests.batches import assert_attends, describe, queries
from tests.support import (
    BF16,
    FP8,
    INT8,
    SMALL_V3,
    assert_matches_reference,
    assert_same_bytes,
    inputs,
    normal,
    small_weights,
)
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.test_by_tensors import group, groups, written


def test_a_kind_of_quantisation_is_one_record(monkeypatch, backend):
    monkeypatch.setitem(SCHEMES, "int8_weights_only", QuantScheme(codes=INT8))
    weights = small_weights(quant="int8_weights_only")
    assert (weights.down.kv_down.weight.dtype, weights.down.kv_down.quantizer) == (INT8, None)
    x, cos, sin = inputs(SMALL_V3, 3)
    assert_matches_reference(x, weights, cos, sin, backend)


def test_a_row_format_is_one_record(monkeypatch, backend):
    monkeypatch.setitem(
        ROW_FORMATS, "fp8_latent", RowFormat(Field(FP8, is_scaled=True), Field(BF16))
    )
    pages, batch = describe([(2, 9)], 128)
    cache = mla.init_cache(SMALL_V3, pages, dtype="fp8_latent", scale=2**-5)
    assert [array.dtype for array in cache.arrays] == [FP8, BF16]
    rows, slots = (normal(9, 128), normal(9, 32)), batch[0][0, 0] * 128 + np.arange(9)
    want = reference.write_cache(cache, *rows, slots)
    cache = mla.write_cache(cache, *rows, slots, **backend)
    assert_same_bytes(cache, want)
    assert_same_bytes(mla.read_cache(cache, slots)[1].astype(BF16), rows[1])
    assert_attends(queries(SMALL_V3, 2), cache, batch, backend)


def test_weights_alone_run_on_every_backend(tmp_path, backend):
    written(tmp_path, writing.channel_fp8, groups(group("Linear")), SMALL_V3)
    x, cos, sin = inputs(SMALL_V3, 5)
    assert_matches_reference(x, mla.load_layer(tmp_path, 0), cos, sin, backend)
