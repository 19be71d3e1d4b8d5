"""Folders that `save_layers` wrote in format 1. They never change, and every release reads them."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import mla_jax as mla
from mla_jax.quant.projections import with_float_inputs
from tests.support import BF16, F32
from tests.weights import assert_same_weights, float_arrays

FOLDERS = Path(__file__).parent / "format_1"
SIZES = dict(hidden_size=32, num_attention_heads=2, q_lora_rank=8, qk_rope_head_dim=4)
INDEXER = dict(index_topk=5, index_n_heads=2, index_head_dim=4)
SPARSE = mla.preset(
    "deepseek-v3.2", kv_lora_rank=8, qk_nope_head_dim=4, v_head_dim=4, **SIZES | INDEXER
)
V4 = mla.preset("deepseek-v4-compressed", head_dim=8, o_groups=2, o_lora_rank=4, **SIZES | INDEXER)


def arrays_of(config, extras=False):
    """By a formula, since a generator's stream may change."""
    shapes = {name: a.shape for name, a in sorted(float_arrays(config, extras=extras).items())}
    return {
        name: ((np.arange(np.prod(shape)) * 37 + len(name)) % 61 / 32 - 1)
        .reshape(shape)
        .astype(F32)
        for name, shape in shapes.items()
    }


def sparse_layers():
    other = dataclasses.replace(SPARSE, rope_order="pairs", latent_norm_eps=1e-5)
    arrays = arrays_of(other, extras=True)
    kinds = {
        "q_a_proj": dict(quant="int8", input_scale=0.037, input_offset=-7),
        "q_b_proj": dict(quant="fp8_block_w8a8"),
        "kv_a_proj_with_mqa": dict(quant="fp8", input_scale=0.011),
        "o_proj": dict(quant="int8"),
        "indexer_wq_b": dict(quant="mxfp8"),
    }
    arrays |= {name: mla.quantize(arrays[name], **kind) for name, kind in kinds.items()}
    arrays["indexer_wk"] = with_float_inputs(mla.quantize(arrays["indexer_wk"], "fp8"))
    return [
        mla.make_weights(SPARSE, quant="fp8_block", dtype=BF16, **arrays_of(SPARSE)),
        mla.quantize_o_proj_input(mla.make_weights(other, kv_scale=0.1, **arrays)),
    ]


def v4_layers():
    return [mla.make_weights(V4, quant="fp8", dtype=BF16, **arrays_of(V4))]


@pytest.mark.parametrize(("name", "make"), [("sparse", sparse_layers), ("v4", v4_layers)])
def test_a_folder_of_format_1_opens_whole(name, make):
    for number, want in enumerate(make()):
        assert_same_weights(mla.load_layer(FOLDERS / name, number), want)
