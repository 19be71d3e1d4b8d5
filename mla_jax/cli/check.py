"""Compares every op with the reference, on the device at hand."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax import reference
from mla_jax.checks import BF16, FP8, INT8
from mla_jax.cli.compare import FLOAT_LIMIT, QUANTIZED_LIMIT, relative_error, run_front, same_bytes
from mla_jax.layouts import LAYOUTS
from mla_jax.quantization import QUANTS

_PAGES, _PAGE_SIZE = 4, 128
_HEADS = 16
# Neighbours in a word, a return to a group, a duplicate, a skipped slot and the last slot.
_AWKWARD_SLOTS = np.array([0, 5, 1, 2, 130, 5, -1, _PAGES * _PAGE_SIZE - 1], np.int32)
# Several token tiles, starting off a group's edge.
_PREFILL_SLOTS = np.arange(3, 303, dtype=np.int32)
# Between them, every kind of weight, and heads that do and do not fill a GPU.
_FRONT_CASES = (
    (None, _HEADS, _PREFILL_SLOTS),
    ("int8", _HEADS, _AWKWARD_SLOTS),
    ("int8", 128, _PREFILL_SLOTS),
    ("int8_static", _HEADS, _AWKWARD_SLOTS),
    ("fp8", _HEADS, _PREFILL_SLOTS),
    ("fp8_block", _HEADS, _AWKWARD_SLOTS),
)
# A long decode, an idle sequence, a draft and a later chunk of a prefill, then a row of padding.
_PAGE_TABLE = np.random.default_rng(0).permutation(36).reshape(4, 9)
_BATCH, _BATCH_ROWS = (_PAGE_TABLE, [1100, 9, 129, 200], [0, 1, 1, 4, 23]), 24


class Case(NamedTuple):
    name: str
    limit: float
    measure: Callable[..., float]  # takes the backend's keywords


def run(interpreted: Sequence[str] = ()) -> bool:
    """On XLA, on this device's kernels, and on the `interpreted` kernels."""
    probe = _normal(8, 1, 128)
    choice = mla.explain(mla.reshape_and_cache, probe, None, probe[None], None, range(8))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. By default, {choice}")
    backends: dict[str, dict[str, Any]] = {
        name: {"implementation": name} for name in ("xla", choice.implementation)
    }
    for name in interpreted:
        backends[f"{name}, interpreted"] = {"implementation": name, "interpret": True}
    outcomes = [
        _report(case, name, backend) for case in cases() for name, backend in backends.items()
    ]
    print(f"{sum(outcomes)} passed, {len(outcomes) - sum(outcomes)} failed")
    return all(outcomes)


def _report(case: Case, name: str, backend: dict[str, Any]) -> bool:
    try:
        error = case.measure(**backend)
        passed, detail = error <= case.limit, f"error {error:.1e}, limit {case.limit:.0e}"
    except Exception as failure:  # one kernel that does not compile must not hide the others
        passed, detail = False, f"{type(failure).__name__}: {failure}"
    print(f"{'ok  ' if passed else 'FAIL'} {case.name:58} {name:17} {detail}", flush=True)
    return passed


def cases() -> Iterator[Case]:
    for quant in QUANTS:
        limit = FLOAT_LIMIT if quant is None else QUANTIZED_LIMIT
        yield Case(f"quant_matmul {quant or 'bf16'}", limit, functools.partial(_matmul, quant))
    for op, model in (("mla_preprocess", "deepseek-v3"), ("mla_prolog", "deepseek-v4")):
        for quant, heads, slots in _FRONT_CASES:
            limit = FLOAT_LIMIT if quant is None else QUANTIZED_LIMIT
            name = f"{op} {quant or 'bf16'}, {heads} heads, {len(slots)} tokens"
            yield Case(name, limit, functools.partial(_front, model, quant, heads, slots))
    for layout, description in LAYOUTS.items():
        for dtype in (BF16, FP8) if description.joined else (BF16, FP8, INT8):
            name = f"write_cache, read_cache {layout} {dtype}"
            yield Case(name, 0, functools.partial(_write, layout, dtype))
    for layout in ("nd", "nz"):
        yield Case(f"reshape_and_cache {layout}", 0, functools.partial(_reshape_and_cache, layout))
    for dtype in (BF16, FP8, INT8):
        yield Case(f"paged_attention {dtype} cache", FLOAT_LIMIT, functools.partial(_attend, dtype))
    yield Case("attention_layer int8", QUANTIZED_LIMIT, _layer)


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), BF16)


