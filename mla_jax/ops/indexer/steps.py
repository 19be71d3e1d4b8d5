"""The indexer's two steps, for arguments that have been checked."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, field_codecs
from mla_jax.cache.rows import write_to
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.models.config import Config
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.indexer.scoring import Queries, Scoring, select_all, select_keys
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.qkv.xla import for_heads, tables_at
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.ops.quant_matmul.xla import project
from mla_jax.ops.write_cache.steps import finish_rows
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Projection, Rope
from pallas_kernels.common.tile_math import quantize_input, rms_norm, rotate
from pallas_kernels.finish_rows.operands import Rows
from pallas_kernels.qkv.operands import Side
from pallas_kernels.quant_matmul.operands import MatmulOperands


def index_tables(config: Config, positions: Array) -> Rope | None:
    return tables_at(config, positions, bool(config.indexer_rope_interleave))


def as_sides(weights: MlaWeights, dtype: np.dtype) -> tuple[Side, ...]:
    """The projections of x for the key and the head weights, if preprocess can take them."""
    own = weights.indexer
    if own is None or own.k_down.quantizer is not None or own.head_weights.quantizer is not None:
        return ()
    return Side(own.k_down, dtype), Side(own.head_weights, F32)


@dataclasses.dataclass(frozen=True)
class Indexer:
    """One call of a layer's indexer."""

    dispatcher: Dispatcher
    x: Array  # as the layer gets it, ahead of any input norm
    weights: MlaWeights
    rope: Rope | None  # from `index_tables`
    layer: LayerIndex | None
    sides: tuple[Array, ...] = ()  # what preprocess made of `as_sides`, if anything

    def write_keys(self, cache: Cache, slots: Array) -> Cache:
        own, keys = self.weights.indexer, cache.indexer
        assert own is not None and keys is not None
        if self.sides:
            projected = self.sides[0]
        else:
            operands = MatmulOperands(self._normed_x(), own.k_down, self._weight_layer)
            projected = self.dispatcher.run(QUANT_MATMUL, operands)
        rows = Rows(
            sources=(projected,),
            codecs=field_codecs(keys, self.layer),
            write=write_to(keys, slots),
            layer=self.layer,
            width=own.k_down.fan_out,
            norm=own.k_norm,
            stacked_norm=self._weight_layer is not None,
            is_centred=True,
            rope=self.rope,
            rope_pairs=bool(self.weights.config.indexer_rope_interleave),
        )
        (arrays,) = finish_rows(self.dispatcher, rows)
        return dataclasses.replace(cache, indexer=dataclasses.replace(keys, arrays=arrays))

    def select(self, q_latent: Array | None, cache: Cache, scoring: Scoring) -> Selected:
        """`[tokens, index_topk]`. The cache already has the tokens' own keys.

        A layer that has found that all keys are selected makes no `q_latent`.
        """
        k, keys = self.weights.config.index_topk, cache.indexer
        assert k is not None
        if q_latent is None or not may_be_sparse(k, scoring.bounded.page_table, cache):
            return select_all(scoring, k)
        assert keys is not None
        return select_keys(self.dispatcher, self._queries(q_latent), keys, scoring, k, self.layer)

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
        norm, target = self.weights.down.input_norm, self.dispatcher.target
        norm = one_layer_of_weights(norm, self._weight_layer, target)
        return rms_norm(self.x, norm).astype(self.x.dtype)

    def _rotate(self, values: Array) -> Array:
        """The first channels of `[tokens, heads, width]` turn, where attention's last ones do."""
        if self.rope is None:
            return values
        rope, pairs = self.rope.cos.shape[1], bool(self.weights.config.indexer_rope_interleave)
        rotated = rotate(values[..., :rope].astype(F32), for_heads(self.rope), pairs)
        return jnp.concatenate([rotated.astype(values.dtype), values[..., rope:]], axis=2)
