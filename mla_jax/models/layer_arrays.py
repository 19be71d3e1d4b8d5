"""Checks and converts the arrays of one layer, by their names in `make_weights`."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.models import indexer
from mla_jax.models.config import Config, input_width
from mla_jax.models.families import family_of, stays_float
from mla_jax.models.weights import INPUT_NORM, LayerTensors
from mla_jax.quant.inputs import as_device_array, as_row
from mla_jax.quant.projections import in_floats
from mla_jax.quant.quantize import quantize
from mla_jax.runtime import checks
from mla_jax.runtime.types import F32, FLOATS, Tensor
from pallas_kernels.common.operands import Norm, Projection

Arrays = Mapping[str, Tensor | Projection]


def to_tensors(
    config: Config, given: Arrays, quant: str | None, dtype: np.dtype | None
) -> LayerTensors:
    """The names have passed `check_names`."""
    family = family_of(config)
    further, matrices = family.further_shapes(config), {}
    for name, shape in {**family.matrix_shapes(config), **further.matrices}.items():
        if name in given:
            is_float = stays_float(name, config)
            matrices[name] = _projection(name, given, shape, None if is_float else quant)
            if dtype is not None and (is_float or matrices[name].weight.dtype in FLOATS):
                matrices[name] = in_floats(matrices[name], dtype)
    norms = {}
    for name, size in {**family.norm_sizes(config), **further.norms}.items():
        if name in given:
            eps = config.indexer_norm_eps if name == indexer.KEY_NORM else config.latent_norm_eps
            norms[name] = _norm(name, given, size, eps)
    shapes = {**family.table_shapes(config), **further.tables}
    tables = {n: _table(n, given[n], shape) for n, shape in shapes.items() if n in given}
    if INPUT_NORM in given:
        norms[INPUT_NORM] = _norm(INPUT_NORM, given, input_width(config), config.rms_norm_eps)
    return LayerTensors(matrices, norms, tables)


def check_names(given: Collection[str], config: Config) -> None:
    family = family_of(config)
    shapes, norms = family.matrix_shapes(config), list(family.norm_sizes(config))
    required = [*(name for name in shapes if name not in family.optional_matrices), *norms]
    further = family.further_shapes(config)
    tables = {**family.table_shapes(config), **further.tables}
    required += family.table_shapes(config)
    optional = [*family.optional_matrices, INPUT_NORM, *further.names]
    owners = {f"{name}_bias": name for name in (*required, *optional) if name not in tables}
    if unknown := [name for name in given if name not in (*required, *optional, *owners)]:
        raise ValueError(
            f"unknown arrays {unknown}: this config takes {required}, and {optional}, and "
            "<name>_bias for a projection or norm"
        )
    meant = [owners.get(name, name) for name in given]
    if any(name in further.names for name in meant):
        required += further.names
        if indexer.KEY_NORM in further.norms:
            required.append(f"{indexer.KEY_NORM}_bias")
    required = list(dict.fromkeys(required + [name for name in meant if name not in given]))
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"missing arrays {missing}: this config needs {required}")


def _projection(name: str, given: Arrays, shape: tuple[int, int], quant: str | None) -> Projection:
    value = given[name]
    matrix = value.weight if isinstance(value, Projection) else value
    checks.array(name, matrix, out=shape[0], fan_in=shape[1])
    if not isinstance(value, Projection):
        if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize == 1:
            raise TypeError(
                f"{name} has dtype {value.dtype}, expected {checks.either(FLOATS)}. "
                "Codes need their scale: pass quantize(codes, quant, scale=...)"
            )
        value = quantize(value, quant)
    if (bias := _vector(f"{name}_bias", given, shape[0])) is None:
        return value
    if value.bias is not None:
        raise ValueError(f"{name}_bias was given, but {name} has a bias already: drop one")
    return dataclasses.replace(value, bias=bias)


def _table(name: str, value: Tensor | Projection, shape: tuple[int, ...]) -> Array:
    if isinstance(value, Projection):
        raise TypeError(f"{name} must be an array, got a Projection")
    table = as_device_array(name, value)
    axes = ("heads",) if len(shape) == 1 else ("ratio", "channels")
    checks.array(name, table, FLOATS, **dict(zip(axes, shape, strict=True)))
    return table.astype(F32)


def _norm(name: str, given: Arrays, size: int, eps: float) -> Norm:
    return Norm(eps, gamma=_vector(name, given, size), beta=_vector(f"{name}_bias", given, size))


def _vector(name: str, given: Arrays, size: int) -> Array | None:
    vector = given.get(name)
    if isinstance(vector, Projection):
        raise TypeError(f"{name} must be an array, got a Projection")
    return None if vector is None else as_row(name, vector, size)
