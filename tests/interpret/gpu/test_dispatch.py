"""What is chosen for a GPU that is not here. Nothing runs."""

import functools
import itertools
import re

import jax
import pytest

import mla_jax as mla
from mla_jax.ops.indexer.stages_alone import run_scores
from tests.ops.test_forms import stage_names
from tests.shapes import V3, batch_shapes, cache_shapes, front_shapes, spec, weight_shapes
from tests.support import BF16, F32, SLOW, SMALL_V32, changed, stages_of, targeting
from tests.unit.test_dispatch import layer_stages


@pytest.mark.parametrize(
    ("quant", "tokens", "of_preprocess", "of_o_proj"),
    [
        ("fp8_block", 383, None, None),
        ("fp8_block", 384, None, "widens the weights once"),
        ("fp8_block_w8a8", 4096, None, None),
        ("int8", 4096, None, "widens the weights once"),
        (None, 1, None, "calls cuBLAS"),
    ],
)
def test_a_kernel_that_should_lose_runs_only_when_named(quant, tokens, of_preprocess, of_o_proj):
    arguments = spec((tokens, 7168), BF16), weight_shapes(V3, quant), cache_shapes(V3, "rows")
    with targeting("NVIDIA H100", "gpu"):
        chosen, named = (
            stages_of(mla.attention_layer, *arguments, *batch_shapes(1, 32), implementation=name)
            for name in (None, "gpu")
        )
    for name, loss in ("mla_preprocess", of_preprocess), ("quant_matmul", of_o_proj):
        assert named[name].implementation == "gpu"
        assert chosen[name].implementation == ("gpu" if loss is None else "xla")
        assert loss is None or re.match(
            f"XLA is expected to be faster: .*{loss}", chosen[name].reason
        )


def test_a_refused_stage_takes_no_other_with_it():
    choice = layer_stages("NVIDIA H100 80GB HBM3", "gpu", "transposed")
    assert [(stage.name, stage.implementation, stage.is_fallback) for stage in choice.stages] == [
        ("mla_preprocess", "gpu", False),
        ("paged_attention", "xla", True),
        ("project_values", "gpu", False),
        ("quant_matmul", "gpu", False),
    ]
    assert choice.implementation == "xla" and "reads the layouts" in choice.reason


@pytest.mark.parametrize(
    ("kind", "reported", "sms"),
    [
        ("NVIDIA H100 80GB HBM3", None, 132),
        ("NVIDIA H100 PCIe", None, 114),
        ("NVIDIA H20", None, 78),
        ("NVIDIA H200", None, 132),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 60),
    ],
)
def test_attention_splits_for_the_gpu_s_own_sms(kind, reported, sms):
    arguments = spec((1, 16, 512), BF16), spec((1, 16, 64), BF16), cache_shapes(V3, "rows")
    with targeting(kind, "gpu", reported):
        (stage,) = mla.explain(
            mla.paged_attention, *arguments, *batch_shapes(1, 1024), sm_scale=1
        ).stages
    assert stage.tiling.num_parts == sms


def test_a_gpu_keeps_to_the_forms_that_it_has_kernels_for():
    with targeting("NVIDIA H100", "gpu"):
        assert stage_names(4096, 1) == {"expanded_attention": "gpu", "paged_attention": "gpu"}
        assert stage_names(4096, 1, "nz") == {"expanded_attention": "gpu", "paged_attention": "xla"}
        assert stage_names(4096, 1, config=changed(V3, v_head_dim=320)) == {
            "paged_attention": "gpu"
        }


def test_a_block_of_a_chunk_is_not_taken_for_a_decode():
    """An engine's table has as many rows as this block has tokens."""
    keys = jax.eval_shape(lambda: mla.init_cache(SMALL_V32, 8)).indexer
    q, batch = (spec((2048, 64, 128), BF16), spec((2048, 64), F32)), batch_shapes(128, 1024)
    with targeting("NVIDIA H100", "gpu"):
        assert stages_of(run_scores, *q, keys, *batch, k=2048)["index_scores"].tiling.block_q == 4


@SLOW
@pytest.mark.parametrize("quant", [None, "int8", "fp8", "fp8_block", "fp8_block_w8a8"])
def test_a_kernel_takes_every_shape_that_it_takes_with_absorption(quant):
    taken = 0
    for nope, rope, tokens in itertools.product(
        (16, 80, 192, 368, 512), (0, 32, 128, 256), (1, 4096)
    ):
        config = changed(V3, qk_nope_head_dim=nope, qk_rope_head_dim=rope)
        arguments = front_shapes(config, quant, tokens, "rows")
        with targeting("NVIDIA H100", "gpu"):
            stages = functools.partial(
                stages_of, mla.mla_preprocess, *arguments, implementation="gpu"
            )
            try:
                stages()
            except ValueError:
                continue
            assert stages(absorbed=False)["mla_preprocess"].implementation == "gpu"
            taken += 1
    assert taken >= 10
