"""How a kernel cuts up its work."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar, cast

from pallas_kernels.common.device import Device, Unsupported

Operands = TypeVar("Operands", contravariant=True)
T = TypeVar("T")


class Tiling(abc.ABC, Generic[Operands]):
    """A frozen dataclass of one kernel's free choices, none of which changes its maths.

    Its methods are pure, and read only the operands' shapes and dtypes.
    """

    @classmethod
    @abc.abstractmethod
    def default(cls, operands: Operands, device: Device) -> Self:
        """The tiling that we expect to be fastest. Raises `Unsupported` if there is none."""

    @abc.abstractmethod
    def check(self, operands: Operands, device: Device) -> None:
        """Raises `Unsupported` unless the kernel can run like this."""

    @abc.abstractmethod
    def neighbours(self, operands: Operands, device: Device) -> Iterator[Self]:
        """Tilings that differ from this one in one choice. They need not pass `check`."""

    def expected_loss(self, operands: Operands, device: Device) -> str | None:
        """Why we expect XLA to be faster, if we do. The kernel then runs only when asked for."""
        return None

    @classmethod
    def candidates(cls, operands: Operands, device: Device) -> list[Self]:
        """The tilings that are worth timing, with the default first."""
        default = cls.default(operands, device)
        distinct = dict.fromkeys([default, *default.neighbours(operands, device)])
        return [tiling for tiling in distinct if tiling.is_valid(operands, device)]

    def is_valid(self, operands: Operands, device: Device) -> bool:
        try:
            self.check(operands, device)
        except Unsupported:
            return False
        return True


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_multiple(name: str, size: int, multiple: int) -> None:
    require(size % multiple == 0, f"{name}, {size}, is not a multiple of {multiple}")


def require_within(name: str, size: int, least: int, most: int) -> None:
    require(least <= size <= most, f"{name}, {size}, is not from {least} to {most}")


def half_and_double(size: int) -> tuple[int, int]:
    return max(size // 2, 1), size * 2


def resized(tiling: T) -> Iterator[T]:
    """The neighbours of a tiling whose fields are all sizes: each in turn, halved and doubled."""
    fields = cast(Any, tiling)
    for name, chosen in dataclasses.asdict(fields).items():
        for size in () if chosen is None else half_and_double(chosen):
            yield dataclasses.replace(fields, **{name: size})
