"""Makes a `PreparedBatch`. Under one `jit`, XLA drops whatever no layer takes of it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.batch import Batch, locate_rows, make_batch
from mla_jax.cache.cache import Cache
from mla_jax.cache.entries import in_rows
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.cache.step import GivenStep, make_step
from mla_jax.models.config import Config, row_widths
from mla_jax.models.rope import q_factors, rope_tables
from mla_jax.ops.compressor.steps import find_groups
from mla_jax.ops.indexer.steps import Indexing
from mla_jax.ops.paged_attention.selection import gathered_batch, given_selection
from mla_jax.ops.prepare_batch.prepared import (
    Described,
    PreparedBatch,
    V4Batch,
    check_suits,
    sizes_of,
)
from pallas_kernels.common.operands import Rope
from pallas_kernels.top_k.operands import RowPages


def prepare(
    tokens: int, config: Config, cache: Cache, given: Described, indices: Array | None
) -> PreparedBatch:
    """`indices` take the place of any that a prepared batch has."""
    if isinstance(given, PreparedBatch):
        check_suits(given, tokens, cache, config)
        prepared = given
    else:
        prepared = _without_indices(tokens, config, cache, given)
    if indices is None:
        return prepared
    batch = selectable(prepared)
    selected = given_selection(indices, batch.mask, cache)
    sequences = batch.mask.sequence_of_rows(tokens)
    pages = RowPages(batch.page_table, sequences, cache.page_size, cache.num_pages)
    selected = selected._replace(gathered=gathered_batch(pages, selected.indices))
    return dataclasses.replace(prepared, selected=selected)


def selectable(prepared: PreparedBatch) -> Batch:
    """Over the rows that a selection is among. Its mask counts tokens."""
    batch = prepared.over_rows if prepared.v4 is None else prepared.v4.step.entries
    assert batch is not None
    return batch


def _without_indices(
    tokens: int, config: Config, cache: Cache, given: GivenBatch | GivenStep
) -> PreparedBatch:
    if isinstance(given, GivenStep):
        step = make_step(tokens, config, cache, given, skips_repeats=True)
        batch, rows, to_select = step.window_batch, step.rows, step.entries
    else:
        step, batch = None, make_batch(tokens, cache, given)
        rows, to_select = locate_rows(batch, tokens, cache), batch
    rope, indexing, v4 = Rope(*rope_tables(config, rows.positions)), None, None
    if config.index_topk is not None and to_select is not None:
        indexing = Indexing.of(to_select, rows, cache, config)
    if step is not None:
        has_groups = step.entries is not None and tokens > 0
        v4 = V4Batch(
            step=step,
            groups=find_groups(step, config, cache) if has_groups else None,
            entries=None if step.entries is None else in_rows(step.entries, tokens, cache),
            rotation=_rotation(rope, config),
        )
    return PreparedBatch(
        positions=rows.positions,
        slots=rows.slots,
        cos=rope.cos,
        sin=rope.sin,
        q_factors=q_factors(config, rows.positions),
        over_rows=batch,
        is_faulty=batch.faulty_rows(tokens).astype(jnp.int32),
        indexing=indexing,
        selected=None,
        v4=v4,
        config=config,
        sizes=sizes_of(cache),
    )


def _rotation(rope: Rope, config: Config) -> Rope | None:
    """Only where RoPE pairs neighbours, as V4's does by default."""
    if config.rope_order != "pairs" or not config.qk_rope_head_dim:
        return None
    ahead = [(0, 0), (row_widths(config)[0] - config.qk_rope_head_dim, 0)]
    signs = np.resize(np.float32([1, -1]), (1, config.qk_rope_head_dim))
    return Rope(jnp.pad(rope.cos, ahead, constant_values=1), jnp.pad(rope.sin * signs, ahead))
