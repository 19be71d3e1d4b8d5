"""`prepare_batch` on a mesh."""

from jax import P

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_share, split_batch, split_cache
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.prepare_batch.op import host_description, prepare_batch
from mla_jax.ops.prepare_batch.prepared import Described, PreparedBatch
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, Split, by_token, count_shards, mesh_method
from mla_jax.runtime.types import Indices, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    indices: Indices | None,
    window_table: Indices | None,
    batch: PreparedBatch | None,
) -> Sharding:
    """The result has a share for each device along `data`, and is for this `Parallel`'s methods."""
    tables = page_table, kv_lens, cu_q_lens, window_table
    arguments, _ = split_arguments(axes, x, weights, cache, *tables, batch, indices)
    return Sharding(arguments, P(axes.data))


def split_arguments(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    window_table: Indices | None,
    batch: PreparedBatch | None,
    indices: Indices | None,
) -> tuple[list[Split], Described]:
    """Those that a layer has too, and the description as it was checked."""
    checks.array("x", x, tokens=None, hidden_size=None)
    arguments = [by_token(axes, "x", x), split_cache(axes, cache), split_weights(axes, weights)]
    arguments.append(by_token(axes, "indices", host_selection(indices, x.shape[0])))
    tables, shares = (page_table, kv_lens, cu_q_lens, window_table), count_shards(axes, axes.data)
    given = host_description(x, weights, cache_share(axes, cache), *tables, batch, shares)
    return [*arguments, *split_description(axes, given)], given


def split_description(axes: MeshAxes, given: Described) -> list[Split]:
    """Every array of a prepared batch has the shares end to end, along its first axis."""
    if not isinstance(given, PreparedBatch):
        return split_batch(axes, given)
    mask, shares = given.over_rows.mask, count_shards(axes, axes.data)
    found = len(mask.cu_q_lens) - len(mask.kv_lens)
    if found != shares:  # Each share has one more bound than sequences.
        raise ValueError(
            f"batch was prepared for {found} shares of the data, expected {shares}: make it with "
            "this Parallel's prepare_batch"
        )
    return [Split("batch", given, P(axes.data))]


on_mesh = mesh_method(prepare_batch, rule)
