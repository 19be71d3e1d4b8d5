"""What differs between the JAX versions that we support, and every private name of JAX's.

Take `pl`, `pltpu` and `plgpu` from here. Pallas left `jax.experimental` in JAX 0.12.2. Mosaic GPU
sets environment variables as it is imported, so its modules load only when they are asked for.
"""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

_PALLAS = "jax.pallas" if jax.__version_info__ >= (0, 12, 2) else "jax.experimental.pallas"
if TYPE_CHECKING:
    from jax import pallas as pl
    from jax._src.pallas.mosaic_gpu.core import SomeLayout
    from jax.experimental.mosaic.gpu import FragmentedArray
    from jax.experimental.mosaic.gpu import utils as mgpu_utils  # noqa: F401
    from jax.pallas import mosaic_gpu as plgpu  # noqa: F401
    from jax.pallas import tpu as pltpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith, llvm, vector  # noqa: F401

    Layout = SomeLayout  # which thread holds which element of an array
    # Inside `inline_mgpu`: an array as a thread's registers, and a register, a scalar or a ref.
    Fragmented = FragmentedArray
    Value = ir.Value[ir.Type]
else:
    pl, pltpu = importlib.import_module(_PALLAS), importlib.import_module(f"{_PALLAS}.tpu")
    Layout = Fragmented = Value = object
    _LAZY_MODULES = {
        "plgpu": f"{_PALLAS}.mosaic_gpu",
        "mgpu_utils": "jax.experimental.mosaic.gpu.utils",
        "ir": "jaxlib.mlir.ir",
        **{name: f"jaxlib.mlir.dialects.{name}" for name in ("arith", "llvm", "vector")},
    }

    def __getattr__(name: str) -> ModuleType:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(_LAZY_MODULES[name])


OLDEST_FOR_GPU = (0, 11, 2)
# Whether the CPU updates and multiplies bfloat16 arrays without widening them first.
CPU_HAS_BFLOAT16 = jax.__version_info__ >= (0, 11, 2)
# Whether the GPU interpreter takes a wgmma accumulator that does not start from zero.
INTERPRETS_INITIAL_SUMS = jax.__version_info__ >= (0, 12)
# Whether it takes a wgmma whose left operand is in registers.
INTERPRETS_REGISTER_OPERANDS = jax.__version_info__ >= (0, 12)
# Whether a GPU store that may not be coalesced has to say so.
DECLARES_SLOW_STORES = jax.__version_info__ >= (0, 12)
# Whether inline GPU code has to say that it only reads a kernel's input.
DECLARES_READ_ONLY_REFS = jax.__version_info__ >= (0, 12, 1)
# Whether `RefUnion` has moved from Mosaic GPU to Pallas itself.
HAS_COMMON_REF_UNION = jax.__version_info__ >= (0, 12, 2)
# Whether the CPU is known to keep a NaN in a `maximum` that feeds a sum. That of 0.10.2 loses it.
CPU_MAXIMUM_KEEPS_NAN = jax.__version_info__ >= (0, 12, 2)
# Whether the CPU has a fast product of one row with a matrix. Earlier ones are ten times slower.
CPU_MULTIPLIES_ONE_ROW = jax.__version_info__ >= (0, 12, 2)


def load_mosaic_gpu() -> ModuleType:
    """For a caller that must decide when those variables are set."""
    return importlib.import_module(f"{_PALLAS}.mosaic_gpu")


def load_hopper_matmul() -> ModuleType:
    """JAX's own kernel, which the benchmarks hold ours against. It has not moved with Pallas."""
    return importlib.import_module("jax.experimental.pallas.ops.gpu.hopper_matmul_mgpu")


def with_registers(
    like: Fragmented, registers: Sequence[Value], is_signed: bool | None
) -> Fragmented:
    """A value in the layout of `like`, of which the thread holds `registers`."""
    arranged = np.fromiter(registers, object).reshape(like.registers.shape)
    return type(like)(_registers=arranged, _layout=like.layout, _is_signed=is_signed)


def map_registers(value: Fragmented, function: Callable[[Value], Value]) -> Fragmented:
    return value._pointwise(function)


def for_installed_libtpu() -> contextlib.AbstractContextManager[object]:
    """Only on a TPU host does JAX ask which libtpu is installed. Elsewhere it writes kernels for a
    newer one than has been released, which the installed one may be unable to read.
    """
    return mock.patch("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", True)


def cpu_updates_in_place(dtype: np.dtype) -> bool:
    """Whether XLA's CPU backend updates part of such an array without widening all of it."""
    if dtype == jnp.bfloat16:
        return CPU_HAS_BFLOAT16
    return dtype != jnp.float8_e4m3fn
