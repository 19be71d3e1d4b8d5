"""The indexer's two steps, for arguments that have been checked."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.batch import Batch, RowPlaces
from mla_jax.cache.cache import Cache, field_codecs
from mla_jax.cache.rows import write_to
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.models.config import Config
from mla_jax.models.indexer import rope_start
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.indexer import pools
from mla_jax.ops.indexer.pools import Pools
from mla_jax.ops.indexer.scoring import Queries, Scoring, select_all, select_keys
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.qkv.xla import for_heads, normed_x, tables_at
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.ops.write_cache.steps import finish_rows
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Projection, Rope
from pallas_kernels.common.tile_math import quantize_input, rotate
from pallas_kernels.finish_rows.operands import Rows
from pallas_kernels.qkv.operands import Side
from pallas_kernels.quant_matmul.operands import MatmulOperands


class Indexing(NamedTuple):
    """What the indexers of all layers take of a step."""

    scoring: Scoring
    rope: Rope | None
    pools: Pools | None  # with `index_kpool`

    @classmethod
    def of(cls, batch: Batch, rows: RowPlaces, cache: Cache, config: Config) -> "Indexing":
        assert config.index_topk is not None
        tokens, size = len(rows.positions), config.index_kpool
        if size is not None:
            completed = Pools.of(rows, size, len(batch.page_table))
            return cls(pools.scoring_of(batch, tokens, cache, config), None, completed)
        rope = tables_at(config, rows.positions, bool(config.indexer_rope_interleave))
        return cls(Scoring.of(batch, tokens, cache, config.index_topk), rope, None)


def as_sides(weights: MlaWeights, dtype: np.dtype) -> tuple[Side, ...]:
    """The indexer's projections of x, if preprocess can take them."""
    own = weights.indexer
    if own is None or own.k_down.quantizer is not None or own.head_weights.quantizer is not None:
        return ()
    sides = Side(own.k_down, dtype), Side(own.head_weights, F32)
    return sides if own.pool_gate is None else (*sides, Side(own.pool_gate, dtype))


@dataclasses.dataclass(frozen=True)
class Indexer:
    """One call of a layer's indexer."""

    dispatcher: Dispatcher
    x: Array  # as the layer gets it, ahead of any input norm
    weights: MlaWeights
    indexing: Indexing
    layer: LayerIndex | None
    sides: tuple[Array, ...] = ()  # what preprocess made of `as_sides`, if anything

    def write_keys(self, cache: Cache, slots: Array) -> Cache:
        own, keys = self.weights.indexer, cache.indexer
        assert own is not None and keys is not None
        key = self.sides[0] if self.sides else self._project_x(own.k_down)
        if own.pool_gate is None:
            return dataclasses.replace(cache, indexer=self._write(keys, slots, key))
        assert cache.tails and self.indexing.pools and own.pool_bias is not None
        gates = self.sides[2] if self.sides else self._project_x(own.pool_gate)
        cache = dataclasses.replace(cache, tails=self._write(cache.tails, slots, key, gates))
        return pools.write_keys(
            self.dispatcher, cache, self.indexing.pools, own.pool_bias, self.layer
        )

    def select(self, q_latent: Array | None, cache: Cache) -> Selected:
        """The cache already has the tokens' own keys.

        A layer that has found that all keys are selected makes no `q_latent`.
        """
        config, scoring, keys = self.weights.config, self.indexing.scoring, cache.indexer
        assert config.index_topk is not None
        k, table = config.index_topk // (config.index_kpool or 1), scoring.bounded.page_table
        if q_latent is None or not may_be_sparse(config.index_topk, table, cache):
            selected = select_all(scoring, k)
        else:
            assert keys is not None
            queries = self._queries(q_latent)
            selected = select_keys(self.dispatcher, queries, keys, scoring, k, self.layer)
        return pools.spread(selected, scoring, cache, config) if config.index_kpool else selected

    def _project_x(self, projection: Projection) -> Array:
        operands = MatmulOperands(self._normed_x(), projection, self._weight_layer)
        return self.dispatcher.run(QUANT_MATMUL, operands)

    def _write(self, target: Cache, slots: Array, key: Array, *others: Array) -> Cache:
        """Norms and rotates the key. The other fields are written as they are."""
        config, own = self.weights.config, self.weights.indexer
        assert own is not None
        rows = Rows(
            sources=(key, *others),
            codecs=field_codecs(target, self.layer),
            write=write_to(target, slots),
            layer=self.layer,
            width=own.k_down.fan_out,
            norm=own.k_norm,
            stacked_norm=self._weight_layer is not None,
            is_centred=True,
            rope=self.indexing.rope,
            rope_start=rope_start(config),
            rope_pairs=bool(config.indexer_rope_interleave),
        )
        (arrays,) = finish_rows(self.dispatcher, rows)
        return dataclasses.replace(target, arrays=arrays)

    def _queries(self, q_latent: Array) -> Queries:
        own = self.weights.indexer
        assert own is not None
        operands = MatmulOperands(q_latent, own.q_up, self._weight_layer)
        q = self.dispatcher.run(QUANT_MATMUL, operands)
        q = q.reshape(len(q), own.head_weights.fan_out, own.k_down.fan_out)
        head_weights = self.sides[1] if self.sides else self._head_weights(own.head_weights)
        return Queries(self._rotate(q), head_weights, weight_factor=own.q_up.fan_out**-0.5)

    def _head_weights(self, projection: Projection) -> Array:
        """The matmul's stage would round these few sums to x's dtype."""
        target = self.dispatcher.target
        projection = one_layer_of_weights(projection, self._weight_layer, target)
        inputs = quantize_input(self._normed_x(), projection.quantizer, self.x.dtype)
        return project(inputs, projection, target)

    @property
    def _weight_layer(self) -> LayerIndex | None:
        return self.weights.own_layer(self.layer)

    def _normed_x(self) -> Array:
        norm = self.weights.down.input_norm
        return normed_x(self.x, norm, self._weight_layer, self.dispatcher.target)

    def _rotate(self, values: Array) -> Array:
        """`values` is `[tokens, heads, width]`."""
        if (rope := self.indexing.rope) is None:
            return values
        config = self.weights.config
        start, pairs = rope_start(config), bool(config.indexer_rope_interleave)
        stop = start + config.qk_rope_head_dim
        rotated = rotate(values[..., start:stop].astype(F32), for_heads(rope), pairs)
        parts = values[..., :start], rotated.astype(values.dtype), values[..., stop:]
        return jnp.concatenate(parts, axis=2)
