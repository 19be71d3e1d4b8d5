"""Repacks the operator's `[in, out]` weights, and folds its gains into the norms."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from mla_jax.ascend.npu_prolog.modes import WeightMode, check_given, read_mode
from mla_jax.models.config import Config
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights, channel_order
from mla_jax.quant.inputs import as_row, check_int8_sums
from mla_jax.quant.projections import take_rows
from mla_jax.quant.quantize import quantize
from mla_jax.runtime import checks
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.types import BF16, E8M0, FLOATS, INT8, Tensor
from pallas_kernels.common.operands import MX_BLOCK, MxQuantizer, Norm, Projection
from pallas_kernels.mla_preprocess.operands import PreprocessUp
from pallas_kernels.qkv.operands import DownWeights


@usual_settings()
def prepare_npu_prolog(
    weight_dq: Annotated[Tensor, "hidden q_rank"],
    weight_uq_qr: Annotated[Tensor, "q_rank q_width"],
    weight_uk: Annotated[Tensor, "heads nope latent"],
    weight_dkv_kr: Annotated[Tensor, "hidden kv_row"],
    rmsnorm_gamma_cq: Annotated[Tensor, "q_rank"],
    rmsnorm_gamma_ckv: Annotated[Tensor, "latent"],
    *,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    smooth_scales_cq: Annotated[Tensor, "1 q_rank"] | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    weight_quant_mode: int = 0,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
) -> Weights:
    """Repacks the operator's weights once, for `npu_prolog_prepared` or `mla_jax.mla_preprocess`.

    Args:
      weight_dq: `[hidden, q rank]`: the down projection to the q latent, in the mode's dtype.
      weight_uq_qr: `[q rank, heads * (nope + rope)]`: the up projection, to each head's nope and
        then rope channels.
      weight_uk: bfloat16 `[heads, nope, latent]`: for absorption.
      weight_dkv_kr: `[hidden, latent + rope]`: the down projection to the kv row.
      rmsnorm_gamma_cq: floats `[q rank]`: the weights of the q latent's norm.
      rmsnorm_gamma_ckv: floats `[latent]`: those of the latent's norm.
      dequant_scale_w_dq: for codes, floats `[1, out]`, or in MXFP8 float8_e8m0fnu `[out, in / 32]`.
      dequant_scale_w_uq_qr: likewise.
      dequant_scale_w_dkv_kr: likewise.
      smooth_scales_cq: floats `[1, q rank]`, which multiply the q latent in modes 1, 2 and 4.
      rmsnorm_epsilon_cq: of the q latent's norm.
      rmsnorm_epsilon_ckv: of the latent's norm.
      weight_quant_mode: 0 for bfloat16, 1 for an int8 up projection, 2 for int8, 3 for MXFP8, and
        4 for float8_e4m3fn.
      qc_qr_scale: multiplies the q latent.
      kc_scale: multiplies the latent.

    Returns:
      `Weights` of one layer, without the V and output projections.

    Raises:
      ValueError: a shape, an epsilon, a gain or the mode is wrong; a scale that the mode needs is
        missing, or one that it does not use is given; or the int8 sums might not fit int32.
      TypeError: an argument has the wrong type or dtype.
    """
    mode = read_mode("weight_quant_mode", weight_quant_mode, WeightMode)
    config = _config(weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr)
    q_down = _projection("dq", weight_dq, dequant_scale_w_dq, mode.down_dtype, mode)
    q_up = _projection("uq_qr", weight_uq_qr, dequant_scale_w_uq_qr, mode.up_dtype, mode)
    kv_down = _projection("dkv_kr", weight_dkv_kr, dequant_scale_w_dkv_kr, mode.down_dtype, mode)

    (_, nope, latent), rank = weight_uk.shape, q_down.fan_out
    q_gamma = as_row("rmsnorm_gamma_cq", rmsnorm_gamma_cq, rank)
    q_gamma *= checks.scale("qc_qr_scale", qc_qr_scale, signed=True)[0]
    if mode in (WeightMode.FLOATS, WeightMode.MXFP8):
        check_given("smooth_scales_cq", smooth_scales_cq, False, f"weight_quant_mode={mode}")
    elif smooth_scales_cq is not None:
        checks.array("smooth_scales_cq", smooth_scales_cq, FLOATS, one=1, q_rank=rank)
        q_gamma *= smooth_scales_cq
    kv_gamma = as_row("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, latent)
    kv_gamma *= checks.scale("kc_scale", kc_scale, signed=True)[0]

    down = DownWeights(
        input_norm=None,
        q_down=q_down,
        q_norm=Norm(checks.positive("rmsnorm_epsilon_cq", rmsnorm_epsilon_cq), q_gamma),
        kv_down=take_rows(kv_down, channel_order(config, kv_down.fan_out)),
        kv_norm=Norm(checks.positive("rmsnorm_epsilon_ckv", rmsnorm_epsilon_ckv), kv_gamma),
        keeps_float32=mode.down_dtype != BF16,
    )
    by_head, heads = (
        channel_order(config, nope + config.qk_rope_head_dim),
        config.num_attention_heads,
    )
    q_nope_up, q_rope_up = (take_rows(q_up, rows, heads) for rows in np.split(by_head, [nope]))
    return MlaWeights(config, down, PreprocessUp(q_nope_up, q_rope_up, jnp.asarray(weight_uk)))


def _config(dq: Tensor, uq_qr: Tensor, uk: Tensor, dkv_kr: Tensor) -> Config:
    """RoPE reads pairs and writes halves, which is the default."""
    checks.array("weight_dq", dq, hidden=None, q_rank=None)
    checks.array("weight_uk", uk, (BF16,), heads=None, nope=None, latent=None)
    (hidden, rank), (heads, nope, latent) = dq.shape, uk.shape
    checks.array("weight_dkv_kr", dkv_kr, hidden=hidden, kv_row=None)
    if (rope := dkv_kr.shape[1] - latent) <= 0 or rope % 2:
        raise ValueError(
            f"weight_dkv_kr has {dkv_kr.shape[1]} columns, expected weight_uk's {latent} and an "
            "even rope width"
        )
    checks.array("weight_uq_qr", uq_qr, q_rank=rank, q_width=heads * (nope + rope))
    return Config(
        hidden_size=hidden,
        num_attention_heads=heads,
        q_lora_rank=rank,
        kv_lora_rank=latent,
        qk_nope_head_dim=nope,
        qk_rope_head_dim=rope,
        v_head_dim=nope,
    )


def _projection(
    suffix: str, weight: Tensor, scale: Tensor | None, dtype: np.dtype, mode: WeightMode
) -> Projection:
    name, scale_name = f"weight_{suffix}", f"dequant_scale_w_{suffix}"
    (fan_in, fan_out), described = weight.shape, f"weight_quant_mode={mode}"
    checks.array(f"{name} (for {described})", weight, (dtype,))
    check_given(scale_name, scale, dtype != BF16, described)
    if scale is None:
        return quantize(weight.T, None)
    if mode is WeightMode.MXFP8:
        checks.array(scale_name, scale, (E8M0,), out=fan_out, in_blocks=-(-fan_in // MX_BLOCK))
        projection = quantize(weight.T, "mxfp8", scale=scale)
        return dataclasses.replace(projection, quantizer=MxQuantizer(dtype, clips=True))
    checks.array(scale_name, scale, FLOATS, one=1, out=fan_out)
    if dtype == INT8:
        check_int8_sums(name, fan_in, "rows")
    return quantize(weight.T, "int8" if dtype == INT8 else "fp8", scale=scale)
