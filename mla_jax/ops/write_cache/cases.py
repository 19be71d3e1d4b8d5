"""What `check` runs of `write_cache`."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.cache.layouts import LAYOUTS
from mla_jax.cache.row_formats import SCALED_ROW_UNITS
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.ops.write_cache import reference
from mla_jax.runtime.types import BF16, FP8, INT8
from mla_jax.tools.cases import (
    AWKWARD_SLOTS,
    PAGE_SIZE,
    PREFILL_SLOTS,
    SCALED_ROWS,
    TWO_CHUNKS,
    Backend,
    CacheDtype,
    Case,
    Trial,
    empty_cache,
    flash,
    normal,
    on_device,
    with_heads,
)
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    """Each also reads the rows back, and so checks `read_cache`."""
    for layout, description in LAYOUTS.items():
        for dtype in (BF16, FP8) if description.joined else (BF16, FP8, INT8):
            write = functools.partial(_trial, with_heads(16), layout, dtype, PREFILL_SLOTS)
            yield Case(f"write_cache, read_cache {layout} {dtype}", limits.EXACT, write)
    for layout in SCALED_ROW_UNITS:
        write = functools.partial(_trial, with_heads(16), layout, SCALED_ROWS, PREFILL_SLOTS)
        yield Case(f"write_cache, read_cache {layout} {SCALED_ROWS}", limits.EXACT, write)
        write = functools.partial(_trial, flash(0), layout, SCALED_ROWS, PREFILL_SLOTS)
        yield Case(f"write_cache, read_cache {layout} {SCALED_ROWS}, V4", limits.EXACT, write)
    # A GPU sorts the slots of the longer batch.
    for slots in (TWO_CHUNKS, np.tile(TWO_CHUNKS, 2)):
        write = functools.partial(_trial, with_heads(16), "packed", BF16, slots)
        yield Case(
            f"write_cache, read_cache {len(slots)} tokens", limits.EXACT, write, is_large=True
        )


def _trial(
    config: mla.Config,
    layout: str,
    dtype: CacheDtype,
    slots: np.ndarray,
    seed: int,
    backend: Backend,
) -> Trial:
    """The awkward slots go over the others."""
    pages = int(max(slots.max(), AWKWARD_SLOTS.max())) // PAGE_SIZE + 1
    empty = written = empty_cache(config, pages, dtype, layout)
    writes = []
    for targets in (slots, AWKWARD_SLOTS):
        latent, *rest = (normal(seed, len(targets), width) for width in empty.widths)
        k_rope = rest[0] if rest else None
        writes.append((latent, k_rope, targets))
        written = reference.write_cache(written, latent, k_rope, targets)

    def run() -> list[Array]:
        cache = on_device(empty)
        for latent, k_rope, targets in writes:
            cache = backend.bind(mla.write_cache)(cache, latent, k_rope, targets)
        return jax.tree.leaves((cache, mla.read_cache(cache, AWKWARD_SLOTS)))

    return Trial(run, jax.tree.leaves((written, read_cache(written, AWKWARD_SLOTS))))
