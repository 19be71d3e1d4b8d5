"""Tilings that small models would not meet, forced, and the race detector itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from pallas_kernels.common.device import interpreter
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.quant_matmul.entry import quant_matmul
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling as MatmulTiling
from pallas_kernels.tpu.row_writer import RowWriter
from tests import reference
from tests.batches import assert_attends, filled, queries
from tests.ops.test_candidates import call_of
from tests.support import (
    BF16,
    FP8,
    INTERPRETED,
    SMALL_V3,
    assert_close,
    changed,
    inputs,
    normal,
    race_expected,
    small_weights,
    stages_of,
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
        (got.q_nope, got.q_rope, *mla.read_cache(got.cache, slots), got.q_latent),
        (want.q_nope, want.q_rope, want.latent, want.k_rope, want.q_latent),
        strict=True,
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


def test_a_tiling_that_cannot_run_is_refused():
    op, arguments = call_of("quant_matmul")
    tiling = changed(stages_of(op, *arguments(), **INTERPRETED)["quant_matmul"].tiling, block_n=192)
    with (
        use_tilings({"quant_matmul": tiling}),
        pytest.raises(ValueError, match="block_n, 192, is not a multiple of 128"),
    ):
        op(*arguments(), **INTERPRETED)


def test_a_window_moves_over_a_long_page_table():
    """The rows are so long that each sequence's pages lie in another window."""
    cache, (table, *lengths) = filled(
        SMALL_V3, [(1, 300), (0, 5), (11, 140), (1, 9)], layout="packed"
    )
    q, batch = queries(SMALL_V3, 13), (np.pad(table, [(0, 0), (0, 1500)]), *lengths)
    tiling = stages_of(mla.paged_attention, *q, cache, *batch, sm_scale=1, **INTERPRETED)[
        "paged_attention"
    ].tiling
    with use_tilings({"paged_attention": changed(tiling, table_window=2048)}):
        assert_attends(q, cache, batch, INTERPRETED)


@pytest.mark.parametrize("group", [1, 2])
def test_a_long_page_table_is_taken_in_groups_of_sequences(group):
    """Groups share a tile of tokens, one is idle, the last repeats a sequence, and rows remain."""
    sequences = [(1, 300), (11, 140), (0, 5), (0, 0), (2, 9)]
    cache, batch = filled(SMALL_V3, sequences, layout="packed")
    q = queries(SMALL_V3, 16)
    (stage,) = mla.explain(mla.paged_attention, *q, cache, *batch, sm_scale=1, **INTERPRETED).stages
    with use_tilings({"paged_attention": changed(stage.tiling, group_sequences=group)}):
        assert_attends(q, cache, batch, INTERPRETED)


@pytest.mark.parametrize(("dtype", "page_size"), [(BF16, 1), (FP8, 2)], ids=str)
def test_pages_too_small_to_be_tiles_are_read_by_row(dtype, page_size):
    sequences = [(1, 20 * page_size), (3, 10 * page_size)]
    cache, batch = filled(SMALL_V3, sequences, dtype, page_size, layout="packed")
    assert_attends(queries(SMALL_V3, 4), cache, batch, INTERPRETED)


def test_a_kernel_s_entry_checks_its_operands():
    projection, tiling = mla.quantize(normal(128, 64), "int8"), MatmulTiling(8, 128, 1)
    for x, message in (jnp.ones((8, 32)), "assert_shape"), (jnp.ones((8, 64), int), "assert_type"):
        with pytest.raises(AssertionError, match=message):
            quant_matmul(MatmulOperands(x, projection, None), tiling, interpreter("tpu"))
