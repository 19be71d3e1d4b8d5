"""What the check of the pages' ends takes. All arrays are int32.

`mla_jax/cache/page_ends.py` says what the ends mean.
"""

from typing import Generic, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf

UNKNOWN_END = -1  # The page's rows are taken as they are.


class Needs(NamedTuple, Generic[Leaf]):
    """Each is `[sequences, n]`. A sequence is *lost* unless these pages' ends are within bounds."""

    pages: Leaf  # They all exist.
    least: Leaf
    most: Leaf


def is_missed(ends: Array, least: Array, most: Array) -> Array:
    return (ends != UNKNOWN_END) & ((ends < least) | (ends > most))


class Places(NamedTuple, Generic[Leaf]):
    """Slots or pages that a step writes. -1 is none."""

    values: Leaf
    sequences: Leaf  # whose each is


class Marks(NamedTuple, Generic[Leaf]):
    """The ends that a step leaves. Each is `[tokens]`."""

    pages: Places[Leaf]  # Only a page's last token has it.
    ends: Leaf
    keeps_later: Leaf  # whether an end that the page has already may be the greater


def marked(old: Array, new: Array, keeps_later: Array) -> Array:
    return jnp.where(keeps_later != 0, jnp.maximum(new, old), new)


@record
class EndsOperands:
    ends: Array  # [pages]
    needs: Needs
    marks: Marks
    slots: tuple[Places, ...]
    layer: LayerIndex | None
    stacked: bool = static()
    skips_lost: bool = static()  # whether a lost sequence leaves no marks

    def check(self) -> None:
        chex.assert_shape(self.ends, (*layer_axis(self.layer if self.stacked else None), None))
        chex.assert_rank(self.needs.pages, 2)
        for alike in (self.needs, self.marks, *self.slots):
            chex.assert_equal_shape(jax.tree.leaves(alike))
        chex.assert_type(jax.tree.leaves(self), jnp.int32)


class EndsResults(NamedTuple):
    ends: Array
    is_lost: Array  # [sequences]
    slots: tuple[Array, ...]  # Those of the lost sequences are -1.
