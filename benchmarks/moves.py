"""Times pages that move, at two sizes of cache, and measures the memory of `save_layers`."""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.runtime.timing import Timed, interleaved, wall_time
from mla_jax.tools.demo import peak_memory
from mla_jax.tools.workers import in_child
from pallas_kernels.common.records import nbytes

LAYERS, CACHE_PAGES, MOVED_PAGES = 4, (64, 64 * 64), (8, 32)
# Each dtype has its own layout, and another from which it is imported in pages of half the size.
CACHES = {
    "bfloat16": ("rows", "packed"),
    "float8_e4m3fn": ("rows", "packed"),
    "int8": ("split", "nz"),
    "fp8_ds_mla": ("rows", "packed"),
}
CALLS = "export", "import", "converted"
SAVED_LAYERS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_main)


def _main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(f"Pages of {LAYERS} DeepSeek-V3 layers: timed, in microseconds, by the cache's pages")
    heading = "".join(f"{f'{call} {size}':>16}" for call in CALLS for size in CACHE_PAGES)
    print(f"{'cache':15}{'pages':>6}{heading}")
    for dtype in CACHES:
        for count in MOVED_PAGES:
            timers = {(c, n): t for n in CACHE_PAGES for c, t in _timers(dtype, n, count).items()}
            times = interleaved(timers)
            cells = (f"{times[call, n].median * 1e6:16.0f}" for call in CALLS for n in CACHE_PAGES)
            print(f"{dtype:15}{count:6}{''.join(cells)}", flush=True)
            del timers
    print("save_layers of a stack of DeepSeek-V3 layers, in a new process on the CPU")
    for quant, devices in itertools.product((None, "fp8_block"), (1, 2)):
        layer, growth = in_child(_save, quant, devices)
        print(
            f"{quant or 'bfloat16':10}{SAVED_LAYERS} layers of {layer / 1e6:.0f} MB on {devices} "
            f"devices: peak memory grew by {growth / layer:.2f} layers"
        )
    return True


def _timers(dtype: str, num_pages: int, count: int) -> dict[str, Timed]:
    scale = 0.05 if dtype in ("int8", "float8_e4m3fn") else None
    config, (layout, other) = mla.preset("deepseek-v3"), CACHES[dtype]
    make = functools.partial(mla.init_cache, config, dtype=dtype, scale=scale, num_layers=LAYERS)
    cache = make(num_pages, layout=layout)
    pages = jnp.asarray(np.random.default_rng(0).permutation(num_pages)[:count], jnp.int32)

    def take(part: mla.Cache) -> mla.Cache:
        nonlocal cache
        cache = mla.import_pages(cache, part, pages)
        return cache

    calls: tuple[Callable[[], mla.Cache], ...] = (
        lambda: mla.export_pages(cache, pages),
        functools.partial(take, make(count, layout=layout)),
        functools.partial(take, make(2 * count, 64, layout=other)),
    )
    return {name: functools.partial(wall_time, c) for name, c in zip(CALLS, calls, strict=True)}


def _save(quant: str | None, devices: int) -> tuple[float, float]:
    """A layer's bytes, and the growth of the peak. From a mesh, layers are copied to the host."""
    jax.config.update("jax_num_cpu_devices", devices)
    parallel = mla.Parallel(jax.make_mesh((devices,), ("model",)), heads="model")
    config = mla.preset("deepseek-v3")
    layer = jax.eval_shape(lambda: mla.random_weights(jax.random.key(0), config, quant))
    stack = jax.tree.map(lambda a: jax.ShapeDtypeStruct((SAVED_LAYERS, *a.shape), a.dtype), layer)

    def ones(like: jax.Array, spec: jax.P) -> jax.Array:
        return jnp.ones(like.shape, like.dtype, device=jax.NamedSharding(parallel.mesh, spec))

    weights = jax.block_until_ready(jax.tree.map(ones, stack, parallel.specs(stack)))
    before = peak_memory()
    with tempfile.TemporaryDirectory() as folder:
        mla.save_layers(folder, weights)
    return nbytes(layer), peak_memory() - before
