"""`prepare` quantises the tokens, unless they come as codes. The next launch multiplies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, one_layer
from pallas_kernels.common.operands import Activations, Norm, Quantizer
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import acc_dtype, dequantize
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import rows
from pallas_kernels.gpu.gemm import Outputs, Product, Scratch, Task
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import load_vector
from pallas_kernels.gpu.staging import store_slabs
from pallas_kernels.quant_matmul.gpu_tiling import GpuTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands


def quant_matmul(operands: MatmulOperands, tiling: GpuTiling, device: Device) -> Array:
    x, projection, layer, gemm = operands.x, operands.projection, operands.layer, tiling.gemm
    if operands.x_scale is not None:
        inputs = rows.given_input(Activations(x, operands.x_scale), projection.quantizer, device)
    elif operands.groups == 1:
        (inputs,) = prepare(x, None, [projection.quantizer], layer, device)
    else:  # `prepare` would hold all groups of a token in its registers, only to pad the rows.
        inputs = Activations(rows.pad_for_tma(x))
    common = inputs, projection, gemm, len(x), device
    name = f"quant_matmul_t{gemm.tile_tokens}_n{gemm.block_n}"
    product = _Rounded(*common, operands.dtype) if gemm.splits == 1 else Sums(*common)
    (out,) = launch_products([product], name=name, layer=layer, device=device)
    if gemm.splits == 1:
        return out.result
    vectors = projection.vectors
    if layer is not None:
        vectors = jax.tree.map(lambda stack: stack[layer.nearest()], vectors)
    return dequantize(functools.reduce(jnp.add, out.result), vectors, None).astype(operands.dtype)


@record
class Sums(Product[None]):
    """Gives the 32-bit sums of each split, as `[splits, tokens, out]`."""

    dequantizes = False

    def outputs(self) -> Outputs:
        shape = self.tiling.splits, self.tokens, self.projection.fan_out
        return Outputs(placeholder(shape, acc_dtype(self.inputs.values.dtype)))

    def finish(
        self, task: Task, slabs: list[Array], side: object, own: Scratch, out: Outputs[Ref]
    ) -> None:
        channel = task.column * self.tiling.block_n
        store_slabs(own.results, out.result.at[task.split], slabs, task.token, channel)


@record
class _Rounded(Product[None]):
    """Gives `[tokens, out]` of `dtype`."""

    dtype: np.dtype = static()

    def outputs(self) -> Outputs:
        return Outputs(placeholder((self.tokens, self.projection.fan_out), self.dtype))

    def finish(
        self, task: Task, slabs: list[Array], side: object, own: Scratch, out: Outputs[Ref]
    ) -> None:
        rounded = [slab.astype(self.dtype) for slab in slabs]
        store_slabs(own.results, out.result, rounded, task.token, task.column * self.tiling.block_n)


def prepare(
    x: Array,
    norm: Norm | None,
    quantizers: list[Quantizer | None],
    layer: LayerIndex | None,
    device: Device,
) -> list[Activations]:
    """Normalises x, and quantises it with each of `quantizers`. A block has one token."""
    has_work = norm is not None or any(quantizer is not None for quantizer in quantizers)
    if not has_work and rows.tma_rows(len(x)) == len(x):
        return [Activations(x) for _ in quantizers]

    def kernel(
        block: Block,
        x_ref: Ref,
        norm: Norm[Ref] | None,
        quantizers: list[Quantizer[Ref] | None],
        layer: LayerIndex[Ref] | None,
        *outs: Activations[Ref],
    ) -> None:
        (token,), (norm, quantizers) = block.at, one_layer((norm, quantizers), layer)
        normed = rows.normalise(load_vector(x_ref.at[token]), norm)
        for quantizer, out in zip(quantizers, outs, strict=True):
            rows.store_input(out, token, rows.to_input(normed, quantizer, x.dtype, device))

    prepared, _ = launch(
        kernel,
        name="mla_prepare",
        interpret=device.interpret,
        grid=(len(x),),
        inputs=(x, norm, quantizers, layer),
        outputs=[
            rows.input_shapes(quantizer, x.shape, x.dtype, device) for quantizer in quantizers
        ],
        starts_early=True,
    )
    return prepared
