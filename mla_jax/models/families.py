"""`make_weights`, and which family a config belongs to."""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax.models import indexer
from mla_jax.models.config import V4, Config, check_config
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import LayerTensors, Weights
from mla_jax.quant.inputs import as_device_array, as_row
from mla_jax.quant.quantize import quantize
from mla_jax.quant.schemes import check_quant
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import axis_names
from mla_jax.runtime.partitioning import compute_sharded, sharding_of
from mla_jax.runtime.types import F32, FLOATS, Scale, Tensor
from pallas_kernels.common.operands import Norm, Projection

_INPUT_NORM = "input_layernorm"


def family_of(config: Config) -> type[Weights]:
    return V4Weights if config.model_type == V4 else MlaWeights


def stays_float(matrix: str, config: Config) -> bool:
    """Whatever `quant` says."""
    return matrix in family_of(config).float_matrices


def make_weights(
    config: Config,
    *,
    quant: str | None = None,
    kv_scale: Scale | None = None,
    **arrays: Tensor | Projection | None,
) -> Weights:
    """Repacks your own `arrays` for a layer of `config`, named and shaped as in transformers.

    V2/V3 family: `q_a_proj`, `q_a_layernorm` and `q_b_proj` (or `q_proj` without a q rank),
    `kv_a_proj_with_mqa`, `kv_a_layernorm`, `kv_b_proj`, and for `attention_layer`, `o_proj`.
    V3.2's and GLM-5's indexer, all or none: `indexer_wq_b`, `indexer_wk`, `indexer_weights_proj`,
    `indexer_k_norm` and `indexer_k_norm_bias`.
    V4: `q_a_proj`, `q_a_norm`, `q_b_proj`, `kv_proj`, `kv_norm`. For its whole layer, all or none
    of `sinks`, `o_a_proj`, `o_b_proj` and what its kind has of the rest: `kv_proj`, `gate_proj`,
    `position_bias` and `kv_norm` after `compressor_`; the same after `indexer_`, and `q_b_proj`
    and `weights_proj` too.
    Optional: `input_layernorm`, which the ops then apply to x, and `<norm>_bias` for any norm.

    Args:
      config: the layer.
      quant: as for `quantize`. `kv_b_proj` and V4's compressors run in floats, and are dequantised.
      kv_scale: one value, kept as `weights.kv_scale` for you to give to `init_cache`.
      **arrays: a norm is `[channels]`. A projection is a float `[out, in]`, which is quantised as
        `quant` says, or the result of `quantize`, which is kept as it is.

    Returns:
      The layer's `Weights`. If tensors are split over a mesh, they are laid out as `Parallel.shard`
      would, with the heads along the axis that splits the largest tensor. Heads that do not divide
      are replicated.

    Raises:
      ValueError: an array is missing, unknown or of the wrong shape; `kv_b_proj` has a bias; or
        `quant` or `kv_scale` is wrong.
      TypeError: `config` or an array has the wrong type or dtype, such as codes without a scale.
    """
    check_config(config)
    check_quant(quant)
    family = family_of(config)
    given = {name: value for name, value in arrays.items() if value is not None}
    _check_names(given, family, config)

    further, matrices = family.further_shapes(config), {}
    for name, shape in {**family.matrix_shapes(config), **further.matrices}.items():
        if name in given:
            own_quant = None if stays_float(name, config) else quant
            matrices[name] = _projection(name, given[name], shape, own_quant)
    norms = {}
    for name, size in {**family.norm_sizes(config), **further.norms}.items():
        if name in given:
            eps = indexer.KEY_NORM_EPS if name == indexer.KEY_NORM else config.latent_norm_eps
            norms[name] = _norm(name, given, size, eps)
    tables = {n: _table(n, given[n], shape) for n, shape in further.tables.items() if n in given}
    if _INPUT_NORM in given:
        norms[_INPUT_NORM] = _norm(_INPUT_NORM, given, config.hidden_size, config.rms_norm_eps)
    scale = None if kv_scale is None else jnp.asarray(checks.scale("kv_scale", kv_scale)[0])
    return _repack(config, LayerTensors(matrices, norms, tables), scale)


def _repack(config: Config, tensors: LayerTensors, kv_scale: Array | None) -> Weights:
    """If a tensor is split over a mesh, the weights come back on it, with their heads split."""
    family = family_of(config)
    arrays = jax.tree.leaves(tensors)
    # The largest matrices are those of the heads, so they are asked first how to split them.
    shardings = [sharding_of(array) for array in sorted(arrays, key=jnp.size, reverse=True)]
    sharding = next(filter(None, shardings), None)
    if sharding is None:
        return family.repack(config, tensors, kv_scale)
    axis = next(filter(None, sharding.spec))
    shards = math.prod(sharding.mesh.shape[name] for name in axis_names(axis))

    def specs_for(weights: Weights) -> Weights:
        return weights.partition_specs(axis if weights.can_split(shards) else None, shards)

    return compute_sharded(
        lambda given: family.repack(config, *given), (tensors, kv_scale), sharding.mesh, specs_for
    )


def _check_names(given: Collection[str], family: type[Weights], config: Config) -> None:
    norms = list(family.norm_sizes(config))
    matrices = [
        name for name in family.matrix_shapes(config) if name not in family.optional_matrices
    ]
    required = [*matrices, *norms]
    further = family.further_shapes(config)
    biases = [f"{name}_bias" for name in (_INPUT_NORM, *norms, *further.norms)]
    optional = [*family.optional_matrices, _INPUT_NORM, *further.names, *biases]
    if unknown := [name for name in given if name not in (*required, *optional)]:
        raise ValueError(f"unknown arrays {unknown}: this config takes {required}, and {optional}")
    if f"{_INPUT_NORM}_bias" in given:
        required.append(_INPUT_NORM)
    if any(name.removesuffix("_bias") in further.norms or name in further.names for name in given):
        required += further.names
        if indexer.KEY_NORM in further.norms:
            required.append(f"{indexer.KEY_NORM}_bias")
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"missing arrays {missing}: this config needs {required}")


def _projection(
    name: str, value: Tensor | Projection, shape: tuple[int, int], quant: str | None
) -> Projection:
    matrix = value.weight if isinstance(value, Projection) else value
    checks.array(name, matrix, out=shape[0], fan_in=shape[1])
    if isinstance(value, Projection):
        return value
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize == 1:
        raise TypeError(
            f"{name} has dtype {value.dtype}, expected {checks.either(FLOATS)}. "
            "Codes need their scale: pass quantize(codes, quant, scale=...)"
        )
    return quantize(value, quant)


def _table(name: str, value: Tensor | Projection, shape: tuple[int, ...]) -> Array:
    if isinstance(value, Projection):
        raise TypeError(f"{name} must be an array, got a Projection")
    table = as_device_array(name, value)
    axes = ("heads",) if len(shape) == 1 else ("ratio", "channels")
    checks.array(name, table, FLOATS, **dict(zip(axes, shape, strict=True)))
    return table.astype(F32)


def _norm(name: str, given: Mapping[str, Tensor | Projection], size: int, eps: float) -> Norm:
    vectors = []
    for key in (name, f"{name}_bias"):
        vector = given.get(key)
        if isinstance(vector, Projection):
            raise TypeError(f"{key} must be an array, got a Projection")
        vectors.append(None if vector is None else as_row(key, vector, size))
    return Norm(eps, gamma=vectors[0], beta=vectors[1])
