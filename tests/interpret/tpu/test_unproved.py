"""The automatic choice on a TPU: accepted kernels, here interpreted, and XLA as a TPU takes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.runtime.unproved import UNPROVED
from tests import reference
from tests.batches import assert_layer_matches, filled
from tests.families import test_sparse_layer, test_v4_layer
from tests.ops.test_indexer import assert_is_a_best_selection
from tests.shapes import spec
from tests.support import (
    BF16,
    F32,
    SLOW,
    SMALL_V3,
    SMALL_V32,
    changed,
    normal,
    on_host,
    small_weights,
    stages_of,
    targeting,
)
from tests.v4 import MIXED, state_before, v4_config

ROWS = "fp8_ds_mla"
# With so few tokens for its keys, a selection is gathered. That of either `MIXED` is masked.
LONG = (1, 700), (0, 9), (3, 129)


def test_explain_says_why_and_a_name_overrules_it():
    arguments = mla.top_k, spec((8, 4096), F32), 2048
    with targeting("TPU7x"):
        chosen, named = mla.explain(*arguments), mla.explain(*arguments, implementation="tpu")
    assert (chosen.implementation, named.implementation) == ("xla", "tpu")
    assert chosen.reason.startswith("no TPU compiler has accepted the kernel for top-k")
    assert 'implementation="tpu"' in chosen.reason and "autotune" in chosen.reason


def test_without_its_line_a_kernel_is_the_default(monkeypatch):
    monkeypatch.delitem(UNPROVED, "top-k")
    with targeting("TPU7x"):
        assert mla.explain(mla.top_k, spec((8, 4096), F32), 2048).implementation == "tpu"


@pytest.mark.parametrize(
    ("dtype", "pairs", "sequences"),
    [
        (ROWS, False, LONG),
        pytest.param(BF16, True, [(265, 295), (1, 500)], marks=SLOW),
        (ROWS, True, test_sparse_layer.MIXED),
    ],
    ids=["V3.2, gathered", "GLM-5, a long prompt", "GLM-5, masked"],
)
def test_a_sparse_layer(on_a_tpu, dtype, pairs, sequences):
    config = changed(test_sparse_layer.FULL, indexer_rope_interleave=pairs)
    cache, batch = filled(config, sequences, dtype, with_new=False)
    assert cache.layout == "packed"
    test_sparse_layer.assert_layer_matches(small_weights(config, "fp8_block"), cache, batch, {})


@pytest.mark.parametrize(
    ("ratio", "quant", "dtype", "sequences", "prolog"),
    [
        (0, "int8", BF16, MIXED, "tpu"),
        pytest.param(4, "fp8_block", ROWS, MIXED, "tpu", marks=SLOW),
        (4, "int8", BF16, LONG, "xla"),
        (128, "int8", ROWS, MIXED, "tpu"),
    ],
    ids=["window", "ratio 4, masked", "ratio 4, gathered", "ratio 128"],
)
def test_a_v4_layer(on_a_tpu, ratio, quant, dtype, sequences, prolog):
    config = v4_config(ratio)
    state = cache, batch, window_table = state_before(config, sequences, dtype, page_size=32)
    weights, x = small_weights(config, quant, input_norm=True), normal(30, config.hidden_size)
    stages = stages_of(mla.attention_layer, x, weights, cache, *batch, window_table=window_table)
    assert (cache.layout, stages["mla_prolog"].implementation) == ("packed", prolog)
    assert ("project_side" in stages) == (ratio > 0 and prolog == "tpu")
    limit = 1e-2 if quant == "fp8_block" else 2e-2
    test_v4_layer.assert_layer_matches(weights, state, {}, limit=limit)


def test_a_long_prompt_is_expanded_where_its_kernel_is_held_back(on_a_tpu):
    config = changed(SMALL_V3, qk_rope_head_dim=0)
    cache, batch = filled(config, [(510, 520), (2, 130)], with_new=False)
    assert_layer_matches(
        normal(512, 256), small_weights(config, None), cache, batch, {}, 8e-3, expanded=[0]
    )


def test_the_scales_of_short_pages_are_written_and_read_in_a_stack(on_a_tpu):
    """There are enough pages for a TPU to lay them across its lanes."""
    cache, batch = filled(SMALL_V32, [(3, 1000)], ROWS, page_size=8, with_new=False)
    weights, before = small_weights(SMALL_V32, None), on_host(cache)
    x, q_latent = normal(3, 256), normal(3, 128)
    stacked = jax.tree.map(lambda array: jnp.stack([jnp.zeros_like(array), array]), cache)
    got = mla.indexer(x, q_latent, weights, stacked, *batch, layer=1)
    want = reference.indexer(x, q_latent, weights, before, *batch)
    assert_is_a_best_selection(got.indices, want, 5e-2)
    untouched, scales = np.asarray(got.cache.indexer.arrays[1])
    assert not untouched.any()
    np.testing.assert_allclose(scales, want.cache.indexer.arrays[1], rtol=1e-2)


def test_an_empty_batch_of_the_prolog(on_a_tpu):
    config = v4_config(0)
    got = mla.mla_prolog(normal(0, 256), small_weights(config), None, None, float_qr=True)
    assert got.q.shape == (0, 4, 128)
