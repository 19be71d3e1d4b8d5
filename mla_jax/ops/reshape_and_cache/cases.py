"""What `check` runs of `reshape_and_cache`."""

import functools
from collections.abc import Iterator

import jax
from jax import Array

import mla_jax as mla
from mla_jax.ops.reshape_and_cache import reference
from mla_jax.tools.cases import AWKWARD_SLOTS, PAGE_SIZE, Backend, Case, Trial, normal, on_device
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    for layout in ("nd", "nz"):
        yield Case(f"reshape_and_cache {layout}", limits.EXACT, functools.partial(_trial, layout))


def _trial(layout: str, seed: int, backend: Backend) -> Trial:
    heads, widths = 8, (128, 256)
    key, value = (normal(seed, len(AWKWARD_SLOTS), heads, width) for width in widths)
    if layout == "nd":
        caches = [normal(seed, 4, PAGE_SIZE, heads, width) for width in widths]
    else:
        caches = [normal(seed, 4, heads * width // 16, PAGE_SIZE, 16) for width in widths]

    def run() -> list[Array]:
        key_cache, value_cache = on_device(caches)
        written = backend.bind(mla.reshape_and_cache)(
            key, value, key_cache, value_cache, AWKWARD_SLOTS
        )
        return jax.tree.leaves(written)

    want = reference.reshape_and_cache(
        key, value, caches[0], caches[1], AWKWARD_SLOTS, layout=layout
    )
    return Trial(run, jax.tree.leaves(want))
