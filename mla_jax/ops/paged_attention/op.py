"""`paged_attention`."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.cache.batch import in_missing_layer, make_batch
from mla_jax.cache.cache import Cache, check_cache
from mla_jax.cache.entries import bounding_mask, in_rows
from mla_jax.cache.host_batch import GivenBatch, host_batch
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.cache.sparsity import check_dense, dense_refused, may_pass_top_k
from mla_jax.ops.paged_attention.q_codes import host_q_scale, result_dtype
from mla_jax.ops.paged_attention.selection import (
    Selected,
    attend_to_selection,
    has_no_selection,
    host_selection,
    make_selection,
)
from mla_jax.ops.paged_attention.stage import (
    PAGED_ATTENTION,
    WIDEN_Q,
    WINDOW_ATTENTION,
    make_operands,
    run_attention,
)
from mla_jax.ops.paged_attention.xla import finished
from mla_jax.ops.prepare_batch.prepared import (
    PreparedBatch,
    any_indices,
    check_described_once,
    check_suits,
    table_and_lengths,
)
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.specs import leading_spec
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import CODES, F32, FLOATS, MAX_INT32, Index, Indices, Scale, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.records import record
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Finish


@record
class AttentionResult:
    """What `paged_attention` and `merge_attention` return.

    Attributes:
      out: `[T, heads, latent]`: the attended latents, ahead of the V projection. A merge keeps the
        width of its parts.
      lse: float32 `[T, heads]`: the log of the sum of exp(score), in base e.
    """

    out: Annotated[Array, "tokens heads latent"]
    lse: Annotated[Array, "tokens heads"]


def paged_attention(
    q_nope: Annotated[Tensor, "tokens heads latent"],
    q_rope: Annotated[Tensor, "tokens heads rope"] | None,
    cache: Cache,
    page_table: Annotated[Indices, "sequences max_pages"] | None = None,
    kv_lens: Annotated[Indices, "sequences"] | None = None,
    cu_q_lens: Annotated[Indices, "sequences+1"] | None = None,
    *,
    sm_scale: Scale,
    batch: PreparedBatch | None = None,
    causal: bool = True,
    indices: Annotated[Indices, "tokens k"] | None = None,
    dense: bool = False,
    sinks: Annotated[Tensor, "heads"] | None = None,
    window: int | None = None,
    q_scale: Scale | None = None,
    out_dtype: DTypeLike | None = None,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> AttentionResult:
    """Attention in the absorbed form, for any mix of decode and prefill.

    A sequence's rows are its last tokens, and the cache already holds their keys. Scores and the
    softmax are float32. Padding rows, and those of a sequence with no keys, get zeros and an `lse`
    of minus infinity. A description that contradicts itself raises if it is on the host. Otherwise
    the sequences at fault get NaN.

    Args:
      q_nope: floats `[T, heads, latent]`, from `mla_preprocess`, or V4's q. `out` has its dtype.
        With `q_scale`, it holds float8_e4m3fn or int8 codes.
      q_rope: `[T, heads, rope]` of that dtype, or None where a row has no rope key, as in V4.
      cache: it is not donated. In a V4 layer's whole state the keys are its entries. `kv_lens`
        still counts tokens, and a row sees the entries that are complete at its token.
      page_table: int32 `[B, max_pages]`: each sequence's pages. Unused entries may hold anything.
      kv_lens: int32 `[B]`: each sequence's keys, the new tokens included.
      cu_q_lens: int32 `[B + 1]`: sequence b has rows `cu_q_lens[b]` to `cu_q_lens[b + 1]`. The rows
        after the last are padding.
      sm_scale: the one value that scores are multiplied by: `config.softmax_scale`.
      batch: from `prepare_batch`, in the place of the table and lengths, and of `indices` if it was
        given those. It is for the V2/V3 family, with the causal mask and no `window`.
      causal: with False, each row sees all `kv_lens` keys, which may be fewer than the rows. That
        is for one part of a context, whose results `merge_attention` joins with the others'.
      indices: int32 `[T, k]`, from `indexer` or `top_k`: each row then sees only the keys at these
        positions of its sequence. One that is negative, repeated or hidden from it is ignored.
      dense: attend to all keys of a sparse model. Otherwise a call without `indices` is refused if
        it may see more than `index_topk` keys.
      sinks: floats `[heads]`: the score of one more key, whose value is zero, and which is not
        scaled. Every row's `lse` counts it, so give it to only one of the parts that you merge.
      window: each row sees only that many of its last keys, its own among them. Pages that lie
        before the windows of a sequence's rows are not read, and their entries may hold anything.
      q_scale: what q's codes are multiplied by: one value, for both parts, or floats
        `[T, heads, 1]` for `q_nope` alone, beside a `q_rope` in floats.
      out_dtype: with `q_scale`, the dtype of `out`: by default that of a `q_rope` in floats, or
        else bfloat16.
      layer: which layer of a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      An `AttentionResult`: `out`, `[T, heads, latent]`, and float32 `lse`, `[T, heads]`.

    Raises:
      ValueError: a shape, `layer`, a scale or `window` is wrong; codes come without `q_scale`, or
        floats with it or `out_dtype`; the batch is on the host and faulty; the model's call needs
        `indices` or `sinks`; `window` or `dense` comes with `indices`, or `window` with
        `causal=False`; `batch` is for another call, or comes with a table or lengths; the cache was
        donated, or is a V4 state where its `window_rows` are meant; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_cache(cache)
    checks.alive("cache", cache)
    check_options(q_nope, cache, causal, indices, sinks, window)
    tokens, causal, window = q_nope.shape[0], bool(causal), host_window(window)
    given = host_description(tokens, cache, page_table, kv_lens, cu_q_lens, batch, causal, window)
    selection = any_indices(given, indices)
    check_dense(dense, selection)
    if selection is None and not dense and needs_selection(cache, given, causal):
        raise dense_refused(cache.index_topk, "pass the indexer's indices=")
    q_scale = host_q_scale(q_nope, q_scale)
    return _OP(
        Request(implementation, bool(interpret)),
        q_nope=q_nope,
        q_rope=q_rope,
        q_scale=q_scale,
        cache=cache,
        given=given,
        sm_scale=checks.step_scale("sm_scale", sm_scale),
        indices=host_selection(indices, tokens),
        sinks=sinks,
        layer=host_layer(layer, cache.num_layers),
        causal=causal,
        window=window,
        out_dtype=result_dtype(q_rope, q_scale, out_dtype),
    )


