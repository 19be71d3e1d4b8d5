"""Each block copies one token's row."""

from jax import Array

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import row_writer
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.row_writer import Slots
from pallas_kernels.write_cache.gpu_tiling import GpuTiling
from pallas_kernels.write_cache.operands import WriteOperands


def write_rows(operands: WriteOperands, tiling: GpuTiling, device: Device) -> Array:
    cache, slots = operands.cache, row_writer.arrange(operands.slots, sort=tiling.sorts_slots)
    write = CacheWrite((cache,), operands.slots)

    def kernel(
        block: Block, rows: Ref, slots: Slots[Ref], layer: LayerIndex[Ref] | None, cache_ref: Ref
    ) -> None:
        (index,) = block.at
        token = row_writer.token_at(slots, index)
        writes, page, offset = row_writer.destination(write, slots, layer, index)
        run_if(writes, row_writer.copy_row, rows.at[token], cache_ref, page, offset)

    _, (written,) = launch(
        kernel,
        name="cache_write",
        interpret=device.interpret,
        grid=(len(operands.rows),),
        inputs=(operands.rows, slots, operands.layer),
        in_place=(row_writer.view(cache),),
    )
    return written.reshape(cache.array.shape)
