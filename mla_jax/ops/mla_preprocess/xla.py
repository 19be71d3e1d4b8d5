"""Preprocess on XLA. This is the plainest statement of its steps. It never fuses the write."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.ops.qkv.xla import for_heads, project_down, round_to, take_x
from mla_jax.ops.quant_matmul.cpu import narrow_to_fp8, pad_tokens
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32, FP8
from pallas_kernels.common.compat import CPU_HAS_BFLOAT16
from pallas_kernels.common.operands import Activations
from pallas_kernels.common.row_codecs import encode
from pallas_kernels.common.tile_math import (
    absorbed_codes,
    precision,
    quantize_input,
    rms_norm,
    rotate,
)
from pallas_kernels.gpu.rows import pad_for_tma
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, PreprocessUp
from pallas_kernels.mla_preprocess.q_codes import QCodes
from pallas_kernels.qkv.operands import QkvResults

_MOST_REDUCED_TOKENS = 64


def mla_preprocess(operands: PreprocessOperands, target: Target) -> QkvResults:
    down, up = one_layer_of_weights((operands.down, operands.up), operands.weight_layer, target)
    tokens, dtype, platform = len(operands.x), operands.dtype, target.platform
    heads, nope, latent = operands.num_heads, operands.nope_width, operands.latent_width
    raw_q, kv, sides = project_down(operands, down, target)
    q_latent = whole = None if raw_q is None else rms_norm(raw_q, down.q_norm)
    if down.keeps_raw_q and q_latent is not None and raw_q is not None:
        whole = jnp.concatenate([q_latent, raw_q], axis=1)
    with jax.named_scope("project_up"):
        if whole is None:
            inputs = take_x(operands, down, up.q_nope_up)
        else:
            inputs = quantize_input(whole, up.q_nope_up.quantizer, dtype)
        q_nope = project(inputs, up.q_nope_up, target).astype(dtype).reshape(tokens, heads, nope)
    if isinstance(up, PreprocessUp):
        with jax.named_scope("absorb"):
            by_head = absorb_into_q(q_nope, up.absorb, platform).astype(dtype)
            if up.q_code_scale is not None:
                by_head = absorbed_codes(by_head, up.q_code_scale.reshape(heads, 1, latent))
        q = [by_head if operands.head_major else by_head.swapaxes(0, 1)]
    else:
        q = [q_nope.swapaxes(0, 1) if operands.head_major else q_nope]
    fields = [rms_norm(kv[:, :latent], down.kv_norm)]
    if up.q_rope_up is not None:
        with jax.named_scope("project_up"):
            q_rope = round_to(project(inputs, up.q_rope_up, target), dtype)
        with jax.named_scope("rotate"):
            q_rope = q_rope.reshape(tokens, heads, operands.rope_width)
            q.append(rotate(q_rope, for_heads(operands.rope), operands.rope_pairs).astype(dtype))
            fields.append(rotate(kv[:, latent:], operands.rope, operands.rope_pairs))
    encoded = tuple(map(encode, fields, operands.kv_codecs))
    results = QkvResults(tuple(q), encoded, None, sides=sides)
    if operands.return_q_latent and q_latent is not None:
        wanted = inputs if operands.returns_latent_codes else Activations(q_latent.astype(dtype))
        results = results._replace(q_latent=wanted)
    if operands.return_gate_input:
        floats = whole if down.keeps_raw_q else rms_norm(operands.x, down.input_norm)
        assert floats is not None
        results = results._replace(gate_input=pad_for_tma(floats.astype(dtype)))
    return results if operands.q_codes is None else quantize_q(results, operands.q_codes, target)


def scale_q(results: QkvResults, factors: Array, head_major: bool) -> QkvResults:
    """By a float32 factor for each token."""
    by_token = factors[:, None, None]
    own = by_token.swapaxes(0, 1) if head_major else by_token, by_token
    with jax.named_scope("scale_q"):
        pairs = zip(results.q, own, strict=False)
        return results._replace(q=tuple((q.astype(F32) * by).astype(q.dtype) for q, by in pairs))


def quantize_q(results: QkvResults, codes: QCodes, target: Target) -> QkvResults:
    def encode_q(q: Array, multiplier: Array) -> Array:
        is_slow_cast = target.platform == "cpu" and codes.dtype == FP8
        return narrow_to_fp8(q * multiplier) if is_slow_cast else codes.encode(q, multiplier)

    with jax.named_scope("quantize_q"):
        nope, *rope = (round_to(part.astype(F32), part.dtype) for part in results.q)
        if codes.scale is not None:
            multiplier = codes.static_multiplier()
            return results._replace(q=tuple(encode_q(q, multiplier) for q in (nope, *rope)))
        multiplier, scale = codes.own_scaling(jnp.abs(nope).max(axis=2, keepdims=True))
        return results._replace(q=(encode_q(nope, multiplier), *results.q[1:]), q_scale=scale)


def absorb_into_q(q_nope: Array, absorb: Array, platform: str) -> Array:
    """Takes `[tokens, heads, nope]` to `[heads, tokens, latent]`.

    A plain einsum would make the CPU widen all of the weights to float32 first.
    """
    common = jnp.promote_types(q_nope.dtype, absorb.dtype)
    q = pad_tokens(q_nope) if platform == "cpu" else q_nope
    is_cpu_bfloat16 = platform == "cpu" and common == jnp.bfloat16
    if is_cpu_bfloat16 and not CPU_HAS_BFLOAT16 and len(q) <= _MOST_REDUCED_TOKENS:
        absorbed = (q.swapaxes(0, 1)[..., None].astype(F32) * absorb[:, None].astype(F32)).sum(2)
    else:
        absorbed = lax.dot_general(
            q.astype(common),
            absorb.astype(common),
            (((2,), (1,)), ((1,), (0,))),
            precision=precision(common),
            preferred_element_type=common if is_cpu_bfloat16 else F32,  # It still sums in float32.
        )
    return absorbed[:, : len(q_nope)]
