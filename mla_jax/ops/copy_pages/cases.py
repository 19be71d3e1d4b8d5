"""What `check` runs of `copy_pages`."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import mla_jax as mla
from mla_jax.ops.copy_pages import reference
from mla_jax.runtime.types import BF16, FP8, INT8
from mla_jax.tools.cases import Backend, Case, Trial, empty_cache, on_device, with_heads
from mla_jax.tuning import limits

KINDS = ("packed", BF16), ("rows", FP8), ("nz", INT8)


def cases() -> Iterator[Case]:
    for layout, dtype in KINDS:
        yield Case(
            f"copy_pages {layout} {dtype}",
            limits.EXACT,
            functools.partial(_trial, with_heads(16), layout, dtype),
        )


def any_bits(config: mla.Config, layout: str, dtype: np.dtype, seed: int) -> mla.Cache:
    """Two layers of six pages on the host, which hold NaNs too."""
    rng, empty = np.random.default_rng(seed), empty_cache(config, 6, dtype, layout)
    arrays = [
        np.frombuffer(rng.bytes(2 * array.nbytes), array.dtype).reshape(2, *array.shape)
        for array in empty.arrays
    ]
    return jax.device_get(mla.wrap_cache(config, *arrays, layout=layout, scale=empty.scale))


def _trial(config: mla.Config, layout: str, dtype: np.dtype, seed: int, backend: Backend) -> Trial:
    """It has no kernel, so every backend's turn runs XLA."""
    cache = any_bits(config, layout, dtype, seed)
    sources, targets = [0, 1, 2, 3, 0], [1, 0, 5, 5, -1]
    return Trial(
        lambda: mla.copy_pages(on_device(cache), sources, targets).arrays,
        [np.asarray(array) for array in reference.copy_pages(cache, sources, targets).arrays],
    )
