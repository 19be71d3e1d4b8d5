"""The prolog on XLA. This is the plainest statement of its steps. It never fuses the write."""

import jax
from jax import Array, lax

from mla_jax.ops.qkv.xla import for_heads, project_down, project_normed, round_to
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.operands import Activations, Rope
from pallas_kernels.common.row_codecs import encode
from pallas_kernels.common.tile_math import quantize_input, rms_norm, rotate, rotate_tail
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.operands import QkvResults


def mla_prolog(operands: PrologOperands, target: Target) -> QkvResults:
    down, up = one_layer_of_weights((operands.down, operands.up), operands.weight_layer, target)
    dtype, rope, pairs = operands.dtype, operands.rope, operands.rope_pairs
    raw_q, kv, sides = project_down(operands, down, target)
    assert raw_q is not None
    q_latent = rms_norm(raw_q, down.q_norm)
    with jax.named_scope("project_up"):
        inputs = quantize_input(q_latent, up.q_up.quantizer, dtype)
        q = project(inputs, up.q_up, target)
        q = q.reshape(len(kv), operands.num_heads, operands.head_dim)
    with jax.named_scope("rotate"):
        q = _rotate_in_place(rms_norm(q, operands.head_norm).astype(dtype), rope, pairs)
        kv = rotate_tail(rms_norm(kv, down.kv_norm), rope, pairs, dtype, round_to)
    latent = inputs if operands.returns_latent_codes else Activations(q_latent.astype(dtype))
    return QkvResults((q,), (encode(kv, operands.kv_codecs[0]),), latent, sides=sides)


def project_side(operands: PrologOperands, target: Target) -> Array:
    """The compressors' projection alone, beside a kernel that does the rest."""
    norm, (side,) = operands.down.input_norm, operands.down.sides
    return project_normed(operands.x, norm, side.projection, operands.weight_layer, target)


def _rotate_in_place(q: Array, rope: Rope | None, pairs: bool) -> Array:
    """To join the rotated channels to the others, XLA would keep a second float32 copy of q."""
    if rope is None:
        return q
    start = q.shape[2] - rope.cos.shape[1]
    tail = rotate(round_to(q[..., start:].astype(F32), q.dtype), for_heads(rope), pairs)
    return lax.dynamic_update_slice_in_dim(q, tail.astype(q.dtype), start, axis=2)
