"""Times a write at two cache sizes. On CPU nothing else shows that it leaves the rest alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.cache.layouts import LAYOUTS
from mla_jax.cache.row_formats import next_dtypes, stored_format
from mla_jax.runtime.timing import interleaved, wall_time

CACHE_MIB = (64, 4096)
_TOKENS = 32


def run() -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(f"write_cache of {_TOKENS} DeepSeek-V3 tokens: median wall time, in microseconds")
    print(f"{'layout':12}{'dtype':15}" + "".join(f"{size:>6} MiB" for size in CACHE_MIB))
    for layout, description in LAYOUTS.items():
        for dtype in next_dtypes():
            if stored_format([dtype]).has_one_dtype or not description.joined:
                cells = "".join(f"{t * 1e6:10.0f}" for t in _median_seconds(layout, dtype))
                print(f"{layout:12}{dtype!s:15}{cells}", flush=True)


def _median_seconds(layout: str, dtype: np.dtype) -> list[float]:
    """For each size."""
    config, rng = mla.preset("deepseek-v3"), np.random.default_rng(0)
    scale = 0.05 if dtype.itemsize == 1 else None
    make = functools.partial(mla.init_cache, config, dtype=dtype, layout=layout, scale=scale)
    page_bytes = sum(array.nbytes for array in make(1).arrays)
    caches = [make(size * 2**20 // page_bytes) for size in CACHE_MIB]
    latent, k_rope = (
        jnp.asarray(rng.normal(size=(_TOKENS, n)), jnp.bfloat16) for n in caches[0].widths
    )
    slots = [jnp.asarray(rng.integers(c.num_pages * c.page_size, size=_TOKENS)) for c in caches]

    def write(i: int) -> mla.Cache:
        caches[i] = mla.write_cache(caches[i], latent, k_rope, slots[i])
        return caches[i]

    timers = (functools.partial(wall_time, functools.partial(write, i)) for i in range(len(caches)))
    return [t.median for t in interleaved({str(i): t for i, t in enumerate(timers)}).values()]
