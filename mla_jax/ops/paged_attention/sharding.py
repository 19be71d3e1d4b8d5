"""`paged_attention` on a mesh."""

from jax import P

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_share, split_cache
from mla_jax.ops.paged_attention.op import (
    check_options,
    host_description,
    host_window,
    needs_selection,
    paged_attention,
)
from mla_jax.ops.paged_attention.q_codes import host_q_scale
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.prepare_batch.prepared import PreparedBatch, any_indices
from mla_jax.ops.prepare_batch.sharding import split_description
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import (
    MeshAxes,
    Sharding,
    Split,
    by_token,
    by_token_and_head,
    count_shards,
    mesh_method,
    whole,
)
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Scale, Tensor


def rule(
    axes: MeshAxes,
    q_nope: Tensor,
    q_rope: Tensor | None,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    sm_scale: Scale,
    batch: PreparedBatch | None,
    causal: bool,
    indices: Indices | None,
    sinks: Tensor | None,
    window: int | None,
    q_scale: Scale | None,
    layer: Index | None,
) -> Sharding:
    checks.array("q_nope", q_nope)
    pages, window = split_cache(axes, cache), host_window(window)
    check_options(q_nope, cache, causal, indices, sinks, window)
    shares, tables = count_shards(axes, axes.data), (page_table, kv_lens, cu_q_lens)
    share = q_nope.shape[0] // shares, cache_share(axes, cache)
    given = host_description(*share, *tables, batch, causal, window, shares)
    # Inside the shard_map, lengths are traced, and could not show that they are short.
    is_short = any_indices(given, indices) is None and not needs_selection(cache, given, causal)
    q_scale = host_q_scale(q_nope, q_scale)
    is_static = q_scale is None or q_scale.ndim == 1
    arguments = [
        by_token_and_head(axes, "q_nope", q_nope),
        by_token_and_head(axes, "q_rope", q_rope),
        whole("q_scale", q_scale) if is_static else by_token_and_head(axes, "q_scale", q_scale),
        pages,
        *split_description(axes, given),
        Split("sinks", sinks, P(axes.heads)),
        whole("sm_scale", checks.step_scale("sm_scale", sm_scale)),
        by_token(axes, "indices", host_selection(indices, q_nope.shape[0])),
        whole("layer", host_layer(layer, cache.num_layers)),
    ]
    return Sharding(
        arguments, P(axes.data, axes.heads), options={"dense": True} if is_short else {}
    )


on_mesh = mesh_method(paged_attention, rule)
