"""What `check` and `bench` run of `npu_mla_prolog_v3`, and random arguments for any mode."""

import functools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ascend import npu_mla_prolog_v3, npu_prolog_prepared
from mla_jax.ascend.npu_prolog import caches, reference
from mla_jax.ascend.npu_prolog.modes import RowMode, WeightMode
from mla_jax.models.config import head_width, row_widths
from mla_jax.ops.quant_matmul.reference import saturate
from mla_jax.runtime.types import BF16, E8M0, F32, INT8
from mla_jax.tools.bench import workloads
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload
from mla_jax.tools.cases import PAGE_SIZE, Backend, Case, Trial, on_device, with_heads
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

RESULTS = "query", "query_rope", "dequant_scale_q_nope", "query_norm", "dequant_scale_q_norm"
_SLOTS = np.array([0, 5, 1, 2, 130, 255, 77], np.int32)
# Each has the two modes and `cache_mode`. All but the last two are what vllm-ascend calls.
_MODES = (
    (2, 1, "PA_NZ"),
    (3, 0, "PA_BSND"),
    (3, 1, "PA_BSND"),
    (0, 0, "PA_BSND"),
    (2, 3, "PA_BSND"),
    (3, 3, "PA_BSND"),
    (1, 2, "PA_NZ"),
    (4, 1, "PA_NZ"),
)


def cases() -> Iterator[Case | Benchmark]:
    for weights, rows, cache_mode in _MODES:
        yield Case(
            f"npu_mla_prolog_v3 modes {weights} and {rows}, {cache_mode}",
            limits.HALF if weights == 0 else limits.STACKED_CODES,
            functools.partial(_trial, with_heads(16), weights, rows, cache_mode),
            has_no_kernel_on=("tpu",) if weights == WeightMode.MXFP8 else (),
        )
    yield Benchmark(
        "npu-prolog", _workload, has_cache=False, is_modelled=False, quants=("int8", "mxfp8")
    )


def mode_options(rows: int) -> dict[str, int]:
    """`kv_cache_quant_mode`, and the modes that follow from it."""
    return {
        "kv_cache_quant_mode": rows,
        "query_quant_mode": int(rows == RowMode.ONE_SCALE),
        "ckvkr_repo_mode": int(rows == RowMode.BY_TILE),
        "quant_scale_repo_mode": int(rows == RowMode.BY_TILE),
    }


