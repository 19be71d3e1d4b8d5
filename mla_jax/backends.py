"""The implementations, behind one set of methods."""

import dataclasses
import functools
import warnings

import jax.numpy as jnp
from jax import Array

from mla_jax.target import Target
from mla_jax.xla import cache_write, front, matmul
from pallas_kernels.operands import Job, Plane, Projection, Results, Write
from pallas_kernels.tpu import cache_write as tpu_cache_write
from pallas_kernels.tpu import matmul as tpu_matmul
from pallas_kernels.tpu import preprocess, prolog, tiling
from pallas_kernels.tpu.launch import Chip, Unsupported


@dataclasses.dataclass(frozen=True)
class Xla:
    target: Target
    # Set when XLA stands in for a TPU kernel. Its scatter may copy the cache; our write does not.
    chip_for_writes: Chip | None = None

    def quant_matmul(self, x: Array, projection: Projection) -> Array:
        return matmul.quant_matmul(x, projection, self.target.platform)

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
    """Raises `Unsupported` for what the kernels cannot take. An empty batch launches nothing."""

    chip: Chip

    def quant_matmul(self, x: Array, projection: Projection) -> Array:
        if len(x) == 0:
            return jnp.zeros((0, len(projection.weight)), x.dtype)
        return tpu_matmul.quant_matmul(x, projection, self.chip)

    def run_job(self, job: Job, write: Write | None) -> Results:
        """Carries out the write if it can be fused."""
        if len(job.x) == 0:
            return Xla(Target("tpu", self.chip.kind)).run_job(job, write)
        if write is not None and not tiling.can_fuse(write.plane, len(job.x)):
            write = None
        op = prolog.prolog if job.weights.absorb is None else preprocess.preprocess
        return op(job, write, self.chip)

    def write_rows(self, plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
        if len(rows) == 0:
            return plane.array
        return tpu_cache_write.write_rows(plane, rows, slots, layer, self.chip)


Backend = Xla | Tpu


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
