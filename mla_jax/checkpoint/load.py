"""`load_layer`, and the open checkpoint that it reads."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mla_jax.checkpoint.config_json import count_layers, layer_config, text_fields
from mla_jax.checkpoint.convert import describe_projection, load_projection
from mla_jax.checkpoint.fields import Fields, flag
from mla_jax.checkpoint.files import CONFIG, open_files, read_json, refuse_adapter
from mla_jax.checkpoint.formats import StoredProjection, read_projection
from mla_jax.checkpoint.kv_scale import read_kv_scale
from mla_jax.checkpoint.modules import Module, read_floats
from mla_jax.checkpoint.names import LayerNames, find_layer
from mla_jax.checkpoint.quant_config import QuantConfig
from mla_jax.checkpoint.tensors import Tensors
from mla_jax.models import indexer
from mla_jax.models.config import V4, Config, with_overrides
from mla_jax.models.families import family_of, make_weights, stays_float
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import TensorShapes, Weights
from mla_jax.quant.schemes import check_quant
from mla_jax.runtime import checks
from mla_jax.runtime.types import FLOATS, FP8, INT8, Tensor
from pallas_kernels.common.operands import Projection

_BIASED = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")  # by attention_bias


def load_layer(
    path_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    input_norm: bool = False,
    revision: str | None = None,
    prolog_only: bool = False,
    kv_dtype: DTypeLike = jnp.float8_e4m3fn,
    **overrides: object,
) -> Weights:
    """One attention layer of a safetensors checkpoint.

    Args:
      path_or_hub_id: a folder with config.json, or a Hugging Face id such as
        `"deepseek-ai/DeepSeek-V3"`, of which only the layer's shards are downloaded.
      layer: counted from 0. Draft (MTP) layers follow the others.
      quant: None keeps what is stored. A kind that `quantize` takes converts every projection
        that is not already of it, and `"float"` dequantises. `"fp8_block_w8a8"` and `"mxfp8"` keep
        the codes of a checkpoint in their blocks, and quantise its activations too.
      dtype: of the matrices that end up as floats. By default stored floats keep theirs, and
        dequantised ones are bfloat16.
      input_norm: also load the layer's input RMSNorm, which the ops then apply to x.
      revision: a branch, tag or commit on the hub.
      prolog_only: load only what `mla_prolog` needs of a V4 layer. Its config then has
        `compress_ratio=0` beside its own RoPE, so the two compressed kinds can share a stack.
      kv_dtype: float8_e4m3fn or int8: the cache that `weights.kv_scale` is for. It is None if the
        checkpoint was calibrated for another.
      **overrides: fields of `Config` to replace, such as `rope_order` or `latent_norm_eps`.

    Returns:
      `Weights`, with the layer's `config`, and the checkpoint's `kv_scale` or None.

    Raises:
      OSError: `FileNotFoundError` if a file, repository or revision does not exist,
        `PermissionError` if the hub refuses, and `ConnectionError` if it cannot be reached.
      ValueError: `layer` or an option is wrong, or the files hold what the ops cannot follow.
      TypeError: an argument has the wrong type, or an override is no field of `Config`.
    """
    layer = checks.count("layer", layer, may_be_zero=True)
    checkpoint = Checkpoint(
        path_or_hub_id, quant, dtype, input_norm, revision, prolog_only, kv_dtype, overrides
    )
    return checkpoint.load(checkpoint.find(layer))


def load_config(
    path_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None = None,
    **overrides: object,
) -> Config:
    """The config of a whole layer, without reading or downloading a weight.

    Args:
      path_or_hub_id: as for `load_layer`, like `layer`, `revision` and `**overrides`.

    Returns:
      A `Config`. Layers can share a stack if theirs are equal.

    Raises:
      OSError: as `load_layer` does, like `ValueError` and `TypeError`.
    """
    layer = checks.count("layer", layer, may_be_zero=True)
    return Checkpoint(path_or_hub_id, revision=revision, overrides=overrides).config(layer)


class StoredLayer(NamedTuple):
    """A layer that has been checked, and whose matrices are still on disk."""

    config: Config
    projections: dict[str, StoredProjection]
    arrays: dict[str, np.ndarray]  # the norms' vectors, and the tables
    kv_scale: float | None


class Checkpoint:
    """Reads the settings and the index once, for any number of layers. See `load_layer`."""

    def __init__(
        self,
        path_or_hub_id: str | os.PathLike[str],
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        input_norm: bool = False,
        revision: str | None = None,
        prolog_only: bool = False,
        kv_dtype: DTypeLike = FP8,
        overrides: Fields | None = None,
    ) -> None:
        overrides = overrides or {}
        check_quant(quant, "float")
        self._quant, self._input_norm, self._overrides = quant, input_norm, overrides
        self._prolog_only = prolog_only
        self._dtype = None if dtype is None else checks.dtype("dtype", dtype, FLOATS)
        self._kv_dtype = checks.dtype("kv_dtype", kv_dtype, (FP8, INT8))
        if unknown := sorted(overrides.keys() - {f.name for f in dataclasses.fields(Config)}):
            raise TypeError(f"got {unknown}, expected load_layer's options or fields of Config")
        self.files = open_files(path_or_hub_id, revision)
        refuse_adapter(self.files)
        if (path := self.files.find(CONFIG)) is None:
            raise FileNotFoundError(f"{self.files} has no {CONFIG}")
        self._config_path, raw = path, read_json(path)
        self._named_file = raw.get("transformers_weights")
        with self._blaming_the_config():
            self.fields = text_fields(raw)
            self.quant_config = QuantConfig(self.fields, self.files)

    def all_layers(self) -> range:
        with self._blaming_the_config():
            return range(count_layers(self.fields))

    def config(self, layer: int) -> Config:
        with self._blaming_the_config():
            config = layer_config(self.fields, layer, self._overrides)
        config = with_overrides(config, self._overrides)
        if not self._prolog_only:
            return config
        if config.model_type != V4:
            raise ValueError(
                f"prolog_only is True for a {config.model_type} checkpoint, expected False: "
                f"only {V4} has a prolog"
            )
        return dataclasses.replace(config, compress_ratio=0)

    def names(self, layer: int) -> LayerNames:
        return find_layer(self.tensors, layer, len(self.all_layers()))

    def find(self, layer: int) -> StoredLayer:
        config = self.config(layer)
        with self._blaming_the_config():
            has_biases = flag(self.fields, "attention_bias", False)
        names, family = self.names(layer), family_of(config)
        further = TensorShapes() if self._prolog_only else _further_shapes(names, config)
        shapes = {**family.matrix_shapes(config), **further.matrices}
        sizes = {**family.norm_sizes(config), **further.norms}
        names.expect_only([*shapes, *sizes], further.tables, config)
        projections = {}
        for name, shape in shapes.items():
            module = Module(self.tensors, names.module(name), shape, names.spellings(name, config))
            projections[name] = self._projection(module, needs_bias=has_biases and name in _BIASED)
        if self._input_norm:
            sizes["input_layernorm"] = config.hidden_size
        arrays = {
            n: read_floats(self.tensors, names.module(n), s) for n, s in further.tables.items()
        }
        for name, size in sizes.items():
            arrays |= _norm(names, name, size)
        return StoredLayer(config, projections, arrays, self.kv_scale(layer, self._kv_dtype))

    def kv_scale(self, layer: int, dtype: np.dtype) -> float | None:
        attention = self.names(layer).attention
        return read_kv_scale(self.tensors, attention, self.quant_config.cache_dtype, dtype)

    def describe(self, layer: StoredLayer) -> dict[str, str]:
        """The kind of each tensor, once it is loaded."""
        return dict.fromkeys(layer.arrays, "float32") | {
            name: describe_projection(stored, self._quant_of(name, layer), self._dtype)
            for name, stored in layer.projections.items()
        }

    def load(self, layer: StoredLayer) -> Weights:
        weights = self._load_all_but_output(layer)
        if not isinstance(weights, MlaWeights):
            return weights
        # The largest matrix comes last, when the others' originals have been freed.
        output = load_projection(layer.projections["o_proj"], self._quant, self._dtype)
        return weights.with_output(output)

    def _load_all_but_output(self, layer: StoredLayer) -> Weights:
        arrays: dict[str, Projection | Tensor] = {
            name: load_projection(stored, self._quant_of(name, layer), self._dtype)
            for name, stored in layer.projections.items()
            if name != "o_proj"
        }
        kv_up = arrays.get("kv_b_proj")
        if isinstance(kv_up, Projection) and kv_up.bias is not None and not kv_up.bias.any():
            arrays["kv_b_proj"] = kv_up.weight  # msmodelslim stores a bias regardless.
        return make_weights(
            layer.config, quant=None, kv_scale=layer.kv_scale, **arrays, **layer.arrays
        )

    def _projection(self, module: Module, *, needs_bias: bool) -> StoredProjection:
        stored = read_projection(module, self.quant_config)
        if needs_bias and stored.bias is None and stored.coding.sum_bias is None:
            raise ValueError(
                f"{CONFIG} sets attention_bias, but there is no tensor {module.name}.bias"
            )
        return stored

    def _quant_of(self, projection: str, layer: StoredLayer) -> str | None:
        return "float" if stays_float(projection, layer.config) else self._quant

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files, self._named_file)

    @contextlib.contextmanager
    def _blaming_the_config(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._config_path}: {error}") from None


def _further_shapes(names: LayerNames, config: Config) -> TensorShapes:
    """Those to load. Without them, the layer raises when that would matter."""
    further = family_of(config).further_shapes(config)
    if config.model_type != V4:
        return further if names.has_indexer() else TensorShapes()
    missing = [name for name in further.names if not names.has(name)]
    if 0 < len(missing) < len(further.names):
        raise ValueError(
            f"{names.attention[:-1]} has no {', '.join(missing)}, which a layer of compress_ratio="
            f"{config.compress_ratio} needs. For mla_prolog alone, pass prolog_only=True"
        )
    return TensorShapes() if missing else further


def _norm(names: LayerNames, name: str, size: int) -> dict[str, np.ndarray]:
    module = Module(names.tensors, names.module(name), (size,))
    arrays = {name: _norm_vector(module, "weight")}
    if name == indexer.KEY_NORM or module.has("bias") or module.has("module.bias"):
        arrays[f"{name}_bias"] = _norm_vector(module, "bias")
    module.expect_nothing_else()
    return arrays


def _norm_vector(norm: Module, part: str) -> np.ndarray:
    """msmodelslim's export for MindIE wraps a norm, and stores its vectors under both names."""
    stored = list(filter(norm.has, (part, f"module.{part}"))) or [part]
    vector, *copies = (norm.floats(name, norm.shape) for name in stored)
    if any((copy != vector).any() for copy in copies):
        raise ValueError(
            f"{norm.name}.module.{part} differs from {norm.name}.{part}, expected a copy: nothing "
            "says which of them the weights were quantised for"
        )
    return vector
