"""Tilings that small models would not meet, forced, and the race detector itself."""

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.tpu.row_writer import RowWriter
from tests import reference
from tests.support import (
    INTERPRETED,
    SMALL_V3,
    assert_close,
    changed,
    inputs,
    normal,
    race_expected,
    small_weights,
)


@pytest.mark.parametrize(("down_stages", "quant"), [(3, "int8"), (2, "fp8_block")])
def test_several_chunks_with_a_short_last_one(down_stages, quant):
    config = changed(SMALL_V3, num_attention_heads=18, hidden_size=384)
    weights, (x, cos, sin) = small_weights(config, quant), inputs(config, 37)
    cache, slots = mla.init_cache(config, 1, layout="packed"), np.arange(37) + 1
    tiling = TpuTiling(
        block_m=8, tiles_per_chunk=3, block_k=128, down_stages=down_stages, fuses_write=True
    )
    arguments = x, weights, cos, sin, cache, slots
    with use_tilings({"mla_preprocess": tiling}):
        assert mla.explain(mla.mla_preprocess, *arguments, **INTERPRETED).stages[0].tiling == tiling
        got = mla.mla_preprocess(*arguments, return_q_latent=True, **INTERPRETED)
    want = reference.mla_preprocess(x, weights, cos, sin)
    for found, wanted in zip(
        (got.q_nope, got.q_rope, *mla.read_cache(got.cache, slots), got.q_latent), want, strict=True
    ):
        assert_close(found, wanted.astype(x.dtype), has_codes=True)


def test_the_interpreter_would_notice_a_missing_wait(retrace, monkeypatch, capsys):
    """The wait for the reads is put off until after the merge, so the semaphore still balances."""
    merge_and_write, wait = RowWriter.merge_and_write, RowWriter.wait

    def merge_early(writer, words):
        monkeypatch.setattr(RowWriter, "wait", lambda _: None)
        merge_and_write(writer, words)
        monkeypatch.setattr(RowWriter, "wait", wait)
        wait(writer)

    monkeypatch.setattr(RowWriter, "merge_and_write", merge_early)
    cache = mla.init_cache(SMALL_V3, 1, layout="packed")
    with race_expected(capsys):
        jax.block_until_ready(
            mla.write_cache(cache, normal(1, 128), normal(1, 32), [0], **INTERPRETED)
        )
