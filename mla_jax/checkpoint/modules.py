"""The tensors of one projection or norm, each checked as it is taken."""

from collections.abc import Collection, Sequence

import numpy as np

from mla_jax.checkpoint.tensors import Tensor, Tensors
from mla_jax.runtime import checks
from mla_jax.runtime.types import E8M0, FLOATS, FP8

STORED_FLOATS = (*FLOATS, np.dtype(np.float64))
SCALE_DTYPES = (*STORED_FLOATS, E8M0)
INTEGERS = (np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64))


class Module:
    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[int, ...], aliases: Sequence[str] = ()
    ) -> None:
        self.name, self.shape, self.spellings = name, shape, [name, *aliases]
        self.parts = tensors.under(f"{name}.")
        self._tensors, self._unused = tensors, set(self.parts)

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def peek(self, part: str) -> Tensor:
        """It is neither checked nor counted as taken."""
        return self._tensors[f"{self.name}.{part}"]

    def tensor(
        self, part: str, dtypes: Collection[np.dtype], shapes: Collection[tuple[int, ...]]
    ) -> Tensor:
        self.ignore(part)
        return checked(self.peek(part), dtypes, shapes)

    def floats(self, part: str, *shapes: tuple[int, ...]) -> np.ndarray:
        """Finite, as float32."""
        return _finite(self.tensor(part, SCALE_DTYPES, shapes), np.float32)

    @property
    def channel_shapes(self) -> list[tuple[int, ...]]:
        """Those of one value for each output channel, or of one for all."""
        return [(self.shape[0], 1), self.shape[:1], (1,), (1, 1), ()]

    def per_channel(self, part: str) -> np.ndarray:
        """`[out]`, from any of `channel_shapes`."""
        return np.broadcast_to(self.floats(part, *self.channel_shapes).ravel(), self.shape[:1])

    def single(self, part: str) -> float:
        """One value, which may be repeated for each input channel."""
        shapes = (1,), (), (1, 1), self.shape[1:]
        tensor = self.tensor(part, (*STORED_FLOATS, *INTEGERS, FP8), shapes)
        values = np.unique(_finite(tensor, np.float64))
        if len(values) > 1:
            raise ValueError(f"{tensor} holds {len(values)} different values, expected one")
        return float(values[0])

    def expect_zeros(self, part: str) -> None:
        """For a zero point that symmetric schemes may still store."""
        if self.has(part):
            self.ignore(part)
            if (tensor := self.peek(part)).read().any():
                raise ValueError(f"{tensor} is not all zero, expected symmetric quantisation")

    def ignore(self, *parts: str) -> None:
        self._unused.difference_update(parts)

    def expect_nothing_else(self) -> None:
        """A tensor that we do not know may well change what the weight means."""
        if self._unused:
            raise ValueError(
                f"{self.name} has the tensors {sorted(self._unused)}, which no format that we "
                "know has beside such a weight"
            )


def read_floats(tensors: Tensors, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A tensor that stands alone, finite and as float32."""
    return _finite(checked(tensors[name], SCALE_DTYPES, [shape]), np.float32)


def checked(
    tensor: Tensor, dtypes: Collection[np.dtype], shapes: Collection[tuple[int, ...]]
) -> Tensor:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{tensor} has dtype {tensor.dtype}, expected {checks.either(dtypes)}")
    if tensor.shape not in shapes:
        raise ValueError(
            f"{tensor} has shape {tensor.shape}, but config.json means {checks.either(shapes)}"
        )
    return tensor


def _finite(tensor: Tensor, dtype: type[np.floating]) -> np.ndarray:
    values = tensor.read().astype(dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{tensor} holds NaN or Inf")
    return values
