"""An open checkpoint, with any adapter, from which the loaders take layers."""

import dataclasses
import functools
import os
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from mla_jax.checkpoint.adapter import Adapter, open_adapter
from mla_jax.checkpoint.config_json import (
    biased_projections,
    layer_config,
    model_type_of,
    text_fields,
    with_defaults,
)
from mla_jax.checkpoint.convert import describe_projection, load_projection
from mla_jax.checkpoint.exports import read_stored
from mla_jax.checkpoint.fields import Fields
from mla_jax.checkpoint.files import CONFIG, blaming, find_config, open_files, read_json
from mla_jax.checkpoint.formats import StoredProjection, read_projection
from mla_jax.checkpoint.kv_scale import read_kv_scale
from mla_jax.checkpoint.layers_json import count_layers, mla_layers
from mla_jax.checkpoint.modules import Module, read_floats
from mla_jax.checkpoint.names import LayerNames, find_block, find_layer
from mla_jax.checkpoint.norms import read_norm
from mla_jax.checkpoint.quant_config import QuantConfig
from mla_jax.checkpoint.saved_key import SavedLayer, read_saved
from mla_jax.checkpoint.tensors import Tensors
from mla_jax.models import indexer
from mla_jax.models.config import V4, Config, input_width, with_overrides
from mla_jax.models.families import family_of, stays_float
from mla_jax.models.make import make_weights
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import INPUT_NORM, TensorShapes, Weights, quantize_o_proj_input
from mla_jax.quant.schemes import check_quant
from mla_jax.runtime import checks
from mla_jax.runtime.types import FLOATS, FP8, INT8, Tensor
from pallas_kernels.common.operands import Projection


class StoredLayer(NamedTuple):
    """A layer that has been checked, and whose matrices are still on disk."""

    config: Config
    projections: dict[str, StoredProjection]
    arrays: dict[str, np.ndarray]  # the norms' vectors, and the tables
    kv_scale: float | None
    adapted: frozenset[str]  # the projections whose weights an adapter changes
    quantizes_output: bool  # whether it was saved after `quantize_o_proj_input`


