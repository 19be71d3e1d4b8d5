"""Unpacks the preprocess operator's FRACTAL_NZ weights."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.ascend.modes import QUANT_MODES, mode_name, require
from mla_jax.cache.layouts import nz_block
from mla_jax.models.config import Config
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.quant.inputs import as_row, check_int8_sums, known_offset, static_input
from mla_jax.quant.projections import take_rows
from mla_jax.runtime import checks
from mla_jax.runtime.types import F32, FLOATS, INT8, MAX_INT32, Scale, Tensor
from pallas_kernels.common.operands import Norm, Projection, Quantizer
from pallas_kernels.mla_preprocess.operands import PreprocessUp
from pallas_kernels.qkv.operands import DownWeights

_EPS = 1e-6
_MATRICES = "wdqkv", "wuq"  # by stage
# An int64 scale holds the top 19 bits of a float32 in its low word.
_SCALE_BITS = np.uint32(0xFFFFE000)


def prepare_preprocess(
    wdqkv: Annotated[Tensor, "1 hidden/C0 kv_row+q_rank C0"],
    de_scale0: Annotated[Tensor, "kv_row+q_rank"] | None,
    gamma1: Annotated[Tensor, "q_rank"],
    beta1: Annotated[Tensor, "q_rank"] | None,
    wuq: Annotated[Tensor, "1 q_rank/C0 q_width C0"],
    de_scale1: Annotated[Tensor, "q_width"] | None,
    gamma2: Annotated[Tensor, "latent"],
    wuk: Annotated[Tensor, "heads nope latent"],
    *,
    gamma0: Annotated[Tensor, "hidden"] | None = None,
    beta0: Annotated[Tensor, "hidden"] | None = None,
    quant_scale0: Scale | None = None,
    quant_offset0: Tensor | float | None = None,
    bias0: Annotated[Tensor, "kv_row+q_rank"] | None = None,
    quant_scale1: Scale | None = None,
    quant_offset1: Tensor | float | None = None,
    bias1: Annotated[Tensor, "q_width"] | None = None,
    quant_mode: str | int | None = "per_token_quant_symm",
) -> Weights:
    """Unpacks the operator's weights once, for `preprocess_prepared` or `mla_jax.mla_preprocess`.

    Names that end in 0 belong to the down projection, and those in 1 to the up projection. What
    `quant_mode` has no use for is ignored.

    Args:
      wdqkv: int8 or floats `[1, hidden / C0, latent + rope + q rank, C0]`: the down projection in
        FRACTAL_NZ, where C0 is 32 for int8 and else 16.
      de_scale0: `[latent + rope + q rank]`: its scales, as float32 or packed in int64.
      gamma1: floats `[q rank]`: the weights of the q latent's norm.
      beta1: floats `[q rank]`: that norm's bias, or None.
      wuq: int8 or floats `[1, q rank / C0, heads * (nope + rope), C0]`: the up projection, to each
        head's nope and then rope channels.
      de_scale1: `[heads * (nope + rope)]`: its scales, as `de_scale0`.
      gamma2: floats `[latent]`: the weights of the latent's norm.
      wuk: floats `[heads, nope, latent]`, or `[heads, latent / 16, nope, 16]`: for absorption.
      gamma0: floats `[hidden]`: the weights of the input norm, which runs only if they are given.
      beta0: floats `[hidden]`: that norm's bias, or None.
      quant_scale0: one value: the static scale of the down projection's input.
      quant_offset0: one value, from -128 to 127: that input's zero point.
      bias0: int32 `[latent + rope + q rank]`, added to the sums. It carries the correction for the
        zero point, so only a zero point of 0 can go without it.
      quant_scale1: one value, as `quant_scale0`.
      quant_offset1: one value, as `quant_offset0`.
      bias1: int32 `[heads * (nope + rope)]`, as `bias0`.
      quant_mode: `"per_tensor_quant_asymm"`, `"per_token_quant_symm"` or `"no_quant"`, or its code.
        None is the default.

    Returns:
      `Weights` of one layer, without the V and output projections.

    Raises:
      ValueError: a shape, a scale, an offset or `quant_mode` is wrong; something that the mode
        needs is missing; `beta0` comes without `gamma0`; or the int8 sums might not fit int32.
      TypeError: an argument has the wrong type or dtype.
    """
    mode = mode_name("quant_mode", quant_mode, QUANT_MODES)
    if mode == "per_token_quant_asymm":
        usable = checks.either([other for other in QUANT_MODES if other != mode])
        raise ValueError(f"quant_mode is {mode!r}, which has no Ascend kernel: expected {usable}")
    checks.array("gamma1", gamma1, q_rank=None)
    checks.array("gamma2", gamma2, latent=None)
    rank, latent = len(gamma1), len(gamma2)
    absorb = _unpack_wuk(wuk, latent)
    heads, nope, _ = absorb.shape

    down = _unpack("wdqkv", wdqkv, mode)
    (down_width, hidden), rope = down.shape, len(down) - latent - rank
    if rope <= 0 or rope % 2:
        raise ValueError(
            f"wdqkv has {down_width} outputs, expected gamma2's {latent}, an even rope width "
            f"and gamma1's {rank}"
        )
    up = _unpack("wuq", wuq, mode, fan_in=rank, fan_out=heads * (nope + rope))
    down_all = _projection(0, down, mode, de_scale0, quant_scale0, quant_offset0, bias0)
    up_all = _projection(1, up, mode, de_scale1, quant_scale1, quant_offset1, bias1)

    if beta0 is not None:
        require("gamma0", gamma0, "beta0")
    by_head = np.arange(len(up)).reshape(heads, -1)
    down_weights = DownWeights(
        input_norm=None if gamma0 is None else _norm(0, gamma0, beta0, hidden),
        q_down=take_rows(down_all, np.arange(latent + rope, down_width)),
        q_norm=_norm(1, gamma1, None if mode == "no_quant" else beta1, rank),
        kv_down=take_rows(down_all, np.arange(latent + rope)),
        kv_norm=_norm(2, gamma2, None, latent),
    )
    up_weights = PreprocessUp(
        q_nope_up=take_rows(up_all, by_head[:, :nope].ravel()),
        q_rope_up=take_rows(up_all, by_head[:, nope:].ravel()),
        absorb=absorb,
    )
    config = Config(
        hidden_size=hidden,
        num_attention_heads=heads,
        q_lora_rank=rank,
        kv_lora_rank=latent,
        qk_nope_head_dim=nope,
        qk_rope_head_dim=rope,
        v_head_dim=nope,
        rope_interleave=False,
    )
    return MlaWeights(config, down_weights, up_weights)


def _norm(stage: int, gamma: Tensor, beta: Tensor | None, size: int) -> Norm:
    beta = None if beta is None else as_row(f"beta{stage}", beta, size)
    return Norm(_EPS, as_row(f"gamma{stage}", gamma, size), beta)


def _unpack(
    name: str, nz: Tensor, mode: str, fan_in: int | None = None, fan_out: int | None = None
) -> Array:
    """`[1, K/C0, N, C0]` to `[N, K]`."""
    checks.array(f"{name} (for {mode})", nz, FLOATS if mode == "no_quant" else (INT8,))
    block = nz_block(nz.dtype)
    blocks = None if fan_in is None else -(-fan_in // block)
    checks.array(name, nz, batch=1, k_blocks=blocks, n=fan_out, block=block)
    return _from_nz(nz)[0, :, :fan_in]


def _unpack_wuk(wuk: Tensor, latent: int) -> Array:
    checks.array("wuk", wuk, FLOATS)
    if wuk.ndim != 4:
        checks.array("wuk", wuk, heads=None, nope=None, latent=latent)
        return jnp.asarray(wuk)
    block = nz_block(wuk.dtype)
    checks.array("wuk", wuk, heads=None, blocks=-(-latent // block), nope=None, block=block)
    return _from_nz(wuk)[..., :latent]


@jax.jit
def _from_nz(nz: Array) -> Array:
    return nz.swapaxes(1, 2).reshape(len(nz), nz.shape[2], -1)


def _projection(
    stage: int,
    weight: Array,
    mode: str,
    de_scale: Tensor | None,
    scale: Scale | None,
    offset: Tensor | float | None,
    bias: Tensor | None,
) -> Projection:
    if mode == "no_quant":
        return Projection(weight)
    name, (fan_out, fan_in) = f"de_scale{stage}", weight.shape
    channel_scales = as_row(name, _decode_scale(name, require(name, de_scale, mode)), fan_out)
    if mode == "per_token_quant_symm":
        check_int8_sums(_MATRICES[stage], fan_in, "inputs")
        return Projection(weight, channel_scales, quantizer=Quantizer(INT8, via_fp16=True))

    scale_name, offset_name = f"quant_scale{stage}", f"quant_offset{stage}"
    scale = checks.scale(scale_name, require(scale_name, scale, mode), signed=True)
    offset = require(offset_name, offset, mode)
    known = known_offset(offset_name, offset)
    check_int8_sums(_MATRICES[stage], fan_in, "inputs", known)
    if bias is None and known != 0:
        raise ValueError(
            f"bias{stage} is missing, but {offset_name} is {'traced' if known is None else known}: "
            "pass the int32 bias, which carries the offset's correction"
        )
    code_bias = None if bias is None else _code_bias(f"bias{stage}", bias, weight)
    quantizer = Quantizer(INT8, static_input(scale, offset), via_fp16=True)
    return Projection(weight, channel_scales, code_bias=code_bias, quantizer=quantizer)


def _code_bias(name: str, bias: Tensor, weight: Array) -> Array:
    """`[1, N]`. It comes ready made, so the limit on the inputs does not bound it."""
    fan_out, fan_in = weight.shape
    checks.array(name, bias, (np.dtype(np.int32),), channels=fan_out)
    if not checks.is_traced(bias):
        largest, room = np.abs(np.asarray(bias, np.int64)).max(), MAX_INT32 - 128**2 * fan_in
        if largest > room:
            raise ValueError(
                f"{name} reaches {largest} in size, expected at most {room}: with the sums over "
                f"{fan_in} inputs, it must fit int32"
            )
    return jnp.asarray(bias)[None]


def _decode_scale(name: str, scale: Tensor) -> Tensor:
    """JAX cuts int64 to its low word, which is all that is needed, so both widths decode."""
    checks.array(name, scale)
    if not jnp.issubdtype(scale.dtype, jnp.integer) or scale.dtype.itemsize < 4:
        return scale
    return lax.bitcast_convert_type(scale.astype(np.uint32) & _SCALE_BITS, F32)
