"""What `check` runs: each op at production widths, on the paths that serving takes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax import reference
from mla_jax.checks import BF16, FP8, INT8
from mla_jax.cli.compare import (
    FLOAT_LIMIT,
    QUANTIZED_LIMIT,
    draw_without_ties,
    front_op,
    front_reference,
)
from mla_jax.layouts import LAYOUTS
from mla_jax.quantization import QUANTS
from mla_jax.synthetic import random_batch


class Backend(NamedTuple):
    implementation: str
    interpret: bool


class Trial(NamedTuple):
    """One input. `run` may be called again and again, and should give the arrays of `want`."""

    run: Callable[[], Sequence[Array]]
    want: Sequence[np.ndarray]


class Case(NamedTuple):
    name: str
    limit: float  # A limit of 0 asks for equal bytes.
    make_trial: Callable[[int, Backend], Trial]  # It takes a seed.
    is_large: bool = False


_PAGE_SIZE = 128
# These have neighbours in a word, a return to a group, a duplicate, a skip and a page's last slot.
_AWKWARD_SLOTS = np.array([0, 5, 1, 2, 130, 5, -1, 511], np.int32)
_DECODE_SLOTS = np.arange(32, dtype=np.int32) * 67
# These fill several tiles of tokens, and start off a group's edge.
_PREFILL_SLOTS = np.arange(3, 303, dtype=np.int32)
# Kernels take 4,096 tokens at a time. The second chunk overwrites rows of the first.
_TWO_CHUNKS = np.arange(3, 4203, dtype=np.int32) % 4150

# Each has the kind of weights, the heads and the slots.
_FRONTS = (
    (None, 16, _AWKWARD_SLOTS[:3]),
    (None, 16, _PREFILL_SLOTS),
    ("int8", 16, _AWKWARD_SLOTS[:1]),
    ("int8", 16, _AWKWARD_SLOTS),
    ("int8", 16, _PREFILL_SLOTS[:60]),
    ("int8", 16, _TWO_CHUNKS),
    ("int8", 128, _DECODE_SLOTS),
    ("int8", 128, _PREFILL_SLOTS),
    ("int8_static", 16, _AWKWARD_SLOTS),
    ("fp8", 16, _AWKWARD_SLOTS[:7]),
    ("fp8", 16, _PREFILL_SLOTS),
    ("fp8_block", 16, _AWKWARD_SLOTS),
    ("fp8_block", 128, _AWKWARD_SLOTS[:5]),
    ("fp8_block", 128, _PREFILL_SLOTS),
)

# A batch gives each sequence's new tokens and keys. This one has a long decode, an idle sequence, a
# draft and a later chunk of a prefill.
_MIXED = ((1, 1100), (0, 9), (3, 129), (19, 200))
# Each has the heads and the batch. A GPU splits the keys of a batch that cannot fill it.
ATTENTIONS = {
    "mixed, split": (16, _MIXED),
    "one decode, split": (128, ((1, 4100),)),
    "4 decodes, split": (128, ((1, 2700), (1, 1), (1, 2048), (1, 1030))),
    "40 decodes, unsplit": (128, tuple((1, 20 + 29 * n) for n in range(40))),
    "prefill, unsplit": (16, ((300, 1300), (70, 70))),
}


def all_cases() -> Iterator[Case]:
    """Touches no device, and a case can be sent to another process."""
    for quant in QUANTS:
        for tokens in (3, 40):
            name = f"quant_matmul {quant or 'bf16'}, {tokens} tokens"
            yield Case(name, _limit(quant), functools.partial(_matmul, quant, tokens))

    for op, model in (("mla_preprocess", "deepseek-v3"), ("mla_prolog", "deepseek-v4")):
        for quant, heads, slots in _FRONTS:
            yield Case(
                f"{op} {quant or 'bf16'}, {heads} heads, {len(slots)} tokens",
                _limit(quant),
                functools.partial(_front, _config(heads, model), quant, slots, False),
                is_large=slots is _TWO_CHUNKS,
            )
        stacked = functools.partial(_front, _config(16, model), "int8", _AWKWARD_SLOTS, True)
        yield Case(f"{op} int8, stacked layers", QUANTIZED_LIMIT, stacked)

    for layout, description in LAYOUTS.items():
        for dtype in (BF16, FP8) if description.joined else (BF16, FP8, INT8):
            write = functools.partial(_write, _config(16), layout, dtype, _PREFILL_SLOTS)
            yield Case(f"write_cache, read_cache {layout} {dtype}", 0, write)
    write = functools.partial(_write, _config(16), "packed", BF16, _TWO_CHUNKS)
    yield Case(f"write_cache, read_cache {len(_TWO_CHUNKS)} tokens", 0, write, is_large=True)
    for layout in ("nd", "nz"):
        yield Case(f"reshape_and_cache {layout}", 0, functools.partial(_reshape_and_cache, layout))
    for layout, dtype in (("packed", BF16), ("rows", FP8), ("nz", INT8)):
        copy = functools.partial(_copy_pages, _config(16), layout, dtype)
        yield Case(f"copy_pages {layout} {dtype}", 0, copy)

    for name, (heads, sequences) in ATTENTIONS.items():
        for dtype in (BF16, FP8, INT8) if sequences is _MIXED else (BF16, FP8):
            yield Case(
                f"paged_attention {dtype}, {heads} heads, {name}",
                FLOAT_LIMIT,
                functools.partial(_attend, _config(heads), dtype, sequences),
                is_large="unsplit" in name,
            )
    project = functools.partial(_project_out, _config(16))
    yield Case("project_out fp8_block, 16 heads", FLOAT_LIMIT, project)
    for quant, heads, layers in (("int8", 16, 1), ("fp8_block", 128, 1), ("int8", 16, 3)):
        name = f"attention_layer {quant}, {heads} heads"
        yield Case(
            f"{name}, a scan over stacked layers" if layers > 1 else name,
            QUANTIZED_LIMIT,
            functools.partial(_layer, _config(heads), quant, layers),
        )


def _config(heads: int, model: str = "deepseek-v3") -> mla.Config:
    return mla.preset(model, num_attention_heads=heads)


def _limit(quant: str | None) -> float:
    return FLOAT_LIMIT if quant is None else QUANTIZED_LIMIT


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(BF16)


@functools.lru_cache(maxsize=3)
def _weights(config: mla.Config, quant: str | None, layer: int) -> mla.Weights:
    return mla.random_weights(jax.random.key(layer), config, quant, input_norm=True)


def _stack(layers: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)


def _copy(cache: Any) -> Any:
    """A copy on the device, for an op to take."""
    return jax.tree.map(jnp.array, cache)


def _empty_cache(config: mla.Config, pages: int, dtype: np.dtype, layout: str | None) -> mla.Cache:
    # A power of two divides exactly on every device, so the bytes must be equal.
    scale = 2**-5 if dtype.itemsize == 1 else None
    return jax.device_get(
        mla.init_cache(config, pages, _PAGE_SIZE, dtype, layout=layout, scale=scale)
    )


def _full_cache(config: mla.Config, pages: int, dtype: np.dtype, seed: int) -> mla.Cache:
    cache, slots = _empty_cache(config, pages, dtype, None), np.arange(pages * _PAGE_SIZE)
    latent, k_rope = (_normal(seed, len(slots), width) for width in cache.widths)
    return reference.write_cache(cache, latent, k_rope, slots)


def _matmul(quant: str | None, tokens: int, seed: int, backend: Backend) -> Trial:
    x, projection = _normal(seed, tokens, 2048), mla.quantize(_normal(seed, 1600, 2048), quant)
    return Trial(
        lambda: [mla.quant_matmul(x, projection, **backend._asdict())],
        [reference.quant_matmul(x, projection)],
    )


def _front(
    config: mla.Config,
    quant: str | None,
    slots: np.ndarray,
    is_stacked: bool,
    seed: int,
    backend: Backend,
) -> Trial:
    weights = _weights(config, quant, 0)
    x = draw_without_ties(weights, len(slots), seed)
    cos, sin = mla.rope_tables(config, np.arange(len(x)) * 37 + seed)
    layout = "packed" if backend.implementation == "tpu" else "rows"
    cache = _empty_cache(config, int(slots.max()) // _PAGE_SIZE + 1, BF16, layout)
    fields, written = front_reference(x, weights, cos, sin, cache, slots)
    layer = None
    if is_stacked:
        weights, layer = _stack([_weights(config, quant, 1), weights]), 1
        cache, written = _stack([cache, cache]), _stack([cache, written])

    def run() -> list[Array]:
        op = front_op(weights)
        got = op(x, weights, cos, sin, _copy(cache), slots, layer=layer, **backend._asdict())
        return [*(getattr(got, name) for name in fields), *got.cache.arrays]

    return Trial(run, [*fields.values(), *map(np.asarray, written.arrays)])


def _write(
    config: mla.Config, layout: str, dtype: np.dtype, slots: np.ndarray, seed: int, backend: Backend
) -> Trial:
    """The awkward slots go over the others."""
    pages = int(max(slots.max(), _AWKWARD_SLOTS.max())) // _PAGE_SIZE + 1
    empty = written = _empty_cache(config, pages, dtype, layout)
    writes = []
    for targets in (slots, _AWKWARD_SLOTS):
        latent, k_rope = (_normal(seed, len(targets), width) for width in empty.widths)
        writes.append((latent, k_rope, targets))
        written = reference.write_cache(written, latent, k_rope, targets)

    def run() -> list[Array]:
        cache = _copy(empty)
        for latent, k_rope, targets in writes:
            cache = mla.write_cache(cache, latent, k_rope, targets, **backend._asdict())
        return jax.tree.leaves((cache, mla.read_cache(cache, _AWKWARD_SLOTS)))

    return Trial(run, jax.tree.leaves((written, reference.read_cache(written, _AWKWARD_SLOTS))))


def _reshape_and_cache(layout: str, seed: int, backend: Backend) -> Trial:
    heads, widths = 8, (128, 256)
    key, value = (_normal(seed, len(_AWKWARD_SLOTS), heads, width) for width in widths)
    if layout == "nd":
        caches = [_normal(seed, 4, _PAGE_SIZE, heads, width) for width in widths]
    else:
        caches = [_normal(seed, 4, heads * width // 16, _PAGE_SIZE, 16) for width in widths]

    def run() -> list[Array]:
        key_cache, value_cache = _copy(caches)
        written = mla.reshape_and_cache(
            key, value, key_cache, value_cache, _AWKWARD_SLOTS, **backend._asdict()
        )
        return jax.tree.leaves(written)

    want = reference.reshape_and_cache(
        key, value, caches[0], caches[1], _AWKWARD_SLOTS, layout=layout
    )
    return Trial(run, jax.tree.leaves(want))


def _copy_pages(
    config: mla.Config, layout: str, dtype: np.dtype, seed: int, backend: Backend
) -> Trial:
    """It has no kernel, so every backend's turn runs XLA. The pages hold any bits, NaNs too."""
    rng, empty = np.random.default_rng(seed), _empty_cache(config, 6, dtype, layout)
    arrays = [
        np.frombuffer(rng.bytes(2 * array.nbytes), array.dtype).reshape(2, *array.shape)
        for array in empty.arrays
    ]
    cache = jax.device_get(mla.wrap_cache(config, *arrays, layout=layout, scale=empty.scale))
    sources, targets = [0, 1, 2, 3, 0], [1, 0, 5, 5, -1]
    return Trial(
        lambda: mla.copy_pages(_copy(cache), sources, targets).arrays,
        [np.asarray(array) for array in reference.copy_pages(cache, sources, targets).arrays],
    )


