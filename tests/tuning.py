"""Fixtures with which a test of tuning does not depend on the clock."""

import numpy as np
import pytest

from mla_jax.ops.quant_matmul import xla
from mla_jax.runtime import timing
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.target import Target
from mla_jax.tuning import calls
from pallas_kernels.common.device import interpreter
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.quant_matmul import tpu as matmul_kernel
from tests.unit.tuning.small_matmul import XLA, forget


@pytest.fixture
def no_winners():
    """The winners of a test end with it."""
    yield
    forget()


@pytest.fixture
def times(monkeypatch):
    """Each contender's seconds, or quartiles. Any other takes 1, and XLA 2. Nothing is timed."""
    given = {XLA: 2}

    def spread(seconds):
        return timing.Spread(*np.broadcast_to(seconds, 3).tolist())

    monkeypatch.setattr(calls.Layers, "compile", lambda self, trial: None)
    monkeypatch.setattr(calls.Layers, "timer", lambda self, program: None)
    monkeypatch.setattr(
        timing, "interleaved", lambda timers: {who: spread(given.get(who, 1)) for who in timers}
    )
    return given


@pytest.fixture
def stand_in(monkeypatch):
    """XLA does the matmul kernel's work, which is quicker. A tiling's fault spoils its result."""
    faults = {}

    def kernel(operands, tiling, device):
        result = xla.quant_matmul(operands, Target("cpu", "cpu"))
        return faults.get(tiling, lambda result: result)(result)

    monkeypatch.setattr(matmul_kernel, "quant_matmul", kernel)
    return faults


@pytest.fixture
def automatic(monkeypatch):
    """Calls that name no implementation find a device with kernels."""
    monkeypatch.setattr(Dispatcher, "_kernel_device", lambda self: interpreter("tpu"))


@pytest.fixture
def few_candidates(monkeypatch):
    """Keeps each stage's default, and for preprocess the one that does not fuse the write."""
    candidates = Tiling.candidates.__func__

    def few(cls, operands, device):
        default, *others = candidates(cls, operands, device)
        return [default, *(t for t in others if not getattr(t, "fuses_write", True))]

    monkeypatch.setattr(Tiling, "candidates", classmethod(few))
