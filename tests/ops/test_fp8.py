"""DeepSeek's own scheme, 8-bit inputs to `o_proj`, and the ways in which XLA multiplies fp8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.ops.quant_matmul import cpu, xla
from mla_jax.ops.quant_matmul.reference import apply, take_input
from mla_jax.quant.projections import float_weight
from mla_jax.runtime.target import Target
from pallas_kernels.common.operands import Activations, Projection
from tests import reference
from tests.shapes import spec
from tests.support import (
    BF16,
    F32,
    FP8,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
    token_errors,
)

W8A8 = "fp8_block_w8a8"
NOT_ON_TPU = pytest.mark.refused_on("tpu", "do not scale inputs by block")


@NOT_ON_TPU
@pytest.mark.parametrize(
    "fan_in",
    [384, 640, pytest.param(288, marks=pytest.mark.refused_on("gpu", "input width, 288,"))],
)
def test_block_inputs_match_the_reference(backend, fan_in):
    x = normal(9, fan_in) * np.geomspace(1e-3, 1e3, fan_in).astype(BF16)
    x[3, 128:256] = x[5] = 0
    projection = mla.quantize(normal(136, fan_in) / 1e3, W8A8, bias=normal(136))
    assert_close(mla.quant_matmul(x, projection, **backend), reference.quant_matmul(x, projection))


def test_each_block_of_inputs_has_its_own_scale():
    """Worked by hand: 448 is the largest code, and 17 lies between the codes 16 and 18."""
    x = np.zeros((1, 256), F32)
    x[0, :2], x[0, 128:130] = (448, 17), (448 * 2.0**-20, 19 * 2.0**-20)
    w = np.zeros((2, 256), F32)
    w[0, 1] = w[1, 129] = 1
    want = [[16, 20 * 2.0**-20]]  # Ties go to the even code.
    np.testing.assert_allclose(mla.quant_matmul(x, mla.quantize(w, W8A8)), want, rtol=1e-6)
    np.testing.assert_allclose(reference.quant_matmul(x, mla.quantize(w, W8A8)), want, rtol=1e-6)
    assert mla.quant_matmul(x, mla.quantize(w, "fp8"))[0, 1] == 0  # One scale loses the block.


@NOT_ON_TPU
@pytest.mark.parametrize(
    "config", [SMALL_V3, changed(SMALL_V4, q_lora_rank=256)], ids=["preprocess", "prolog"]
)
def test_preprocess_and_prolog_take_block_inputs(backend, config):
    x, cos, sin = inputs(config, 5)
    got = assert_matches_reference(x, small_weights(config, W8A8), cos, sin, backend)
    if config.model_type == SMALL_V4.model_type:
        assert (got.qr.dtype, got.qr_scale.shape) == (FP8, (5, 2))


def test_block_inputs_have_no_static_scale():
    with pytest.raises(ValueError, match="input_scale was given with quant='fp8_block_w8a8'"):
        mla.quantize(normal(8, 128), W8A8, input_scale=0.1)


WIDE_VALUES = changed(SMALL_V3, num_attention_heads=2, v_head_dim=128)


@pytest.mark.parametrize("quant", ["int8", "fp8", pytest.param("fp8_block", marks=NOT_ON_TPU)])
def test_o_proj_takes_8_bit_inputs_when_asked(backend, quant):
    plain, latents = small_weights(WIDE_VALUES, quant), normal(5, 2, 128)
    weights = mla.quantize_o_proj_input(plain)
    assert weights.output.weight is plain.output.weight
    got = mla.project_out(latents, weights, **backend)
    assert_close(got, reference.project_out(latents, weights), has_codes=True)
    # The limits lie around each quantiser's own noise.
    least, most = (4e-3, 1.2e-2) if quant == "int8" else (1.5e-2, 4e-2)
    assert least < np.median(token_errors(got, reference.project_out(latents, plain))) < most


def test_o_proj_keeps_the_quantiser_that_it_has():
    by_block = small_weights(WIDE_VALUES, W8A8)
    assert by_block.output.has_block_inputs
    arrays = random_arrays(jax.random.key(0), SMALL_V3, BF16, False)
    static = mla.quantize(arrays["o_proj"], "int8", input_scale=0.1)
    for weights in by_block, mla.make_weights(SMALL_V3, **arrays | {"o_proj": static}):
        assert mla.quantize_o_proj_input(weights).output.quantizer is weights.output.quantizer


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (lambda: small_weights(quant=None), ValueError, "bfloat16 o_proj, expected int8 or fp8"),
        (lambda: small_weights(SMALL_V4, None), ValueError, "bfloat16 o_.*, expected int8 or fp8"),
        (lambda: changed(small_weights(), output=None), ValueError, "pass o_proj"),
        (lambda: "int8", TypeError, "weights"),
    ],
)
def test_o_proj_inputs_that_cannot_be_quantised(weights, error, message):
    with pytest.raises(error, match=message):
        mla.quantize_o_proj_input(weights())


def test_the_cpu_widens_every_code_exactly():
    codes = np.arange(256, dtype=np.uint8).view(FP8)[:, None]
    got = jax.jit(cpu.multiply_widened)(jnp.ones((1, 1)), Projection(codes))
    np.testing.assert_array_equal(got[0], codes[:, 0].astype(F32))


@pytest.mark.parametrize("quant", ["fp8", "fp8_block", W8A8])
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_cpu_s_strips_cover_all_channels(monkeypatch, quant, tokens):
    monkeypatch.setattr(cpu, "_STRIP_ELEMENTS", 100 * 288)
    monkeypatch.setattr(cpu, "_ONE_TOKEN_STRIP_ELEMENTS", 100 * 288)
    x, projection = normal(tokens, 288), mla.quantize(normal(333, 288), quant)
    assert_close(mla.quant_matmul(x, projection), reference.quant_matmul(x, projection))


@pytest.mark.parametrize("quant", ["fp8", "fp8_block"])
def test_the_cpu_never_converts_all_of_the_weights(quant):
    projection = jax.eval_shape(lambda w: mla.quantize(w, quant), spec((24576, 1536), BF16))
    compiled = jax.jit(mla.quant_matmul).lower(spec((1, 1536), BF16), projection).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < projection.weight.size / 8


def test_the_cpu_takes_one_layer_out_of_a_stack_of_fp8():
    layers = [small_weights(quant="fp8_block", seed=seed) for seed in range(2)]
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays * 32), *layers)
    x, cos, sin = inputs(SMALL_V3, 2)

    def last_of_a_scan(stack):
        def step(_, layer):
            return None, mla.mla_preprocess(x, stack, cos, sin, layer=layer).q_nope

        return jax.lax.scan(step, None, jnp.arange(4))[1][-1]

    compiled = jax.jit(last_of_a_scan).lower(stack).compile()
    assert_same_bytes(compiled(stack), mla.mla_preprocess(x, layers[1], cos, sin).q_nope)
    assert compiled.memory_analysis().temp_size_in_bytes < stack.down.kv_down.weight.size / 4


@pytest.mark.parametrize("quant", ["fp8_block", W8A8])
def test_an_accelerator_s_loop_over_blocks(quant):
    x, projection = normal(9, 288), mla.quantize(normal(136, 288), quant)
    given = Activations(*take_input(x.astype(F32), projection, BF16))
    got = xla.project(jax.device_put(given), projection, Target("tpu", "TPU v4"))
    assert token_errors(got, apply(*given, projection)).max() < 1e-6


@pytest.mark.parametrize(("tokens", "is_rounded"), [(383, False), (384, True)])
def test_a_gpu_rounds_the_weights_of_a_long_batch_as_a_checkpoint_would(tokens, is_rounded):
    x, projection = normal(tokens, 288), mla.quantize(normal(136, 288), "fp8_block")
    got = xla.project(Activations(jnp.asarray(x)), projection, Target("gpu", "NVIDIA H100"))
    weight = np.asarray(float_weight(projection))
    weight = weight.astype(BF16).astype(F32) if is_rounded else weight
    assert token_errors(got, x.astype(F32) @ weight.T).max() < 1e-6
