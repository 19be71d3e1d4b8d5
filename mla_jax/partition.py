"""Which axis of each weight and cache array is split over a mesh."""

import dataclasses
from typing import Any

import jax
from jax import P

from mla_jax.cache import Cache
from mla_jax.weights import Weights
from pallas_kernels.operands import SCALE_BLOCK, Projection

Axis = str | tuple[str, ...] | None


def replicated(tree: Any) -> Any:
    return jax.tree.map(lambda _: P(), tree)


def weight_specs(weights: Weights, heads: Axis) -> Weights:
    """What belongs to a head goes with it. Axes count from the end, since layers may be stacked."""
    front, whole = weights.front, replicated(weights)
    front_specs = dataclasses.replace(
        whole.front,
        q_up=by_output(front.q_up, heads),
        q_rope_up=by_output(front.q_rope_up, heads),
        absorb=_along(front.absorb, -3, heads),
    )
    output = whole.output
    if weights.output is not None:
        output = dataclasses.replace(
            output,
            weight=_along(weights.output.weight, -1, heads),
            block_scale=_along(weights.output.block_scale, -2, heads),
        )
    return Weights(weights.config, front_specs, _along(weights.value_up, -3, heads), output)


def by_output(projection: Projection | None, axis: Axis) -> Any:
    if projection is None:
        return None
    return dataclasses.replace(
        _along(projection.vectors, -1, axis),
        weight=_along(projection.weight, -2, axis),
        quantizer=replicated(projection.quantizer),
    )


def cache_specs(cache: Cache, data: Axis) -> Cache:
    pages = P(data) if cache.num_layers is None else P(None, data)
    return dataclasses.replace(replicated(cache), arrays=(pages,) * len(cache.arrays))


def check_output_blocks(weights: Weights, shards: int) -> None:
    if shards > 1 and weights.output is not None and weights.output.block_scale is not None:
        width = weights.output.weight.shape[-1] // shards
        if width % SCALE_BLOCK:
            raise ValueError(
                f"weights give each of {shards} devices {width} inputs of o_proj, expected a "
                f'multiple of its scale blocks\' {SCALE_BLOCK}: use fewer devices, or quant="fp8"'
            )


def _along(arrays: Any, axis: int, name: Axis) -> Any:
    return jax.tree.map(lambda array: P(*[None] * (array.ndim + axis), name), arrays)
