"""The three GPU launches that preprocess and prolog share, ahead of their own `heads` launch.

1. `prepare` normalises and quantises x. A block has one token, since both need a whole row.
2. `down` runs the down projections, and leaves their 32-bit sums. In a decode their inputs are
   split too, so that wide tiles spread over the SMs.
3. `finish` adds those sums up and dequantises them. It normalises and quantises the q latent, and
   normalises, rotates and writes the kv row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import (
    SCALE_BLOCK,
    Activations,
    Norm,
    Projection,
    Quantizer,
    Rope,
)
from pallas_kernels.common.records import record
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.tile_math import acc_dtype, dequantize, round_up
from pallas_kernels.common.types import Allocation, Ref, Span, placeholder
from pallas_kernels.gpu import row_writer, rows
from pallas_kernels.gpu.gemm import Product, Task, epilogue_scales
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.memory import load_vector, store
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.gpu.row_writer import Slots
from pallas_kernels.gpu.staging import staging, store_slabs
from pallas_kernels.qkv.gpu_tiling import QkvGpuTiling
from pallas_kernels.qkv.operands import CacheWrite, QkvOperands, QkvResults
from pallas_kernels.quant_matmul.gpu import prepare

# It gives some channels of one token's down projection.
ReadDown = Callable[[Span], Array]
# It takes one token's kv down projection, and refs to the kv norm and that token's RoPE tables. It
# gives the fields of its row.
FinishKv = Callable[[ReadDown, Norm, Rope | None], tuple[Array, ...]]


@record
class _Sums(Product):
    """Gives the 32-bit sums of each split, as `[splits, tokens, out]`."""

    dequantizes = False

    def outputs(self) -> Array:
        shape = self.tiling.splits, self.tokens, self.projection.fan_out
        return placeholder(shape, acc_dtype(self.inputs.values.dtype))

    def scratch(self, interpret: bool) -> Allocation:
        return staging(self.tiling.block_n, self.outputs().dtype)

    def finish(self, task: Task, slabs: list[Array], side: Ring, scratch: Ref, out: Ref) -> None:
        channel = task.column * self.tiling.block_n
        store_slabs(scratch, out.at[task.split], slabs, task.token, channel)


class _Down(NamedTuple):
    """A down projection's sums, and what dequantises them."""

    sums: Ref
    vectors: Projection
    token_scale: Ref | None


class _FinishInputs(NamedTuple):
    """Nothing of a head is here, so the results are the same on devices that split the heads."""

    weights: tuple[Norm | None, Norm, Quantizer | None]  # q's norm, kv's, and q's quantiser
    rope: Rope | None
    kv_codecs: tuple[Codec, ...]
    layer: LayerIndex | None
    downs: list[_Down]
    slots: Slots | None


def launch_shared(
    operands: QkvOperands, tiling: QkvGpuTiling, finish_kv: FinishKv, device: Device
) -> tuple[Activations, QkvResults]:
    """Returns the up projection's input, and all results but q."""
    down, layer = operands.down, operands.weight_layer
    quantizers = [down.kv_down.quantizer]
    if not operands.shares_input:
        quantizers.append((down.q_down or operands.q_up).quantizer)
    if down.side is not None and None not in quantizers:
        quantizers.append(None)
    prepared = prepare(operands.x, down.input_norm, quantizers, layer, device)
    inputs = [prepared[0], prepared[0 if operands.shares_input else 1]]
    if down.side is not None:
        inputs.append(prepared[quantizers.index(None)])

    parts = zip(inputs, down.projections, tiling.down, strict=False)
    products = [_Sums(*part, len(operands.x)) for part in parts]
    name = f"mla_down_t{tiling.down[0].tile_tokens}_n{tiling.down[0].block_n}"
    sums = launch_products(products, name=name, layer=layer, device=device)

    downs = [
        _Down(own, *epilogue_scales(product.inputs, product.projection))
        for own, product in zip(sums[:2], products[:2], strict=True)
    ]
    q_latents, results = _finish(operands, tiling, downs, finish_kv, device)
    if down.side is not None:
        bias = down.side.bias
        if bias is not None and layer is not None:
            bias = bias[layer.nearest()]
        side = functools.reduce(jnp.add, sums[2])
        results = results._replace(side=side if bias is None else side + bias)
    return inputs[1] if q_latents is None else q_latents, results


