"""Who owns a cache's buffers. A call that runs takes them all, and one that is refused none.

A cache's scale is only read, so it is never donated, and caches may share one.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey, PyTreeDef, keystr

from mla_jax.runtime import checks
from pallas_kernels.common.records import record, static

_HOST_MEMORIES = "pinned_host", "unpinned_host"


@record
class Kept:
    """What is left of a call's caches without the arrays that it donates."""

    scales: list[Array]
    tree: PyTreeDef = static()

    def join(self, arrays: Sequence[Array]) -> dict[str, object]:
        """The caches, by name."""
        sources = iter(arrays), iter(self.scales)
        return self.tree.unflatten(next(sources[leaf.is_scale]) for leaf in _leaves_of(self.tree))

    def names(self) -> list[str]:
        """Of the donated arrays, such as `cache.window_rows.arrays[0]`."""
        return [leaf.name for leaf in _leaves_of(self.tree) if not leaf.is_scale]


class _Leaf(NamedTuple):
    name: str
    is_scale: bool


@functools.lru_cache(256)
def _leaves_of(tree: PyTreeDef) -> tuple[_Leaf, ...]:
    paths, _ = jax.tree.flatten_with_path(tree.unflatten(range(tree.num_leaves)))
    return tuple(
        _Leaf(path[0].key + keystr(path[1:]), path[-1] == GetAttrKey("scale")) for path, _ in paths
    )


def split(caches: Mapping[str, object]) -> tuple[list[Array], Kept]:
    """The arrays to donate, and the rest."""
    leaves, tree = jax.tree.flatten(caches)
    arrays: list[Array] = []
    scales: list[Array] = []
    for value, leaf in zip(leaves, _leaves_of(tree), strict=True):
        (scales if leaf.is_scale else arrays).append(value)
    return arrays, Kept(scales, tree)


def check_can_donate(arrays: Sequence[Array], kept: Kept, operands: Mapping[str, object]) -> None:
    """XLA may end the process if it gets a donated buffer twice, or one in host memory."""
    seen = {id(value): name for name, value in operands.items()}
    for name, array in zip(kept.names(), arrays, strict=True):
        if id(array) in seen and checks.is_on_device(array):
            raise ValueError(
                f"{seen[id(array)]} and {name} are one array, expected two: {name} is donated"
            )
        seen[id(array)] = name
    for name, array in zip(kept.names(), arrays, strict=True):
        if _is_in_host_memory(array):
            raise ValueError(
                f"{name} is in host memory, expected a device's, where it is updated in place: "
                "move it with jax.device_put"
            )


def _is_in_host_memory(array: Array) -> bool:
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).memory_space == jax.memory.Space.Host
    return isinstance(array, Array) and array.sharding.memory_kind in _HOST_MEMORIES


def without_aliases(arrays: Sequence[Array]) -> list[Array]:
    """Copies any that shares memory with an earlier one, as two `device_put`s of one array do."""
    own: list[Array] = []
    for array in arrays:
        is_alias = any(_share_memory(array, earlier) for earlier in own)
        own.append(jnp.copy(array) if is_alias else array)
    return own


def unshared(placed: Array, source: Array) -> Array:
    """`placed` is `device_put` of `source`. The result is that very array, or shares nothing."""
    if not _share_memory(placed, source):
        return placed
    was_on_the_mesh = jax.typeof(source).sharding.mesh == jax.typeof(placed).sharding.mesh
    if was_on_the_mesh and source.sharding.is_equivalent_to(placed.sharding, source.ndim):
        return source
    return jnp.copy(placed)


def _share_memory(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.size == 0:
        return False
    if not (checks.is_on_device(first) and checks.is_on_device(second)):
        return False
    try:
        return not _addresses(first).isdisjoint(_addresses(second))
    except jax.errors.JaxRuntimeError:  # A remote runtime tells no addresses.
        return False


def _addresses(array: Array) -> set[tuple[jax.Device, int]]:
    # A CPU gives an array its address only once the programs ahead have run. JAX would wait for
    # that with the GIL held, which their callbacks need.
    if next(iter(array.devices())).platform == "cpu":
        array.block_until_ready()
    return {(part.device, part.data.unsafe_buffer_pointer()) for part in array.addressable_shards}


def retire(arrays: Sequence[Array], result: object) -> None:
    """Deletes the caller's arrays once a call has run.

    Where one had to be moved, only its copy was donated. It would pass for the current cache, and
    what this call wrote would be lost.
    """
    left = [array for array in arrays if checks.is_on_device(array) and not array.is_deleted()]
    if left and not any(map(checks.is_traced, jax.tree.leaves(result))):
        for array in left:
            array.delete()
