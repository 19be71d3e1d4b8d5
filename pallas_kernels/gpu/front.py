"""The three launches that preprocess and prolog share, ahead of their own `heads` kernel.

1. `prepare`: normalise and quantise x. A block has one token, since both need a whole row.
2. Both down projections, in tiles narrow enough to spread over the SMs.
3. `finish`: normalise and quantise the q latent; normalise, rotate and write the kv row.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import cache_write, rows
from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.matmul import project_all
from pallas_kernels.gpu.memory import load_vector, store
from pallas_kernels.gpu.tiling import check_floats, check_projection, check_row, check_width
from pallas_kernels.operands import Activations, Job, Projection, Results, Write
from pallas_kernels.tile_math import F32, round_up

# From a token's ref of the kv down projection, and a `Job` of refs for that token, to its parts.
FinishKv = Callable[[Any, Job], tuple[Array, ...]]


def run_front(
    job: Job, write: Write | None, widths: tuple[int, ...], finish_kv: FinishKv, interpret: bool
) -> tuple[Activations, Results]:
    """The up projection's input, and all results but q. `widths` are those of a kv row's parts."""
    _check(job, widths)
    weights, layer, is_prolog = job.weights, weight_layer(job), job.weights.absorb is None
    first = weights.q_up if weights.q_down is None else weights.q_down
    quantizers = [weights.kv_down.quantizer, *[first.quantizer] * (not weights.shares_input)]
    inputs = rows.prepare(job.x, weights.input_norm, quantizers, layer, interpret)
    projections = [p for p in (weights.kv_down, weights.q_down) if p is not None]
    dtype = F32 if is_prolog else job.x.dtype
    down_inputs = [inputs[0], inputs[-1]][: len(projections)]
    downs = project_all("mla_down", job.x, down_inputs, projections, layer, dtype, interpret)
    latents, results = _finish(job, write, downs, widths, finish_kv, interpret)
    return inputs[-1] if latents is None else latents, results


def weight_layer(job: Job) -> Array | None:
    return job.layer.reshape(1) if job.stacked and job.layer is not None else None


def _finish(
    job: Job,
    write: Write | None,
    downs: list[Array],
    widths: tuple[int, ...],
    finish_kv: FinishKv,
    interpret: bool,
) -> tuple[Activations | None, Results]:
    tokens, dtype, q_up = len(job.x), job.x.dtype, job.weights.q_up
    returns_codes = job.weights.absorb is None

    def kernel(block: Block, inputs: Any, outputs: Any, *caches: Any) -> None:
        (token, task), (refs, down, slots), (latents, results) = block.at, inputs, outputs
        refs = dataclasses.replace(
            refs,
            x=job.x,
            weights=one_layer(refs.weights, refs.layer if job.stacked else None),
            rope=jax.tree.map(lambda table: table.at[token], refs.rope),
        )

        @pl.when(task == 0)
        def _() -> None:
            parts = list(map(rows.encode_row, finish_kv(down[0].at[token], refs), refs.kv_formats))
            if write is None:
                for out, part in zip(results.kv, parts, strict=True):
                    store(out.at[token], part)
            else:
                _write_row(parts, write, caches, slots, refs.layer, token)

        def keep_q_latent() -> None:
            latent = rows.normalise(load_vector(down[1].at[token]), refs.weights.q_norm)
            codes = rows.quantize(latent, refs.weights.q_up.quantizer, dtype)
            rows.store_input(latents, token, codes)
            if results.q_latent is not None:
                wanted = codes if returns_codes else Activations(latent.astype(dtype))
                rows.store_input(results.q_latent, token, wanted)

        if latents is not None:
            pl.when(task == 1)(keep_q_latent)

    kv = latents = q_latent = None
    if write is None:
        formats = zip(widths, job.kv_formats, strict=True)
        kv = tuple(ShapeDtypeStruct((tokens, width), part.dtype) for width, part in formats)
    if job.weights.q_down is not None:
        latents = rows.input_shapes(q_up.quantizer, downs[1].shape, dtype)
    if job.return_q_latent:
        padded = rows.input_shapes(q_up.quantizer if returns_codes else None, downs[1].shape, dtype)
        q_latent = jax.tree.map(lambda a: a.update(shape=(tokens, *a.shape[1:])), padded)
    planes = () if write is None else write.planes
    layer = None if job.layer is None else job.layer.reshape(1)
    # Nothing of a head comes in, so that the results stay the same on devices that split heads.
    no_heads = Projection(None, quantizer=q_up.quantizer)  # type: ignore[arg-type]
    weights = dataclasses.replace(
        job.weights, q_up=no_heads, q_rope_up=None, absorb=None, q_code_scale=None
    )
    shared = dataclasses.replace(job, x=None, weights=weights, layer=layer)  # type: ignore[arg-type]
    (latents, results), caches = launch(
        kernel,
        name="mla_finish",
        interpret=interpret,
        grid=(tokens, len(downs)),
        inputs=(shared, downs, None if write is None else write.slots),
        outputs=(latents, Results((), kv, q_latent)),  # type: ignore[arg-type]
        in_place=tuple(map(cache_write.view, planes)),
    )
    if q_latent is not None and q_latent.scale is not None:
        values, scale = results.q_latent
        results = results._replace(q_latent=Activations(values, scale[:, None]))
    arrays = tuple(a.reshape(plane.array.shape) for a, plane in zip(caches, planes, strict=True))
    return latents, results._replace(cache=arrays or None)


def _write_row(
    parts: list[Array], write: Write, caches: Any, slots: Any, layer: Any, token: Array
) -> None:
    """Lays the row out in shared memory, padding included, and copies it from there."""
    writes, page, offset = cache_write.destination(write.planes[0], slots, layer, token)
    groups = [parts] if len(caches) == 1 else [[part] for part in parts]

    def run(*staged: Any) -> None:
        for group, row, cache in zip(groups, staged, caches, strict=True):
            if sum(map(len, group)) < len(row):
                rows.zero(row)
            for i, part in enumerate(group):
                store(row.at[pl.ds(i * round_up(len(group[0]), write.align), len(part))], part)
            cache_write.copy_row(row, cache, page, offset)

    shapes = [plgpu.SMEM((plane.width,), plane.array.dtype) for plane in write.planes]
    pl.when(writes)(lambda: pl.run_scoped(run, *shapes))


def _check(job: Job, widths: tuple[int, ...]) -> None:
    weights, dtype = job.weights, job.x.dtype
    check_floats("x", dtype)
    named = {"q's down projection": weights.q_down, "kv's down projection": weights.kv_down}
    for name, projection in (named | {"q's up projection": weights.q_up}).items():
        if projection is not None:
            check_projection(name, projection, dtype)
    for width in widths:
        check_row("a part of the kv row", width)
    if job.rope is not None:
        check_width("the rope width", job.rope.cos.shape[1], 16)
