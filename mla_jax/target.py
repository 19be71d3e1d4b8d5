"""The device that a call is for."""

from typing import Any, NamedTuple

import jax

from mla_jax import checks

_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}


class Target(NamedTuple):
    platform: str
    device_kind: str
    is_partitioned: bool = False  # by XLA, over several devices, outside a shard_map


def find_target(operands: Any, resting_on: Target | None = None) -> Target:
    """From the operands' mesh, else the abstract mesh, else `resting_on`, else JAX's default."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    is_partitioned = any(
        size > 1 and name not in mesh.manual_axes
        for mesh in meshes
        for name, size in mesh.shape.items()
    )
    named = (mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None)
    device = next(named, None) or resting_on or _default_device()
    return Target(
        _PLATFORMS.get(device.platform, device.platform), device.device_kind, is_partitioned
    )


def device_of(operands: Any) -> Target | None:
    """Where the first concrete array lies. A trace cannot see this."""
    for leaf in jax.tree.leaves(operands):
        if isinstance(leaf, jax.Array) and not checks.is_traced(leaf):
            device = next(iter(leaf.devices()))
            return Target(device.platform, device.device_kind)
    return None


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.devices(chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
