"""`reshape_and_cache`: the paged write for ordinary keys and values."""

from typing import Any

from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.cache import CACHE_DTYPES
from mla_jax.dispatch import Op
from mla_jax.layouts import nz_block
from pallas_kernels.operands import Plane

_TOKEN_AXIS = {"nd": 1, "nz": 2}


def reshape_and_cache(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    *,
    layout: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array | None]:
    """Copies keys and values into their caches, bit for bit. Both are donated, and returned.

    Args:
      key: `[T, heads, width]`.
      value: `[T, heads, width]`, whose width and dtype may differ from the key's; or None.
      key_cache: in the key's dtype. `"nd"` is `[blocks, block_size, heads, width]`. `"nz"` is
        `[blocks, heads * width / C0, block_size, C0]`, where C0 is 32 for int8 and else 16.
      value_cache: likewise for the value; or None.
      slot_mapping: int32 `[T]`, with the rules of `write_cache`.
      layout: `"nd"` or `"nz"`. Needed only where the shapes fit both.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.
    """
    checks.one_of("layout", layout, (None, *_TOKEN_AXIS))
    if (value is None) != (value_cache is None):
        missing = "value" if value is None else "value_cache"
        raise ValueError(f"{missing} is None: pass both value and value_cache, or neither")
    if key_cache is value_cache is not None:
        raise ValueError("key_cache and value_cache are one array, expected two: both are donated")
    checks.array("key", key, CACHE_DTYPES, tokens=None, heads=None, width=None)
    fitting = _fitting_layouts("key", key, key_cache, [layout] if layout else list(_TOKEN_AXIS))
    if value is not None:
        checks.array(
            "value", value, CACHE_DTYPES, tokens=key.shape[0], heads=key.shape[1], width=None
        )
        fitting = _fitting_layouts("value", value, value_cache, fitting, like=key_cache.shape)
    if len(fitting) > 1:
        raise ValueError(f'key_cache {key_cache.shape} fits both layouts: pass layout="nd" or "nz"')
    token_axis = _TOKEN_AXIS[fitting[0]]
    blocks, block_size = key_cache.shape[0], key_cache.shape[token_axis]
    if not 0 < blocks * block_size <= checks.MAX_INT32:
        raise ValueError(
            f"key_cache has {blocks * block_size} slots, expected 1 to {checks.MAX_INT32}"
        )
    size = f"the cache's {blocks} blocks of {block_size}"
    return _OP(
        implementation,
        interpret,
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slots=checks.host_indices("slot_mapping", slot_mapping, blocks * block_size, size),
        token_axis=token_axis,
    )


def _fitting_layouts(
    name: str, source: Any, cache: Any, layouts: list[str], like: tuple[int, ...] | None = None
) -> list[str]:
    """Those of `layouts` in which `cache` holds `source`, with the blocks of the shape `like`."""
    checks.array(f"{name}_cache", cache, (source.dtype,))
    (_, heads, width), block = source.shape, nz_block(source.dtype)
    expected: dict[str, list[Any]] = {}
    for layout in layouts:
        blocks, size = (like[0], like[_TOKEN_AXIS[layout]]) if like else ("blocks", "block_size")
        chunks = heads * width / block
        nz = [blocks, int(chunks) if chunks.is_integer() else chunks, size, block]
        expected[layout] = [blocks, size, heads, width] if layout == "nd" else nz
    fitting = [
        layout
        for layout, dims in expected.items()
        if cache.ndim == len(dims)
        and all(isinstance(dim, str) or dim == n for dim, n in zip(dims, cache.shape, strict=True))
    ]
    if not fitting:
        options = " or ".join(f"[{', '.join(map(str, d))}] ({k})" for k, d in expected.items())
        raise ValueError(f"{name}_cache has shape {tuple(cache.shape)}, expected {options}")
    return fitting


def _reshape_and_cache(
    backend: Backend,
    key: Array,
    value: Array | None,
    key_cache: Array,
    value_cache: Array | None,
    slots: Any,
    token_axis: int,
) -> tuple[Array, Array | None]:
    slots = checks.indices("slot_mapping", slots, tokens=len(key))
    backend = for_tokens(backend, len(key))

    def write(source: Array, cache: Array) -> Array:
        plane = Plane(cache, (token_axis,))
        return backend.write_rows(plane, source.reshape(len(source), plane.width), slots, None)

    if value is None or value_cache is None:
        return write(key, key_cache), None
    return write(key, key_cache), write(value, value_cache)


_OP = Op(_reshape_and_cache, donated=("key_cache", "value_cache"), static=("token_axis",))
