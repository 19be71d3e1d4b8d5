"""The two sets of primitives under every projection: `mma.py` for Hopper, and `tcgen05.py`."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np
from jax import Array

from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, Layout
from pallas_kernels.common.device import Device
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import mma, tcgen05
from pallas_kernels.gpu.ring import Ring

Slot = TypeVar("Slot")


class TensorCores(Protocol):
    @property
    def ROWS(self) -> int:
        """Of one product, and so of a slab."""

    @property
    def TILE(self) -> Layout:
        """That of its sums."""

    @property
    def TRANSPOSED(self) -> Layout:
        """That in which they can be stored transposed."""

    def multiply(self, *pairs: tuple[Ref | Array, Ref]) -> list[Array]: ...

    def multiply_as_made(
        self, pairs: Sequence[Callable[[], tuple[Ref | Array, Ref]]], columns: int
    ) -> list[Array]: ...

    def accumulate(
        self,
        ring: Ring[Slot],
        pair: Callable[[Slot], tuple[Ref, Ref]],
        shape: tuple[int, int],
        dtype: np.dtype,
    ) -> Array: ...


def tensor_cores(device: Device) -> TensorCores:
    return tcgen05 if device.is_blackwell else mma


def takes_registers(device: Device) -> bool:
    """Whether a product's left operand may be in registers."""
    return not device.is_blackwell and (INTERPRETS_REGISTER_OPERANDS or not device.interpret)
