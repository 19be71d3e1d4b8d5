"""Runs the indexer's stages without its projections, for `check`, `bench` and the tests."""

from jax import Array

from mla_jax.cache.batch import make_batch
from mla_jax.cache.cache import Cache
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.ops.indexer.scoring import INDEX_SCORES, Queries, Scoring, score_operands, select_keys
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Tensor


def run_scores(
    q: Tensor,
    head_weights: Tensor,
    keys: Cache,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_q_lens: Tensor,
    *,
    k: int | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """The scores or, with `k`, the selection from them."""
    request, given = Request(implementation, interpret), GivenBatch(page_table, kv_lens, cu_q_lens)
    return _OP(request, q=q, head_weights=head_weights, keys=keys, given=given, k=k)


def _index_scores(
    dispatcher: Dispatcher,
    q: Array,
    head_weights: Array,
    keys: Cache,
    given: GivenBatch,
    k: int | None,
) -> Array:
    batch, queries = make_batch(len(q), keys, given), Queries(q, head_weights)
    if k is not None:
        scoring = Scoring.of(batch, len(q), keys, k)
        return select_keys(dispatcher, queries, keys, scoring, k, None).indices
    return dispatcher.run(INDEX_SCORES, score_operands(queries, keys, batch, None))


_OP = Op(_index_scores, static=("k",))