def _project_out(config: mla.Config, seed: int, backend: Backend) -> Trial:
    weights = _weights(config, "fp8_block", 0)
    latents = _normal(seed, 5, config.num_attention_heads, config.kv_lora_rank or 0)
    return Trial(
        lambda: [mla.project_out(latents, weights, **backend._asdict())],
        [reference.project_out(latents, weights)],
    )


def _attend(
    config: mla.Config,
    dtype: np.dtype,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """The last row is padding, whose `lse` is not finite."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, _PAGE_SIZE, seed)
    cache = _copy(_full_cache(config, page_table.size, dtype, seed))
    rows, heads = int(cu_q_lens[-1]) + 1, config.num_attention_heads
    q_nope, q_rope = (_normal(seed, rows, heads, width) for width in cache.widths)
    arguments = q_nope, q_rope, cache, page_table, kv_lens, cu_q_lens

    def run() -> list[Array]:
        got = mla.paged_attention(*arguments, sm_scale=0.1, **backend._asdict())
        return [got.out, got.lse[:-1]]

    want = reference.paged_attention(*arguments, sm_scale=0.1)
    return Trial(run, [want.out, want.lse[:-1]])


def _layer(config: mla.Config, quant: str, count: int, seed: int, backend: Backend) -> Trial:
    """Every one of `count` layers takes the same x, so that their errors do not compound."""
    page_table, kv_lens, cu_q_lens = batch = random_batch(_MIXED, _PAGE_SIZE, seed)
    x = _normal(seed, int(cu_q_lens[-1]) + 1, config.hidden_size)
    layers = [_weights(config, quant, layer) for layer in range(count)]
    caches = [_full_cache(config, page_table.size, BF16, seed * count + n) for n in range(count)]
    want = [
        reference.attention_layer(x, weights, cache, *batch).out
        for weights, cache in zip(layers, caches, strict=True)
    ]

    def attend(weights: mla.Weights, cache: mla.Cache, layer: Array | None) -> tuple[Any, Array]:
        result = mla.attention_layer(
            x, weights, cache, page_table, kv_lens, cu_q_lens, layer=layer, **backend._asdict()
        )
        return result.cache, result.out

    if count == 1:
        return Trial(lambda: [attend(layers[0], _copy(caches[0]), None)[1]], want)

    @jax.jit
    def scan(weights: mla.Weights, cache: mla.Cache) -> list[Array]:
        return list(jax.lax.scan(functools.partial(attend, weights), cache, jnp.arange(count))[1])

    return Trial(functools.partial(scan, _stack(layers), _stack(caches)), want)
