"""Unpacks the preprocess operator's FRACTAL_NZ weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax import checks
from mla_jax.ascend.modes import QUANT_MODES, mode_name, require
from mla_jax.checks import F32, FLOATS, INT8
from mla_jax.config import Config
from mla_jax.layouts import nz_block
from mla_jax.quantization import affine, as_device_array, as_row, take_rows
from mla_jax.weights import Weights
from pallas_kernels.operands import Layer, Norm, Projection, Quantizer

_EPS = 1e-6
# An int64 scale holds the top 19 bits of a float32 in its low word.
_SCALE_BITS = np.uint32(0xFFFFE000)


def prepare_preprocess(
    wdqkv: Any,
    de_scale0: Any,
    gamma1: Any,
    beta1: Any,
    wuq: Any,
    de_scale1: Any,
    gamma2: Any,
    wuk: Any,
    *,
    gamma0: Any = None,
    beta0: Any = None,
    quant_scale0: Any = None,
    quant_offset0: Any = None,
    bias0: Any = None,
    quant_scale1: Any = None,
    quant_offset1: Any = None,
    bias1: Any = None,
    quant_mode: str | int = "per_token_quant_symm",
) -> Weights:
    """Unpacks the operator's weights once, for `preprocess_prepared` or `mla_jax.mla_preprocess`.

    With `gamma0`, the input norm is applied. What `quant_mode` has no use for is ignored.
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
    front = Layer(
        input_norm=None if gamma0 is None else _norm(0, gamma0, beta0, hidden),
        q_down=take_rows(down_all, np.arange(latent + rope, down_width)),
        q_norm=_norm(1, gamma1, None if mode == "no_quant" else beta1, rank),
        kv_down=take_rows(down_all, np.arange(latent + rope)),
        kv_norm=_norm(2, gamma2, None, latent),
        q_up=take_rows(up_all, by_head[:, :nope].ravel()),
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
    return Weights(config, front)


def _norm(stage: int, gamma: Any, beta: Any, size: int) -> Norm:
    beta = None if beta is None else as_row(f"beta{stage}", beta, size)
    return Norm(_EPS, as_row(f"gamma{stage}", gamma, size), beta)


def _unpack(
    name: str, nz: Any, mode: str, fan_in: int | None = None, fan_out: int | None = None
) -> Array:
    """`[1, K/C0, N, C0]` to `[N, K]`."""
    checks.array(f"{name} (for {mode})", nz, FLOATS if mode == "no_quant" else (INT8,))
    block = nz_block(nz.dtype)
    blocks = None if fan_in is None else -(-fan_in // block)
    checks.array(name, nz, batch=1, k_blocks=blocks, n=fan_out, block=block)
    return _from_nz(nz)[0, :, :fan_in]


def _unpack_wuk(wuk: Any, latent: int) -> Array:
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
    stage: int, weight: Array, mode: str, de_scale: Any, scale: Any, offset: Any, bias: Any
) -> Projection:
    if mode == "no_quant":
        return Projection(weight)
    name, fan_out = f"de_scale{stage}", len(weight)
    channel_scales = as_row(name, _decode_scale(name, require(name, de_scale, mode)), fan_out)
    quantizer = Quantizer(INT8, via_fp16=True)
    if mode == "per_token_quant_symm":
        return Projection(weight, channel_scales, quantizer=quantizer)

    names = f"quant_scale{stage}", f"quant_offset{stage}"
    constants = affine(names, require(names[0], scale, mode), require(names[1], offset, mode))
    if bias is not None:
        bias = as_device_array(f"bias{stage}", bias)
        checks.array(f"bias{stage}", bias, (np.dtype(np.int32),), channels=fan_out)
        bias = bias[None]
    quantizer = dataclasses.replace(quantizer, affine=constants)
    return Projection(weight, channel_scales, code_bias=bias, quantizer=quantizer)


def _decode_scale(name: str, scale: Any) -> Any:
    """JAX cuts int64 to its low word, which is all that is needed, so both widths decode."""
    checks.array(name, scale)
    if not jnp.issubdtype(scale.dtype, jnp.integer) or scale.dtype.itemsize < 4:
        return scale
    return lax.bitcast_convert_type(scale.astype(np.uint32) & _SCALE_BITS, F32)
