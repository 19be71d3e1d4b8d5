"""Shares a prepared batch's keys among a GPU's SMs, for each kernel that a layer will launch."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.models.config import indexer_shape, selection_width
from mla_jax.ops.indexer.scoring import INDEX_SCORES, Queries, Scoring, score_operands
from mla_jax.ops.paged_attention.selection import gathered_operands
from mla_jax.ops.paged_attention.stage import (
    GATHERED_ATTENTION,
    PAGED_ATTENTION,
    WINDOW_ATTENTION,
    make_operands,
)
from mla_jax.ops.prepare_batch.prepared import PreparedBatch
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import placeholder
from pallas_kernels.index_scores.gpu_tiling import GpuTiling as ScoreTiling
from pallas_kernels.paged_attention.gpu_plan import Plan, plan_for
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands


@dataclasses.dataclass(frozen=True)
class Planner:
    """It asks for each stage's tiling with the shapes that a layer will have."""

    dispatcher: Dispatcher
    prepared: PreparedBatch
    heads: int
    dtype: np.dtype  # x's
    cache: Cache

    def with_plans(self) -> PreparedBatch:
        prepared, cache = self.prepared, self.cache
        v4, indexing, selected = prepared.v4, prepared.indexing, prepared.selected
        if cache.window_rows is None:
            over_rows = self._planned(PAGED_ATTENTION, cache, prepared.over_rows)
        else:
            over_rows = self._planned(WINDOW_ATTENTION, cache.window_rows, prepared.over_rows)
        if v4 is not None and v4.entries is not None:
            v4 = v4._replace(entries=self._planned(PAGED_ATTENTION, cache, v4.entries))
        if indexing is not None:
            indexing = indexing._replace(scoring=self._planned_scoring(indexing.scoring))
        if selected is not None and selected.gathered is not None:
            gathered = self._planned(GATHERED_ATTENTION, cache, selected.gathered)
            selected = selected._replace(gathered=gathered)
        return dataclasses.replace(
            prepared, over_rows=over_rows, v4=v4, indexing=indexing, selected=selected
        )

    def _planned(
        self, stage: Stage[AttentionOperands, Attended], cache: Cache, batch: Batch
    ) -> Batch:
        q_nope, q_rope, *_ = (
            placeholder((self._tokens, self.heads, width), self.dtype)
            for width in (*cache.widths, 0)
        )
        operands = make_operands(q_nope, q_rope, cache, batch, 1.0, self._layer, with_lse=True)
        if stage is GATHERED_ATTENTION:
            operands = gathered_operands(operands, batch)
        if not isinstance(tiling := self.dispatcher.tiling_of(stage, operands), GpuTiling):
            return batch
        plan = plan_for(batch.plan, batch.mask, self._tokens, tiling.cut(operands))
        return batch._replace(plan=plan)

    def _planned_scoring(self, scoring: Scoring) -> Scoring:
        slots = placeholder((self._tokens, selection_width(self.prepared.config)), jnp.int32)
        gathered = Batch(slots, scoring.gathered, plan=scoring.gathered_plan)
        return scoring._replace(
            bounded=scoring.bounded._replace(plan=self._plan_of_scores(scoring.bounded)),
            gathered_plan=self._planned(GATHERED_ATTENTION, self.cache, gathered).plan,
        )

    def _plan_of_scores(self, batch: Batch) -> Plan | None:
        shape, keys = indexer_shape(self.prepared.config), self.cache.indexer
        if shape is None or keys is None:
            return batch.plan
        q = placeholder((self._tokens, *shape), self.dtype)
        queries = Queries(q, placeholder(q.shape[:2], F32))
        operands = score_operands(queries, keys, batch, self._layer)
        if not isinstance(tiling := self.dispatcher.tiling_of(INDEX_SCORES, operands), ScoreTiling):
            return batch.plan
        return plan_for(batch.plan, batch.mask, self._tokens, tiling.cut(operands))

    @property
    def _tokens(self) -> int:
        return len(self.prepared.slots)

    @property
    def _layer(self) -> LayerIndex | None:
        layers = self.cache.num_layers
        return None if layers is None else LayerIndex(jnp.zeros(1, jnp.int32), layers)
