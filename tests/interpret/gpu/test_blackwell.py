"""Blackwell's kernels in the interpreter, and that they run only when they are asked for."""

import dataclasses

import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from mla_jax.runtime.stages import Dispatcher
from mla_jax.tools import check
from pallas_kernels.common.device import B200, B300, HOPPER, Unsupported, gpu_device
from tests import reference
from tests.ops.test_mxfp8 import of_many_sizes
from tests.ops.test_unabsorbed import assert_matches
from tests.shapes import V3, batch_shapes, cache_shapes, front_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    GPU,
    SLOW,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    sampled,
    small_weights,
    stages_of,
    targeting,
    used_cache,
)
from tests.unit.tuning.small_matmul import tune

QUANTS = "mxfp8", "int8", "fp8_block", "fp8_block_w8a8", "fp8", "int8_static", None
PREPROCESS = changed(SMALL_V3, num_attention_heads=2, qk_nope_head_dim=64)
PROLOG = changed(SMALL_V4, num_attention_heads=1, q_lora_rank=128, head_dim=256)


@pytest.fixture
def on_a_b200(retrace, monkeypatch):
    """It has few SMs, since the interpreter is slow to start a block."""
    device = dataclasses.replace(gpu_device("NVIDIA B200", 6), interpret=True)
    monkeypatch.setattr(Dispatcher, "_kernel_device", lambda self: device)


@sampled(4, quant=[q for q in QUANTS if q != "int8_static"], tokens=[9, 130])
def test_the_matmul(on_a_b200, quant, tokens):
    """Each row and block has a size of its own, so a scale in the wrong place shows."""
    x = of_many_sizes(tokens, 640).astype(BF16)
    projection = mla.quantize(of_many_sizes(96, 640, 1) / 64, quant, bias=normal(96))
    assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


@sampled(2, config=[PREPROCESS, PROLOG], quant=QUANTS)
def test_preprocess_and_the_prolog(on_a_b200, config, quant):
    x, cos, sin = inputs(config, 3)
    assert_matches_reference(x, small_weights(config, quant), cos, sin, GPU)


@SLOW
def test_an_unabsorbed_q(on_a_b200):
    weights, (x, cos, sin) = small_weights(PREPROCESS, None), inputs(PREPROCESS, 3)
    got = mla.mla_preprocess(x, weights, cos, sin, absorbed=False, **GPU)
    assert_matches(got, x, weights, cos, sin)


def test_the_write(on_a_b200):
    rows, slots = (normal(4, 128), normal(4, 32)), np.array([383, -1, 5, 130])
    cache, before = used_cache(SMALL_V3)
    got = mla.write_cache(cache, *rows, slots, **GPU)
    assert_same_bytes(got, reference.write_cache(before, *rows, slots))


def test_its_kernels_are_held_back_and_attention_has_none():
    front = front_shapes(V3, "mxfp8", 32, "rows")
    layer = spec((32, 7168), BF16), weight_shapes(V3, "int8"), cache_shapes(V3, "rows")
    with targeting("NVIDIA B200", "gpu"):
        chosen, named = (
            stages_of(mla.mla_preprocess, *front, implementation=name)["mla_preprocess"]
            for name in (None, "gpu")
        )
        stages = mla.explain(mla.attention_layer, *layer, *batch_shapes(32, 8)).stages
        with pytest.raises(ValueError, match="attention has no kernel for Blackwell"):
            mla.explain(mla.attention_layer, *layer, *batch_shapes(32, 8), implementation="gpu")
    assert (chosen.implementation, named.implementation) == ("xla", "gpu")
    assert "nobody has timed the kernel for Blackwell" in chosen.reason
    assert {stage.implementation for stage in stages} == {"xla"}


def test_autotune_lets_a_kernel_run(on_a_b200, no_winners, times, few_candidates):
    arguments = normal(8, 128), mla.quantize(normal(64, 128), "int8")
    assert mla.explain(mla.quant_matmul, *arguments).implementation == "xla"
    tune(*arguments, implementation=None, interpret=False)
    assert mla.explain(mla.quant_matmul, *arguments).implementation == "gpu"


def test_check_runs_them_by_name(on_a_b200, monkeypatch, capsys):
    monkeypatch.setattr(check, "run_all", lambda tasks, *_, **__: (task() for task in tasks))
    assert main(["check", "--no-xla", "--only", "quant_matmul bf16, 3 "]) == 0
    by_default, by_name = capsys.readouterr().out.split("\n\n")[0].split("Now by name")
    assert " default " in by_default and " gpu " in by_name


def test_a_b300_has_no_int8_product():
    arguments = spec((8, 128), BF16), mla.quantize(normal(64, 128), "int8")
    with targeting("NVIDIA B300", "gpu"), pytest.raises(ValueError, match="has no int8 product"):
        mla.explain(mla.quant_matmul, *arguments, implementation="gpu")


@pytest.mark.parametrize(
    ("kind", "told", "found"),
    [
        ("NVIDIA L20X", HOPPER, HOPPER),  # an H200 by another name
        ("NVIDIA GH200 480GB", (), HOPPER),
        ("NVIDIA GB200", (), B200),
        ("NVIDIA Graphics Device", B300, B300),
        ("NVIDIA H100", (8, 0), None),
        ("NVIDIA RTX PRO 6000 Blackwell", (12, 0), None),
        ("NVIDIA L20X", (), None),
    ],
)
def test_a_gpu_is_known_by_its_capability_before_its_name(kind, told, found):
    if found is None:
        with pytest.raises(Unsupported, match=f"compute capability .*not {kind}"):
            gpu_device(kind, 132, told)
    else:
        assert gpu_device(kind, 132, told).capability == found
