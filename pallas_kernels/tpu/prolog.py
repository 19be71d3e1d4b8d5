"""DeepSeek-V4's stages of the fused kernel: every head and the kv row are normed, then rotated."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from pallas_kernels.operands import Activations, Job, Norm, Results, Write
from pallas_kernels.tile_math import rms_norm, rotate, rotate_tail
from pallas_kernels.tpu.fused import Stages
from pallas_kernels.tpu.fused_launch import run_fused
from pallas_kernels.tpu.launch import LANES, Chip
from pallas_kernels.tpu.pieces import load, project_block, roll, round_to


def prolog(job: Job, write: Write | None, chip: Chip) -> Results:
    width = job.weights.kv_down.weight.shape[-2]
    stages = Stages(
        name="mla_prolog",
        q_shapes=(ShapeDtypeStruct((width,), job.x.dtype),),
        kv_widths=(width,),
        rounds_down_projections=False,
        returns_latent_codes=True,
        finish_kv=lambda kv, job: (_norm_and_rotate(kv, load(job.weights.kv_norm), job),),
        project_up=_project_up,
    )
    return run_fused(stages, job, write, chip)


def _project_up(latents: Activations, job: Job, up: Any) -> tuple[list[Array]]:
    heads = jnp.split(project_block(latents, job.weights.q_up, up), job.heads, axis=1)
    norm = Norm(job.weights.kv_norm.eps)
    return ([_norm_and_rotate(head, norm, job).astype(job.x.dtype) for head in heads],)


def _norm_and_rotate(values: Array, norm: Norm, job: Job) -> Array:
    values, rope, dtype = rms_norm(values, norm), load(job.rope), job.x.dtype
    if rope is None or values.shape[1] % LANES or LANES % rope.cos.shape[1]:
        return rotate_tail(values, rope, job.rope_pairs, dtype, round_to, roll)
    # Rotating all of the last lane tile costs far less than cutting the rope channels out of it.
    start = values.shape[1] - LANES
    last = values[:, start:]
    is_rope = lax.broadcasted_iota(jnp.int32, (1, LANES), 1) >= LANES - rope.cos.shape[1]
    last = jnp.where(is_rope, rotate(round_to(last, dtype), rope, job.rope_pairs, roll), last)
    return jnp.concatenate([values[:, :start], last], axis=1) if start else last
