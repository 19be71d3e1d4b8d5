"""`save_layers`."""

import collections
import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from mla_jax.checkpoint.checkpoint import Checkpoint
from mla_jax.checkpoint.config_json import biased_projections
from mla_jax.checkpoint.fields import Fields
from mla_jax.checkpoint.files import CONFIG
from mla_jax.checkpoint.model_types import MODEL_TYPES
from mla_jax.checkpoint.saved_folder import Draft, check_folder, drafting
from mla_jax.checkpoint.saved_key import KEY, Saved, SavedLayer
from mla_jax.checkpoint.write_config import beyond, model_fields, saved_type
from mla_jax.checkpoint.write_tensors import written_layer
from mla_jax.models.config import Config
from mla_jax.models.weights import Weights, check_weights, has_token_scales
from mla_jax.runtime import checks
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.stacking import slice_as_bits
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.operands import SCALE_BLOCK

_MOST_LAYERS = 10_000  # config.json has an entry for each number up to the last.


class _Layer(NamedTuple):
    weights: Weights
    place: int | None  # in their stack


@usual_settings()
def save_layers(
    folder: str | os.PathLike[str],
    weights: Weights | Sequence[Weights],
    layers: Iterable[int] | None = None,
) -> None:
    """Writes attention layers as a safetensors checkpoint, under transformers' names.

    `load_layers(folder)` gives the same config and bytes. Layers come to the host one at a time,
    and an earlier save stays whole until the new one is. With several hosts, call this on all of
    them: the first writes.

    Args:
      folder: it is made if need be. Any config.json in it must be from an earlier `save_layers`.
      weights: one layer or a stack, or a list of those, such as a stack for each kind of layer.
      layers: each layer's number in the checkpoint, in the order of `weights`. By default they
        count from 0. Together they must leave no number out, but for the linear layers of a
        hybrid.

    Returns:
      Nothing, once the files are on disk.

    Raises:
      OSError: `FileExistsError` if the folder holds another checkpoint or an adapter, or whatever
        stops a write.
      ValueError: `layers` is wrong; the weights were deleted, are one device's share, are of
        several model types, or have a scale or norm that is not finite; or a later version saved
        the folder.
      TypeError: an argument has the wrong type, or the weights are traced.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, got {checks.describe(folder)}")
    root, ordered = Path(folder).expanduser(), _in_order(_each_layer(weights), layers)
    check_folder(root)
    on_host, is_saved = map(_on_host, ordered.values()), False
    try:
        if jax.process_index() == 0:
            with drafting(root) as draft:
                _write(draft, {n: layer.weights.config for n, layer in ordered.items()}, on_host)
            is_saved = True
    finally:
        if jax.process_count() > 1:
            # Every host takes part in gathering every layer, even if the writer has failed.
            collections.deque(on_host, maxlen=0)
            is_saved = bool(multihost_utils.broadcast_one_to_all(is_saved))
    if not is_saved:
        raise OSError(f"the first host could not save to {root}: its own error has the cause")


def _each_layer(weights: Weights | Sequence[Weights]) -> list[_Layer]:
    found: list[_Layer] = []
    for own in weights if isinstance(weights, list | tuple) else [weights]:
        check_weights(own)
        assert isinstance(own, Weights)
        checks.alive("weights", own)
        if any(map(checks.is_traced, jax.tree.leaves(own))):
            raise TypeError("weights are traced, expected arrays: save them outside jit")
        if own.num_heads != (heads := own.config.num_attention_heads):
            raise ValueError(f"weights have {own.num_heads} heads, expected the config's {heads}")
        places = [None] if own.num_layers is None else range(own.num_layers)
        found += [_Layer(own, place) for place in places]
    if len(types := sorted({layer.weights.config.model_type for layer in found})) != 1:
        raise ValueError(f"weights have the model types {types}, expected one")
    return found


def _in_order(found: list[_Layer], layers: Iterable[int] | None) -> dict[int, _Layer]:
    if layers is None:
        return dict(enumerate(found))
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be numbers, such as range(4), got {checks.describe(layers)}")
    numbers = [checks.count("one of layers", number, may_be_zero=True) for number in layers]
    if MODEL_TYPES[saved_type(found[0].weights.config)].is_mla is None:
        if sorted(numbers) != list(range(len(found))):
            raise ValueError(f"layers is {numbers}, expected each of 0 to {len(found) - 1} once")
    elif not len(numbers) == len(set(numbers)) == len(found) or max(numbers) >= _MOST_LAYERS:
        raise ValueError(
            f"layers is {numbers}, expected {len(found)} different numbers below {_MOST_LAYERS}"
        )
    return {numbers[index]: found[index] for index in np.argsort(numbers)}


def _write(draft: Draft, configs: dict[int, Config], layers: Iterator[Weights]) -> None:
    from safetensors.numpy import save_file  # The ops need only JAX and chex.

    fields = model_fields(configs)
    model, count = MODEL_TYPES[fields["model_type"]], fields["num_hidden_layers"]
    saved, shard_of = Saved([SavedLayer({}, None, False)] * count, {}), {}

    def write_layer(number: int, weights: Weights) -> int:
        """Its arrays are freed as this returns."""
        tensors, kinds = written_layer(weights, number, model)
        path = draft.shard(number, count)
        save_file(tensors, path, metadata={"format": "pt"})
        shard_of.update(dict.fromkeys(tensors, path.name))
        saved.projections.update(kinds)
        scale, output = weights.kv_scale, weights.output
        saved.layers[number] = SavedLayer(
            config=beyond(fields, number, weights.config),
            kv_scale=None if scale is None else float(scale),
            quantizes_o_proj_input=output is not None and has_token_scales(output),
        )
        return sum(tensor.nbytes for tensor in tensors.values())

    size = sum(write_layer(number, next(layers)) for number in configs)
    index = {"metadata": {"total_size": size}, "weight_map": shard_of}
    fields |= _tensor_fields(list(shard_of), saved.projections, fields)
    fields |= {"transformers_weights": draft.index_file.name, KEY: saved.to_json()}
    for path, content in ((draft.index_file, index), (draft.path / CONFIG, fields)):
        path.write_text(json.dumps(content, indent=2) + "\n")
    # What the loader would refuse must not replace what it can read.
    checkpoint = Checkpoint(draft.path)
    for number in configs:
        checkpoint.find(number)


def _tensor_fields(names: list[str], kinds: Fields, others: Fields) -> Fields:
    """Of our kinds of quantisation, transformers has words only for DeepSeek's blocks."""
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    own_names = MODEL_TYPES[others["model_type"]].tensor_names
    meant = biased_projections(others | {"attention_bias": True})
    endings = tuple(f".{own_names.get(name, [name])[0]}" for name in meant)
    biased = [module for module in modules if module.endswith(endings)]
    fields: Fields = {"attention_bias": bool(biased) and {f"{m}.bias" for m in biased} <= {*names}}
    block = [SCALE_BLOCK, SCALE_BLOCK]
    if kinds and all(kind.get("block") == block for kind in kinds.values()):
        fields["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
            "modules_to_not_convert": [module for module in modules if module not in kinds],
        }
    return fields


def _on_host(layer: _Layer) -> Weights:
    return jax.tree.map(functools.partial(_array_on_host, place=layer.place), layer.weights)


def _array_on_host(array: Tensor, place: int | None) -> np.ndarray:
    if not isinstance(array, Array) or _is_on_one_cpu(array):
        return np.asarray(array) if place is None else np.asarray(array)[place, ...]  # a view
    if array.is_fully_addressable and len(array.devices()) > 1:
        # A shard at a time, since JAX would hold all of them beside their join.
        first = 0 if place is None else 1
        values = np.empty(array.shape[first:], array.dtype)
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                values[shard.index[first:]] = _array_on_host(shard.data, place)
        return values
    # An array keeps the host's copy of itself, so the caller's is not the one to ask.
    own = array.copy() if place is None else _layer_bits(array, place)
    if not own.is_fully_addressable:
        return multihost_utils.process_allgather(own, tiled=True).view(array.dtype)
    return np.asarray(own).view(array.dtype)


def _is_on_one_cpu(array: Array) -> bool:
    return [device.platform for device in array.devices()] == ["cpu"]


@jax.jit
def _layer_bits(stack: Array, place: Array) -> Array:
    return slice_as_bits(stack, place, 1)[0]
