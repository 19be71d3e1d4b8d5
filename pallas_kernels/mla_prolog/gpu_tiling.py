"""What the `heads` launch of the prolog adds to the shared GPU tiling."""

from pallas_kernels.common.tiling import require_multiple
from pallas_kernels.gpu.gemm_tiling import Epilogue
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.gpu_tiling import QkvGpuTiling, rope_epilogue


class GpuTiling(QkvGpuTiling[PrologOperands]):
    @staticmethod
    def count_slices(operands: PrologOperands) -> int:
        """All of the rope channels must lie in the cluster's last block."""
        tail = operands.rope_width or 8
        require_multiple("the head width", operands.head_dim, tail)
        return operands.head_dim // tail

    @staticmethod
    def head_epilogue(operands: PrologOperands, cluster: int) -> Epilogue:
        # A token has a float32 sum of squares from each block of the cluster.
        return rope_epilogue(operands.rope)._replace(scratch_bytes_a_token=4 * cluster)
