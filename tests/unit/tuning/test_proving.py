"""`autotune` is how an unproved TPU kernel becomes the automatic choice."""

import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.paged_attention import xla as attention_on_xla
from mla_jax.ops.top_k import xla as top_k_on_xla
from mla_jax.runtime.target import Target
from tests.batches import filled, queries
from tests.support import F32, SMALL_V3, normal, stages_of
from tests.unit.tuning.small_matmul import XLA

pytestmark = pytest.mark.usefixtures("no_winners", "automatic", "retrace")
CPU = Target("cpu", "cpu")


def right(operands, *_):
    return top_k_on_xla.top_k(operands, CPU)


def wrong(operands, *_):
    return right(operands) + 1


def rejected(*_):
    raise RuntimeError("Mosaic failed to compile TPU kernel")


@pytest.mark.filterwarnings("ignore:every tiling of top_k was dropped")
@pytest.mark.parametrize(
    ("kernel", "xla_seconds", "chosen"),
    [(right, 2, "tpu"), (right, 1.01, "xla"), (wrong, 2, "xla"), (rejected, 2, "xla")],
)
def test_it_must_compile_agree_and_clearly_win(monkeypatch, times, kernel, xla_seconds, chosen):
    monkeypatch.setattr("pallas_kernels.top_k.tpu.top_k", kernel)
    scores, times[XLA] = normal(8, 300, dtype=F32), xla_seconds
    assert mla.explain(mla.top_k, scores, 20).implementation == "xla"
    assert "XLA (default)" in str(mla.autotune(mla.top_k, scores, 20))
    assert mla.explain(mla.top_k, scores, 20).implementation == chosen
    assert mla.explain(mla.top_k, scores[:, :299], 20).implementation == "xla"


def test_a_branch_that_the_values_do_not_take_stays_unproved(monkeypatch, times):
    """Nearly all keys are selected, so they are masked, and the gather is never compared."""
    monkeypatch.setattr(
        "pallas_kernels.paged_attention.tpu.paged_attention",
        lambda operands, *_: attention_on_xla.paged_attention(operands, CPU),
    )
    monkeypatch.setattr(
        "pallas_kernels.paged_attention.tpu_tiling.TpuTiling.neighbours", lambda *_: ()
    )
    cache, batch = filled(SMALL_V3, [(1, 20)], layout="packed")
    arguments = mla.paged_attention, *queries(SMALL_V3, 1), cache, *batch
    options = dict(sm_scale=0.1, indices=np.arange(16)[None])
    assert "its kernel stays unproved" in str(mla.autotune(*arguments, **options))
    stages = stages_of(*arguments, **options)
    assert stages["masked_attention"].implementation == "tpu"
    assert stages["gathered_attention"].reason.startswith("no TPU compiler has accepted")


def test_a_call_whose_only_stage_has_no_effect_proves_nothing(times):
    """The first of equal scores wins, so the result is zeros."""
    scores = np.zeros((8, 256), F32)
    assert "its kernel stays unproved" in str(mla.autotune(mla.top_k, scores, 1))
    assert mla.explain(mla.top_k, scores, 1).implementation == "xla"
