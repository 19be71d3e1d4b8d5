"""From the indexer's q to a selection: the scores, and the choice among them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache, count_rows
from mla_jax.cache.entries import bounding_mask
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.ops.indexer import xla
from mla_jax.ops.paged_attention.selection import Selected, gathered_mask
from mla_jax.ops.paged_attention.stage import paged_keys
from mla_jax.ops.top_k.op import TOP_K
from mla_jax.runtime.stages import Dispatcher, Stage
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.index_scores import entry
from pallas_kernels.index_scores.gpu_tiling import GpuTiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.index_scores.tpu_tiling import TpuTiling
from pallas_kernels.paged_attention.gpu_plan import Plan
from pallas_kernels.top_k import entry as top_k_entry
from pallas_kernels.top_k.operands import Located, LocateOperands, RowPages, TopKOperands

INDEX_SCORES: Stage[ScoreOperands, Array] = Stage(
    name="index_scores",
    count_tokens=lambda operands: len(operands.q),
    xla=xla.index_scores,
    kernel=entry.index_scores,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)
# A GPU's top-k also looks for NaN, and finds the slots.
_LOCATE: Stage[LocateOperands, Located] = Stage(
    name=TOP_K.name,
    count_tokens=TOP_K.count_tokens,
    xla=lambda operands, target: xla.located(operands, TOP_K.xla(operands, target)),
    kernel=top_k_entry.locate,
    tilings={"gpu": TOP_K.tilings["gpu"]},
)


class Scoring(NamedTuple):
    """What an indexer takes of a batch."""

    mask: RaggedMask  # It counts tokens.
    bounded: Batch  # for the scores
    keys: Array  # [tokens]: the tokens that each sees
    lengths: Array  # [tokens]: the rows that stand for those, among which it selects
    sequences: Array  # [tokens]
    gathered: RaggedMask  # over the selected keys
    gathered_plan: Plan | None = None

    @classmethod
    def of(cls, batch: Batch, tokens: int, cache: Cache, k: int) -> "Scoring":
        """`cache` has the keys, or the rows that they stand for."""
        mask = batch.mask
        bounded = Batch(batch.page_table, bounding_mask(mask, cache))
        keys = mask.keys_of_rows(tokens)
        lengths = count_rows(keys, cache)
        gathered = gathered_mask(jnp.minimum(lengths, k))
        return cls(mask, bounded, keys, lengths, mask.sequence_of_rows(tokens), gathered)

    def pages(self, cache: Cache) -> RowPages:
        return RowPages(self.bounded.page_table, self.sequences, cache.page_size, cache.num_pages)


class Queries(NamedTuple):
    """As `ScoreOperands` has them."""

    q: Array
    head_weights: Array
    first_weight: int = 0
    weight_factor: float = 1.0


def select_all(scoring: Scoring, k: int) -> Selected:
    """For tokens that have at most `k` keys."""
    columns, keys = jnp.arange(k, dtype=jnp.int32)[None], scoring.lengths
    return Selected(jnp.where(columns < keys[:, None], columns, -1), jnp.zeros(len(keys), bool))


def select_keys(
    dispatcher: Dispatcher,
    queries: Queries,
    keys: Cache,
    scoring: Scoring,
    k: int,
    layer: LayerIndex | None,
) -> Selected:
    """Scores and selects a block of tokens at a time. A choice among NaN scores is faulty."""
    table, tokens = scoring.bounded.page_table, len(queries.q)

    def select(queries: Queries, scoring: Scoring) -> Located:
        operands = score_operands(queries, keys, scoring.bounded, layer)
        if dispatcher.platform == "tpu":
            operands = operands.with_own_weights()
        scores = dispatcher.run(INDEX_SCORES, operands)
        choice = LocateOperands(scores, scoring.lengths, k, scoring.pages(keys))
        if dispatcher.platform == "gpu":
            return dispatcher.run(_LOCATE, choice)
        return xla.located(choice, dispatcher.run(TOP_K, TopKOperands(scores, scoring.lengths, k)))

    def select_block(mask: RaggedMask, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        q, head_weights = inputs
        own = Scoring.of(Batch(table, mask), len(q), keys, k)
        indices, _, is_faulty = select(queries._replace(q=q, head_weights=head_weights), own)
        return indices, is_faulty

    def padding() -> tuple[Array, Array]:
        empty = jnp.full((tokens, k), -1, jnp.int32), jnp.zeros(tokens, jnp.int32)
        return varying_over(varying_axes(keys, scoring, layer), empty)

    if tokens > (rows := rows_at_a_time(table.shape[1] * keys.page_size)):
        inputs = queries.q, queries.head_weights
        indices, is_faulty = in_row_blocks(select_block, scoring.mask, inputs, rows, padding)
        return Selected(indices, is_faulty != 0)
    indices, slots, is_faulty = select(queries, scoring)
    gathered = Batch(slots, scoring.gathered, plan=scoring.gathered_plan)
    return Selected(indices, is_faulty != 0, gathered)


def score_operands(
    queries: Queries, keys: Cache, batch: Batch, layer: LayerIndex | None
) -> ScoreOperands:
    source = paged_keys(keys, batch.page_table, layer)
    codes, *scales = source.arrays
    return ScoreOperands(
        q=queries.q,
        head_weights=queries.head_weights,
        keys=dataclasses.replace(source, arrays=(codes,)),
        key_scales=scales[0].array if scales else None,
        mask=batch.mask,
        plan=batch.plan,
        first_weight=queries.first_weight,
        weight_factor=queries.weight_factor,
    )
