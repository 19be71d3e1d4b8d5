"""What an op's `cases.py` builds its benchmarks from."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import mla_jax as mla
from mla_jax.models.config import row_widths
from mla_jax.models.mla import MlaWeights
from mla_jax.models.synthetic import random_batch
from mla_jax.models.v4 import V4Weights
from mla_jax.quant.codes import public_scale
from mla_jax.quant.schemes import SCHEMES
from mla_jax.runtime.programs import Call
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.hardware import Hardware
from mla_jax.tools.bench.libraries import Jax
from mla_jax.tools.cases import PAGE_SIZE, CacheDtype
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import nbytes
from pallas_kernels.common.tile_math import bits_dtype, quantize_input, round_up
from pallas_kernels.common.types import placeholder

T = TypeVar("T")

QUANTS = "float", *SCHEMES, "int8_static"
CONTEXT = 4096  # the keys of a decode's sequence, by default
_LONG_PAGE = 4096  # In one this long, padding is less than a byte a token.
_H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", 132, "cuda"))


class Workload(NamedTuple):
    ours: Call  # Its function also takes `implementation=`.
    plain: Call | None  # Its function also takes a `libraries.Jax` first.
    floor_bytes: int  # weights, inputs and outputs, each moved once
    operations: dict[str, int]  # of the matmuls, by their operands' dtype
    indices: tuple[np.ndarray, ...] = ()  # the integers that steer the kernel
    is_portable: bool = True  # whether `plain` also runs in PyTorch

    def roofline(self, hardware: Hardware) -> float:
        peak = hardware.peak
        compute = sum(n / peak.get(kind, peak["bfloat16"]) for kind, n in self.operations.items())
        return max(self.floor_bytes / hardware.bandwidth, compute)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a workload is made for."""

    platform: str
    quant: str = "int8"
    cache_dtype: CacheDtype = BF16
    has_data: bool = True  # Without data, arrays are shapes.
    context: int | None = None

    @property
    def dense_context(self) -> int:
        return self.context or CONTEXT

    @property
    def plain_cache(self) -> str:
        """The baselines have no rows with their own scales, and keep bfloat16 beside those."""
        return str(self.cache_dtype if isinstance(self.cache_dtype, np.dtype) else BF16)

    def row_bytes(self, config: mla.Config) -> int:
        """Without a layout's padding."""
        own = dataclasses.replace(self, platform="gpu")
        return nbytes(jax.eval_shape(lambda: own.empty(config, 1, _LONG_PAGE)).arrays) // _LONG_PAGE

    def build(self, function: Callable[..., T], *arguments: object) -> T:
        if not self.has_data:
            return jax.eval_shape(function, *arguments)
        return jax.jit(function)(*arguments)

    def normal(self, *shape: int) -> Array:
        if not self.has_data:
            return placeholder(shape, BF16)
        return jax.device_put(np.resize(_noise(), shape))

    def batch(
        self, sequences: Sequence[tuple[int, int]]
    ) -> tuple[tuple[np.ndarray, ...], list[Array]]:
        """For (new tokens, keys) pairs: a batch's arrays, on the host and as arguments."""
        indices = random_batch(sequences, PAGE_SIZE, seed=0)
        return indices, [self.build(jnp.asarray, array) for array in indices]

    def prepared(
        self, x: Array, weights: mla.Weights, cache: mla.Cache, tables: Sequence[Array]
    ) -> mla.PreparedBatch:
        """A step pays for this once, and the peers are given as much. V4's window table is last."""

        def prepare(
            x: Array, weights: mla.Weights, cache: mla.Cache, *tables: Array
        ) -> mla.PreparedBatch:
            page_table, kv_lens, cu_q_lens, *window = tables
            own = window[0] if window else None
            return mla.prepare_batch(
                x, weights, cache, page_table, kv_lens, cu_q_lens, window_table=own
            )

        is_for_h100 = self.platform == "gpu" and not self.has_data
        with use_abstract_mesh(_H100) if is_for_h100 else contextlib.nullcontext():
            return self.build(prepare, x, weights, cache, *tables)

    def weights(
        self, config: mla.Config, has_float_down: bool = False
    ) -> tuple[mla.Weights, plain.PlainWeights]:
        """Ours, and the same as the baselines take them."""
        return _weights(self, config, has_float_down)

    def caches(self, config: mla.Config, pages: int, *, is_full: bool) -> tuple[mla.Cache, Array]:
        """Ours, and the baselines' `[pages, page_size, width]`, with the same rows."""
        dtype, widths, slots = jnp.dtype(self.plain_cache), row_widths(config), pages * PAGE_SIZE
        # At any other width, XLA would copy a TPU's whole cache to write a row.
        width = round_up(sum(widths), 128) if self.platform == "tpu" else sum(widths)

        def both(rows: Array | None) -> tuple[mla.Cache, Array]:
            cache = dataclasses.replace(self.empty(config, pages), indexer=None)
            flat = jnp.zeros((slots, width), bits_dtype(dtype))
            if rows is not None:
                cache = _filled(cache, rows)
                flat = flat.at[:, : sum(widths)].set(
                    plain.encode(Jax(self.platform), rows, str(dtype))
                )
            return cache, flat.reshape(pages, PAGE_SIZE, width)

        return self.build(both, self.normal(slots, sum(widths)) if is_full else None)

    def empty(
        self,
        config: mla.Config,
        pages: int,
        page_size: int = PAGE_SIZE,
        window_pages: int | None = None,
    ) -> mla.Cache:
        layout = "packed" if self.platform == "tpu" else "rows"
        layout = "split" if self.plain_cache == "int8" else layout
        scale = plain.CACHE_SCALE if jnp.dtype(self.plain_cache).itemsize == 1 else None
        return mla.init_cache(
            config,
            pages,
            page_size,
            self.cache_dtype,
            layout=layout,
            scale=scale,
            window_pages=window_pages,
        )


