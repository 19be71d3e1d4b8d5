"""The implementations, behind one set of methods."""

import dataclasses
import functools
import warnings

import jax.numpy as jnp
from jax import Array

from mla_jax.target import Target
from mla_jax.xla import attention, cache_write, front, matmul
from mla_jax.xla.layers import one_layer
from pallas_kernels.operands import Attention, Job, Plane, Projection, Results, Unsupported, Write
from pallas_kernels.tpu import attention as tpu_attention
from pallas_kernels.tpu import cache_write as tpu_cache_write
from pallas_kernels.tpu import matmul as tpu_matmul
from pallas_kernels.tpu import preprocess, prolog, tiling, values
from pallas_kernels.tpu.launch import Chip


@dataclasses.dataclass(frozen=True)
class Xla:
    target: Target
    # Set when XLA stands in for a TPU kernel. Its scatter may copy the cache; our write does not.
    chip_for_writes: Chip | None = None

    def quant_matmul(self, x: Array, projection: Projection, layer: Array | None) -> Array:
        projection = one_layer(projection, layer) if projection.weight.ndim == 3 else projection
        return matmul.quant_matmul(x, projection, self.target.platform)

    def project_values(self, latents: Array, value_up: Array, layer: Array | None) -> Array:
        value_up = one_layer(value_up, layer) if value_up.ndim == 4 else value_up
        return attention.project_values(latents, value_up)

    def attend(self, job: Attention) -> tuple[Array, Array | None]:
        return attention.paged_attention(job, self.target.platform)

    def run_job(self, job: Job, write: Write | None) -> Results:
        """Leaves the write to the caller."""
        op = front.prolog if job.weights.absorb is None else front.preprocess
        return op(job, self.target.platform)

    def write_rows(self, plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
        if self.chip_for_writes is not None:
            try:
                return Tpu(self.chip_for_writes).write_rows(plane, rows, slots, layer)
            except Unsupported as reason:
                _warn_once(f"{reason}", plane.array.dtype == jnp.float16, plane.array.shape)
        return cache_write.write_rows(plane, rows, slots, layer, self.target)


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Raises `Unsupported` for what the kernels cannot take. Like `Gpu`, it needs a token."""

    chip: Chip

    def quant_matmul(self, x: Array, projection: Projection, layer: Array | None) -> Array:
        return tpu_matmul.quant_matmul(x, projection, layer, self.chip)

    def project_values(self, latents: Array, value_up: Array, layer: Array | None) -> Array:
        return values.project_values(latents, value_up, layer, self.chip)

    def attend(self, job: Attention) -> tuple[Array, Array | None]:
        return tpu_attention.paged_attention(job, self.chip)

    def run_job(self, job: Job, write: Write | None) -> Results:
        """Carries out the write if it can be fused."""
        if write is not None and not tiling.can_fuse(write, len(job.x)):
            write = None
        op = prolog.prolog if job.weights.absorb is None else preprocess.preprocess
        return op(job, write, self.chip)

    def write_rows(self, plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
        return tpu_cache_write.write_rows(plane, rows, slots, layer, self.chip)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Its kernels are imported on first use, since not every JAX that we support can load them."""

    interpret: bool

    def quant_matmul(self, x: Array, projection: Projection, layer: Array | None) -> Array:
        from pallas_kernels.gpu.matmul import quant_matmul

        return quant_matmul(x, projection, layer, self.interpret)

    def project_values(self, latents: Array, value_up: Array, layer: Array | None) -> Array:
        """A plain batched product, with nothing to fuse."""
        return _PLAIN.project_values(latents, value_up, layer)

    def attend(self, job: Attention) -> tuple[Array, Array | None]:
        from pallas_kernels.gpu.attention import paged_attention

        return paged_attention(job, self.interpret)

    def run_job(self, job: Job, write: Write | None) -> Results:
        from pallas_kernels.gpu.preprocess import preprocess
        from pallas_kernels.gpu.prolog import prolog

        return (prolog if job.weights.absorb is None else preprocess)(job, write, self.interpret)

    def write_rows(self, plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
        from pallas_kernels.gpu.cache_write import write_rows

        return write_rows(plane, rows, slots, layer, self.interpret)


Backend = Xla | Tpu | Gpu
_PLAIN = Xla(Target("other", "any"))


def for_tokens(backend: Backend, tokens: int) -> Backend:
    """An empty batch launches no kernel."""
    return backend if tokens else _PLAIN


@functools.cache
def _warn_once(reason: str, is_float16: bool, shape: tuple[int, ...]) -> None:
    cure = (
        "Use bfloat16"
        if is_float16
        else 'Use layout="packed", or 128 tokens a page with widths that are multiples of 16, '
        f"as in [{shape[0]}, 128, 512]"
    )
    warnings.warn(
        f"A write to the cache array {list(shape)} runs on XLA and may copy all of it: "
        f"{reason}. {cure}.",
        stacklevel=2,
    )