class Checkpoint:
    """Reads the settings and the index once, for any number of layers. See `load_layer`."""

    def __init__(
        self,
        path_or_hub_id: str | os.PathLike[str],
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        input_norm: bool | None = None,
        revision: str | None = None,
        prolog_only: bool = False,
        kv_dtype: DTypeLike = FP8,
        adapter: str | os.PathLike[str] | None = None,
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
        self._config_path = find_config(self.files)
        raw = read_json(self._config_path)
        self._named_file = raw.get("transformers_weights")
        with blaming(self._config_path):
            self.fields = text_fields(raw)
            self._model, self._saved = model_type_of(self.fields), read_saved(self.fields)
            self.quant_config = QuantConfig(self.fields, self.files, self._saved)
        self._adapter_source = adapter

    def count_layers(self) -> int:
        with blaming(self._config_path):
            return count_layers(with_defaults(self.fields))

    def mla_layers(self) -> list[int]:
        with blaming(self._config_path):
            return mla_layers(with_defaults(self.fields), self._model)

    def config(self, layer: int) -> Config:
        with blaming(self._config_path):
            saved = self._saved_layer(layer).config
            config = layer_config(self.fields, layer, saved | self._overrides)
            config = with_overrides(config, saved)
        config = with_overrides(config, self._overrides)
        if config.q_lora_rank is not None and self._omits_null_q_rank(layer):
            config = dataclasses.replace(config, q_lora_rank=None)
        if not self._prolog_only:
            return config
        if config.model_type != V4:
            raise ValueError(
                f"prolog_only is True for a {config.model_type} checkpoint, expected False: "
                f"only {V4} has a prolog"
            )
        return dataclasses.replace(config, compress_ratio=0)

    def _omits_null_q_rank(self, layer: int) -> bool:
        """Some writers drop nulls. Only the tensors' names tell that from the type's default."""
        if "q_lora_rank" in self.fields | self._overrides:
            return False
        try:
            return self.names(layer).has("q_proj")
        except (FileNotFoundError, ValueError):  # A config may be read without the layer's weights.
            return False

    def block(self, layer: int) -> str:
        return find_block(self.tensors, self._model, layer, self.count_layers())

    def names(self, layer: int) -> LayerNames:
        return find_layer(self.tensors, self._model, layer, self.count_layers())

    def find(self, layer: int, *, input_norm_if_plain: bool = False) -> StoredLayer:
        config, names = self.config(layer), self.names(layer)
        shapes, sizes, tables = self._shapes(names, config)
        names.expect_only([*shapes, *sizes], tables, config)
        is_plain = self._why_no_input_norm(config) is None
        if (input_norm_if_plain and is_plain) or self._wants_input_norm(names, config):
            sizes = {**sizes, INPUT_NORM: input_width(config)}

        def module(name: str, *shape: int) -> Module:
            return Module(self.tensors, names.module(name), shape, names.spellings(name))

        modules = {name: module(name, *shape) for name, shape in shapes.items()}
        projections = {
            name: self._adapt(own, read_stored(own, name, names, config, self.quant_config))
            for name, own in modules.items()
        }
        with blaming(self._config_path):
            biased = biased_projections(self.fields)
        for name in filter(projections.__contains__, biased):
            _expect_bias(modules[name], projections[name])
        arrays = {n: read_floats(self.tensors, names.module(n), s) for n, s in tables.items()}
        for name, size in sizes.items():
            arrays |= self._norm(module(name, size), name)
        adapted: frozenset[str] = frozenset()
        if (adapter := self.adapter) is not None:
            adapter.expect_nothing_else(names, tables, config)
            adapted = frozenset(name for name, own in modules.items() if adapter.changes(own))
        kv_scale = self.kv_scale(layer, self._kv_dtype)
        quantizes_output = self._saved_layer(layer).quantizes_o_proj_input
        return StoredLayer(config, projections, arrays, kv_scale, adapted, quantizes_output)

    def _shapes(self, names: LayerNames, config: Config) -> TensorShapes:
        """Those of the attention module's tensors that are to be loaded."""
        family = family_of(config)
        further = TensorShapes() if self._prolog_only else _further_shapes(names, config)
        matrices = {**family.matrix_shapes(config), **further.matrices}
        if self._saved is not None:  # It has what the weights had.
            absent = [name for name in family.optional_matrices if not names.has(name)]
            matrices = {name: shape for name, shape in matrices.items() if name not in absent}
        norms = {**family.norm_sizes(config), **further.norms}
        return TensorShapes(matrices, norms, {**family.table_shapes(config), **further.tables})

    def _wants_input_norm(self, names: LayerNames, config: Config) -> bool:
        has_saved_norm = self._saved is not None and names.has(INPUT_NORM)
        if self._input_norm is None:
            return has_saved_norm
        if self._input_norm and not has_saved_norm and (cause := self._why_no_input_norm(config)):
            raise ValueError(
                f"input_norm is True, expected False, since {cause}: apply it yourself"
            )
        return self._input_norm

    def _why_no_input_norm(self, config: Config) -> str | None:
        if config.input_size is not None:
            return "an EAGLE-3 draft norms the two halves of x apart"
        return None if self._model.has_plain_input_norm else f"{config.model_type} gates its own"

    def projection(self, module: Module) -> StoredProjection:
        return self._adapt(module, read_projection(module, self.quant_config))

    def _adapt(self, module: Module, stored: StoredProjection) -> StoredProjection:
        if self.adapter is None:
            return stored
        return self.adapter.apply(module, stored, self.quant_config)

    def kv_scale(self, layer: int, dtype: np.dtype) -> float | None:
        attention = self.names(layer).attention
        if self._saved is not None:
            return self._saved_layer(layer).kv_scale
        return read_kv_scale(self.tensors, attention, self.quant_config.cache_dtype, dtype)

    def describe(self, layer: StoredLayer) -> dict[str, str]:
        """The kind of each tensor, once it is loaded."""
        kinds = dict.fromkeys(layer.arrays, "float32")
        for name, stored in layer.projections.items():
            kinds[name] = describe_projection(stored, self._quant_of(name, layer), self._dtype)
        return kinds | {"quantize_o_proj_input": str(layer.quantizes_output)}

    def load(self, layer: StoredLayer) -> Weights:
        weights = self._load_all_but_output(layer)
        if isinstance(weights, MlaWeights) and "o_proj" in layer.projections:
            # The largest matrix comes last, when the others' originals have been freed.
            stored, quant = layer.projections["o_proj"], self._quant_of("o_proj", layer)
            weights = weights.with_output(load_projection(stored, quant, self._dtype))
        has_codes = weights.output is not None and weights.output.weight.dtype not in FLOATS
        return quantize_o_proj_input(weights) if layer.quantizes_output and has_codes else weights

    def _load_all_but_output(self, layer: StoredLayer) -> Weights:
        arrays: dict[str, Projection | Tensor] = {
            name: load_projection(stored, self._quant_of(name, layer), self._dtype)
            for name, stored in layer.projections.items()
            if name != "o_proj"
        }
        kv_up = arrays.get("kv_b_proj")
        if isinstance(kv_up, Projection) and kv_up.bias is not None and not kv_up.bias.any():
            arrays["kv_b_proj"] = kv_up.weight  # msmodelslim stores a bias regardless.
        arrays |= layer.arrays
        return make_weights(
            layer.config, quant=None, dtype=None, parallel=None, kv_scale=layer.kv_scale, **arrays
        )

    def _quant_of(self, projection: str, layer: StoredLayer) -> str | None:
        """Rounding to 8 bits would erase a small adapter, so it has to be asked for."""
        is_adapted = self._quant is None and projection in layer.adapted
        return "float" if is_adapted or stays_float(projection, layer.config) else self._quant

    def _norm(self, module: Module, name: str) -> dict[str, np.ndarray]:
        trained = None if self.adapter is None else self.adapter.module(module)
        vectors = read_norm(module, trained, needs_bias=name == indexer.KEY_NORM)
        return {name if part == "weight" else f"{name}_{part}": v for part, v in vectors.items()}

    def _saved_layer(self, layer: int) -> SavedLayer:
        layers = [] if self._saved is None else self._saved.layers
        return layers[layer] if layer < len(layers) else SavedLayer({}, None, False)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files, self._named_file)

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        return open_adapter(self._adapter_source, self.files)


def _expect_bias(module: Module, stored: StoredProjection) -> None:
    if stored.bias is None and stored.coding.sum_bias is None:
        raise ValueError(f"{CONFIG} sets attention_bias, but there is no tensor {module.name}.bias")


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