class Benchmark(NamedTuple):
    """What `bench` times and `report` compiles."""

    name: str
    make: Callable[[Setup, int], Workload]
    # What its size counts: tokens, sequences that each decode one, or the tokens of one prompt.
    counts: Literal["tokens", "sequences", "prompt"] = "tokens"
    has_weights: bool = True
    has_cache: bool = True
    is_modelled: bool = True  # The TPU model reads a program with one kernel.
    quants: tuple[str, ...] = QUANTS  # It is left out for other kinds of weights.


@functools.cache
def _noise() -> np.ndarray:
    """Arrays repeat these values. Their count is prime, so that no two rows are alike."""
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(BF16)


@functools.lru_cache(maxsize=8)
def _weights(
    setup: Setup, config: mla.Config, has_float_down: bool
) -> tuple[mla.Weights, plain.PlainWeights]:
    def random_weights() -> mla.Weights:
        key = jax.random.key(0)
        weights = mla.random_weights(key, config, None if setup.quant == "float" else setup.quant)
        if not has_float_down:
            return weights
        assert isinstance(weights, V4Weights)
        return dataclasses.replace(weights, down=mla.random_weights(key, config).down)

    weights = setup.build(random_weights)
    return weights, setup.build(plain.plain_weights, weights)


def _filled(cache: mla.Cache, rows: Array) -> mla.Cache:
    latent, k_rope = jnp.split(rows, cache.widths[:1], axis=1)
    return mla.write_cache(cache, latent, k_rope, jnp.arange(len(rows)), implementation="xla")


def quantized_x(setup: Setup, weights: mla.Weights, tokens: int) -> tuple[Array, Array]:
    """Hidden states as the codes that the weights take, and their scales."""

    def quantize(x: Array) -> tuple[Array, Array]:
        codes = quantize_input(x, weights.down.kv_down.quantizer, x.dtype)
        scale = public_scale(codes.scale)
        assert scale is not None
        return codes.values, scale

    return setup.build(quantize, setup.normal(tokens, weights.config.hidden_size))


def count_operations(tokens: int, *matrices: Projection | Array | None) -> collections.Counter[str]:
    operations: collections.Counter[str] = collections.Counter()
    for matrix in matrices:
        if isinstance(matrix, Projection):
            kind = "bfloat16" if matrix.quantizer is None else str(matrix.weight.dtype)
            operations[kind] += 2 * tokens * matrix.weight.size
        elif matrix is not None:
            operations["bfloat16"] += 2 * tokens * matrix.size
    return operations


def qkv_operations(tokens: int, weights: mla.Weights) -> collections.Counter[str]:
    absorb = weights.up.absorb if isinstance(weights, MlaWeights) else None
    return count_operations(tokens, *weights.down.projections, *weights.up.projections, absorb)
