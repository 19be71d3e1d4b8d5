"""The three GPU launches that preprocess and prolog share, ahead of their own `heads` launch.

1. `prepare` normalises and quantises x, unless it comes as codes. A block has one token, since both
   need a whole row.
2. `down` runs the down projections, and leaves their 32-bit sums. In a decode their inputs are
   split too, so that wide tiles spread over the SMs.
3. `finish` adds those sums up and dequantises them. It normalises and quantises the q latent, and
   normalises, rotates, encodes and writes the kv row.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, one_layer
from pallas_kernels.common.operands import (
    Activations,
    BlockQuantizer,
    MxQuantizer,
    Norm,
    Quantizer,
    Rope,
)
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.tile_math import F32, dequantize, input_dtype
from pallas_kernels.common.types import Leaf, Ref, Span, placeholder
from pallas_kernels.gpu import blocks, row_encoder, row_writer, rows
from pallas_kernels.gpu.gemm import Vectors
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.gemm_tiling import widens_input
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import iota, load_vector, spans, store
from pallas_kernels.gpu.row_writer import Slots
from pallas_kernels.qkv.gpu_tiling import Operands, QkvGpuTiling
from pallas_kernels.qkv.operands import QkvOperands, QkvResults, Side
from pallas_kernels.quant_matmul.gpu import Sums, prepare

_WIDEST_STRIP = 1024  # of a side, for one block of `finish`

# It gives some channels of one token's down projection.
ReadDown = Callable[[Span], Array]
# It takes one token's kv down projection, and refs to the kv norm and that token's RoPE tables. It
# gives the fields of its row.
FinishKv = Callable[[ReadDown, Norm[Ref] | None, Rope[Ref] | None], tuple[Array, ...]]


class _Down(NamedTuple, Generic[Leaf]):
    """A down projection's sums, and what dequantises them."""

    sums: Leaf
    scales: Vectors[Leaf]


class _Finished(NamedTuple, Generic[Leaf]):
    q_latents: Activations[Leaf] | None  # the up projection's input
    results: QkvResults[Leaf]
    sides: dict[int, Leaf]  # by their place among the down projections


def launch_shared(
    operands: Operands, tiling: QkvGpuTiling[Operands], finish_kv: FinishKv, device: Device
) -> tuple[Activations, QkvResults]:
    """Returns the up projection's input, and all results but q."""
    down, layer = operands.down, operands.weight_layer
    quantizers = [down.kv_down.quantizer]
    if not operands.shares_input:
        quantizers.append((down.q_down or operands.q_up).quantizer)
    gate_takes_x = operands.return_gate_input and not down.keeps_raw_q
    if (down.sides or gate_takes_x) and None not in quantizers:
        quantizers.append(None)
    if operands.x_scale is None:
        prepared = prepare(operands.x, down.input_norm, quantizers, layer, device)
    else:
        codes = Activations(operands.x, operands.x_scale)
        prepared = [rows.given_input(codes, quantizers[0], device)]
    inputs = [prepared[0], prepared[0 if operands.shares_input else 1]]
    inputs += [prepared[quantizers.index(None)] for _ in down.sides]

    parts = zip(inputs, down.projections, tiling.down, strict=False)
    products = [Sums(*part, len(operands.x), device) for part in parts]
    name = f"mla_down_t{tiling.down[0].tile_tokens}_n{tiling.down[0].block_n}"
    sums = [out.result for out in launch_products(products, name=name, layer=layer, device=device)]

    downs = [_Down(own, product.scales) for own, product in zip(sums, products, strict=True)]
    q_latents, results = _finish(operands, tiling, downs, finish_kv, device)
    if gate_takes_x:
        results = results._replace(gate_input=prepared[quantizers.index(None)].values)
    return inputs[1] if q_latents is None else q_latents, results