def _finish(
    operands: QkvOperands,
    tiling: QkvGpuTiling,
    downs: list[_Down],
    finish_kv: FinishKv,
    device: Device,
) -> tuple[Activations | None, QkvResults]:
    """Each token has a block for its kv row, and one for its q latent if there is a q rank."""
    tokens, dtype = len(operands.x), operands.x.dtype
    write = operands.write if tiling.fuses_write else None
    slots = None if write is None else row_writer.arrange(write.slots, sort=tiling.sorts_slots)

    def kernel(
        block: Block,
        refs: _FinishInputs,
        outputs: tuple[Activations | None, QkvResults],
        *caches: Ref,
    ) -> None:
        (index, task), (q_latents, results) = block.at, outputs
        token = row_writer.token_at(refs.slots, index)
        weight_layer = refs.layer if operands.stacked_weights else None
        q_norm, kv_norm, q_quantizer = one_layer(refs.weights, weight_layer)
        rope = jax.tree.map(lambda table: table.at[token], refs.rope)

        def read(down: _Down, span: Span) -> Array:
            splits = [load_vector(down.sums.at[i, token, span]) for i in range(len(down.sums))]
            vectors = one_layer(down.vectors, weight_layer)
            vectors = jax.tree.map(lambda ref: load_vector(ref.at[0, span]), vectors)
            token_scale = None if down.token_scale is None else down.token_scale[token]
            values = dequantize(functools.reduce(jnp.add, splits), vectors, token_scale)
            return values.astype(operands.down_dtype)

        def write_kv_row() -> None:
            fields = finish_kv(functools.partial(read, refs.downs[0]), kv_norm, rope)
            fields = tuple(map(rows.encode_row, fields, refs.kv_codecs))
            if write is not None and refs.slots is not None:
                _write_row(fields, write, caches, refs.slots, refs.layer, index)
                return
            for out, field in zip(jax.tree.leaves(results.kv), fields, strict=True):
                store(out.at[token], field)

        def keep_q_latent(q_latents: Activations) -> None:
            latent = rows.normalise(read(refs.downs[1], slice(None)), q_norm)
            codes = rows.quantize(latent, q_quantizer, dtype)
            rows.store_input(q_latents, token, codes)
            if results.q_latent is not None:
                wanted = (
                    codes if operands.returns_latent_codes else Activations(latent.astype(dtype))
                )
                rows.store_input(results.q_latent, token, wanted)

        pl.when(task == 0)(write_kv_row)
        if q_latents is not None:
            pl.when(task == 1)(lambda: keep_q_latent(q_latents))

    targets = () if write is None else write.arrays
    (q_latents, results), views = launch(
        kernel,
        name="mla_finish",
        interpret=device.interpret,
        grid=(tokens, len(downs)),
        inputs=_FinishInputs(
            weights=(operands.down.q_norm, operands.down.kv_norm, operands.q_up.quantizer),
            rope=operands.rope,
            kv_codecs=operands.kv_codecs,
            layer=operands.layer,
            downs=downs,
            slots=slots,
        ),
        outputs=_finish_shapes(operands, returns_kv=write is None),
        in_place=tuple(map(row_writer.view, targets)),
        starts_early=True,
    )
    if results.q_latent is not None and results.q_latent.scale is not None:
        values, scale = results.q_latent
        blocks = pl.cdiv(values.shape[1], SCALE_BLOCK)
        scale = scale[:, None] if scale.ndim == 1 else scale[:blocks].T
        results = results._replace(q_latent=Activations(values, scale))
    written = (view.reshape(cache.array.shape) for view, cache in zip(views, targets, strict=True))
    return q_latents, results._replace(cache=tuple(written) or None)


def _finish_shapes(
    operands: QkvOperands, *, returns_kv: bool
) -> tuple[Activations | None, QkvResults]:
    tokens, dtype, q_up = len(operands.x), operands.x.dtype, operands.q_up
    kv = q_latents = q_latent = None
    if returns_kv:
        fields = zip(operands.kv_widths, operands.kv_codecs, strict=True)
        kv = tuple(placeholder((tokens, width), codec.dtype) for width, codec in fields)
    if operands.down.q_down is not None:
        q_latents = rows.input_shapes(q_up.quantizer, (tokens, q_up.fan_in), dtype)
    if operands.return_q_latent:
        quantizer = q_up.quantizer if operands.returns_latent_codes else None
        values, scale = rows.input_shapes(quantizer, (tokens, q_up.fan_in), dtype)
        q_latent = Activations(
            placeholder((tokens, q_up.fan_in), values.dtype),
            None if scale is None else placeholder((*scale.shape[:-1], tokens), scale.dtype),
        )
    return q_latents, QkvResults((), kv, q_latent)


def _write_row(
    fields: tuple[Array, ...],
    write: CacheWrite,
    caches: tuple[Ref, ...],
    slots: Slots,
    layer: LayerIndex | None,
    index: Array,
) -> None:
    """Lays the row out in shared memory, padding included, and copies it from there."""
    writes, page, offset = row_writer.destination(write.arrays[0], slots, layer, index)
    fields_by_array = [fields] if len(caches) == 1 else [(field,) for field in fields]

    def run(*staged: Ref) -> None:
        for own_fields, row, cache in zip(fields_by_array, staged, caches, strict=True):
            if sum(map(len, own_fields)) < len(row):
                rows.zero(row)
            start = 0
            for field in own_fields:
                store(row.at[pl.ds(start, len(field))], field)
                start += round_up(len(field), write.align)
            row_writer.copy_row(row, cache, page, offset)

    buffers = [plgpu.SMEM((cache.width,), cache.array.dtype) for cache in write.arrays]
    pl.when(writes)(lambda: pl.run_scoped(run, *buffers))
