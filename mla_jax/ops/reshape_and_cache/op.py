"""`reshape_and_cache`."""

from typing import Annotated

from jax import Array

from mla_jax.cache.cache import check_two_arrays
from mla_jax.cache.layouts import nz_block
from mla_jax.ops.write_cache.steps import WRITE_ROWS
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import FLOATS, FP8, INT8, MAX_INT32, Indices, Tensor
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.write_cache.operands import WriteOperands

_DTYPES = (*FLOATS, FP8, INT8)
TOKEN_AXIS = {"nd": 1, "nz": 2}


def reshape_and_cache(
    key: Annotated[Tensor, "tokens heads key_width"],
    value: Annotated[Tensor, "tokens heads value_width"] | None,
    key_cache: Annotated[Tensor, "blocks _ _ _"],
    value_cache: Annotated[Tensor, "blocks _ _ _"] | None,
    slot_mapping: Annotated[Indices, "tokens"],
    *,
    layout: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array | None]:
    """Copies keys and values into their caches, bit for bit. Both are donated.

    Args:
      key: `[T, heads, width]` bfloat16, float16, float32, float8_e4m3fn or int8.
      value: `[T, heads, width]`, whose width and dtype may differ from the key's; or None.
      key_cache: in the key's dtype. `"nd"` is `[blocks, block_size, heads, width]`. `"nz"` is
        `[blocks, heads * width / C0, block_size, C0]`, where C0 is 32 for int8 and else 16.
      value_cache: likewise for the value; or None.
      slot_mapping: int32 `[T]`, with the rules of `write_cache`.
      layout: `"nd"` or `"nz"`. Needed only where the shapes fit both.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      `(key_cache, value_cache)`, in the shapes that they had. Without a value, the second is None.

    Raises:
      ValueError: a shape, `layout` or a slot on the host is wrong; the shapes fit both layouts, and
        none is named; `value` and `value_cache` do not come together; the caches are one array, or
        cannot be donated; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    token_axis = TOKEN_AXIS[find_layout(key, value, key_cache, value_cache, layout)]
    return _OP(
        Request(implementation, bool(interpret)),
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slot_mapping=host_slot_mapping(
            slot_mapping, key_cache.shape[0], key_cache.shape[token_axis]
        ),
        token_axis=token_axis,
    )


def find_layout(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    layout: str | None,
) -> str:
    """Checks the arrays, and returns `layout`, or else the only one that they fit."""
    checks.one_of("layout", layout, (None, *TOKEN_AXIS))
    if (value is None) != (value_cache is None):
        missing = "value" if value is None else "value_cache"
        raise ValueError(f"{missing} is None: pass both value and value_cache, or neither")
    check_two_arrays(key_cache=key_cache, value_cache=value_cache)
    checks.array("key", key, _DTYPES, tokens=None, heads=None, width=None)
    layouts = _fitting_layouts("key", key, key_cache, [layout] if layout else list(TOKEN_AXIS))
    if value is not None and value_cache is not None:
        checks.array("value", value, _DTYPES, tokens=key.shape[0], heads=key.shape[1], width=None)
        layouts = _fitting_layouts("value", value, value_cache, layouts, like=key_cache.shape)
    if len(layouts) > 1:
        raise ValueError(f'key_cache {key_cache.shape} fits both layouts: pass layout="nd" or "nz"')
    return layouts[0]


def host_slot_mapping(slot_mapping: Indices, blocks: int, block_size: int) -> Tensor:
    if not 0 < blocks * block_size <= MAX_INT32:
        raise ValueError(f"key_cache has {blocks * block_size} slots, expected 1 to {MAX_INT32}")
    size = f"the cache's {blocks} blocks of {block_size}"
    return checks.host_indices("slot_mapping", slot_mapping, blocks * block_size, size)


def _fitting_layouts(
    name: str,
    source: Tensor,
    cache: Tensor,
    layouts: list[str],
    like: tuple[int, ...] | None = None,
) -> list[str]:
    """Those of `layouts` in which `cache` holds `source`, with the blocks of the shape `like`."""
    checks.array(f"{name}_cache", cache, (source.dtype,))
    (_, heads, width), block = source.shape, nz_block(source.dtype)
    expected: dict[str, list[float | str]] = {}
    for layout in layouts:
        blocks, size = (like[0], like[TOKEN_AXIS[layout]]) if like else ("blocks", "block_size")
        if layout == "nd":
            expected[layout] = [blocks, size, heads, width]
        else:
            chunks = heads * width / block  # No cache fits a fraction, and the error shows it.
            expected[layout] = [blocks, int(chunks) if chunks.is_integer() else chunks, size, block]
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
    dispatcher: Dispatcher,
    key: Array,
    value: Array | None,
    key_cache: Array,
    value_cache: Array | None,
    slot_mapping: Array,
    token_axis: int,
) -> tuple[Array, Array | None]:
    slots = checks.indices("slot_mapping", slot_mapping, tokens=len(key))

    def write(source: Array, array: Array) -> Array:
        cache = CacheArray(array, (token_axis,))
        rows = source.reshape(len(source), cache.width)
        return dispatcher.run(WRITE_ROWS, WriteOperands(cache, rows, slots, layer=None))

    if value is None or value_cache is None:
        return write(key, key_cache), None
    return write(key, key_cache), write(value, value_cache)


_OP = Op(_reshape_and_cache, donated=("key_cache", "value_cache"), static=("token_axis",))
