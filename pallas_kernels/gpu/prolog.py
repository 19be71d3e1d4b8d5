"""DeepSeek-V4's own stages: every head and the kv row are normed, then rotated.

A head is too wide for one block's registers, so a cluster shares it, and its blocks swap their
sums of squares.
"""

from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import rows
from pallas_kernels.gpu.front import run_front, weight_layer
from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.memory import (
    BY_ROW,
    fetch,
    load,
    load_vector,
    send,
    spread,
    store,
    store_tile,
    through_shared,
)
from pallas_kernels.gpu.projection import project_tile
from pallas_kernels.gpu.rope import rotate_tile
from pallas_kernels.gpu.tiling import check_width, plan_heads
from pallas_kernels.operands import Job, Results, Write
from pallas_kernels.tile_math import F32, rotate, round_up

_ROPE_WIDTH_WITHOUT_TABLES = 8


def prolog(job: Job, write: Write | None, interpret: bool) -> Results:
    weights, dtype, tokens = job.weights, job.x.dtype, len(job.x)
    width = weights.kv_down.weight.shape[-2]
    rope = _ROPE_WIDTH_WITHOUT_TABLES if job.rope is None else job.rope.cos.shape[1]
    check_width("the head width", width, rope)
    latents, results = run_front(job, write, (width,), _finish_kv, interpret)
    tiling, parts = plan_heads(tokens, job.heads, weights.q_up, dtype, [width // rope])
    tiles, plain = pl.cdiv(tokens, tiling.rows), tiling.columns - rope

    def kernel(block: Block, inputs: Any, outputs: Any) -> None:
        (head, tile), (latents, q_up, tables, layer), (q, swapped) = block.at, inputs, outputs
        token, first = tile * tiling.rows, block.part * tiling.columns
        out = q.at[pl.ds(token, tiling.rows), head]
        values = project_tile(latents, one_layer(q_up, layer), tiling, token, head * width + first)
        power = (values * values).sum(axis=1)

        def finish(power: Array) -> None:
            factor = lax.rsqrt(power / width + weights.kv_norm.eps)
            normed = (values * spread(factor, values.shape, 0)).astype(dtype)
            pl.when(block.part < parts - 1)(lambda: store_tile(out, normed, first))

            @pl.when(block.part == parts - 1)
            def _() -> None:
                if plain:
                    store_tile(out, normed[:, :plain], first)
                rotated = rotate_tile(normed[:, plain:], tables, job.rope_pairs, token)
                store_tile(out, rotated, first + plain)

        if parts == 1:
            return finish(power)
        powers = swapped.at[head, tile]
        block.swap(
            lambda: _share(power, powers.at[pl.ds(block.part * height, height)]),
            lambda: finish(_add_up(powers, parts, tiling.rows)),
        )

    height = min(tiling.rows, round_up(tokens, 8))  # A decode swaps only the rows that exist.
    swapped = ShapeDtypeStruct((job.heads, tiles, parts * height), F32)
    (q, _), _ = launch(
        kernel,
        name=f"mla_prolog_heads_t{tiling.rows}_c{parts}",
        interpret=interpret,
        grid=(job.heads, tiles),
        cluster=parts,
        inputs=(latents, weights.q_up, job.rope, weight_layer(job)),
        outputs=(
            ShapeDtypeStruct((tokens, job.heads, width), dtype),
            swapped if parts > 1 else None,
        ),
    )
    return results._replace(q=(q,))


def _share(power: Array, target: Any) -> None:
    def run(staged: Any) -> None:
        store(staged, power)
        send((staged.at[pl.ds(0, target.shape[0])], target))

    pl.run_scoped(run, plgpu.SMEM(power.shape, F32))


def _add_up(powers: Any, parts: int, rows: int) -> Array:
    """A part may be shorter than `rows`. What follows it then reaches only dropped rows."""
    (size,) = powers.shape

    def run(staged: Any) -> Array:
        fetch((powers, staged.at[pl.ds(0, size)]), in_bounds=True)
        starts = range(0, size, size // parts)
        first, *rest = (load(staged.at[pl.ds(start, rows)], BY_ROW) for start in starts)
        return sum(rest, first)

    return through_shared(run, plgpu.SMEM((size + rows,), F32))


def _finish_kv(kv: Any, job: Job) -> tuple[Array]:
    normed = rows.normalise(load_vector(kv), job.weights.kv_norm)
    if job.rope is None:
        return (normed,)
    tables = jax.tree.map(load_vector, job.rope)

    def run(row: Any) -> Array:
        store(row, normed)
        tail = row.at[pl.ds(len(normed) - len(tables.cos), len(tables.cos))]
        rounded = load_vector(tail).astype(job.x.dtype).astype(F32)
        store(tail, rotate(rounded, tables, job.rope_pairs, rows.roll))
        return load_vector(row)

    return (through_shared(run, plgpu.SMEM(normed.shape, F32)),)