def host_description(
    tokens: int,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    batch: PreparedBatch | None,
    causal: bool,
    window: int | None,
    shares: int = 1,
) -> GivenBatch | PreparedBatch:
    """Checks what is on the host. On a mesh, `tokens` and `cache` are one of the `shares`."""
    check_described_once(batch, page_table=page_table, kv_lens=kv_lens, cu_q_lens=cu_q_lens)
    if batch is not None:
        if batch.v4 is not None or not causal or window is not None:
            other = "V4" if batch.v4 is not None else "window" if causal else "causal=False"
            raise ValueError(f"batch does not serve {other} here: pass page_table and the lengths")
        return batch
    if page_table is None:
        raise TypeError("page_table must be an array, got None")
    assert kv_lens is not None and cu_q_lens is not None
    lengths = kv_lens, cu_q_lens
    return host_batch(
        tokens, cache, page_table, *lengths, shares, writes=False, causal=causal, window=window
    )


def needs_selection(cache: Cache, given: GivenBatch | PreparedBatch, causal: bool) -> bool:
    """Without the causal mask, the keys are one part of a context of any length."""
    if not causal:
        return cache.index_topk is not None
    return may_pass_top_k(cache.index_topk, *table_and_lengths(given), cache)


def host_window(window: int | None) -> int | None:
    """A longer one would see no more, and would overflow the kernels' positions."""
    return None if window is None else min(checks.count("window", window), MAX_INT32 // 2)


def check_options(
    q_nope: Tensor,
    cache: Cache,
    causal: bool,
    indices: Indices | None,
    sinks: Tensor | None,
    window: int | None,
) -> None:
    dtypes = (*FLOATS, *CODES)
    checks.array("q_nope", q_nope, dtypes, tokens=None, heads=None, latent=cache.widths[0])
    if sinks is not None:
        checks.array("sinks", sinks, heads=q_nope.shape[1])
    elif cache.learnable_sink:
        raise ValueError(
            "sinks is None, but the cache is of a model that has them: pass sinks=weights.sinks, "
            "or minus infinity in all but one of the parts that you merge"
        )
    if cache.window_rows is not None and (window is not None or not cache.compress_ratio):
        raise ValueError(
            "cache is a V4 layer's whole state, whose own rows are its entries, if it has any: "
            "to attend to its window pass cache.window_rows, with the window's table"
        )
    if window is None:
        return
    if not causal or indices is not None:
        other = "indices" if causal else "causal=False"
        raise ValueError(
            f"window was given with {other}, expected only one: attend twice, and join the "
            "results with merge_attention"
        )


def _paged_attention(
    dispatcher: Dispatcher,
    q_nope: Array,
    q_rope: Array | None,
    q_scale: Array | None,
    cache: Cache,
    given: GivenBatch | PreparedBatch,
    sm_scale: Array,
    indices: Array | None,
    sinks: Array | None,
    layer: Array | None,
    causal: bool,
    window: int | None,
    out_dtype: np.dtype | None,
) -> AttentionResult:
    tokens, heads, _ = q_nope.shape
    checks.count("the head count of q_nope", heads)
    rope = cache.widths[1] if len(cache.widths) == 2 else 0
    name, dtype = "q_rope", q_nope.dtype
    if q_scale is not None and q_scale.ndim == 1:  # Both parts of every score have it.
        name, sm_scale, q_scale = "q_rope (with one q_scale)", sm_scale * q_scale, None
    elif q_scale is not None and out_dtype is not None:
        name, dtype = "q_rope (with a q_scale for each head)", out_dtype
        q_scale = q_scale.astype(F32)
    if rope or q_rope is not None:
        checks.array(name, q_rope, (dtype,), tokens=tokens, heads=heads, rope=rope)
    if sinks is not None:
        checks.array("sinks", sinks, FLOATS)

    def run(
        q: tuple[Array, Array | None, Array | None],
        cache: Cache,
        given: GivenBatch | PreparedBatch,
        scale: Array,
        indices: Array | None,
        sinks: Array | None,
        layer: LayerIndex | None,
    ) -> AttentionResult:
        if isinstance(given, PreparedBatch):
            check_suits(given, tokens, cache, None)
            batch, is_faulty, selected = given.over_rows, given.is_faulty, given.selected
        else:
            batch, selected = make_batch(tokens, cache, given, causal=causal, window=window), None
            is_faulty = batch.faulty_rows(tokens).astype(jnp.int32)
        if layer is not None:
            positions = batch.mask.keys_of_rows(tokens) - 1
            is_faulty = jnp.where(in_missing_layer(positions, layer), 1, is_faulty)
        if indices is None and selected is None and cache.compress_ratio:
            batch = in_rows(batch, tokens, cache)
        operands = make_operands(q[0], q[1], cache, batch, scale[0], layer, with_lse=True)
        operands = dataclasses.replace(operands, q_scale=q[2], out_dtype=out_dtype)
        if out_dtype is not None and dispatcher.platform == "tpu":
            operands = dispatcher.run(WIDEN_Q, operands)
        if indices is None and selected is None:
            stage = PAGED_ATTENTION if window is None else WINDOW_ATTENTION
            operands = dataclasses.replace(
                operands, finish=Finish(sinks=sinks, is_faulty=is_faulty)
            )
            attended = run_attention(dispatcher, stage, operands)
        else:
            source = selected if indices is None else indices
            assert source is not None
            attended, has_none = _attend_to_indices(dispatcher, operands, source, cache)
            finish = Finish(sinks=sinks, is_faulty=is_faulty | has_none.astype(jnp.int32))
            attended = finished(attended, finish, with_lse=True)
        assert attended.lse is not None
        return AttentionResult(attended.out, attended.lse)

    index = layer_index(layer, cache.num_layers)
    specs, q = AttentionResult(specs_of(q_nope), leading_spec(q_nope, 2)), (q_nope, q_rope, q_scale)
    return partitioned_by_xla(run, specs, q, cache, given, sm_scale, indices, sinks, index)


def _attend_to_indices(
    dispatcher: Dispatcher, dense: AttentionOperands, source: Array | Selected, cache: Cache
) -> tuple[Attended, Array]:
    """From a caller's indices, or a prepared selection. Also gives the rows that have none."""
    size = rows_at_a_time(dense.keys.capacity)
    if isinstance(source, Selected):
        indices, has_none = source.indices, source.is_faulty
        ahead = source.gathered if len(indices) <= size else None
    else:
        indices, has_none, ahead = source, has_no_selection(source, dense.mask), None

    def attend(mask: RaggedMask, rows: tuple[Array, Array, Array | None, Array]) -> Attended:
        (q_nope, q_rope, q_scale, own), bound = rows, bounding_mask(mask, cache)
        q = dataclasses.replace(dense, q_nope=q_nope, q_rope=q_rope, q_scale=q_scale)
        if not isinstance(source, Selected):
            own = make_selection(own, mask, cache)
        block = dataclasses.replace(q, mask=bound, plan=None)
        return attend_to_selection(dispatcher, block, own, ahead)

    def padding() -> Attended:
        lse = jnp.full(dense.q_nope.shape[:2], -jnp.inf, F32)
        out = jnp.zeros_like(dense.q_nope, dense.dtype)
        return varying_over(varying_axes(dense), Attended(out, lse))

    rows = dense.q_nope, dense.q_rope, dense.q_scale, indices
    return in_row_blocks(attend, dense.mask, rows, size, padding), has_none


_OP = Op(_paged_attention, static=("causal", "window", "out_dtype"))
