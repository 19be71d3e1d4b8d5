"""DeepGEMM's products, for weights in blocks. It quantises activations too, as "fp8_block_w8a8"."""

import deep_gemm
import torch
from torch import Tensor

from benchmarks.peers import inductor
from mla_jax.tools.bench.libraries import CODE_LIMITS, Linear
from pallas_kernels.common.operands import SCALE_BLOCK
from pallas_kernels.common.tile_math import round_up

_FP8 = "float8_e4m3fn"


@torch.library.custom_op("mla_jax_peers::deep_gemm", mutates_args=())
def _multiply(codes: Tensor, scales: Tensor, weight: Tensor, block_scales: Tensor) -> Tensor:
    out = _empty_product(codes, scales, weight, block_scales)
    deep_gemm.fp8_gemm_nt((codes, scales), (weight, block_scales), out, compiled_dims="nk")
    return out


@_multiply.register_fake
def _empty_product(codes: Tensor, scales: Tensor, weight: Tensor, block_scales: Tensor) -> Tensor:
    return codes.new_empty((len(codes), len(weight)), dtype=torch.bfloat16)


class Peer(inductor.Peer):
    def load_linear(self, linear: Linear) -> Linear:
        """The baselines hold such weights widened, so they are quantised again."""
        loaded = super().load_linear(linear)
        if not self.quant.startswith("fp8_block"):
            return loaded
        return Linear(*deep_gemm.utils.per_block_cast_to_fp8(loaded.weight, use_ue8m0=False))

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if linear.scale is None or linear.scale.ndim == 1:
            return super().linear(x, linear)
        blocks = x.float().reshape(len(x), -1, SCALE_BLOCK)
        step = blocks.abs().amax(-1).clamp(min=1e-4) / CODE_LIMITS[_FP8]
        codes = self.to_codes(blocks / step[..., None], _FP8).reshape(x.shape)
        # In any other layout, DeepGEMM would spend a launch on transposing them.
        scales = step.new_empty_strided(step.shape, (1, round_up(len(x), 4))).copy_(step)
        return _multiply(codes, scales, linear.weight, linear.scale)
