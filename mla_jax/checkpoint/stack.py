"""`load_layers`."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mla_jax.checkpoint.checkpoint import Checkpoint, StoredLayer
from mla_jax.checkpoint.convert import aligned_empty
from mla_jax.models.weights import Weights, split_weights
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, check_parallel
from mla_jax.runtime.target import find_target


def load_layers(
    path_or_hub_id: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    parallel: MeshAxes | None = None,
    *,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    input_norm: bool | None = None,
    revision: str | None = None,
    prolog_only: bool = False,
    kv_dtype: DTypeLike = jnp.float8_e4m3fn,
    adapter: str | os.PathLike[str] | None = None,
    **overrides: object,
) -> Weights:
    """Attention layers of a checkpoint, stacked for the ops' `layer=`.

    Each layer is prepared on the host, and each device gets only its own share of it. Progress goes
    to stderr. With several hosts, call this on all of them.

    Args:
      path_or_hub_id: as for `load_layer`, like `quant`, `dtype`, `input_norm`, `revision`,
        `prolog_only`, `kv_dtype`, `adapter` and `**overrides`.
      layers: which, in the order of the stack. By default, all MLA layers but the draft (MTP)
        ones. `CheckpointReader.mla_layers` lists them.
      parallel: a `Parallel`, to split the heads over its mesh.
        By default, all goes to JAX's default device.

    Returns:
      `Weights` whose arrays have a leading axis of layers.

    Raises:
      ValueError: `layers` is empty or of several kinds, or the heads do not divide over the mesh.
      OSError: as `load_layer` does, like any other `ValueError` and `TypeError`.
    """
    from tqdm import tqdm  # The ops need only JAX and chex.

    check_parallel(parallel)
    if not isinstance(layers, Iterable | None) or isinstance(layers, str):
        raise TypeError(f"layers must be numbers, such as range(4), got {checks.describe(layers)}")
    checkpoint = Checkpoint(
        path_or_hub_id,
        quant,
        dtype,
        input_norm,
        revision,
        prolog_only,
        kv_dtype,
        adapter,
        overrides,
    )
    with jax.default_device(_host()):
        stored = _find_layers(checkpoint, checkpoint.mla_layers() if layers is None else layers)

    stacks: list[_Stack] = []
    for index, layer in enumerate(tqdm(stored, desc="Loading attention", unit="layer")):
        with jax.default_device(_host()):
            leaves, tree = jax.tree.flatten(checkpoint.load(layer))
        stacks = stacks or _make_stacks(jax.tree.unflatten(tree, leaves), len(stored), parallel)
        for stack in stacks:
            stack.put(index, np.asarray(leaves.pop(0)))  # Each is freed as soon as it is in.
    return jax.tree.unflatten(tree, [stack.finish() for stack in stacks])


def _host() -> jax.Device | None:
    """None, which is the default device, if JAX was told to start no CPU backend."""
    platforms = jax.config.jax_platforms
    return None if platforms and "cpu" not in platforms else jax.local_devices(backend="cpu")[0]


def _find_layers(checkpoint: Checkpoint, layers: Iterable[int]) -> list[StoredLayer]:
    """Checks every layer before the first large read, and the configs before any download."""
    numbers, configs = [], []
    for number in layers:
        numbers.append(checks.count("one of layers", number, may_be_zero=True))
        configs.append(checkpoint.config(numbers[-1]))
    if not numbers:
        raise ValueError("layers is empty, expected at least one layer")
    _check_alike(numbers, [vars(config) for config in configs], "")
    stored = [checkpoint.find(number) for number in numbers]
    # An adapter may leave layers out, whose codes could not stack with the others' floats.
    adapted = frozenset().union(*(layer.adapted for layer in stored))
    stored = [layer._replace(adapted=adapted) for layer in stored]
    cure = ", or quant= and dtype= to convert them"
    _check_alike(numbers, [checkpoint.describe(layer) for layer in stored], cure)
    if any(layer.kv_scale is None for layer in stored):  # Draft layers are seldom calibrated.
        return [layer._replace(kv_scale=None) for layer in stored]
    return stored


def _check_alike(numbers: list[int], traits: Sequence[Mapping[str, object]], cure: str) -> None:
    names = dict.fromkeys(name for own in traits for name in own)
    differing = [name for name in names if len({own.get(name) for own in traits}) > 1]
    groups: dict[str, list[int]] = {}
    for number, own in zip(numbers, traits, strict=True):
        kind = ", ".join(f"{name}={own.get(name)}" for name in differing)
        groups.setdefault(kind, []).append(number)
    if len(groups) > 1:
        kinds = "".join(f"\n  layers {members} have {kind}" for kind, members in groups.items())
        raise ValueError(
            f"layers of different kinds cannot share a stack. Pass layers= for one{cure}:{kinds}"
        )


def _make_stacks(layer: Weights, count: int, parallel: MeshAxes | None) -> list["_Stack"]:
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape), a.dtype), layer)
    if parallel is None:
        return [_Stack(like, None) for like in jax.tree.leaves(shapes)]
    pairs = zip(
        jax.tree.leaves(shapes), jax.tree.leaves(split_weights(parallel, shapes).specs), strict=True
    )
    return [_Stack(like, jax.NamedSharding(parallel.mesh, spec)) for like, spec in pairs]


class _Stack:
    """One array of all layers, filled in place on each of this host's devices."""

    def __init__(self, like: jax.ShapeDtypeStruct, sharding: jax.NamedSharding | None) -> None:
        self._shape, self._sharding = like.shape, sharding
        # The device None leaves an array uncommitted, on the default device.
        self._indices: dict[jax.Device | None, tuple[slice, ...]] = {None: ()}
        share = like.shape
        if sharding is not None:
            indices = sharding.addressable_devices_indices_map(like.shape)
            self._indices = {device: index or () for device, index in indices.items()}
            share = sharding.shard_shape(like.shape)
        self._shares = {device: _allocate(share, like.dtype, device) for device in self._indices}

    def put(self, layer: int, values: np.ndarray) -> None:
        for device, share in self._shares.items():
            own = values[self._indices[device][1:]]
            if isinstance(share, np.ndarray):
                share[layer] = own
            else:
                # Waiting keeps the next layers from queueing up in the device's memory.
                self._shares[device] = set_layer(share, own, layer).block_until_ready()

    def finish(self) -> Array:
        shares = [jax.device_put(share, device) for device, share in self._shares.items()]
        if self._sharding is None:
            return shares[0]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, shares)


def _allocate(
    shape: tuple[int, ...], dtype: np.dtype, device: jax.Device | None
) -> np.ndarray | Array:
    """XLA's CPU update would widen a whole fp8 stack, so there NumPy fills what JAX then adopts."""
    if _is_cpu(device):
        return aligned_empty(shape, dtype)
    return jnp.zeros(shape, dtype, device=device)


def _is_cpu(device: jax.Device | None) -> bool:
    return (find_target(()) if device is None else device).platform == "cpu"


@functools.partial(jax.jit, donate_argnums=0)
def set_layer(stack: Array, values: Array, layer: int) -> Array:
    return lax.dynamic_update_index_in_dim(stack, values, layer, 0)
