"""The V projection and the output gate on XLA."""

import jax
from jax import Array

from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.tile_math import dot
from pallas_kernels.project_out.operands import ValuesOperands


def project_values(operands: ValuesOperands, target: Target) -> Array:
    latents = operands.latents
    value_up = one_layer_of_weights(operands.value_up, operands.layer, target)
    values = jax.vmap(dot, in_axes=(1, 0), out_axes=1)(latents, value_up).astype(latents.dtype)
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def apply_gate(values: Array, gate: Array) -> Array:
    """`values` is `[tokens, heads * v]`."""
    tokens, heads, _ = gate.shape
    by_head = values.reshape(tokens, heads, values.shape[1] // heads).astype(F32)
    return (by_head * gate.astype(F32)).astype(values.dtype).reshape(values.shape)
