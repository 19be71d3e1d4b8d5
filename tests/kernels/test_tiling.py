"""Tilings that small models would not meet, forced, and the race detector itself."""

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import reference
from pallas_kernels.tpu import tiling
from pallas_kernels.tpu.row_writer import RowWriter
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


@pytest.fixture(autouse=True)
def retrace():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("keeps_down_weights", "quant"), [(True, "int8"), (False, "fp8_block")])
def test_several_chunks_with_a_short_last_one(monkeypatch, keeps_down_weights, quant):
    plans = []

    def bytes_needed(job, write, plan):
        plans.append(plan)
        return 0 if (plan.down_slots == plan.k_steps) == keeps_down_weights else 2**40

    monkeypatch.setattr(tiling, "_TOKEN_TILES", (8,))
    monkeypatch.setattr(tiling, "_CHUNKS", (24,))
    monkeypatch.setattr(tiling, "_WEIGHT_BLOCK_BYTES", 1)
    monkeypatch.setattr(tiling, "_fused_bytes", bytes_needed)
    config = changed(SMALL_V3, num_attention_heads=18, hidden_size=384)
    weights, (x, cos, sin), slots = (
        small_weights(config, quant),
        inputs(config, 37),
        np.arange(37) + 1,
    )
    cache = mla.init_cache(config, 1, layout="packed")
    got = mla.mla_preprocess(
        x, weights, cos, sin, cache, slots, return_q_latent=True, **INTERPRETED
    )
    assert (plans[-1].tiles, plans[-1].grid, plans[-1].k_steps) == (5, (2, 12), 3)
    want = reference.mla_preprocess(x, weights, cos, sin)
    for found, wanted in zip(
        (got.q_nope, got.q_rope, *mla.read_cache(got.cache, slots), got.q_latent), want, strict=True
    ):
        assert_close(found, wanted.astype(x.dtype), has_codes=True)


def test_the_interpreter_would_notice_a_missing_wait(monkeypatch, capsys):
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
