"""The device that a call is for."""

from typing import NamedTuple

import jax
from jax.interpreters import mlir

from mla_jax.runtime import checks

_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}


class Target(NamedTuple):
    platform: str
    device_kind: str
    cores: int | None = None  # as the device counts them, if it does
    is_partitioned: bool = False  # whether XLA spreads the call over devices, outside a shard_map
    is_assumed: bool = False  # whether no mesh names it, so that lowering may find another
    capability: tuple[int, ...] = ()  # a CUDA GPU's, unless it is only named


def find_target(operands: object, resting_on: Target | None = None) -> Target:
    """From the operands' mesh, else the abstract mesh, else `resting_on`, else JAX's default."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    is_partitioned = any(
        size > 1 and name not in mesh.manual_axes
        for mesh in meshes
        for name, size in mesh.shape.items()
    )
    named = [mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None]
    if named:
        target = Target(named[0].platform, named[0].device_kind, named[0].num_cores)
        if _PLATFORMS.get(target.platform, target.platform) == "gpu":
            # A mesh's abstract device lacks the capability, which this host's may tell.
            own = resting_on or _target_of(_default_device())
            if own.device_kind == target.device_kind:
                target = target._replace(capability=own.capability)
    else:
        target = resting_on or _target_of(_default_device())
    platform = _PLATFORMS.get(target.platform, target.platform)
    is_assumed = not named and not any(mesh.axis_names for mesh in meshes)
    return target._replace(platform=platform, is_partitioned=is_partitioned, is_assumed=is_assumed)


def lowering_target(context: mlir.LoweringRuleContext) -> Target:
    """What a program is being lowered for. Several platforms have no name in common."""
    platforms = context.platforms or context.module_context.platforms
    axes = context.module_context.axis_context
    platform = " and ".join(sorted({_PLATFORMS.get(name, name) for name in platforms}))
    is_partitioned = isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1
    return Target(platform, platform, is_partitioned=is_partitioned)


def resting_place(operands: object) -> Target | None:
    """Where the first concrete array lies. A trace cannot see this."""
    for leaf in jax.tree.leaves(operands):
        if checks.is_on_device(leaf):
            return _target_of(next(iter(leaf.devices())))
    return None


def _target_of(device: jax.Device) -> Target:
    if device.platform != "gpu":
        return Target(device.platform, device.device_kind)
    # AMD's is a name, such as "gfx942".
    numbers = [int(part) for part in device.compute_capability.split(".") if part.isdecimal()]
    return Target("gpu", device.device_kind, device.core_count, capability=tuple(numbers))


def _default_device() -> jax.Device:
    chosen = jax.config.jax_default_device
    return jax.devices(chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
