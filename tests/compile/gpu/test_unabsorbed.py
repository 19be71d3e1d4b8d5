"""The ops of a prefill without absorption, through the real compilers. Nothing runs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.compile.tpu.test_front import assert_one_lean_launch, compile_front
from tests.compile.gpu.test_front import TENSOR_OPS, compile_, tensor_ops
from tests.shapes import MODELS, NO_ROPE, V3, cache_shapes, spec, weight_shapes
from tests.support import BF16, F32, changed, sampled, stages_of, targeting
from tests.tpu_compiler import CHIPS, largest_array

OTHER_MODELS = {
    "v3-16-heads": MODELS["v3-16-heads"],
    "no-rope": NO_ROPE,
    # No cluster could absorb at these widths.
    "narrow": changed(V3, num_attention_heads=3, qk_nope_head_dim=40, kv_lora_rank=72),
    "wide": changed(V3, num_attention_heads=3, qk_nope_head_dim=368, kv_lora_rank=96),
    **{name: mla.preset(name) for name in ("deepseek-v2-lite", "glm-5", "minicpm3")},
}


def front_shapes(config, quant, tokens, layout):
    x, table = (
        spec((tokens, config.hidden_size), BF16),
        spec((tokens, config.qk_rope_head_dim), F32),
    )
    weights = weight_shapes(config, quant, input_norm=quant is not None)
    # To mark a sparse model's indexer keys as missing is a write of its own.
    cache = changed(cache_shapes(config, layout), indexer=None)
    return x, weights, table, table, cache, spec((tokens,), jnp.int32)


class TestOnGpu:
    pytestmark = test_compiled_gpu.pytestmark

    def assert_front(self, config, quant, tokens, **options):
        arguments = front_shapes(config, quant, tokens, "rows")
        op = functools.partial(mla.mla_preprocess, absorbed=False, implementation="gpu", **options)
        program = compile_(op, *arguments, donate=(4,))
        # Without rope channels, XLA makes the empty `q_rope`.
        assert program.launches - (config.qk_rope_head_dim == 0) <= len(program.kernels) <= 4
        assert program.aliased_bytes >= nbytes(arguments[4])
        # With 8-bit inputs, absorption would be the only 16-bit product.
        assert tensor_ops(program, "heads") == {TENSOR_OPS.get(quant, "HGMMA")}
        return program

    @sampled(3, quant=["int8", "fp8_block_w8a8", None, "fp8", "fp8_block"], tokens=[1, 32, 4096])
    def test_preprocess(self, quant, tokens):
        program = self.assert_front(V3, quant, tokens)
        # Nothing as large as q is kept, but for a decode's sums, of up to eight splits.
        split_sums = 8 * tokens * (V3.q_lora_rank + 576) * 4 if tokens <= 32 else 0
        assert program.temporary_bytes < tokens * 128 * 192 * 2 + split_sums

    @sampled(2, model=OTHER_MODELS, case=[("int8", 5), ("fp8", 4096), (None, 1025)])
    def test_other_models_with_heads_first(self, model, case):
        self.assert_front(OTHER_MODELS[model], *case, head_major=True)

    @pytest.mark.parametrize(
        ("config", "quant", "tokens"),
        [(V3, "fp8", 300), (NO_ROPE, "fp8_block_w8a8", 4096)],
        ids=["a producer with room for five stages", "a consumer with half of a head"],
    )
    def test_fp8_fits_the_registers(self, config, quant, tokens):
        self.assert_front(config, quant, tokens)

    @pytest.mark.parametrize("tokens", [1, 1024, 4096])
    def test_expand_kv_is_two_products_and_nothing_else(self, tokens):
        program = compile_(mla.expand_kv, spec((tokens, 512), BF16), weight_shapes(V3, "int8"))
        assert (program.launches, program.temporary_bytes) == (2, 0)

    @pytest.mark.parametrize(("parts", "tokens", "width"), [(2, 4096, 128), (8, 32, 512)])
    def test_the_merge_keeps_no_copy_of_its_parts(self, parts, tokens, width):
        out, lse = spec((parts, tokens, 128, width), BF16), spec((parts, tokens, 128), F32)
        program = compile_(mla.merge_attention, out, lse)
        assert program.launches <= 2  # The first works out the weights, from `lse` alone.
        assert program.temporary_bytes <= 2 * nbytes(lse)

    @pytest.mark.slow
    @pytest.mark.parametrize("quant", [None, "int8", "fp8", "fp8_block", "fp8_block_w8a8"])
    def test_a_kernel_takes_every_shape_that_it_takes_with_absorption(self, quant):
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


@pytest.mark.tpu_compiler
class TestOnTpu:
    @sampled(4, chip=CHIPS, quant=["int8", "fp8_block", None], tokens=[1, 32, 4096])
    def test_preprocess_is_one_launch(self, chip, quant, tokens):
        cache = cache_shapes(V3)
        options = dict(absorbed=False, implementation="tpu")
        executable = compile_front(chip, weight_shapes(V3, quant), tokens, cache, **options)
        assert_one_lean_launch(executable, tokens, cache)

    def test_the_hand_over_to_an_engine(self):
        options = dict(absorbed=False, head_major=True, implementation="tpu")
        executable = compile_front("v7x", weight_shapes(V3, "int8"), 512, None, **options)
        assert len(kernels(executable)) == 1
        assert all(largest_array(op) <= 512 * 64 for op in other_ops(executable))


@pytest.mark.parametrize(
    ("model", "quant", "tokens", "head_major"),
    [
        ("v3-16-heads", "int8", 4096, False),
        ("glm-5", None, 1, True),
        ("no-rope", "fp8_block", 32, False),
    ],
)
def test_preprocess_lowers_to_mosaic_without_the_absorption_weights(
    model, quant, tokens, head_major
):
    """This needs no libtpu."""
    arguments = front_shapes(OTHER_MODELS[model], quant, tokens, "packed")
    op = functools.partial(
        mla.mla_preprocess, absorbed=False, head_major=head_major, implementation="tpu"
    )
    with targeting("TPU v6 lite"):
        text = jax.jit(op).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    (launch,) = (line for line in text.splitlines() if "@tpu_custom_call" in line)
    up = arguments[1].up
    assert "x".join(map(str, up.q_nope_up.weight.shape)) in launch
    assert "x".join(map(str, up.absorb.shape)) not in launch
