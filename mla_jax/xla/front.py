"""Preprocess and prolog."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mla_jax.xla.layers import one_layer
from mla_jax.xla.matmul import pad_rows, project
from pallas_kernels.compat import CPU_HAS_BFLOAT16
from pallas_kernels.operands import Activations, Job, Norm, Projection, Results, Rope
from pallas_kernels.tile_math import (
    F32,
    absorbed_codes,
    encode,
    precision,
    quantize_input,
    rms_norm,
    rotate,
    rotate_tail,
)

_MOST_REDUCED_TOKENS = 64


def preprocess(job: Job, platform: str) -> Results:
    job = _one_layer(job)
    weights, dtype, tokens = job.weights, job.x.dtype, len(job.x)
    assert weights.absorb is not None and weights.q_rope_up is not None
    heads, nope, latent = weights.absorb.shape
    q_latent, kv = _project_down(job, platform, dtype)
    with jax.named_scope("project_up"):
        inputs = quantize_input(q_latent, weights.q_up.quantizer, dtype)
        q_nope = project(inputs, weights.q_up, platform).astype(dtype).reshape(tokens, heads, nope)
        q_rope = _round_to(project(inputs, weights.q_rope_up, platform), dtype)
    with jax.named_scope("absorb"):
        q_nope = _absorb(q_nope, weights.absorb, platform).astype(dtype)
        if weights.q_code_scale is not None:
            q_nope = absorbed_codes(q_nope, weights.q_code_scale.reshape(heads, 1, latent))
    with jax.named_scope("rotate"):
        q_rope = q_rope.reshape(tokens, heads, q_rope.shape[1] // heads)
        q_rope = rotate(q_rope, _for_heads(job.rope), job.rope_pairs).astype(dtype)
        k_rope = rotate(kv[:, latent:], job.rope, job.rope_pairs)
    return Results(
        q=(q_nope if job.head_major else q_nope.swapaxes(0, 1), q_rope),
        kv=tuple(map(encode, (rms_norm(kv[:, :latent], weights.kv_norm), k_rope), job.kv_formats)),
        q_latent=Activations(q_latent.astype(dtype)) if job.return_q_latent else None,
    )


def prolog(job: Job, platform: str) -> Results:
    job = _one_layer(job)
    weights, dtype = job.weights, job.x.dtype
    q_latent, kv = _project_down(job, platform, F32)
    with jax.named_scope("project_up"):
        inputs = quantize_input(q_latent, weights.q_up.quantizer, dtype)
        q = project(inputs, weights.q_up, platform).reshape(len(kv), job.heads, kv.shape[1])
    with jax.named_scope("rotate"):
        q = rms_norm(q, Norm(weights.kv_norm.eps))
        q = rotate_tail(q, _for_heads(job.rope), job.rope_pairs, dtype, _round_to)
        kv = rotate_tail(rms_norm(kv, weights.kv_norm), job.rope, job.rope_pairs, dtype, _round_to)
    return Results((q.astype(dtype),), (encode(kv, job.kv_formats[0]),), inputs)


def _one_layer(job: Job) -> Job:
    if not job.stacked:
        return job
    return dataclasses.replace(job, weights=one_layer(job.weights, job.layer))


def _project_down(job: Job, platform: str, rounding: DTypeLike) -> tuple[Array, Array]:
    """The up projection's input, and the kv row before its norm."""
    weights = job.weights

    def down(projection: Projection) -> Array:
        inputs = quantize_input(normed, projection.quantizer, job.x.dtype)
        return _round_to(project(inputs, projection, platform), rounding)

    with jax.named_scope("normalise"):
        normed = rms_norm(job.x, weights.input_norm)
    with jax.named_scope("project_down"):
        q = normed if weights.q_down is None else rms_norm(down(weights.q_down), weights.q_norm)
        return q, down(weights.kv_down)


def _absorb(q_nope: Array, absorb: Array, platform: str) -> Array:
    """`[heads, tokens, latent]`. In other forms than these, the CPU widens all of the weights."""
    common, q = jnp.promote_types(q_nope.dtype, absorb.dtype), pad_rows(q_nope, platform)
    is_cpu_bfloat16 = platform == "cpu" and common == jnp.bfloat16
    if is_cpu_bfloat16 and not CPU_HAS_BFLOAT16 and len(q) <= _MOST_REDUCED_TOKENS:
        absorbed = (q.swapaxes(0, 1)[..., None].astype(F32) * absorb[:, None].astype(F32)).sum(2)
    else:
        absorbed = lax.dot_general(
            q.astype(common),
            absorb.astype(common),
            (((2,), (1,)), ((1,), (0,))),
            precision=precision(common),
            preferred_element_type=common if is_cpu_bfloat16 else F32,  # it still sums in float32
        )
    return absorbed[:, : len(q_nope)]


def _for_heads(rope: Rope | None) -> Rope | None:
    return jax.tree.map(lambda table: table[:, None], rope)


def _round_to(values: Array, dtype: DTypeLike) -> Array:
    if dtype == jnp.bfloat16:  # XLA may drop a cast there and back, but never this
        return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    if dtype == jnp.float16:  # reduce_precision would flush float16's subnormals
        return lax.optimization_barrier(values.astype(dtype)).astype(F32)
    return values
