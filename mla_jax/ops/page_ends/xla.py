"""The check of the pages' ends, on XLA."""

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.page_ends import read_ends, write_ends
from mla_jax.runtime.target import Target
from pallas_kernels.page_ends.operands import EndsOperands, EndsResults, Places, is_missed, marked


def page_ends(operands: EndsOperands, target: Target) -> EndsResults:
    ends, needs, marks, layer = operands.ends, operands.needs, operands.marks, operands.layer
    own_layer = layer if operands.stacked else None
    found = read_ends(ends, needs.pages, own_layer)
    is_lost = is_missed(found, needs.least, needs.most).any(axis=1)

    def unless_lost(places: Places) -> Array:
        return jnp.where(is_lost[places.sequences], -1, places.values)

    pages = unless_lost(marks.pages) if operands.skips_lost else marks.pages.values
    new = marked(read_ends(ends, pages, own_layer), marks.ends, marks.keeps_later)
    ends = write_ends(ends, pages, new, own_layer, layer)
    return EndsResults(ends, is_lost.astype(jnp.int32), tuple(map(unless_lost, operands.slots)))
