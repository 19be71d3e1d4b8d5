"""`make_weights`, for one layer or a stack, on a device or a mesh."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from mla_jax.models.config import Config, check_config
from mla_jax.models.families import family_of
from mla_jax.models.layer_arrays import Arrays, check_names, to_tensors
from mla_jax.models.weights import Weights, split_weights
from mla_jax.quant.schemes import check_quant
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, axis_names, check_parallel, count_shards
from mla_jax.runtime.op import in_device_memory
from mla_jax.runtime.partitioning import sharded_program, sharding_of
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.target import find_target
from mla_jax.runtime.types import FLOATS, FP8, MeshAxis, Scale, Tensor
from pallas_kernels.common.operands import Projection


class _Recipe(NamedTuple):
    config: Config
    quant: str | None
    dtype: np.dtype | None
    is_stacked: bool


class _Given(NamedTuple):
    arrays: Arrays
    kv_scale: Tensor | None


class _Layout(NamedTuple):
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh
    heads: MeshAxis
    asked_for: MeshAxes | None  # If the layout was only inferred, heads need not divide.


@usual_settings()
def make_weights(
    config: Config,
    *,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    parallel: MeshAxes | None = None,
    kv_scale: Scale | None = None,
    **arrays: Tensor | Projection | None,
) -> Weights:
    """Repacks your own `arrays` for a layer of `config`, named and shaped as in transformers.

    V2/V3 family: `q_a_proj`, `q_a_layernorm` and `q_b_proj` (or `q_proj` without a q rank),
    `kv_a_proj_with_mqa`, `kv_a_layernorm`, `kv_b_proj`, and for `attention_layer`, `o_proj`.
    An `output_gate` needs `g_proj`, unless it is fused, and `learnable_sink` needs `sinks`.
    A sparse model's indexer, all or none: `indexer_wq_b`, `indexer_wk`, `indexer_weights_proj`,
    `indexer_k_norm`, `indexer_k_norm_bias` and, with `index_kpool`,
    `indexer_index_kpool_compress_gate` and `indexer_index_kpool_compress_ape`.
    V4: `q_a_proj`, `q_a_norm`, `q_b_proj`, `kv_proj`, `kv_norm`. For its whole layer, all or none
    of `sinks`, `o_a_proj`, `o_b_proj` and what its kind has of the rest: `kv_proj`, `gate_proj`,
    `position_bias` and `kv_norm` after `compressor_`; the same after `indexer_`, and `q_b_proj`
    and `weights_proj` too.
    Optional: `input_layernorm`, which the ops then apply to x, and `<name>_bias` for any norm or
    projection.

    Args:
      config: the layer.
      quant: as for `quantize`. `kv_b_proj` and V4's compressors run in floats, and are dequantised.
      dtype: of the matrices that end up as floats. By default floats keep theirs, and dequantised
        ones are bfloat16. The GPU kernels take no float32.
      parallel: a `Parallel`, to split the heads over its mesh, wherever the arrays lie.
      kv_scale: one value, or one a layer, kept as `weights.kv_scale` for `init_cache`.
      **arrays: a norm is `[channels]`. A projection is a float `[out, in]`, which is quantised as
        `quant` says, or the result of `quantize`, whose codes are kept. With a leading axis of
        layers on each, the weights are stacked.

    Returns:
      `Weights` in the form that `load_layers` gives with the same options, so that either can take
      the other's place without a recompile. Without `parallel`, tensors that are split over a mesh
      stay on it, with the heads along the axis that splits the largest, or else replicated.
      One layer on one device shares the arrays that need no change, so do not donate those.

    Raises:
      ValueError: an array is missing, unknown or of the wrong shape; `kv_b_proj` or a pool's gate
        has a bias; `quant` or `kv_scale` is wrong; or the heads do not divide over `parallel`.
      TypeError: an argument has the wrong type or dtype, such as codes without a scale.
    """
    check_config(config)
    check_quant(quant)
    check_parallel(parallel)
    named = {name: value for name, value in arrays.items() if value is not None}
    check_names(named, config)
    layers = _count_layers(config, named)
    own_dtype = None if dtype is None else checks.dtype("dtype", dtype, FLOATS)
    recipe = _Recipe(config, quant, own_dtype, layers is not None)
    given = _Given(named, None if kv_scale is None else _scales(kv_scale, layers))
    if parallel is not None:
        given = jax.tree.map(functools.partial(_on_mesh, parallel), given)
        return _build_on_mesh(recipe, given, _Layout(parallel.mesh, parallel.heads, parallel))
    given = jax.tree.map(in_device_memory, given)
    if (layout := _infer_layout(given.arrays)) is not None:
        return _build_on_mesh(recipe, given, layout)
    return _build(recipe, given)


def _count_layers(config: Config, arrays: Arrays) -> int | None:
    """None unless the arrays are stacked."""
    shapes = {}
    for name, value in arrays.items():
        array = value.weight if isinstance(value, Projection) else value
        checks.array(name, array)
        checks.traceable(name, value)
        checks.alive(name, value)
        shapes[name] = array.shape
    first = next(iter(family_of(config).matrix_shapes(config)))
    if len(shapes[first]) != 3:
        return None
    layers = checks.count(f"the number of layers in {first}", shapes[first][0])
    for name, shape in shapes.items():
        if shape[:1] != (layers,):
            raise ValueError(
                f"{name} has shape {shape}, expected a leading axis of {layers} layers, as {first} "
                "has"
            )
    return layers


def _scales(kv_scale: Scale, layers: int | None) -> Tensor:
    values = checks.scale("kv_scale", kv_scale, (1, layers or 1))
    xp = values.__array_namespace__()
    return values.reshape(()) if layers is None else xp.broadcast_to(values, (layers,))


def _build(recipe: _Recipe, given: _Given) -> Weights:
    return (_build_stack if recipe.is_stacked else _build_layer)(recipe, given)


def _build_layer(recipe: _Recipe, given: _Given) -> Weights:
    tensors = to_tensors(recipe.config, given.arrays, recipe.quant, recipe.dtype)
    kv_scale = None if given.kv_scale is None else jnp.asarray(given.kv_scale)
    return family_of(recipe.config).repack(recipe.config, tensors, kv_scale)


@functools.partial(jax.jit, static_argnums=0)
def _build_stack(recipe: _Recipe, given: _Given) -> Weights:
    """A layer at a time, so that the temporaries are one layer's."""
    # To put a layer into a stack of fp8, the CPU would widen all of it.
    moved_as = jnp.uint8 if find_target(given).platform == "cpu" else FP8

    def build(layer: _Given) -> Weights:
        weights = _build_layer(recipe, layer)
        return jax.tree.map(lambda a: a.view(moved_as) if a.dtype == FP8 else a, weights)

    like = jax.eval_shape(jax.vmap(functools.partial(_build_layer, recipe)), given)
    return jax.tree.map(lambda array, own: array.view(own.dtype), lax.map(build, given), like)


