"""Blackwell's kernels in the interpreter, and that they run only when they are asked for."""

import dataclasses

import pytest

from mla_jax.tools.cases import Backend
from mla_jax.tools.catalog import all_checks
from mla_jax.tools.check import measure
from pallas_kernels.common.device import gpu_device
from tests.support import SLOW

OPS = "mla_preprocess", "mla_prolog", "quant_matmul", "write_cache"
CASES = {
    case.name: case for case in all_checks() if case.name.startswith(OPS) and not case.is_large
}
SAMPLE = (
    "mla_preprocess int8, 16 heads, 8 tokens",
    "mla_preprocess mxfp8, 16 heads, 8 tokens",
    "mla_prolog fp8_block, 16 heads, 8 tokens",
    "quant_matmul fp8_block_w8a8, 40 tokens",
)


@pytest.fixture
def on_a_b200(retrace, monkeypatch):
    """It has few SMs, since the interpreter is slow to start a block."""
    device = dataclasses.replace(gpu_device("NVIDIA B200", 6), interpret=True)
    monkeypatch.setattr("mla_jax.runtime.stages.interpreter", lambda platform: device)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else SLOW) for name in CASES]
)
def test_a_case_of_check(on_a_b200, small_models, name):
    errors, _ = measure(CASES[name], Backend("gpu", True), repeats=0)
    assert CASES[name].limits.allows(errors), errors