def random_arguments(
    config: mla.Config,
    modes: tuple[int, int],
    leading: tuple[int, ...],
    paging: tuple[int, ...],
    seed: int,
) -> dict[str, np.ndarray]:
    """The arrays, by name, but for `cache_index`. The caches have `paging` as their first axes."""
    rng, weights, rows = np.random.default_rng(seed), WeightMode(modes[0]), RowMode(modes[1])
    (latent, rope), heads, rank = row_widths(config), config.num_attention_heads, config.q_lora_rank
    hidden, nope, tokens = config.hidden_size, head_width(config) - rope, int(np.prod(leading))
    assert rank is not None
    given = {}

    def around_one(*shape: int) -> np.ndarray:
        return rng.uniform(0.5, 1.5, shape).astype(F32)

    def draw(name: str, shape: tuple[int, int], dtype: np.dtype, size: float) -> np.ndarray:
        """Values of about `size`, summed along the last axis. Codes leave their scale by `name`."""
        values = rng.standard_normal(shape, F32)
        if dtype == BF16:
            return (values * size).astype(BF16)
        if weights is WeightMode.MXFP8:
            exponents = rng.integers(-1, 2, (shape[0], shape[1] // 32)) + round(np.log2(size / 32))
            given[name] = (2.0**exponents).astype(E8M0)
        else:
            scales = around_one(shape[0], 1) * (size / 32)
            given[name] = scales if name == "dequant_scale_x" else scales.T
        return saturate(values * 32, dtype)

    x = draw("dequant_scale_x", (tokens, hidden), weights.down_dtype, 1)
    given["token_x"] = x.reshape(*leading, hidden)
    for name, shape, dtype in (
        ("dq", (rank, hidden), weights.down_dtype),
        ("uq_qr", (heads * (nope + rope), rank), weights.up_dtype),
        ("dkv_kr", (latent + rope, hidden), weights.down_dtype),
    ):
        given[f"weight_{name}"] = draw(f"dequant_scale_w_{name}", shape, dtype, shape[1] ** -0.5).T
    given["weight_uk"] = (rng.standard_normal((heads, nope, latent), F32) / nope**0.5).astype(BF16)
    for name, width in (("rmsnorm_gamma_cq", rank), ("rmsnorm_gamma_ckv", latent)):
        given[name] = around_one(width).astype(BF16)
    for name in ("rope_sin", "rope_cos"):
        given[name] = rng.uniform(-1, 1, (*leading, rope)).astype(BF16)

    given["kr_cache"] = np.zeros(0, BF16)
    for name, width, dtype in caches.stored_fields(config, weights, rows):
        given[name] = rng.integers(-5, 6, (*paging, 1, width)).astype(F32).astype(dtype)
    if rows is RowMode.ONE_SCALE:
        given["quant_scale_ckv"] = 30 * around_one(1)
    elif rows is RowMode.BY_CHANNEL:
        given["quant_scale_ckv"] = 30 * around_one(1, latent)
        given["quant_scale_ckr"] = 30 * around_one(1, rope)
    elif rows is RowMode.BY_TILE and weights.up_dtype == INT8:
        given["k_nope_clip_alpha"] = np.array([0.9], F32)
    return given


def _trial(
    config: mla.Config, weights: int, rows: int, cache_mode: str, seed: int, backend: Backend
) -> Trial:
    given = random_arguments(config, (weights, rows), _SLOTS.shape, (2, PAGE_SIZE), seed)
    want = reference.npu_mla_prolog(given, reference.Settings(weights, rows))

    def run() -> list[np.ndarray]:
        *results, kv_cache, kr_cache = backend.bind(npu_mla_prolog_v3)(
            **on_device(given),
            **mode_options(rows),
            weight_quant_mode=weights,
            cache_index=_SLOTS,
            cache_mode=cache_mode,
            query_norm_flag=True,
        )
        written = np.asarray(kv_cache), np.asarray(kr_cache), _SLOTS, row_widths(config)[0]
        got = dict(zip(RESULTS, map(np.asarray, results), strict=True))
        got |= reference.read_rows(*written, is_nz=cache_mode == "PA_NZ")
        return _values(got, want)

    return Trial(run, _values(want, want))


def _values(results: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """A microscale on a tie may take the next power of two, so `query_norm` is dequantised."""
    own = {name: results[name].astype(F32) for name in want}
    if (scales := own.pop("dequant_scale_q_norm", None)) is not None:
        own["query_norm"] *= np.repeat(scales, own["query_norm"].shape[1] // scales.shape[1], 1)
    return list(own.values())


def _workload(setup: Setup, tokens: int) -> Workload:
    """vllm-ascend's dense decode of DeepSeek-V3, with one scale for the cache."""
    config, is_int8 = with_heads(128), setup.quant == "int8"
    weights, _ = setup.weights(config)
    pages = 1 + tokens // PAGE_SIZE
    x, x_scale = workloads.quantized_x(setup, weights, tokens)
    tables = setup.build(lambda: mla.rope_tables(config, np.arange(tokens)))
    fields = caches.stored_fields(config, WeightMode(2 if is_int8 else 3), RowMode.ONE_SCALE)
    buffers = setup.build(lambda: [jnp.zeros((pages, PAGE_SIZE, 1, n), d) for _, n, d in fields])
    slots = np.arange(tokens, dtype=np.int32)
    step = functools.partial(_step, cache_mode="PA_NZ" if is_int8 else "PA_BSND")
    arguments = x, x_scale, weights, *tables, buffers, setup.build(jnp.asarray, slots)
    q_bytes = tokens * config.num_attention_heads * sum(n * d.itemsize for _, n, d in fields)
    return Workload(
        Call(step, arguments, (5,)),
        None,
        nbytes(x, x_scale, weights.down, weights.up, tables) + q_bytes,
        workloads.qkv_operations(tokens, weights),
        (slots,),
    )


def _step(
    x: Array,
    x_scale: Array,
    weights: mla.Weights,
    cos: Array,
    sin: Array,
    buffers: list[Array],
    slots: Array,
    *,
    cache_mode: str,
    implementation: str | None = None,
) -> tuple[list[Array], list[Array]]:
    *results, kv_cache, kr_cache = npu_prolog_prepared(
        x,
        weights,
        sin,
        cos,
        *buffers,
        cache_index=slots,
        dequant_scale_x=x_scale,
        quant_scale_ckv=30.0,
        cache_mode=cache_mode,
        kv_cache_quant_mode=1,
        query_quant_mode=1,
        implementation=implementation,
    )
    return results[:3], [kv_cache, kr_cache]
