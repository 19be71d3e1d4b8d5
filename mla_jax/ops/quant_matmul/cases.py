"""What `check` and `bench` run of `quant_matmul`."""

import functools
from collections.abc import Iterator

from jax import Array

import mla_jax as mla
from mla_jax.ops.quant_matmul import reference
from mla_jax.quant.schemes import SCHEMES
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import Backend, Case, Trial, limits_for, normal, platforms_without_kernel
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import nbytes

# A GPU's blocks then walk several tasks each, and the last tile of tokens is not full.
_LONG_BATCH = 2500
# A GPU reads the caller's own scales, which here end within a tile.
_WITH_CODES = ("int8", 3), ("fp8", 40), ("int8", 300), ("fp8_block_w8a8", 40), ("mxfp8", 3)


def cases() -> Iterator[Case | Benchmark]:
    for quant in (None, *SCHEMES):
        for tokens in (3, 40, _LONG_BATCH):
            yield Case(
                f"quant_matmul {quant or 'bf16'}, {tokens} tokens",
                limits_for(quant),
                functools.partial(_trial, quant, tokens),
                is_large=tokens == _LONG_BATCH,
                has_no_kernel_on=platforms_without_kernel(quant),
            )
    for quant, tokens in _WITH_CODES:
        yield Case(
            f"quant_matmul {quant}, x in codes, {tokens} tokens",
            limits_for(quant),
            functools.partial(_codes_trial, quant, tokens),
            has_no_kernel_on=platforms_without_kernel(quant),
        )
    yield Benchmark("matmul", _workload, has_cache=False)


def _trial(quant: str | None, tokens: int, seed: int, backend: Backend) -> Trial:
    x, projection = normal(seed, tokens, 2048), mla.quantize(normal(seed, 1600, 2048), quant)
    return Trial(
        lambda: [backend.bind(mla.quant_matmul)(x, projection)],
        [reference.quant_matmul(x, projection)],
    )


def _codes_trial(quant: str, tokens: int, seed: int, backend: Backend) -> Trial:
    x, projection = normal(seed, tokens, 2048), mla.quantize(normal(seed, 1600, 2048), quant)
    codes, scale = reference.take_input(reference.f32(x), projection, x.dtype)
    return Trial(
        lambda: [backend.bind(mla.quant_matmul)(codes, projection, x_scale=scale)],
        [reference.quant_matmul(x, projection)],
    )


def _workload(setup: Setup, tokens: int) -> Workload:
    """DeepSeek-V3's up projection."""
    x, w = setup.normal(tokens, 1536), setup.normal(24576, 1536)

    def quantize(w: Array) -> Projection:
        if setup.quant == "int8_static":
            return mla.quantize(w, "int8", input_scale=0.035, input_offset=3)
        return mla.quantize(w, None if setup.quant == "float" else setup.quant)

    projection = setup.build(quantize, w)
    return Workload(
        Call(mla.quant_matmul, (x, projection)),
        Call(plain.matmul, (x, setup.build(plain.joined, projection))),
        nbytes(x, projection) + tokens * len(w) * 2,
        count_operations(tokens, projection),
    )
