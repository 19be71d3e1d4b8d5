"""The indexer's two steps, for arguments that have been checked."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache, count_rows, field_codecs
from mla_jax.cache.entries import bounding_mask
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.cache.rows import write_to
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.indexer import xla
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.paged_attention.stage import paged_keys
from mla_jax.ops.qkv.xla import for_heads, tables_at
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.ops.top_k.op import TOP_K
from mla_jax.ops.write_cache.steps import finish_rows
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import quantize_input, rms_norm, rotate
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.finish_rows.operands import FinishOperands
from pallas_kernels.index_scores import entry
from pallas_kernels.index_scores.gpu_tiling import GpuTiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.index_scores.tpu_tiling import TpuTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.top_k.operands import TopKOperands

INDEX_SCORES: Stage[ScoreOperands, Array] = Stage(
    name="index_scores",
    count_tokens=lambda operands: len(operands.q),
    xla=xla.index_scores,
    kernel=entry.index_scores,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)


@dataclasses.dataclass(frozen=True)
class Indexer:
    """One call of a layer's indexer."""

    dispatcher: Dispatcher
    x: Array  # as the layer gets it, ahead of any input norm
    weights: MlaWeights
    positions: Array
    layer: LayerIndex | None

    def write_keys(self, cache: Cache, slots: Array) -> Cache:
        own, keys = self.weights.indexer, cache.indexer
        assert own is not None and keys is not None
        operands = MatmulOperands(self._normed_x(), own.k_down, self._weight_layer)
        config, pairs = self.weights.config, bool(self.weights.config.indexer_rope_interleave)
        finishing = FinishOperands(
            sources=(self.dispatcher.run(QUANT_MATMUL, operands),),
            codecs=field_codecs(keys, self.layer),
            write=write_to(keys, slots),
            layer=self.layer,
            width=own.k_down.fan_out,
            norm=own.k_norm,
            stacked_norm=self._weight_layer is not None,
            is_centred=True,
            rope=tables_at(config, self.positions, pairs),
            rope_pairs=pairs,
        )
        written = dataclasses.replace(keys, arrays=finish_rows(self.dispatcher, finishing))
        return dataclasses.replace(cache, indexer=written)

    def select(self, q_latent: Array | None, cache: Cache, batch: Batch) -> Selected:
        """`[tokens, index_topk]`. The cache already has the tokens' own keys.

        A layer that has found that all keys are selected makes no `q_latent`.
        """
        k, keys = self.weights.config.index_topk, cache.indexer
        assert k is not None
        if q_latent is None or not may_be_sparse(k, batch.page_table, cache):
            return select_all(self.positions + 1, k)
        assert keys is not None
        q, head_weights = self._queries(q_latent)
        return select_keys(self.dispatcher, q, head_weights, keys, batch, k, self.layer)

    def _queries(self, q_latent: Array) -> tuple[Array, Array]:
        own, target, dtype = self.weights.indexer, self.dispatcher.target, self.x.dtype
        assert own is not None
        q = self.dispatcher.run(
            QUANT_MATMUL, MatmulOperands(q_latent, own.q_up, self._weight_layer)
        )
        q = q.reshape(len(q), own.head_weights.fan_out, own.k_down.fan_out)
        # The matmul's stage would round these few sums to x's dtype.
        projection = one_layer_of_weights(own.head_weights, self._weight_layer, target)
        inputs = quantize_input(self._normed_x(), projection.quantizer, dtype)
        head_weights = project(inputs, projection, target) * own.q_up.fan_out**-0.5
        return self._rotate(q), head_weights

    @property
    def _weight_layer(self) -> LayerIndex | None:
        return self.weights.own_layer(self.layer)

    def _normed_x(self) -> Array:
        norm, target = self.weights.down.input_norm, self.dispatcher.target
        norm = one_layer_of_weights(norm, self._weight_layer, target)
        return rms_norm(self.x, norm).astype(self.x.dtype)

    def _rotate(self, values: Array) -> Array:
        """The first channels of `[tokens, heads, width]` turn, where attention's last ones do."""
        config = self.weights.config
        rope, pairs = config.qk_rope_head_dim, bool(config.indexer_rope_interleave)
        if rope == 0:
            return values
        tables = for_heads(tables_at(config, self.positions, pairs))
        rotated = rotate(values[..., :rope].astype(F32), tables, pairs).astype(values.dtype)
        return jnp.concatenate([rotated, values[..., rope:]], axis=2)


def select_all(keys: Array, k: int) -> Selected:
    """The selection of tokens that have that many `keys`, and at most `k`."""
    columns = jnp.arange(k, dtype=jnp.int32)[None]
    return Selected(jnp.where(columns < keys[:, None], columns, -1), jnp.zeros(len(keys), bool))


def select_keys(
    dispatcher: Dispatcher,
    q: Array,
    head_weights: Array,
    keys: Cache,
    batch: Batch,
    k: int,
    layer: LayerIndex | None,
) -> Selected:
    """Scores and selects a block of tokens at a time. A choice among NaN scores is faulty."""

    def select(mask: RaggedMask, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        block = Batch(batch.page_table, bounding_mask(mask, keys))
        scores = dispatcher.run(INDEX_SCORES, score_operands(*inputs, keys, block, layer))
        lengths = count_rows(mask.keys_of_rows(len(scores)), keys)
        is_seen = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
        is_faulty = (jnp.isnan(scores) & is_seen).any(axis=1) & (lengths > k)
        indices = dispatcher.run(TOP_K, TopKOperands(scores, lengths, k))
        # XLA would otherwise keep the scores all through attention, and look at them last.
        return lax.optimization_barrier((indices, is_faulty.astype(jnp.int32)))

    def padding() -> tuple[Array, Array]:
        empty = jnp.full((len(q), k), -1, jnp.int32), jnp.zeros(len(q), jnp.int32)
        return varying_over(varying_axes(keys, batch, layer), empty)

    rows = rows_at_a_time(batch.page_table.shape[1] * keys.page_size)
    indices, is_faulty = in_row_blocks(select, batch.mask, (q, head_weights), rows, padding)
    return Selected(indices, is_faulty != 0)


def score_operands(
    q: Array, head_weights: Array, keys: Cache, batch: Batch, layer: LayerIndex | None
) -> ScoreOperands:
    source = paged_keys(keys, batch.page_table, layer)
    codes, *scales = source.arrays
    source = dataclasses.replace(source, arrays=(codes,))
    return ScoreOperands(q, head_weights, source, scales[0].array if scales else None, batch.mask)