def _on_mesh(parallel: MeshAxes, array: Tensor) -> Tensor:
    """An array from elsewhere is spread by its rows, so that no device needs room for all of it."""
    mesh = parallel.mesh
    if checks.is_traced(array) or getattr(getattr(array, "sharding", None), "mesh", None) == mesh:
        return in_device_memory(array)
    spec = P()
    for axis in (parallel.heads, mesh.axis_names):
        if array.ndim > 1 and array.shape[-2] % count_shards(parallel, axis) == 0:
            spec = P(*[None] * (array.ndim - 2), axis)
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def _infer_layout(arrays: Arrays) -> _Layout | None:
    """The largest matrices are those of the heads, so they are asked first how to split them."""
    by_size = sorted(jax.tree.leaves(arrays), key=jnp.size, reverse=True)
    if (sharding := next(filter(None, map(sharding_of, by_size)), None)) is None:
        return None
    return _Layout(sharding.mesh, next(filter(None, sharding.spec)), None)


def _build_on_mesh(recipe: _Recipe, given: _Given, layout: _Layout) -> Weights:
    leaves, tree = jax.tree.flatten(given)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    with contextlib.ExitStack() as context:
        # A trainer may have made its own mesh the current one.
        has_mesh, asked_for = not jax.sharding.get_abstract_mesh().empty, layout.asked_for
        if has_mesh and asked_for is not None and not any(map(checks.is_traced, leaves)):
            context.enter_context(jax.set_mesh(asked_for.mesh))
        return _program(recipe, layout, tree, shapes)(given)


@functools.lru_cache(64)
def _program(
    recipe: _Recipe, layout: _Layout, tree: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> Callable[[_Given], Weights]:
    """It is kept, since a trainer calls it after every step."""
    shards = math.prod(layout.mesh.shape[name] for name in axis_names(layout.heads))

    def specs_for(weights: Weights) -> Weights:
        if layout.asked_for is not None:
            return split_weights(layout.asked_for, weights).specs
        return weights.partition_specs(layout.heads if weights.can_split(shards) else None, shards)

    build = functools.partial(_build, recipe)
    return sharded_program(build, jax.tree.unflatten(tree, shapes), layout.mesh, specs_for)
