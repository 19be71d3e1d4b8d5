"""What `check` runs of `export_pages`."""

import functools
from collections.abc import Iterator

import numpy as np

import mla_jax as mla
from mla_jax.ops.copy_pages.cases import KINDS, any_bits
from mla_jax.ops.export_pages import reference
from mla_jax.tools.cases import Backend, Case, Trial, on_device, with_heads
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    for layout, dtype in KINDS:
        trial = functools.partial(_trial, with_heads(16), layout, dtype)
        yield Case(f"export_pages {layout} {dtype}", limits.EXACT, trial)


def _trial(config: mla.Config, layout: str, dtype: np.dtype, seed: int, backend: Backend) -> Trial:
    cache, pages = any_bits(config, layout, dtype, seed), [4, 0, -1, 4, 5]
    return Trial(
        lambda: mla.export_pages(on_device(cache), pages).arrays,
        [np.asarray(array) for array in reference.export_pages(cache, pages).arrays],
    )
