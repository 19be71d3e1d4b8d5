"""`load_layer`, and the open checkpoint that it reads."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from mla_jax import checks
from mla_jax.checkpoint.config_json import count_layers, flag, layer_config, text_fields
from mla_jax.checkpoint.convert import describe_projection, load_projection
from mla_jax.checkpoint.files import CONFIG, open_files, read_json
from mla_jax.checkpoint.formats import Scheme, StoredProjection, find_scheme, read_projection
from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.names import LayerNames, find_layer
from mla_jax.checkpoint.tensors import Tensors
from mla_jax.config import Config
from mla_jax.quantization import QUANTS
from mla_jax.weights import Weights, make_weights, matrix_shapes, norm_sizes, with_output

_DESCRIPTION = "quant_model_description.json"
_BIASED = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")  # by attention_bias


def load_layer(
    path_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    input_norm: bool = False,
    revision: str | None = None,
    **overrides: Any,
) -> Weights:
    """One attention layer of a safetensors checkpoint. `weights.config` is its config.

    Args:
      path_or_hub_id: a folder with config.json, or a Hugging Face id such as
        `"deepseek-ai/DeepSeek-V3"`, of which only the layer's shards are downloaded.
      layer: counted from 0.
      quant: None keeps what is stored. `"int8"`, `"fp8"` and `"fp8_block"` convert every
        projection that is not already of that kind, and `"float"` dequantises.
      dtype: of the matrices that end up as floats. By default stored floats keep theirs, and
        dequantised ones are bfloat16.
      input_norm: also load the layer's input RMSNorm, which the ops then apply to x.
      revision: a branch, tag or commit on the hub.
      **overrides: fields of `Config` to replace, such as `rope_order` or `latent_norm_eps`.
    """
    check_layer_number("layer", layer)
    checkpoint = Checkpoint(path_or_hub_id, quant, dtype, input_norm, revision, overrides)
    return checkpoint.load(checkpoint.find(layer))


def check_layer_number(name: str, layer: Any) -> None:
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral) or layer < 0:
        raise ValueError(f"{name} is {checks.describe(layer)}, expected an integer from 0")


class StoredLayer(NamedTuple):
    """A layer that has been checked, and whose matrices are still on disk."""

    config: Config
    projections: dict[str, StoredProjection]
    norms: dict[str, Any]


class Checkpoint:
    """Reads the settings and the index once, for any number of layers. See `load_layer`."""

    def __init__(
        self,
        path_or_hub_id: str | os.PathLike[str],
        quant: str | None,
        dtype: DTypeLike | None,
        input_norm: bool,
        revision: str | None,
        overrides: dict[str, Any],
    ) -> None:
        checks.one_of("quant", quant, (*QUANTS, "float"))
        self._quant, self._input_norm, self._overrides = quant, input_norm, overrides
        self._dtype = None if dtype is None else checks.dtype("dtype", dtype, checks.FLOATS)
        if unknown := sorted(overrides.keys() - {f.name for f in dataclasses.fields(Config)}):
            raise TypeError(f"got {unknown}, expected load_layer's options or fields of Config")
        self.files = open_files(path_or_hub_id, revision)
        if (path := self.files.find(CONFIG)) is None:
            raise FileNotFoundError(f"{self.files} has no {CONFIG}")
        self._config_path, raw = path, read_json(path)
        with self._blaming_the_config():
            self.fields = text_fields(raw)

    def all_layers(self) -> range:
        with self._blaming_the_config():
            return range(count_layers(self.fields))

    def config(self, layer: int) -> Config:
        with self._blaming_the_config():
            config = layer_config(self.fields, layer)
        return dataclasses.replace(config, **self._overrides)

    def find(self, layer: int) -> StoredLayer:
        config, scheme = self.config(layer), self.scheme
        with self._blaming_the_config():
            has_biases = flag(self.fields, "attention_bias", False)
        names = find_layer(self.tensors, layer, self.files)
        projections = {
            name: _stored_projection(names, name, shape, scheme, has_biases and name in _BIASED)
            for name, shape in matrix_shapes(config).items()
        }
        sizes = norm_sizes(config)
        if self._input_norm:
            sizes["input_layernorm"] = config.hidden_size
        norms: dict[str, Any] = {}
        for name, size in sizes.items():
            norms |= _norm(names, name, size)
        return StoredLayer(config, projections, norms)

    def describe(self, layer: StoredLayer) -> dict[str, str]:
        """The kind of each tensor, once it is loaded."""
        return dict.fromkeys(layer.norms, "float32") | {
            name: describe_projection(stored, self._quant_of(name), self._dtype)
            for name, stored in layer.projections.items()
        }

    def load(self, layer: StoredLayer) -> Weights:
        weights = self._load_all_but_output(layer)
        if "o_proj" not in layer.projections:
            return weights
        # The largest matrix comes last, when the others' originals have been freed.
        output = load_projection(layer.projections["o_proj"], self._quant, self._dtype)
        return with_output(weights, output)

    def _load_all_but_output(self, layer: StoredLayer) -> Weights:
        arrays: dict[str, Any] = {
            name: load_projection(stored, self._quant_of(name), self._dtype)
            for name, stored in layer.projections.items()
            if name != "o_proj"
        }
        kv_up = arrays.get("kv_b_proj")
        if kv_up is not None and kv_up.bias is not None and not kv_up.bias.any():
            arrays["kv_b_proj"] = kv_up.weight  # msmodelslim stores a bias regardless.
        return make_weights(layer.config, **arrays, **layer.norms)

    def _quant_of(self, projection: str) -> str | None:
        return "float" if projection == "kv_b_proj" else self._quant

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files)

    @functools.cached_property
    def scheme(self) -> Scheme:
        path = self.files.find(_DESCRIPTION)
        description = None if path is None else read_json(path)
        with self._blaming_the_config():
            return find_scheme(self.fields, description)

    @contextlib.contextmanager
    def _blaming_the_config(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._config_path}: {error}") from None


def _stored_projection(
    names: LayerNames, name: str, shape: tuple[int, int], scheme: Scheme, needs_bias: bool
) -> StoredProjection:
    module = Module(names.tensors, names.module(name), shape)
    stored = read_projection(module, scheme)
    if needs_bias and stored.bias is None and stored.coding.sum_bias is None:
        raise ValueError(f"{CONFIG} sets attention_bias, but there is no tensor {module.name}.bias")
    return stored


def _norm(names: LayerNames, name: str, size: int) -> dict[str, Any]:
    module = Module(names.tensors, names.module(name), (size,))
    arrays = {name: module.floats("weight", (size,))}
    if module.has("bias"):
        arrays[f"{name}_bias"] = module.floats("bias", (size,))
    module.expect_nothing_else()
    return arrays
