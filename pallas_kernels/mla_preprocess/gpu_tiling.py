"""What the `heads` launch of preprocess adds to the shared GPU tiling."""

import dataclasses
from typing import Self

from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.tiling import require, require_multiple
from pallas_kernels.gpu.gemm_planner import fill_pipeline, specialised
from pallas_kernels.gpu.gemm_tiling import LIGHT_EPILOGUE, Epilogue, Gemm, GemmTiling
from pallas_kernels.gpu.limits import require_wgmma_dtypes
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, UnabsorbedUp
from pallas_kernels.qkv.gpu_tiling import QkvGpuTiling, rope_epilogue

LATENT_STEP = 64  # Absorption makes this many channels at a time.
# Without absorption's feed there is room for more, but a producer of fp8 would then spill.
_MOST_UNABSORBED_STAGES = 4


class GpuTiling(QkvGpuTiling[PreprocessOperands]):
    @staticmethod
    def count_slices(operands: PreprocessOperands) -> int:
        if isinstance(operands.up, UnabsorbedUp):
            least = 8 if operands.q_codes is None else 16  # TMA stores 16 bytes or more.
            require_multiple("the nope width", operands.nope_width, least)
            if operands.head_major:  # `store_slabs` would run on into the next head.
                require(operands.nope_width > least, "a head-major q has heads of just 16 bytes")
            # A head's own scale needs all of it in one tile.
            return 1 if operands.scales_each_head else operands.nope_width // least
        require_wgmma_dtypes("absorption", operands.dtype, operands.up.absorb.dtype)
        require_multiple("the nope width", operands.nope_width, 16)
        require_multiple("the latent width", operands.latent_width, LATENT_STEP)
        return operands.latent_width // LATENT_STEP

    @staticmethod
    def head_epilogue(operands: PreprocessOperands, cluster: int) -> Epilogue:
        if isinstance(operands.up, UnabsorbedUp):
            # A full set of sums by block leaves no registers for where a slice lies in its head.
            limits = Epilogue() if cluster == 1 else LIGHT_EPILOGUE
            return Epilogue(
                most_live_by_block=limits.most_live_by_block, shares_launch=operands.rope_width > 0
            )
        row_bytes = operands.nope_width * operands.dtype.itemsize
        steps = operands.latent_width // LATENT_STEP
        return Epilogue(
            side_steps=steps // cluster + (steps if operands.scales_each_head else 0),
            side_bytes=LATENT_STEP * row_bytes,
            swapped_bytes_a_token=row_bytes if cluster > 1 else 0,
            shares_launch=operands.rope_width > 0,
        )

    @staticmethod
    def shares_heads_in_clusters(operands: PreprocessOperands) -> bool:
        return not isinstance(operands.up, UnabsorbedUp)

    @classmethod
    def default(cls, operands: PreprocessOperands, device: Device) -> Self:
        # Its rope tasks may not fit.
        return super().default(operands, device).checked(operands, device)

    @classmethod
    def _head_plans(cls, operands: PreprocessOperands, device: Device) -> list[GemmTiling]:
        plans = super()._head_plans(operands, device)
        sums_by_block = cls._up_gemm(operands, 1, device).sums_by_block
        if not (isinstance(operands.up, UnabsorbedUp) and sums_by_block):
            return plans
        return [
            dataclasses.replace(plan, stages=_MOST_UNABSORBED_STAGES)
            if plan.consumers > 1 and plan.stages > _MOST_UNABSORBED_STAGES
            else plan
            for plan in plans
        ]

    def check(self, operands: PreprocessOperands, device: Device) -> None:
        super().check(operands, device)
        if isinstance(operands.up, UnabsorbedUp):
            slices = operands.nope_width // self.heads.block_n
            require_multiple("the slices of a head", self.count_slices(operands), slices)
        if (rope_up := operands.up.q_rope_up) is not None:
            tiling = self.rope_tiling(operands, device)
            tiling.check(_rope_gemm(operands, device), len(operands.x), rope_up.fan_out, device)

    def rope_tiling(self, operands: PreprocessOperands, device: Device) -> GemmTiling:
        """A task has all rope channels of one head or, for two consumers, of several."""
        gemm, width, heads = _rope_gemm(operands, device), operands.rope_width, operands.num_heads
        if self.heads.consumers > 1:
            choices = [[count * width] for count in range(1, heads + 1) if heads % count == 0]
            if (plan := specialised([gemm], choices, len(operands.x), device)) is not None:
                return plan[0]
        elif gemm.takes_width(width):
            is_as_tall = gemm.fits_registers(self.heads.block_m, width)
            tile = GemmTiling(self.heads.block_m if is_as_tall else gemm.slab, width, 0, 0)
            return fill_pipeline(gemm, tile, device, shares_sm=True)
        raise Unsupported(f"the rope width, {width}, does not fit a tile")


def _rope_gemm(operands: PreprocessOperands, device: Device) -> Gemm:
    assert operands.up.q_rope_up is not None
    epilogue = rope_epilogue(operands.rope)._replace(least_block_n=operands.rope_width)
    gemm = Gemm(operands.up.q_rope_up, operands.dtype, epilogue)
    return gemm.as_launched(len(operands.x), device)
