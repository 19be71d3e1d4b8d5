"""The cases and the benchmark that preprocess and prolog both have."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.quant_matmul.reference import f32, take_input
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import plain, workloads
from mla_jax.tools.bench.workloads import Call, Setup, Workload
from mla_jax.tools.cases import (
    AWKWARD_SLOTS,
    PAGE_SIZE,
    PREFILL_SLOTS,
    SCALED_ROWS,
    TWO_CHUNKS,
    Backend,
    Case,
    Trial,
    empty_cache,
    layer_weights,
    limits_for,
    normal,
    on_device,
    platforms_without_kernel,
    stack,
    with_heads,
)
from mla_jax.tools.compare import as_rows, draw_without_ties, qkv_op, qkv_reference
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

_DECODE_SLOTS = np.arange(32, dtype=np.int32) * 67
_LARGEST_DECODE = 128

# Each has the kind of weights, the heads and the slots.
_SHAPES = (
    (None, 16, AWKWARD_SLOTS[:3]),
    (None, 16, PREFILL_SLOTS),
    ("int8", 16, AWKWARD_SLOTS[:1]),
    ("int8", 16, AWKWARD_SLOTS),
    ("int8", 16, PREFILL_SLOTS[:60]),
    ("int8", 16, TWO_CHUNKS),
    ("int8", 128, _DECODE_SLOTS),
    ("int8", 128, PREFILL_SLOTS),
    ("int8_static", 16, AWKWARD_SLOTS),
    ("fp8", 16, AWKWARD_SLOTS[:7]),
    ("fp8", 16, PREFILL_SLOTS),
    ("fp8", 128, PREFILL_SLOTS),
    ("fp8_block", 16, AWKWARD_SLOTS),
    ("fp8_block", 128, AWKWARD_SLOTS[:5]),
    ("fp8_block", 128, PREFILL_SLOTS),
    ("fp8_block", 16, TWO_CHUNKS),
    ("fp8_block_w8a8", 16, AWKWARD_SLOTS),
    ("fp8_block_w8a8", 128, PREFILL_SLOTS),
    ("mxfp8", 16, AWKWARD_SLOTS),
    ("mxfp8", 128, PREFILL_SLOTS),
)
# The same, for an x in codes. Rows of 13 are padded, and 300 leave a tile of scales part full.
_WITH_CODES = (
    ("int8", 16, AWKWARD_SLOTS[:3]),
    ("int8", 128, PREFILL_SLOTS),
    ("fp8", 16, PREFILL_SLOTS[:13]),
    ("fp8_block_w8a8", 16, AWKWARD_SLOTS),
    ("mxfp8", 16, AWKWARD_SLOTS),
)


def qkv_checks(op: str, model: str) -> Iterator[Case]:
    for quant, heads, slots in _SHAPES:
        yield Case(
            f"{op} {quant or 'bf16'}, {heads} heads, {len(slots)} tokens",
            limits_for(quant),
            functools.partial(_trial, with_heads(heads, model), quant, slots, False),
            is_large=slots is TWO_CHUNKS,
            has_no_kernel_on=platforms_without_kernel(quant),
        )
    stacked = functools.partial(_trial, with_heads(16, model), "int8", AWKWARD_SLOTS, True)
    yield Case(f"{op} int8, stacked layers", limits.CODES, stacked)
    for quant, heads, slots in _WITH_CODES:
        yield Case(
            f"{op} {quant}, x in codes, {heads} heads, {len(slots)} tokens",
            limits_for(quant),
            functools.partial(_codes_trial, with_heads(heads, model), quant, slots),
            has_no_kernel_on=platforms_without_kernel(quant),
        )
    for slots in (AWKWARD_SLOTS, PREFILL_SLOTS):
        trial = functools.partial(_scaled_rows_trial, with_heads(16, model), slots)
        yield Case(f"{op} into {SCALED_ROWS}, {len(slots)} tokens", limits.FP8_CODES, trial)


def _trial(
    config: mla.Config,
    quant: str | None,
    slots: np.ndarray,
    is_stacked: bool,
    seed: int,
    backend: Backend,
) -> Trial:
    weights = layer_weights(config, quant, 0)
    x = draw_without_ties(weights, len(slots), seed)
    cos, sin = mla.rope_tables(config, np.arange(len(x)) * 37 + seed)
    cache = empty_cache(config, int(slots.max()) // PAGE_SIZE + 1, BF16, backend.layout)
    fields, written = qkv_reference(x, weights, cos, sin, cache, slots)
    layer = None
    if is_stacked:
        weights, layer = stack([layer_weights(config, quant, 1), weights]), 1
        cache, written = stack([cache, cache]), stack([cache, written])

    def run() -> list[Array]:
        op = backend.bind(qkv_op(weights))
        got = op(x, weights, cos, sin, on_device(cache), slots, layer=layer)
        assert got.cache is not None
        return [*(getattr(got, name) for name in fields), *map(as_rows, got.cache.arrays)]

    return Trial(run, [*fields.values(), *(as_rows(np.asarray(a)) for a in written.arrays)])


def _codes_trial(
    config: mla.Config, quant: str, slots: np.ndarray, seed: int, backend: Backend
) -> Trial:
    """The codes are those that the weights would make of x."""
    weights = layer_weights(config, quant, 0, False)
    x = normal(seed, len(slots), config.hidden_size)
    codes, scale = take_input(f32(x), weights.down.kv_down, BF16)
    cos, sin = mla.rope_tables(config, np.arange(len(x)) * 37 + seed)
    cache = empty_cache(config, int(slots.max()) // PAGE_SIZE + 1, BF16, backend.layout)
    fields, written = qkv_reference(x, weights, cos, sin, cache, slots)

    def run() -> list[Array]:
        op = backend.bind(qkv_op(weights))
        got = op(codes, weights, cos, sin, on_device(cache), slots, x_scale=scale)
        assert got.cache is not None
        return [*(getattr(got, name) for name in fields), *map(as_rows, got.cache.arrays)]

    return Trial(run, [*fields.values(), *(as_rows(np.asarray(a)) for a in written.arrays)])


def _scaled_rows_trial(config: mla.Config, slots: np.ndarray, seed: int, backend: Backend) -> Trial:
    """Every slot is read back, so that a stray write shows."""
    weights = layer_weights(config, "int8", 0)
    x = draw_without_ties(weights, len(slots), seed)
    cos, sin = mla.rope_tables(config, np.arange(len(x)) * 37 + seed)
    cache = empty_cache(config, int(slots.max()) // PAGE_SIZE + 1, SCALED_ROWS, backend.layout)
    _, written = qkv_reference(x, weights, cos, sin, cache, slots)
    every_slot = np.arange(cache.num_pages * cache.page_size)

    def run() -> list[Array]:
        got = backend.bind(qkv_op(weights))(x, weights, cos, sin, on_device(cache), slots)
        assert got.cache is not None
        return jax.tree.leaves(mla.read_cache(got.cache, every_slot))

    return Trial(run, jax.tree.leaves(read_cache(written, every_slot)))


def qkv_workload(
    model: str, heads: int, setup: Setup, tokens: int, *, has_float_down: bool = False
) -> Workload:
    config = with_heads(heads, model)
    weights, theirs = setup.weights(config, has_float_down)
    # Decode writes into a page for each token, and prefill along its pages.
    slots = np.arange(tokens, dtype=np.int32) * (PAGE_SIZE + 1 if tokens <= _LARGEST_DECODE else 1)
    cache, pages = setup.caches(config, _LARGEST_DECODE + 1 + tokens // PAGE_SIZE, is_full=False)
    flat = setup.build(lambda pages: pages.reshape(-1, pages.shape[2]), pages)
    x, device_slots = setup.normal(tokens, config.hidden_size), setup.build(jnp.asarray, slots)
    tables = setup.build(lambda: mla.rope_tables(config, slots))
    results = jax.eval_shape(
        functools.partial(qkv_op(weights), implementation="xla"), x, weights, *tables
    )
    baseline = functools.partial(plain.qkv, cache_dtype=setup.plain_cache)
    theirs = theirs._replace(value_up=None, output=None)
    if isinstance(weights, MlaWeights):
        weights = dataclasses.replace(weights, value_up=None, output=None)
    elif isinstance(weights, V4Weights):
        weights = V4Weights(config, weights.down, weights.up)
    return Workload(
        Call(q_and_cache, (x, weights, *tables, cache, device_slots), (4,)),
        Call(baseline, (x, theirs, *tables, flat, device_slots), (4,)),
        nbytes(x, weights, tables, slots, results),
        workloads.qkv_operations(tokens, weights),
        (slots,),
    )


def q_and_cache(
    *arguments: object, **options: object
) -> tuple[tuple[Array | None, ...], mla.Cache | None]:
    """The op that the weights are for, with its results as the timers take them."""
    weights = arguments[1]
    assert isinstance(weights, mla.Weights)
    result = qkv_op(weights)(*arguments, **options)
    return tuple(value for name, value in vars(result).items() if name != "cache"), result.cache
