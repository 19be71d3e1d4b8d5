"""The tiles of the GPU launches that take x to q and the kv rows."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Self, TypeVar

from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.gpu import limits
from pallas_kernels.gpu.gemm_planner import by_head, side_by_side
from pallas_kernels.gpu.gemm_tiling import LIGHT_EPILOGUE, Epilogue, Gemm, GemmTiling
from pallas_kernels.gpu.limits import LARGEST_CLUSTER, MOST_SCANNED_SLOTS
from pallas_kernels.qkv.operands import QkvOperands

Operands = TypeVar("Operands", bound=QkvOperands)


@dataclasses.dataclass(frozen=True)
class QkvGpuTiling(Tiling[Operands]):
    down: tuple[GemmTiling, ...]  # one for each of `down.projections`
    heads: GemmTiling  # Where its `block_n` is less than a head, several blocks share that.
    fuses_write: bool
    sorts_slots: bool  # whether XLA sorts them first, to spare each block a scan for duplicates

    @staticmethod
    @abc.abstractmethod
    def count_slices(operands: Operands) -> int:
        """How many slices a head's later work has, which a cluster's blocks must share evenly.

        Raises `Unsupported` for what the op's own `heads` launch cannot take.
        """

    @staticmethod
    @abc.abstractmethod
    def head_epilogue(operands: Operands, cluster: int) -> Epilogue:
        """What follows the up projection, in a block that has that share of a head."""

    @staticmethod
    def shares_heads_in_clusters(operands: Operands) -> bool:
        """If no later work needs a whole head, its slices are tasks apart, and may be many."""
        return True

    @classmethod
    def default(cls, operands: Operands, device: Device) -> Self:
        heads, tokens = cls._head_plans(operands, device), len(operands.x)
        down = side_by_side(_down_gemms(operands, device), tokens, device, may_split=True)
        return cls(
            down=tuple(down[0]),
            heads=heads[0],
            fuses_write=_can_fuse(operands),
            sorts_slots=tokens > MOST_SCANNED_SLOTS,
        )

    def cluster_size(self, operands: Operands) -> int:
        if not self.shares_heads_in_clusters(operands):
            return 1
        return operands.head_width // self.heads.block_n

    def check(self, operands: Operands, device: Device) -> None:
        slices, down = self.count_slices(operands), _down_gemms(operands, device)
        _check_operands(operands, device)
        require(len(self.down) == len(down), f"there are {len(down)} down projections to tile")
        for tiling, gemm in zip(self.down, down, strict=True):
            tiling.check(gemm, len(operands.x), gemm.projection.fan_out, device, may_split=True)
            agrees = tiling.consumers == self.down[0].consumers
            require(agrees, "the down tiles differ in consumers")
        require_within("block_n", self.heads.block_n, 8, operands.head_width)
        cluster = self.cluster_size(operands)
        require_within("the cluster", cluster, 1, LARGEST_CLUSTER)
        require_multiple("the slices of a head", slices, cluster)
        up = self._up_gemm(operands, cluster, device)
        self.heads.check(up, len(operands.x), operands.head_width, device)
        require(_can_fuse(operands) or not self.fuses_write, "this write cannot be fused")

    def neighbours(self, operands: Operands, device: Device) -> Iterator[Self]:
        plans = side_by_side(_down_gemms(operands, device), len(operands.x), device, may_split=True)
        for down in (*plans, *zip(*(tiling.neighbours() for tiling in self.down), strict=True)):
            yield dataclasses.replace(self, down=tuple(down))
        for heads in (*self._head_plans(operands, device), *self.heads.neighbours()):
            yield dataclasses.replace(self, heads=heads)
        yield dataclasses.replace(self, fuses_write=False)
        if self.fuses_write and len(operands.x) > MOST_SCANNED_SLOTS // 4:
            yield dataclasses.replace(self, sorts_slots=not self.sorts_slots)

    @classmethod
    def _up_gemm(cls, operands: Operands, cluster: int, device: Device) -> Gemm:
        gemm = Gemm(operands.q_up, operands.dtype, cls.head_epilogue(operands, cluster))
        return gemm.as_launched(len(operands.x), device)

    @classmethod
    def _head_plans(cls, operands: Operands, device: Device) -> list[GemmTiling]:
        slices = cls.count_slices(operands)
        _check_operands(operands, device)
        most = LARGEST_CLUSTER if cls.shares_heads_in_clusters(operands) else slices
        sizes = [size for size in range(1, most + 1) if slices % size == 0]
        gemms = {size: cls._up_gemm(operands, size, device) for size in sizes}
        return by_head(gemms, len(operands.x), operands.num_heads, device)


def rope_epilogue(rope: Rope | None) -> Epilogue:
    """One that takes the tables from the side."""
    if rope is None:
        return Epilogue()
    width = limits.table_strip(rope)
    step_bytes = sum(width * table.dtype.itemsize for table in rope)
    return Epilogue(side_steps=rope.cos.shape[1] // width, side_bytes_a_token=step_bytes)


def _down_gemms(operands: QkvOperands, device: Device) -> list[Gemm]:
    gemms = (Gemm(p, operands.dtype, LIGHT_EPILOGUE) for p in operands.down.projections)
    return [gemm.as_launched(len(operands.x), device) for gemm in gemms]


def _check_operands(operands: QkvOperands, device: Device) -> None:
    limits.require_wgmma_dtypes("x", operands.dtype)
    names = "kv's down projection", "q's down projection", "a further projection of x"
    named = [(names[min(i, 2)], own) for i, own in enumerate(operands.down.projections)]
    for name, projection in (*named, ("q's up projection", operands.q_up)):
        Gemm(projection, operands.dtype, is_blackwell=device.is_blackwell).check(name)
    for width in operands.kv_widths:
        limits.require_row("a part of the kv row", width)
    if operands.rope is not None:
        require_multiple("the rope width", operands.rope_width, 16)


def _can_fuse(operands: QkvOperands) -> bool:
    if operands.write is None:
        return False
    try:
        limits.require_encodable(operands.write)
    except Unsupported:
        return False
    return True
