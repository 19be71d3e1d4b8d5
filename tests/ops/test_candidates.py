"""Every candidate tiling gives the same result, and a tiling that cannot run is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.runtime.stages import use_tilings
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels
from pallas_kernels.common.device import interpreter
from pallas_kernels.quant_matmul.entry import quant_matmul
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling
from tests.batches import assert_attends, filled, queries
from tests.shapes import MODELS, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    FP8,
    INTERPRETED,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    changed,
    inputs,
    normal,
    small_weights,
    stages_of,
    targeting,
)
from tests.v4 import state_before, v4_config


def call_of(stage):
    """An op that has the stage, and a function that gives it arguments."""
    if stage == "quant_matmul":
        return mla.quant_matmul, lambda: (normal(16, 512), mla.quantize(normal(256, 512), "int8"))
    if stage == "project_values":
        return mla.project_out, lambda: (normal(16, 3, 128), small_weights())
    if stage == "paged_attention":
        cache, batch = filled(SMALL_V3, [(1, 300), (11, 140)], layout="packed")
        return functools.partial(mla.paged_attention, sm_scale=0.2), lambda: (
            *queries(SMALL_V3, 12),
            cache,
            *batch,
        )
    if stage in ("window_attention", "grouped_matmul", "pool_groups"):
        config = v4_config(4 if stage == "pool_groups" else 0, o_lora_rank=256)
        state = functools.partial(state_before, config, [(1, 300), (11, 140)], layout="packed")
        (_, batch, table), x, weights = state(), normal(12, 256), small_weights(config, None)
        return functools.partial(mla.attention_layer, window_table=table), lambda: (
            x,
            weights,
            jax.tree.map(jnp.nan_to_num, state()[0]),
            *batch,
        )
    if stage == "top_k":
        return functools.partial(mla.top_k, k=70), lambda: (normal(9, 700),)
    if stage == "index_scores":
        cache, batch = filled(SMALL_V32, [(1, 300), (11, 140)], layout="packed")
        q = normal(12, 16, 128), normal(12, 16).astype(np.float32)
        return functools.partial(run_scores, k=20), lambda: (*q, cache.indexer, *batch)
    config = changed(SMALL_V4 if stage == "mla_prolog" else SMALL_V3, num_attention_heads=1)
    empty = functools.partial(mla.init_cache, config, 1, layout="packed")
    if stage == "write_rows":
        return mla.write_cache, lambda: (empty(), normal(16, 128), normal(16, 32), np.arange(16))
    x, cos, sin = inputs(config, 16)
    return getattr(mla, stage), lambda: (x, small_weights(config), cos, sin, empty(), np.arange(16))


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param("quant_matmul", marks=pytest.mark.slow_on_gpu),
        "write_rows",
        *(
            pytest.param(stage, marks=pytest.mark.slow)
            for stage in ("project_values", "paged_attention", "mla_preprocess", "mla_prolog")
        ),
        *(pytest.param(stage, marks=pytest.mark.slow) for stage in ("top_k", "index_scores")),
        *(
            pytest.param(stage, marks=pytest.mark.slow)
            for stage in ("window_attention", "grouped_matmul", "pool_groups")
        ),
    ],
)
def test_the_candidates_agree(backend, stage):
    op, arguments = call_of(stage)
    choice = stages_of(
        getattr(op, "func", op), *arguments(), **getattr(op, "keywords", {}), **backend
    )[stage]
    assert choice.candidates[:1] == (() if choice.tiling is None else (choice.tiling,))
    want = op(*arguments(), implementation="xla")
    for tiling in choice.candidates:
        with use_tilings({stage: tiling}):
            got = op(*arguments(), **backend)
        jax.tree.map(lambda a, b: assert_agree(a, b, tiling), got, want)  # noqa: B023


def assert_agree(got, want, tiling):
    got, want = (np.asarray(array).astype(np.float64) for array in (got, want))
    assert np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want), tiling


@pytest.mark.tpu_compiler
@pytest.mark.slow
@pytest.mark.parametrize("tokens", [32, 1024])
@pytest.mark.parametrize(
    "stage", ["mla_preprocess", "paged_attention", "project_values", "quant_matmul"]
)
def test_the_candidates_compile_for_a_tpu(stage, tokens):
    config = MODELS["v3-16-heads"]
    arguments = (
        spec((tokens, 7168), BF16),
        weight_shapes(config, "int8"),
        cache_shapes(config),
        *batch_shapes(32, 32),
    )
    with targeting("TPU v6 lite"):
        candidates = stages_of(mla.attention_layer, *arguments)[stage].candidates
    assert len(candidates) > 1
    for tiling in candidates:
        with use_tilings({stage: tiling}):
            layer = functools.partial(mla.attention_layer, implementation="tpu")
            assert len(kernels(compile_for("v6e", layer, *arguments, donate=(2,)))) >= 4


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
@pytest.mark.long
def test_pages_too_small_to_be_tiles_are_read_by_row(dtype, page_size):
    sequences = [(1, 20 * page_size), (3, 10 * page_size)]
    cache, batch = filled(SMALL_V3, sequences, dtype, page_size, layout="packed")
    assert_attends(queries(SMALL_V3, 4), cache, batch, INTERPRETED)


def test_a_kernel_s_entry_checks_its_operands():
    projection, tiling = mla.quantize(normal(128, 64), "int8"), TpuTiling(8, 128, 1)
    for x, message in (jnp.ones((8, 32)), "assert_shape"), (jnp.ones((8, 64), int), "assert_type"):
        with pytest.raises(AssertionError, match=message):
            quant_matmul(MatmulOperands(x, projection, None), tiling, interpreter("tpu"))
