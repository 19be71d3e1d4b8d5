"""All that a V4 layer must learn from its own state, before it may write."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.step import Step
from mla_jax.ops.page_ends import xla
from mla_jax.runtime.stages import Dispatcher, Stage
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.page_ends import entry
from pallas_kernels.page_ends.gpu_tiling import GpuTiling
from pallas_kernels.page_ends.operands import EndsOperands, EndsResults, Places

PAGE_ENDS: Stage[EndsOperands, EndsResults] = Stage(
    name="page_ends",
    count_tokens=lambda operands: len(operands.marks.ends),
    xla=xla.page_ends,
    kernel=entry.page_ends,
    tilings={"gpu": GpuTiling},
    left_to_xla={"tpu": "it is a gather and a scatter of a few bytes a token"},
)


def check_and_mark(
    dispatcher: Dispatcher,
    cache: Cache,
    step: Step,
    slots: Sequence[Places],
    layer: LayerIndex | None,
    *,
    skips_lost: bool,
) -> tuple[Cache, Array, tuple[Array, ...]]:
    """The cache with its new ends, whether each sequence is lost, and `slots` without those."""
    part = cache.window_rows if cache.tails is None else cache.tails
    assert part is not None and part.ends is not None
    stacked = part.num_layers is not None
    operands = EndsOperands(
        part.ends, step.needs, step.marks, tuple(slots), layer, stacked, skips_lost
    )
    ends, is_lost, kept = dispatcher.run(PAGE_ENDS, operands)
    part = dataclasses.replace(part, ends=ends)
    if cache.tails is None:
        return dataclasses.replace(cache, window_rows=part), is_lost != 0, kept
    return dataclasses.replace(cache, tails=part), is_lost != 0, kept
