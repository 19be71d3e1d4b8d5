"""V3.2's kernels through the real compiler, down to SASS for sm_90a. Nothing runs."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from benchmarks import sass
from benchmarks.__main__ import main
from benchmarks.kernels import attention_step
from mla_jax.ops.indexer.stages_alone import run_scores
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, names, two_layers
from tests.shapes import batch_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, F16, F32, FP8, INT8, SLOW, changed

V32, ROWS, CONTEXT = mla.preset("deepseek-v3.2"), "fp8_ds_mla", 131_072


def cache_of(dtype, config=V32, page_size=128, **options):
    """It has more bytes than 32 bits can count."""
    options["layout"] = "split" if dtype is INT8 else "rows"
    options["scale"] = 0.1 if dtype is FP8 or dtype is INT8 else None
    pages = 64 * CONTEXT // page_size
    return jax.eval_shape(lambda: mla.init_cache(config, pages, page_size, dtype, **options))


@pytest.mark.parametrize(
    ("rows", "keys", "k", "launches"),
    [
        pytest.param(64, CONTEXT, 2048, ["mla_top_k_join", "mla_top_k_split"], marks=SLOW),
        pytest.param(128, CONTEXT, 512, ["mla_top_k"], marks=SLOW),
        (3, 333, 1001, ["mla_top_k"]),
    ],
    ids=str,
)
def test_top_k(rows, keys, k, launches):
    op = functools.partial(mla.top_k, k=k, implementation="gpu")
    program = compile_(op, spec((rows, keys), F32))
    assert sorted(names(program)) == launches
    assert program.temporary_bytes <= 2 * rows * k * 4 + 1e3


@pytest.mark.parametrize(
    ("tokens", "sequences", "heads", "dtype", "page_size"),
    [
        (64, 64, 64, BF16, 128),
        (128, 1, 64, ROWS, 128),
        pytest.param(64, 64, 64, ROWS, 64, marks=SLOW),
        pytest.param(128, 1, 32, BF16, 16, marks=SLOW),
        pytest.param(128, 1, 32, ROWS, 24, marks=SLOW),
        pytest.param(13, 5, 24, ROWS, 8, marks=SLOW),
    ],
    ids=str,
)
def test_scores_copy_no_keys(tokens, sequences, heads, dtype, page_size):
    q = spec((tokens, heads, 128), BF16), spec((tokens, heads), F32)
    keys, batch = (
        cache_of(dtype, V32, page_size).indexer,
        batch_shapes(sequences, CONTEXT // page_size),
    )
    program = compile_(functools.partial(run_scores, implementation="gpu"), *q, keys, *batch)
    (kernel,) = program.kernels
    assert kernel.tensor_ops == ["HGMMA"] and program.temporary_bytes < 1e5
    # The tiling counts on this many blocks sharing an SM.
    assert kernel.registers <= (128 if tokens == sequences else 255)
    assert kernel.shared_bytes <= 227 * 1024 / (3 if tokens == sequences else 2)


def attend(q_nope, q_rope, cache, indices, *batch):
    options = dict(sm_scale=0.1, indices=indices, implementation="gpu")
    return mla.paged_attention(q_nope, q_rope, cache, *batch, **options)


def compile_selected(config, cache, tokens, sequences, dtype=BF16):
    q = [spec((tokens, config.num_attention_heads, width), dtype) for width in cache.widths]
    batch = batch_shapes(sequences, CONTEXT // cache.page_size)
    return compile_(attend, *q, cache, spec((tokens, 2048), jnp.int32), *batch)


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (128, ROWS),
        pytest.param(16, BF16, marks=SLOW),
        *(pytest.param(128, kind, marks=SLOW) for kind in (BF16, FP8, INT8)),
    ],
    ids=str,
)
def test_a_decode_gathers(heads, dtype):
    program = compile_selected(changed(V32, num_attention_heads=heads), cache_of(dtype), 64, 64)
    assert names(program) == {"mla_attention_gathered", "mla_merge_parts"}
    assert program.temporary_bytes <= 2 * 132 * min(heads, 64) * 513 * 4 + 2e6
    (kernel,) = (kernel for kernel in program.kernels if "attention" in kernel.name)
    assert ("LDGSTS" in kernel.sass) == (dtype is BF16)
    if heads == 128:  # Fetching the rows does not set the pace.
        assert attention_step(kernel.name, sass.product_loops(kernel.sass))[1] >= 0.72


@SLOW
@pytest.mark.parametrize(
    ("changes", "dtype", "page_size"),
    [
        ({}, ROWS, 64),
        ({"num_attention_heads": 16}, ROWS, 24),
        ({"num_attention_heads": 20, "kv_lora_rank": 256, "qk_rope_head_dim": 32}, F16, 16),
        ({"num_attention_heads": 5, "kv_lora_rank": 128, "qk_rope_head_dim": 32}, ROWS, 1),
        ({"num_attention_heads": 64, "qk_rope_head_dim": 0}, FP8, 128),
    ],
    ids=str,
)
def test_a_prefill_has_both_ways(changes, dtype, page_size):
    config = changed(V32, **changes)
    cache = cache_of(dtype, config, page_size)
    program = compile_selected(config, cache, 128, 1, F16 if dtype is F16 else BF16)
    assert names(program) >= {"mla_attention_gathered", "mla_attention_masked"}
    assert program.temporary_bytes < 60e6


def test_a_narrow_mask_loads_its_words_aligned():
    """A register holds two rows, whose words are not side by side. `compile_` checks the loads."""
    config = changed(V32, num_attention_heads=16, kv_lora_rank=64)
    program = compile_selected(config, cache_of(BF16, config), 6, 1)
    assert any("masked_h16_t2" in kernel.name for kernel in program.kernels)


def out_and_cache(*arguments):
    """The selection is then a temporary too."""
    result = mla.attention_layer(*arguments)
    return result.out, result.cache


@pytest.mark.parametrize("dtype", [BF16, pytest.param(ROWS, marks=SLOW)], ids=str)
def test_a_chunk_against_128k_keys_takes_at_most_256_mb(dtype):
    cache, weights = cache_of(dtype), weight_shapes(V32, "fp8_block")
    arguments = spec((2048, 7168), BF16), weights, cache, *batch_shapes(1, CONTEXT // 128)
    program = compile_(out_and_cache, *arguments, donate=(2,))
    assert names(program) >= {"mla_attention_masked", "mla_index_scores", "mla_top_k"}
    assert program.aliased_bytes >= nbytes(cache)
    assert program.temporary_bytes <= 256e6


@SLOW
def test_a_scan_over_a_decode_copies_no_cache():
    weights = stacked_shapes(weight_shapes(V32, "fp8"), 2)
    cache, batch = cache_of(ROWS, num_layers=2), batch_shapes(64, CONTEXT // 128)
    program = compile_(two_layers, spec((64, 7168), BF16), weights, cache, *batch, donate=(2,))
    assert program.aliased_bytes >= nbytes(cache) and program.temporary_bytes < 100e6


def test_the_selection_is_reported(capsys):
    options = "--ops indexer --tokens 2 --context 4096 --cache fp8_ds_mla"
    assert main(["kernels", *options.split()]) == 0
    printed = capsys.readouterr().out
    assert "256 tensor cycles" in printed and re.search(r"five passes: [1-9]\d+ cycles", printed)
