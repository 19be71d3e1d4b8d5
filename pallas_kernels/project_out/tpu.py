"""A product for each head of a group. The grid walks the groups, then the tiles of tokens."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import dot
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.project_out.tpu_tiling import TpuTiling
from pallas_kernels.tpu import blocks
from pallas_kernels.tpu.launch import Blocked, launch
from pallas_kernels.tpu.limits import BLOCK_HEADS
from pallas_kernels.tpu.vmem import store


def project_values(operands: ValuesOperands, tiling: TpuTiling, device: Device) -> Array:
    latents, value_up, block_m = operands.latents, operands.value_up, tiling.block_m
    (tokens, heads, latent), width = latents.shape, value_up.shape[-2]
    group, stacked = min(heads, BLOCK_HEADS), operands.layer is not None
    result = placeholder((tokens, heads * width), latents.dtype)
    return launch(
        _kernel,
        name=f"mla_values_t{block_m}_h{group}",
        device=device,
        grid=(pl.cdiv(heads, group), pl.cdiv(tokens, block_m)),
        parallel_axes=2,
        layer=operands.layer,
        inputs=(
            Blocked(latents, pl.BlockSpec((block_m, group, latent), lambda h, t, _: (t, h, 0))),
            blocks.along(value_up, 0, group, lambda h, t, _: h, stacked=stacked),
        ),
        outputs=[Blocked(result, pl.BlockSpec((block_m, group * width), lambda h, t, _: (t, h)))],
    )[0]


def _kernel(layer: LayerIndex[Ref] | None, latents: Ref, value_up: Ref, out: Ref) -> None:
    by_head = latents[...].swapaxes(0, 1)
    values = [dot(by_head[head], value_up[head]) for head in range(len(value_up))]
    store(out, jnp.concatenate(values, axis=1).astype(out.dtype))
