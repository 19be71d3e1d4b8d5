"""The K and V projections on XLA."""

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.ops.quant_matmul import cpu
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import precision

# From here, the CPU's faster float32 product repays it for widening the weights.
_CPU_WIDENS_FROM_TOKENS = 256


@record
class ExpandOperands:
    latent: Array  # [tokens, latent]
    key_up: Array  # [heads, nope, latent]
    value_up: Array  # [heads, v, latent]
    layer: LayerIndex | None  # None unless the weights are stacked


def expand_kv(operands: ExpandOperands, target: Target) -> tuple[Array, Array]:
    matrices = operands.key_up, operands.value_up
    key_up, value_up = one_layer_of_weights(matrices, operands.layer, target)
    # XLA would join two products of one operand, and then copy their results apart.
    again = lax.optimization_barrier(operands.latent)
    return _expand(operands.latent, key_up, target), _expand(again, value_up, target)


def _expand(latent: Array, up: Array, target: Target) -> Array:
    """All heads are one 2-D product, whose result needs no transpose."""
    tokens, (heads, width, rank) = len(latent), up.shape
    common = jnp.promote_types(latent.dtype, up.dtype)
    if target.platform == "cpu" and tokens >= _CPU_WIDENS_FROM_TOKENS:
        common = F32
    left, right = latent.astype(common), up.reshape(heads * width, rank).astype(common)
    if target.platform == "cpu":
        flat = cpu.multiply(left, right)
    else:
        # It still sums in float32, but a GPU then keeps no float32 copy of the result.
        flat = lax.dot_general(left, right, (((1,), (1,)), ((), ())), precision=precision(common))
    return flat.astype(latent.dtype).reshape(tokens, heads, width)
