"""The checked way into a folder's kernels."""

import importlib
from typing import Generic, Protocol, TypeVar

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling


class Checked(Protocol):
    def check(self) -> None: ...


Operands = TypeVar("Operands", bound=Checked)
Result = TypeVar("Result")


class Entry(Generic[Operands, Result]):
    """Checks the operands and the tiling, and calls `name` in the folder's `tpu.py` or `gpu.py`."""

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = folder, name

    def __call__(self, operands: Operands, tiling: Tiling[Operands], device: Device) -> Result:
        operands.check()
        tiling.check(operands, device)
        # It is imported only now, since not every JAX that we support has Mosaic GPU.
        kernels = importlib.import_module(f"{self.folder}.{device.platform}")
        return getattr(kernels, self.name)(operands, tiling, device)
