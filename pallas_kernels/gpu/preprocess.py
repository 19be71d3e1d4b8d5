"""The V2/V3 family's own stages: a latent and a rope key, and absorbed queries.

In the `heads` launch, a block projects a head's nope channels and absorbs them, or projects its
rope channels and rotates them. When heads are too few to fill the SMs, a cluster shares each: its
blocks project a slice of the nope channels, swap them, and absorb into a slice of the latent.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mma, rows
from pallas_kernels.gpu.front import run_front, weight_layer
from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.memory import (
    BY_COLUMN,
    Copy,
    fetch,
    load,
    load_vector,
    operand,
    spread,
    store,
    store_tile,
    stream,
    swizzle,
)
from pallas_kernels.gpu.projection import project_tile
from pallas_kernels.gpu.rope import rotate_tile
from pallas_kernels.gpu.tiling import SMS, check_floats, check_width, plan_heads, plan_product
from pallas_kernels.operands import Job, Results, Write
from pallas_kernels.tile_math import F32, absorbed_codes, rotate, round_up

_LATENT_STEP = 64


def preprocess(job: Job, write: Write | None, interpret: bool) -> Results:
    weights, dtype, tokens = job.weights, job.x.dtype, len(job.x)
    assert weights.absorb is not None and weights.q_rope_up is not None
    heads, nope, latent = weights.absorb.shape[-3:]
    rope = weights.kv_down.weight.shape[-2] - latent
    check_floats("absorption", dtype, weights.absorb.dtype)
    check_width("the nope width", nope, 16)
    check_width("the latent width", latent, _LATENT_STEP)
    latents, results = run_front(job, write, (latent, rope), _finish_kv, interpret)

    tiling, parts = plan_heads(tokens, heads, weights.q_up, dtype, [latent // _LATENT_STEP])
    rope_tiling = plan_product(weights.q_rope_up, dtype, tiling.rows, rope, 2 * SMS)
    share = latent // parts

    def kernel(block: Block, inputs: Any, outputs: Any) -> None:
        (task, tile), (latents, weights, tables, layer) = block.at, inputs
        (q_nope, q_rope), swapped = outputs
        weights, token = one_layer(weights, layer), tile * tiling.rows
        span, rope_head = pl.ds(token, tiling.rows), (task - heads) * parts + block.part

        def project_nope() -> Array:
            channel = task * nope + block.part * tiling.columns
            return project_tile(latents, weights.q_up, tiling, token, channel).astype(dtype)

        def absorb(fill: Callable[[Any], None]) -> None:
            def run(staged: Any) -> None:
                fill(staged)
                _absorb(staged, weights, task, out, block.part * share, share)

            out = q_nope.at[task, span] if job.head_major else q_nope.at[span, task]
            pl.run_scoped(run, operand((tiling.rows, nope), dtype))

        @pl.when(task < heads)
        def _() -> None:
            if parts == 1:
                values = project_nope()
                return absorb(lambda staged: store(staged, values))
            whole = swapped.at[task, span]
            block.swap(
                lambda: store_tile(whole, project_nope(), block.part * tiling.columns),
                lambda: absorb(lambda staged: fetch((whole, staged))),
            )

        def rotate_rope() -> None:
            values = project_tile(latents, weights.q_rope_up, rope_tiling, token, rope_head * rope)
            values = rotate_tile(values.astype(dtype), tables, job.rope_pairs, token)
            store_tile(q_rope.at[span, rope_head], values)

        is_once = True if block.turn is None else block.turn == 0
        pl.when((task >= heads) & (rope_head < heads) & is_once)(rotate_rope)

    q_shape = (heads, tokens, latent) if job.head_major else (tokens, heads, latent)
    q = (
        ShapeDtypeStruct(q_shape, dtype if weights.q_code_scale is None else jnp.int8),
        ShapeDtypeStruct((tokens, heads, rope), dtype),
    )
    swapped = ShapeDtypeStruct((heads, tokens if tokens < 8 else round_up(tokens, 8), nope), dtype)
    (q, _), _ = launch(
        kernel,
        name=f"mla_preprocess_heads_t{tiling.rows}_c{parts}",
        interpret=interpret,
        grid=(heads + pl.cdiv(heads, parts), pl.cdiv(tokens, tiling.rows)),
        cluster=parts,
        inputs=(latents, weights, job.rope, weight_layer(job)),
        outputs=(q, swapped if parts > 1 else None),
    )
    return results._replace(q=q)


def _finish_kv(kv: Any, job: Job) -> tuple[Array, Array]:
    norm = job.weights.kv_norm
    assert norm.gamma is not None
    latent = norm.gamma.shape[1]
    key = load_vector(kv.at[pl.ds(latent, kv.shape[0] - latent)]).astype(F32)
    key = rotate(key, jax.tree.map(load_vector, job.rope), job.rope_pairs, rows.roll)
    return rows.normalise(load_vector(kv.at[pl.ds(0, latent)]), norm), key


def _absorb(nope: Any, weights: Any, head: Array, out: Any, start: Array, width: int) -> None:
    """Into `width` channels of the latent, from `start`."""
    steps, latent = width // _LATENT_STEP, weights.absorb.shape[2]

    def run(ring: Any) -> None:
        def copies(step: Array, slot: Array) -> list[Copy]:
            columns = pl.ds(start + step * _LATENT_STEP, _LATENT_STEP)
            return [(weights.absorb.at[head, :, columns], ring.at[slot])]

        def consume(step: Array, slot: Array, _: None) -> None:
            first = start + step * _LATENT_STEP
            tile = mma.multiply((nope, ring.at[slot]))[0].astype(nope.dtype)
            if weights.q_code_scale is not None:
                scales = weights.q_code_scale.at[0, pl.ds(head * latent + first, _LATENT_STEP)]
                tile = absorbed_codes(tile, spread(load(scales, BY_COLUMN), tile.shape, 1))
            store_tile(out, tile, first)

        stream(steps, ring.shape[0], copies, consume)

    shape = min(steps, 3), nope.shape[1], _LATENT_STEP
    pl.run_scoped(run, operand(shape, nope.dtype, swizzle(nope.shape[1], nope.dtype)))
