"""Every candidate tiling gives the same result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.runtime.stages import use_tilings
from mla_jax.tools.compare import token_errors
from tests.batches import filled, queries
from tests.support import (
    SLOW,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    changed,
    inputs,
    normal,
    small_weights,
    stages_of,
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
        pytest.param("quant_matmul", marks=SLOW_ON_GPU),
        "write_rows",
        *(
            pytest.param(stage, marks=SLOW)
            for stage in ("project_values", "paged_attention", "mla_preprocess", "mla_prolog")
        ),
        *(pytest.param(stage, marks=SLOW) for stage in ("top_k", "index_scores")),
        *(
            pytest.param(stage, marks=SLOW)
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
    assert token_errors(got[None], want[None]) <= 1e-2, tiling
