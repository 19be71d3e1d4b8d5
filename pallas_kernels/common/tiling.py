"""How a kernel cuts up its work."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from pallas_kernels.common.device import Device, Unsupported

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Operands = TypeVar("Operands", contravariant=True)
Sizes = TypeVar("Sizes", bound="DataclassInstance")


@dataclasses.dataclass(frozen=True)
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

    def neighbours(self, operands: Operands, device: Device) -> Iterator[Self]:
        """Tilings that differ from this one in one choice. They need not pass `check`."""
        return resized(self)

    def expected_loss(self, operands: Operands, device: Device) -> str | None:
        """Why we expect XLA to be faster, if we do. The kernel then runs only when asked for."""
        return None

    @classmethod
    def candidates(cls, operands: Operands, device: Device) -> list[Self]:
        """The tilings that are worth timing, with the default first."""
        default = cls.default(operands, device)
        distinct = dict.fromkeys([default, *default.neighbours(operands, device)])
        return [tiling for tiling in distinct if tiling.is_valid(operands, device)]

    def checked(self, operands: Operands, device: Device) -> Self:
        self.check(operands, device)
        return self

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


def resized(tiling: Sizes, *names: str) -> Iterator[Sizes]:
    """With each of those fields in turn, or else each of all, halved and doubled."""
    for name in names or dataclasses.asdict(tiling):
        if (chosen := getattr(tiling, name)) is not None:
            yield dataclasses.replace(tiling, **{name: max(chosen // 2, 1)})
            yield dataclasses.replace(tiling, **{name: chosen * 2})
