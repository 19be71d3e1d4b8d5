"""When a sparse model's call needs a selection of keys."""

import numpy as np

from mla_jax.cache.cache import Cache, count_rows
from mla_jax.runtime.types import Tensor


def may_be_sparse(index_topk: int | None, page_table: Tensor, cache: Cache) -> bool:
    """Whether a selection may leave out a key. The table's size decides: lengths may be traced."""
    return index_topk is not None and page_table.shape[1] * cache.page_size > index_topk


def may_pass_top_k(
    index_topk: int | None, page_table: Tensor, kv_lens: Tensor, cache: Cache
) -> bool:
    """The same, but lengths on the host count too. So it must not choose between programs."""
    if index_topk is not None and isinstance(kv_lens, np.ndarray):
        return bool((count_rows(kv_lens, cache) > index_topk).any())
    return may_be_sparse(index_topk, page_table, cache)


def dense_refused(index_topk: int | None, cure: str) -> ValueError:
    return ValueError(
        f"this call may see more than index_topk={index_topk} keys of a sequence, and the model "
        f"attends only to those that its indexer selects: {cure}. To attend to all keys on "
        "purpose, pass dense=True"
    )


def check_dense(dense: bool, indices: object) -> None:
    if dense and indices is not None:
        raise ValueError("dense is True, but indices was given, expected only one of them")
