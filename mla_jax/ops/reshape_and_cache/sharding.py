"""`reshape_and_cache` on a mesh."""

from jax import P

from mla_jax.ops.reshape_and_cache.op import (
    TOKEN_AXIS,
    find_layout,
    host_slot_mapping,
    reshape_and_cache,
)
from mla_jax.runtime.mesh import (
    MeshAxes,
    Sharding,
    Split,
    by_token,
    by_token_and_head,
    divide,
    mesh_method,
)
from mla_jax.runtime.types import Indices, Tensor


def rule(
    axes: MeshAxes,
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Indices,
    layout: str | None,
) -> Sharding:
    """Blocks are split along `data`, and heads along `heads`."""
    layout = find_layout(key, value, key_cache, value_cache, layout)
    all_blocks, block_size = key_cache.shape[0], key_cache.shape[TOKEN_AXIS[layout]]
    blocks = divide(axes, axes.data, all_blocks, f"key_cache has {all_blocks} blocks")
    spec = P(axes.data, axes.heads) if layout == "nz" else P(axes.data, None, axes.heads)
    arguments = [
        by_token_and_head(axes, "key", key),
        by_token_and_head(axes, "value", value),
        Split("key_cache", key_cache, spec),
        Split("value_cache", value_cache, spec),
        by_token(axes, "slot_mapping", host_slot_mapping(slot_mapping, blocks, block_size)),
    ]
    return Sharding(
        arguments,
        result_specs=spec,
        donated=("key_cache", "value_cache"),
        options={"layout": layout},
    )


on_mesh = mesh_method(reshape_and_cache, rule)
