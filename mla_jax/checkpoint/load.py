"""`load_layer`."""

import dataclasses
import numbers
import os
from typing import Any

from jax.typing import DTypeLike

from mla_jax import checks
from mla_jax.checkpoint.config_json import Fields, flag, layer_config, text_fields
from mla_jax.checkpoint.convert import load_projection
from mla_jax.checkpoint.files import CONFIG, Files, open_files, read_json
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
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral) or layer < 0:
        raise ValueError(f"layer is {checks.describe(layer)}, expected an integer from 0")
    checks.one_of("quant", quant, (*QUANTS, "float"))
    dtype = None if dtype is None else checks.dtype("dtype", dtype, checks.FLOATS)
    if unknown := sorted(overrides.keys() - {field.name for field in dataclasses.fields(Config)}):
        raise TypeError(f"load_layer got {unknown}, expected its own options or fields of Config")
    files = open_files(path_or_hub_id, revision)
    config, scheme, has_biases = _read_settings(files, layer)
    config = dataclasses.replace(config, **overrides)
    names = find_layer(Tensors(files), layer, files)

    # Everything is checked before the first large read.
    stored = {
        name: _stored_projection(names, name, shape, scheme, has_biases and name in _BIASED)
        for name, shape in matrix_shapes(config).items()
    }
    sizes = norm_sizes(config) | ({"input_layernorm": config.hidden_size} if input_norm else {})
    norms: dict[str, Any] = {}
    for name, size in sizes.items():
        norms |= _norm(names, name, size)
    output = stored.pop("o_proj", None)
    weights = _repack(config, stored, norms, quant, dtype)
    if output is None:
        return weights
    # The largest matrix comes last, when the others' originals have been freed.
    return with_output(weights, load_projection(output, quant, dtype))


def _repack(
    config: Config,
    stored: dict[str, StoredProjection],
    norms: dict[str, Any],
    quant: str | None,
    dtype: Any,
) -> Weights:
    arrays: dict[str, Any] = {
        name: load_projection(projection, "float" if name == "kv_b_proj" else quant, dtype)
        for name, projection in stored.items()
    }
    if "kv_b_proj" in arrays and (bias := arrays["kv_b_proj"].bias) is not None and not bias.any():
        arrays["kv_b_proj"] = arrays["kv_b_proj"].weight  # msmodelslim stores one regardless
    return make_weights(config, **arrays, **norms)


def _read_settings(files: Files, layer: int) -> tuple[Config, Scheme, bool]:
    if (path := files.find(CONFIG)) is None:
        raise FileNotFoundError(f"{files} has no {CONFIG}")
    raw = read_json(path)
    description_path = files.find(_DESCRIPTION)
    description = None if description_path is None else read_json(description_path)
    try:
        fields: Fields = text_fields(raw)
        config = layer_config(fields, layer)
        return config, find_scheme(fields, description), flag(fields, "attention_bias", False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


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
