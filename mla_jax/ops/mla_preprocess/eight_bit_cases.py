"""What `check` and `bench` run of an x in codes, an 8-bit q, and rows with their own scales."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.mla_preprocess import reference
from mla_jax.ops.qkv.shared_cases import q_and_cache, qkv_workload
from mla_jax.quant.schemes import SCHEMES
from mla_jax.runtime.types import BF16, F32, FP8, INT8
from mla_jax.tools.bench import workloads
from mla_jax.tools.bench.libraries import CODE_LIMITS, Jax
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload
from mla_jax.tools.cases import SCALED_ROWS, Backend, Case, Trial, layer_weights, with_heads
from mla_jax.tools.compare import draw_without_ties
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

_Q_SCALE = 2**-4
# Each has the kind of weights, q's codes, any static scale, the heads, the tokens and `absorbed`.
_QUERIES = (
    (None, FP8, _Q_SCALE, 16, 8, True),
    ("int8", INT8, _Q_SCALE, 128, 300, True),
    (None, FP8, None, 16, 8, True),
    ("int8", INT8, None, 128, 32, True),
    ("int8", INT8, None, 128, 300, True),
    (None, FP8, None, 16, 300, False),
)
_Results = tuple[tuple[Array | None, ...], mla.Cache | Array | None]


def eight_bit_cases() -> Iterator[Case | Benchmark]:
    for quant, dtype, scale, heads, tokens, absorbed in _QUERIES:
        form = ("a scale a head" if scale is None else "one scale") + (
            "" if absorbed else ", unabsorbed"
        )
        yield Case(
            f"mla_preprocess {dtype} q with {form}, {heads} heads, {tokens} tokens",
            limits.STACKED_CODES,
            functools.partial(_q_trial, with_heads(heads), quant, dtype, scale, tokens, absorbed),
        )
    with_codes = tuple(name for name, scheme in SCHEMES.items() if scheme.quantizes_inputs)
    yield Benchmark("v3-x-codes", _x_workload, is_modelled=False, quants=with_codes)
    yield Benchmark("v3-q-fp8", functools.partial(_q_workload, FP8, _Q_SCALE), is_modelled=False)
    yield Benchmark("v3-q-int8", functools.partial(_q_workload, INT8, None), is_modelled=False)
    yield Benchmark("v3-scaled-rows", _rows_workload, has_cache=False, is_modelled=False)


def _q_trial(
    config: mla.Config,
    quant: str | None,
    dtype: np.dtype,
    scale: float | None,
    tokens: int,
    absorbed: bool,
    seed: int,
    backend: Backend,
) -> Trial:
    weights = layer_weights(config, quant, 0)
    x = draw_without_ties(weights, tokens, seed)
    cos, sin = mla.rope_tables(config, np.arange(tokens) * 37 + seed)
    floats = reference.mla_preprocess(x, weights, cos, sin, absorbed=absorbed)
    q_nope, q_scale = reference.q_codes(floats.q_nope, dtype, scale)

    def run() -> list[Array]:
        op = backend.bind(mla.mla_preprocess)
        got = op(x, weights, cos, sin, absorbed=absorbed, q_dtype=dtype, q_scale=scale)
        return [got.q_nope, got.q_rope, *([] if got.q_scale is None else [got.q_scale])]

    if scale is None:
        return Trial(run, [q_nope, floats.q_rope, q_scale])
    return Trial(run, [q_nope, reference.q_codes(floats.q_rope, dtype, scale)[0]])


# The peer of each benchmark is the op in floats, with plain JAX around it.


def _around(base: Workload, ours: Call, plain: Call, saved_bytes: int) -> Workload:
    floor_bytes = base.floor_bytes - saved_bytes
    return base._replace(ours=ours, plain=plain, floor_bytes=floor_bytes, is_portable=False)


def _x_workload(setup: Setup, tokens: int) -> Workload:
    base = qkv_workload("deepseek-v3", 128, setup, tokens)
    x, weights, *rest = base.ours.arguments
    assert isinstance(weights, mla.Weights)
    codes = workloads.quantized_x(setup, weights, tokens)
    arguments = codes, weights, *rest
    calls = Call(_take_codes, arguments, (4,)), Call(_widen_codes, arguments, (4,))
    return _around(base, *calls, nbytes(x) - nbytes(codes))


def _take_codes(
    x: tuple[Array, Array], *rest: object, implementation: str | None = None
) -> _Results:
    return q_and_cache(x[0], *rest, x_scale=x[1], implementation=implementation)


def _widen_codes(ops: Jax, x: tuple[Array, Array], *rest: object) -> _Results:
    codes, scales = x
    blocks = codes.astype(F32).reshape(*scales.shape, -1) * scales.astype(F32)[..., None]
    return q_and_cache(blocks.reshape(codes.shape).astype(BF16), *rest)


def _q_workload(dtype: np.dtype, scale: float | None, setup: Setup, tokens: int) -> Workload:
    base = qkv_workload("deepseek-v3", 128, setup, tokens)
    ours = base.ours._replace(function=functools.partial(q_and_cache, q_dtype=dtype, q_scale=scale))
    plain = ours._replace(
        function=functools.partial(_quantize_after, dtype=str(dtype), scale=scale)
    )
    before, after = (jax.eval_shape(c.function, *c.arguments)[0] for c in (base.ours, ours))
    return _around(base, ours, plain, nbytes(before) - nbytes(after))


def _quantize_after(ops: Jax, *arguments: object, dtype: str, scale: float | None) -> _Results:
    (q_nope, q_rope, *_), cache = q_and_cache(*arguments)
    assert q_nope is not None and q_rope is not None
    if scale is not None:
        return tuple(ops.to_codes(q.astype(F32) / scale, dtype) for q in (q_nope, q_rope)), cache
    step = jnp.abs(q_nope).max(2, keepdims=True).astype(F32) / CODE_LIMITS[dtype]
    return (ops.to_codes(q_nope / step, dtype), q_rope, step), cache


def _rows_workload(setup: Setup, tokens: int) -> Workload:
    scaled = dataclasses.replace(setup, cache_dtype=SCALED_ROWS)
    base = qkv_workload("deepseek-v3", 128, scaled, tokens)
    *inputs, cache, slots = base.ours.arguments
    assert isinstance(cache, mla.Cache)
    shape = cache.num_pages * cache.page_size, scaled.row_bytes(with_heads(128))
    flat = setup.build(lambda: jnp.zeros(shape, jnp.uint8))
    return _around(base, base.ours, Call(_encode_after, (*inputs, flat, slots), (4,)), 0)


def _encode_after(
    ops: Jax, x: Array, weights: mla.Weights, cos: Array, sin: Array, cache: Array, slots: Array
) -> _Results:
    got = mla.mla_preprocess(x, weights, cos, sin, kv_dtype=F32)
    assert got.latent is not None and got.k_rope is not None
    tiles = got.latent.reshape(len(x), -1, 128)
    scales = 2 ** jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(tiles).max(2, keepdims=True) / 448, 1e-4)))
    parts = ops.to_codes(tiles / scales, str(FP8)), scales, got.k_rope.astype(BF16)
    rows = jnp.concatenate([ops.view(part, "uint8").reshape(len(x), -1) for part in parts], 1)
    return (got.q_nope, got.q_rope), ops.put(cache, slots, rows)
