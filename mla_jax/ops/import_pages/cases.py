"""What `check` runs of `import_pages`."""

import functools
from collections.abc import Iterator

import numpy as np

import mla_jax as mla
from mla_jax.ops.copy_pages.cases import KINDS
from mla_jax.ops.import_pages import reference
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.tools.cases import Backend, Case, Trial, empty_cache, on_device, with_heads
from mla_jax.tuning import limits

_PART_PAGES, _PART_PAGE_SIZE = 7, 48


def cases() -> Iterator[Case]:
    for layout, dtype in KINDS:
        trial = functools.partial(_trial, with_heads(16), layout, dtype)
        yield Case(f"import_pages {layout} {dtype}", limits.EXACT, trial)


def _trial(config: mla.Config, layout: str, dtype: np.dtype, seed: int, backend: Backend) -> Trial:
    """The part lies on the host, in another layout, and ends within a page."""
    rng = np.random.default_rng(seed)

    def filled(cache: mla.Cache) -> mla.Cache:
        slots = np.arange(cache.num_pages * cache.page_size)
        latent, k_rope = (rng.standard_normal((len(slots), n), np.float32) for n in cache.widths)
        return write_cache(cache, latent, k_rope, slots)

    cache, pages = filled(empty_cache(config, 4, dtype, layout)), [3, -1, 0, 1]
    sizes = _PART_PAGES, _PART_PAGE_SIZE
    part = filled(mla.init_cache(config, *sizes, dtype, layout="split", scale=cache.scale))
    return Trial(
        lambda: mla.import_pages(on_device(cache), part, pages).arrays,
        [np.asarray(array) for array in reference.import_pages(cache, part, pages).arrays],
    )