@functools.lru_cache(maxsize=1)
def _weights(model: str, quant: str | None, heads: int = _HEADS) -> mla.Weights:
    config = mla.preset(model, num_attention_heads=heads)
    return mla.random_weights(jax.random.key(0), config, quant, input_norm=True)


def _matmul(quant: str | None, **backend: Any) -> float:
    x, projection = _normal(40, 2048), mla.quantize(_normal(1600, 2048), quant)
    got = mla.quant_matmul(x, projection, **backend)
    return relative_error(got, reference.quant_matmul(x, projection))


def _front(model: str, quant: str | None, heads: int, slots: np.ndarray, **backend: Any) -> float:
    weights = _weights(model, quant, heads)
    layout = "packed" if backend["implementation"] == "tpu" else "rows"
    cache = mla.init_cache(weights.config, _PAGES, _PAGE_SIZE, layout=layout)
    x = _normal(len(slots), weights.config.hidden_size)
    return run_front(x, weights, np.arange(len(x)) * 37, cache, slots, **backend)[1]


def _write(layout: str, dtype: np.dtype, **backend: Any) -> float:
    # A power of two divides exactly on every device, so the bytes must be equal.
    scale = 2**-5 if dtype.itemsize == 1 else None
    cache = mla.init_cache(
        mla.preset("deepseek-v3"), _PAGES, dtype=dtype, layout=layout, scale=scale
    )
    want = jax.tree.map(np.array, cache)
    for slots in (_PREFILL_SLOTS, _AWKWARD_SLOTS):
        row = [_normal(len(slots), width) for width in cache.widths]
        want = reference.write_cache(want, row[0], row[1], slots)
        cache = mla.write_cache(cache, row[0], row[1], slots, **backend)
    read = mla.read_cache(cache, _AWKWARD_SLOTS), reference.read_cache(want, _AWKWARD_SLOTS)
    return float(not (same_bytes(cache, want) and same_bytes(*read)))


def _reshape_and_cache(layout: str, **backend: Any) -> float:
    heads, widths = 8, (128, 256)
    key, value = (_normal(len(_AWKWARD_SLOTS), heads, width) for width in widths)
    key_cache, value_cache = (
        _normal(
            _PAGES,
            *((_PAGE_SIZE, heads, w) if layout == "nd" else (heads * w // 16, _PAGE_SIZE, 16)),
        )
        for w in widths
    )
    arguments = key, value, key_cache, value_cache, _AWKWARD_SLOTS
    want = reference.reshape_and_cache(*arguments, layout=layout)
    return float(not same_bytes(mla.reshape_and_cache(*arguments, **backend), want))


def _used_cache(dtype: np.dtype) -> mla.Cache:
    scale, slots = 2**-5 if dtype.itemsize == 1 else None, np.arange(_PAGE_TABLE.size * _PAGE_SIZE)
    cache = mla.init_cache(mla.preset("deepseek-v3"), _PAGE_TABLE.size, dtype=dtype, scale=scale)
    latent, k_rope = (_normal(len(slots), width) for width in cache.widths)
    return mla.write_cache(cache, latent, k_rope, slots, implementation="xla")


def _attend(dtype: np.dtype, **backend: Any) -> float:
    cache = _used_cache(dtype)
    q_nope, q_rope = (_normal(_BATCH_ROWS, _HEADS, width) for width in cache.widths)
    got = mla.paged_attention(q_nope, q_rope, cache, *_BATCH, sm_scale=0.1, **backend)
    want = reference.paged_attention(q_nope, q_rope, cache, *_BATCH, sm_scale=0.1)
    return max(relative_error(got.out, want.out), relative_error(got.lse[:-1], want.lse[:-1]))


def _layer(**backend: Any) -> float:
    weights, cache = _weights("deepseek-v3", "int8"), _used_cache(BF16)
    x = _normal(_BATCH_ROWS, weights.config.hidden_size)
    want = reference.attention_layer(x, weights, cache, *_BATCH)
    return relative_error(mla.attention_layer(x, weights, cache, *_BATCH, **backend).out, want.out)