def _finish(
    operands: Operands,
    tiling: QkvGpuTiling[Operands],
    downs: list[_Down],
    finish_kv: FinishKv,
    device: Device,
) -> tuple[Activations | None, QkvResults]:
    """Each token has a block for its kv row, and others for any q latent and the sides' strips.

    Nothing of a head goes in, so the results are the same on devices that split the heads.
    """
    tokens, dtype = len(operands.x), operands.dtype
    write = operands.write if tiling.fuses_write else None
    slots = None if write is None else row_writer.arrange(write.slots, sort=tiling.sorts_slots)
    clip = None if write is None else write.clip
    # A side that is one share, and needs no scaling, is done.
    sides = dict(enumerate(operands.down.sides, start=2))
    done = {i: downs[i].sums[0] for i, side in sides.items() if _is_done(downs[i], side)}
    strips = [
        (i, pl.ds(start, size))
        for i in sorted(sides.keys() - done.keys())
        for start, size in spans(downs[i].sums.shape[2], _WIDEST_STRIP)
    ]

    def kernel(
        block: Block,
        q_norm: Norm[Ref] | None,
        kv_norm: Norm[Ref] | None,
        q_quantizer: Quantizer[Ref] | None,
        rope: Rope[Ref] | None,
        kv_codecs: tuple[Codec[Ref], ...],
        layer: LayerIndex[Ref] | None,
        downs: list[_Down[Ref]],
        slots: Slots[Ref] | None,
        clip: Ref | None,
        out: _Finished[Ref],
        *caches: Ref,
    ) -> None:
        (index, task), results = block.at, out.results
        token = row_writer.token_at(slots, index)
        weight_layer = layer if operands.stacked_weights else None
        q_norm, kv_norm, q_quantizer = one_layer((q_norm, kv_norm, q_quantizer), weight_layer)
        rope = jax.tree.map(lambda table: table.at[token], rope)

        def read(down: _Down[Ref], span: Span, dtype: np.dtype = operands.down_dtype) -> Array:
            splits = [load_vector(down.sums.at[i, token, span]) for i in range(len(down.sums))]
            refs = one_layer(down.scales.by_channel, weight_layer)
            vectors = jax.tree.map(lambda ref: load_vector(ref.at[0, span]), refs)
            token_scale = None if down.scales.by_token is None else down.scales.by_token[token]
            values = dequantize(functools.reduce(jnp.add, splits), vectors, token_scale)
            return values.astype(dtype)

        def write_kv_row() -> None:
            fields = finish_kv(functools.partial(read, downs[0]), kv_norm, rope)
            fields = tuple(map(rows.encode_row, fields, kv_codecs))
            if write is not None and slots is not None:
                row_encoder.write_row(fields, write, caches, slots, clip, layer, block)
                return
            for ref, field in zip(jax.tree.leaves(results.kv), fields, strict=True):
                store(ref.at[token], field)

        def keep_q_latent(q_latents: Activations[Ref]) -> None:
            raw = read(downs[1], slice(None))
            latent = whole = rows.normalise(raw, q_norm)
            if operands.down.keeps_raw_q:
                whole = rows.join(latent, raw.astype(F32))
            for_heads = rows.to_input(whole, q_quantizer, dtype, device)
            rows.store_input(q_latents, token, for_heads)
            if results.gate_input is not None:
                store(results.gate_input.at[token], whole.astype(dtype))
            if results.q_latent is None:
                return
            if not operands.returns_latent_codes:
                returned = Activations(latent.astype(dtype))
            elif widens_input(q_quantizer, device.is_blackwell):
                returned = rows.quantize(latent, q_quantizer, dtype)
            else:
                returned = for_heads
            _store_latent(results.q_latent, token, returned, block.interpret)

        def keep_side(i: int, span: Span) -> None:
            target = out.sides[i]
            store(target.at[token, span], read(downs[i], span, target.dtype))

        pl.when(task == 0)(write_kv_row)
        if out.q_latents is not None:
            run_if(task == 1, keep_q_latent, out.q_latents)
        for number, strip in enumerate(strips, start=2):
            run_if(task == number, keep_side, *strip)

    targets = () if write is None else write.arrays
    weights = operands.down.q_norm, operands.down.kv_norm, operands.q_up.quantizer
    side_shapes = {i: placeholder(downs[i].sums.shape[1:], sides[i].dtype) for i, _ in strips}
    (finished,), views = launch(
        kernel,
        name="mla_finish",
        interpret=device.interpret,
        grid=(tokens, len(downs) - len(sides) + len(strips)),
        inputs=(*weights, operands.rope, operands.kv_codecs, operands.layer, downs, slots, clip),
        outputs=[_finish_shapes(operands, side_shapes, device, returns_kv=write is None)],
        in_place=tuple(map(row_writer.view, targets)),
        starts_early=True,
    )
    results = finished.results._replace(sides=tuple((done | finished.sides)[i] for i in sides))
    if write is not None:
        results = results._replace(cache=row_writer.restore(views, write))
    return finished.q_latents, results


def _is_done(down: _Down, side: Side) -> bool:
    return len(down.sums) == 1 and side.dtype == F32 and not jax.tree.leaves(down.scales)


def _finish_shapes(
    operands: QkvOperands, sides: dict[int, Array], device: Device, *, returns_kv: bool
) -> _Finished:
    tokens, q_up = len(operands.x), operands.q_up
    q_latents = q_latent = None
    if operands.down.q_down is not None:
        q_latents = rows.input_shapes(q_up.quantizer, (tokens, q_up.fan_in), operands.dtype, device)
    if operands.return_q_latent:
        q_latent = _latent_shapes(operands)
    results = QkvResults((), operands.kv_shapes() if returns_kv else None, q_latent)
    if operands.return_gate_input and operands.down.keeps_raw_q:
        floats = rows.input_shapes(None, (tokens, q_up.fan_in), operands.dtype, device)
        results = results._replace(gate_input=floats.values)
    return _Finished(q_latents, results, sides)


def _latent_shapes(operands: QkvOperands) -> Activations:
    """Of the q latent as a result."""
    assert operands.down.q_down is not None
    tokens, width = len(operands.x), operands.down.q_down.fan_out
    quantizer = operands.q_up.quantizer if operands.returns_latent_codes else None
    values = placeholder((tokens, width), input_dtype(quantizer, operands.dtype))
    if quantizer is None or quantizer.affine is not None:
        return Activations(values)
    count = width // quantizer.block if isinstance(quantizer, BlockQuantizer) else 1
    dtype = jnp.uint8 if isinstance(quantizer, MxQuantizer) else F32
    return Activations(values, placeholder((tokens, count), dtype))


def _store_latent(
    out: Activations[Ref], token: Array, latent: Activations, interpret: bool
) -> None:
    store(out.values.at[token], latent.values)
    if out.scale is None or latent.scale is None:
        return
    if latent.scale.ndim == 0:
        out.scale[token, 0] = latent.scale
        return
    count = out.scale.shape[1]
    by_block = Indexed(blocks.layout(len(latent.values) // count).reduce(1), interpret)
    block = iota(latent.scale.shape, 0, by_block.layout)
    by_block.put(out.scale.at[token], block, latent.scale, block < count)
