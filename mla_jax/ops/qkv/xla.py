"""The down projections on XLA, and what else preprocess and prolog both need there."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mla_jax.models.config import Config
from mla_jax.models.rope import rope_tables
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.ops.write_cache.steps import write_on_xla
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Activations, Norm, Projection, Rope
from pallas_kernels.common.tile_math import quantize_input, rms_norm, rotate_tail
from pallas_kernels.qkv.operands import DownWeights, QkvOperands, QkvResults, Side


def project_down(
    operands: QkvOperands, down: DownWeights, target: Target
) -> tuple[Array | None, Array, tuple[Array, ...]]:
    """The q latent and the kv row, ahead of their norms, and the sides. `down` is one layer's."""

    def through(projection: Projection) -> Array:
        inputs = take_x(operands, down, projection)
        return round_to(project(inputs, projection, target), operands.down_dtype)

    def beside(side: Side) -> Array:
        inputs = take_x(operands, down, side.projection)
        return project(inputs, side.projection, target).astype(side.dtype)

    with jax.named_scope("project_down"):
        q_latent = None if down.q_down is None else through(down.q_down)
        return q_latent, through(down.kv_down), tuple(map(beside, down.sides))


def take_x(operands: QkvOperands, down: DownWeights, projection: Projection) -> Activations:
    """x as the input of a projection. XLA does once what several of these have in common."""
    if operands.x_scale is not None:
        return Activations(operands.x, operands.x_scale)
    with jax.named_scope("normalise"):
        normed = rms_norm(operands.x, down.input_norm)
        return quantize_input(normed, projection.quantizer, operands.dtype)


def write_kv(operands: QkvOperands, results: QkvResults, target: Target) -> QkvResults:
    """Carries out `operands.write`, as a kernel that fuses it would."""
    assert operands.write is not None and results.kv is not None
    arrays = write_on_xla(operands.write, results.kv, operands.layer, target)
    return results._replace(kv=None, cache=arrays)


def normed_x(x: Array, norm: Norm | None, layer: LayerIndex | None, target: Target) -> Array:
    return rms_norm(x, one_layer_of_weights(norm, layer, target)).astype(x.dtype)


def project_normed(
    x: Array, norm: Norm | None, projection: Projection, layer: LayerIndex | None, target: Target
) -> Array:
    """Through float weights, to float32, which the result of no matmul kernel is."""
    inputs = Activations(normed_x(x, norm, layer, target))
    return project(inputs, one_layer_of_weights(projection, layer, target), target)


def for_heads(rope: Rope | None) -> Rope | None:
    """Tables that broadcast over `[tokens, heads, rope]`."""
    return jax.tree.map(lambda table: table[:, None], rope)


def rotate_end(values: Array, rope: Rope | None, pairs: bool) -> Array:
    """RoPE on the last channels of `[tokens, heads, width]`, which keep their dtype."""
    dtype = values.dtype
    return rotate_tail(values.astype(F32), for_heads(rope), pairs, dtype, round_to).astype(dtype)


def tables_at(config: Config, positions: Array, pairs: bool) -> Rope | None:
    """In that order of the channels, whatever the config's is."""
    if config.qk_rope_head_dim == 0:
        return None
    in_order = dataclasses.replace(config, rope_order="pairs" if pairs else "halves")
    return Rope(*rope_tables(in_order, positions))


def round_to(values: Array, dtype: DTypeLike) -> Array:
    """float32 values, with only the precision of `dtype`."""
    if dtype == jnp.bfloat16:  # XLA may drop a cast there and back, but never this.
        return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    if dtype == jnp.float16:  # `reduce_precision` would flush float16's subnormals.
        return lax.optimization_barrier(values.astype(dtype)).astype(F32)
    return values
