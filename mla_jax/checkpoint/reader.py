"""`CheckpointReader`: the loaders' own code, for the tensors of the rest of a model."""

import copy
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mla_jax.checkpoint.checkpoint import Checkpoint
from mla_jax.checkpoint.convert import load_projection
from mla_jax.checkpoint.fields import Fields, without_nulls
from mla_jax.checkpoint.files import is_inside, read_json
from mla_jax.checkpoint.formats import StoredProjection
from mla_jax.checkpoint.modules import Module, read_floats
from mla_jax.checkpoint.names import with_any_prefix
from mla_jax.models.config import Config
from mla_jax.runtime import checks
from mla_jax.runtime.types import F32, FLOATS, FP8, INT8

WeightAndBias = tuple[np.ndarray, np.ndarray | None]


class CheckpointReader:
    """Reads a checkpoint's tensors by name, as NumPy floats: embeddings, norms, MLPs and experts.

    A shard is downloaded when one of its tensors is first read, and all come from one commit.

    Args:
      path_or_hub_id: as for `load_layer`, like `revision`, `adapter` and `**overrides`. The
        adapter is applied to whatever is read.

    Raises:
      OSError: as `load_layer` does, like `ValueError` and `TypeError`. So does any method, if a
        file that it needs is missing or damaged.
    """

    def __init__(
        self,
        path_or_hub_id: str | os.PathLike[str],
        *,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        **overrides: object,
    ) -> None:
        self._checkpoint = Checkpoint(
            path_or_hub_id, revision=revision, adapter=adapter, overrides=overrides
        )
        if (own := self._checkpoint.adapter) is not None:
            own.check_fits_all_of(self._checkpoint.tensors)

    def __str__(self) -> str:
        return str(self._checkpoint.files)

    @property
    def fields(self) -> Fields:
        """A copy of the language model's keys in config.json, without those that are null."""
        fields = copy.deepcopy(self._checkpoint.fields)
        del fields["outer_model_type"]  # The loaders add it.
        return without_nulls(fields)

    @property
    def num_layers(self) -> int:
        """Without the draft (MTP) layers. Each of LongCat's blocks counts as two."""
        return self._checkpoint.count_layers()

    @property
    def mla_layers(self) -> list[int]:
        """Those that `load_layers` takes by default. A hybrid's others are linear attention."""
        return self._checkpoint.mla_layers()

    def config(self, layer: int) -> Config:
        """What `load_config` gives, without opening the checkpoint again.

        Args:
          layer: counted from 0.

        Returns:
          The `Config` of its attention.

        Raises:
          ValueError: there is no such layer, or config.json has what the ops cannot follow.
        """
        return self._checkpoint.config(_check_layer(layer))

    def layer_prefix(self, layer: int) -> str:
        """What the names of a layer's tensors start with.

        Args:
          layer: counted from 0.

        Returns:
          A prefix such as `"model.layers.3."`.

        Raises:
          ValueError: there is no such layer.
        """
        return self._checkpoint.block(_check_layer(layer))

    def names(self, prefix: str = "") -> list[str]:
        """Lists tensors, without reading one.

        Args:
          prefix: what their names start with.

        Returns:
          Their full names, sorted.

        Raises:
          FileNotFoundError: the checkpoint has no safetensors file or index.
        """
        return [prefix + rest for rest in self._checkpoint.tensors.under(prefix)]

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A tensor that is stored in floats, such as a norm's weight or a router.

        Args:
          name: its full name.
          shape: the one that it must have.

        Returns:
          Its values in float32.

        Raises:
          ValueError: it is missing, has another shape, holds codes, or is not finite.
        """
        values = read_floats(self._checkpoint.tensors, name, tuple(shape))
        module, _, part = name.rpartition(".")
        adapter, base = self._checkpoint.adapter, self._module(module, shape)
        if adapter is None or (trained := adapter.module(base)) is None:
            return values
        if len(shape) == 2 and part == "weight" and not trained.has(part):
            return self.read_projection(module, (shape[0], shape[1]), F32)[0]
        if part == "bias" and trained.has("lora_B.bias"):
            raise ValueError(f"{adapter} adds to {name}: take it from read_projection")
        stored = next(filter(trained.has, (part, f"base_layer.{part}")), None)
        return values if stored is None else trained.floats(stored, tuple(shape))

    def read_projection(
        self, module: str, shape: tuple[int, int], dtype: DTypeLike = jnp.bfloat16
    ) -> WeightAndBias:
        """A linear module or an embedding, dequantised from any format that `load_layer` reads.

        Args:
          module: its name without `.weight`, such as `"model.layers.0.mlp.up_proj"`.
          shape: its `(out, in)`, which packed codes do not show.
          dtype: bfloat16, float16 or float32.

        Returns:
          The weight `[out, in]` in `dtype`, and the float32 bias `[out]` or None.

        Raises:
          ValueError: it is missing, has another shape, or is in a format that is not read.
          TypeError: `dtype` is none of those three.
        """
        if len(shape) != 2:
            raise ValueError(f"shape is {shape}, expected (out, in)")
        return _dequantize(self._checkpoint.projection(self._module(module, shape)), dtype)

    def read_attention(
        self, layer: int, dtype: DTypeLike = jnp.bfloat16
    ) -> tuple[dict[str, WeightAndBias], dict[str, np.ndarray]]:
        """A layer's attention and any plain input norm, to quantise yourself for `make_weights`.

        Args:
          layer: counted from 0.
          dtype: as for `read_projection`.

        Returns:
          The projections, each as `read_projection` gives it, and the other arrays in float32.
          Both go by their names in `make_weights`.

        Raises:
          ValueError: `load_layer` would refuse the layer.
          TypeError: as `read_projection` does.
        """
        stored = self._checkpoint.find(_check_layer(layer), input_norm_if_plain=True)
        return {n: _dequantize(p, dtype) for n, p in stored.projections.items()}, stored.arrays

    def kv_scale(self, layer: int, dtype: DTypeLike = jnp.float8_e4m3fn) -> float | None:
        """What `load_layer` gives as `weights.kv_scale`, without reading a matrix.

        Args:
          layer: counted from 0.
          dtype: the cache's, float8_e4m3fn or int8.

        Returns:
          The scale, or None if the layer was not calibrated for such a cache.

        Raises:
          ValueError: there is no such layer, or its scale has a wrong shape.
          TypeError: `dtype` is neither of those.
        """
        dtype = checks.dtype("dtype", dtype, (FP8, INT8))
        return self._checkpoint.kv_scale(_check_layer(layer), dtype)

    def find_file(self, name: str, *, optional: bool = False) -> Path | None:
        """Another file of the checkpoint, such as its tokenizer. One on the hub is downloaded.

        Args:
          name: its path within the checkpoint.
          optional: whether a file that is not cached counts as absent while the hub is down.

        Returns:
          Its local path, or None if there is no such file.

        Raises:
          ValueError: `name`, or a link, leads outside the checkpoint.
        """
        if not is_inside(name):
            raise ValueError(f"name is {name!r}, expected a file inside the checkpoint")
        files = self._checkpoint.files
        return files.find_optional(name) if optional else files.find(name)

    def read_json(self, name: str, *, optional: bool = False) -> Fields:
        """A file of settings, such as generation_config.json.

        Args:
          name: as for `find_file`, like `optional`.

        Returns:
          Its object, which is empty if there is no such file.

        Raises:
          ValueError: it holds no JSON object, or `find_file` refuses it.
        """
        path = self.find_file(name, optional=optional)
        return {} if path is None else read_json(path)

    def _module(self, name: str, shape: tuple[int, ...]) -> Module:
        aliases = () if self._checkpoint.adapter is None else with_any_prefix(name)
        return Module(self._checkpoint.tensors, name, tuple(shape), aliases)


def _check_layer(layer: int) -> int:
    return checks.count("layer", layer, may_be_zero=True)


def _dequantize(stored: StoredProjection, dtype: DTypeLike) -> WeightAndBias:
    floats = load_projection(stored, "float", checks.dtype("dtype", dtype, FLOATS))
    return np.asarray(floats.weight), None if floats.bias is None else np.asarray(floats.bias)[0]
