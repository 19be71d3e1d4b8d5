"""`compressor`."""

import functools
from typing import Annotated

from jax import Array

from mla_jax.cache.batch import nan_in_rows
from mla_jax.cache.cache import Cache, check_cache
from mla_jax.cache.step import GivenStep, host_step, make_step
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.compressor.steps import compress, find_groups, project_rows
from mla_jax.ops.page_ends.stage import check_and_mark
from mla_jax.ops.qkv.arguments import check_x, count_layers
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Index, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex


def compressor(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    cache: Cache,
    page_table: Annotated[Indices, "sequences max_pages"],
    kv_lens: Annotated[Indices, "sequences"],
    cu_q_lens: Annotated[Indices, "sequences+1"],
    *,
    window_table: Annotated[Indices, "sequences max_window_pages"] | None = None,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Pools each group of tokens that a step of a V4 layer completes into an entry.

    At ratio 4 it also makes the entry's indexer key. What later groups need of these tokens stays
    in `cache.tails`. The window's own rows are for `mla_prolog` to write. After the projection, all
    arithmetic is float32. After a rollback that is too long, the entries are NaN, if their dtype
    has one.

    Args:
      x: floats `[T, hidden]`, as `mla_prolog` gets it.
      weights: of a compressed V4 layer.
      cache: its whole state. It is donated.
      page_table: int32 `[B, max_pages]`: the pages of the entries, as for `attention_layer`.
      kv_lens: int32 `[B]`, likewise. It counts tokens.
      cu_q_lens: int32 `[B + 1]`, likewise.
      window_table: int32 `[B, max_window_pages]`, likewise. It is required.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.

    Returns:
      The cache with the new entries, keys and tails, in the shapes that it had.

    Raises:
      ValueError: a shape or `layer` is wrong; the weights have no compressor; the cache is not
        their whole state, or cannot be donated; a table is missing; the batch is on the host and
        faulty; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_has_compressor(weights)
    check_cache(cache)
    checks.array("x", x, tokens=None, hidden_size=weights.config.hidden_size)
    tables = page_table, kv_lens, cu_q_lens, window_table
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        weights=weights,
        cache=cache,
        step=host_step(x.shape[0], weights.config, cache, *tables),
        layer=host_layer(layer, count_layers(weights, cache)),
    )


def check_has_compressor(weights: Weights) -> None:
    check_weights(weights)
    if not isinstance(weights, V4Weights) or weights.compressor is None:
        raise ValueError(
            "weights have no compressor, expected all tensors of a V4 layer whose compress_ratio "
            "is not 0, loaded without prolog_only"
        )


def _compressor(
    dispatcher: Dispatcher,
    x: Array,
    weights: V4Weights,
    cache: Cache,
    step: GivenStep,
    layer: Array | None,
) -> Cache:
    check_x(x, weights.config)
    index = layer_index(layer, count_layers(weights, cache))
    run = functools.partial(_run, dispatcher)
    return partitioned_by_xla(run, specs_of(cache), x, weights, cache, step, index)


def _run(
    dispatcher: Dispatcher,
    x: Array,
    weights: V4Weights,
    cache: Cache,
    given: GivenStep,
    layer: LayerIndex | None,
) -> Cache:
    assert weights.compressor is not None
    if len(x) == 0:
        return cache
    rows = project_rows(x, weights, weights.compressor.projection, layer, dispatcher.target)
    step = make_step(len(x), weights.config, cache, given, skips_repeats=False)
    cache, is_lost, _ = check_and_mark(dispatcher, cache, step, (), layer, skips_lost=False)
    # There is no result to mark, so NaN goes into the entries, where attention will meet it.
    rows = nan_in_rows((is_lost | step.repeats_a_page)[step.rows.sequences], rows)
    groups = find_groups(step, weights.config, cache)
    slots = groups.entry_slots.values, groups.tail_slots.values
    return compress(dispatcher, rows, weights, cache, groups, slots, layer)


_OP = Op(_compressor, donated=("cache",))
