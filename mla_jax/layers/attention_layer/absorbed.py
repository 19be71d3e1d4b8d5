"""Attends to the short sequences of a batch whose q came without absorption.

Shapes are static, and these rows may be few or many. So they are packed together, and a loop takes
a fixed number at a time through absorption, `paged_attention` and the V projection.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.mla_preprocess.xla import absorb_into_q
from mla_jax.ops.paged_attention.stage import PAGED_ATTENTION, make_operands
from mla_jax.ops.project_out.op import PROJECT_VALUES
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.target import Target
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import to_bits
from pallas_kernels.paged_attention.operands import AttentionOperands, Finish
from pallas_kernels.project_out.operands import ValuesOperands

# An accelerator multiplies this many rows in about the time that it takes to read the weights.
_CPU_ROWS, _ROWS = 64, 256


def attend_absorbed(
    dispatcher: Dispatcher,
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    layer: LayerIndex | None,
    out: Array,
) -> Array:
    """Fills the rows of the live sequences into `out`, which is `[T, heads, v]`."""
    target, mask, (tokens, heads, _) = dispatcher.target, batch.mask, out.shape
    size = min(_CPU_ROWS if target.platform == "cpu" else _ROWS, tokens)
    weight_layer = weights.own_layer(layer)
    q_lens = jnp.where(mask.kv_lens > 0, jnp.diff(mask.cu_q_lens), 0)
    packed = jnp.pad(jnp.cumsum(q_lens, dtype=jnp.int32), (1, 0))

    def run_rows(index: Array, bits: Array) -> Array:
        assert weights.value_up is not None
        bounds = packed - index * size
        own = RaggedMask(mask.kv_lens, packed).slice_rows(index * size, size)
        row, sequence = jnp.arange(size, dtype=jnp.int32), own.sequence_of_rows(size)
        rows = jnp.where(
            row < bounds[-1], mask.cu_q_lens[sequence] + row - bounds[sequence], tokens
        )
        q_nope, q_rope = (part.at[rows].get(mode="clip") for part in q)

        q_nope = absorb(q_nope, weights, layer, target)
        part = Batch(batch.page_table, own)
        operands = attention_operands((q_nope, q_rope), weights, cache, part, layer)
        latents = dispatcher.run(PAGED_ATTENTION, operands).out
        values = dispatcher.run(
            PROJECT_VALUES, ValuesOperands(latents, weights.value_up, weight_layer)
        )
        return bits.at[rows].set(to_bits(values.reshape(size, heads, -1)), mode="drop")

    # `out` is kept as bits, since the CPU would widen all of a bfloat16 array to update it.
    bits = to_bits(out)
    bits = lax.fori_loop(jnp.int32(0), -(-packed[-1] // size), run_rows, bits)
    return lax.bitcast_convert_type(bits, out.dtype)


def attention_operands(
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    layer: LayerIndex | None,
) -> AttentionOperands:
    """For an absorbed q, with the layer's scale and any sinks."""
    operands = make_operands(*q, cache, batch, weights.config.softmax_scale, layer, with_lse=False)
    if weights.sinks is None:
        return operands
    finish = Finish(sinks=weights.sinks, sink_layer=weights.own_layer(layer))
    return dataclasses.replace(operands, finish=finish)


def absorb(q_nope: Array, weights: MlaWeights, layer: LayerIndex | None, target: Target) -> Array:
    """From `[tokens, heads, nope]` to `[tokens, heads, latent]`."""
    key_up = one_layer_of_weights(weights.up.absorb, weights.own_layer(layer), target)
    return absorb_into_q(q_nope, key_up, target.platform).astype(q_nope.dtype).swapaxes(0, 1)
