"""The V2/V3 family's stages of the fused kernel: a latent and rope key, and absorbed queries."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from pallas_kernels.operands import Activations, Job, Results, Write
from pallas_kernels.tile_math import absorbed_codes, dot, rms_norm, rotate
from pallas_kernels.tpu.fused import Stages
from pallas_kernels.tpu.fused_launch import run_fused
from pallas_kernels.tpu.launch import Chip
from pallas_kernels.tpu.pieces import load, project_block, roll, round_to


def preprocess(job: Job, write: Write | None, chip: Chip) -> Results:
    weights, dtype = job.weights, job.x.dtype
    assert weights.absorb is not None
    latent = weights.absorb.shape[-1]
    rope = weights.kv_down.weight.shape[-2] - latent
    stages = Stages(
        name="mla_preprocess",
        q_shapes=(
            ShapeDtypeStruct((latent,), dtype if weights.q_code_scale is None else jnp.int8),
            ShapeDtypeStruct((rope,), dtype),
        ),
        kv_widths=(latent, rope),
        rounds_down_projections=True,
        returns_latent_codes=False,
        finish_kv=_finish_kv,
        project_up=_project_up,
    )
    return run_fused(stages, job, write, chip)


def _finish_kv(kv: Array, job: Job) -> tuple[Array, Array]:
    norm = load(job.weights.kv_norm)
    assert norm.gamma is not None
    latent = norm.gamma.shape[1]
    return rms_norm(kv[:, :latent], norm), rotate(
        kv[:, latent:], load(job.rope), job.rope_pairs, roll
    )


def _project_up(
    latents: Activations, job: Job, nope_up: Any, rope_up: Any, absorb: Any
) -> tuple[list[Array], list[Array]]:
    weights, dtype = job.weights, job.x.dtype
    assert weights.absorb is not None and weights.q_rope_up is not None
    nope = jnp.split(project_block(latents, weights.q_up, nope_up).astype(dtype), job.heads, axis=1)
    absorbed = [dot(q, absorb[h], contract=0).astype(dtype) for h, q in enumerate(nope)]
    if weights.q_code_scale is not None:
        scales = jnp.split(weights.q_code_scale[...], job.heads, axis=1)
        absorbed = list(map(absorbed_codes, absorbed, scales))
    rope = round_to(project_block(latents, weights.q_rope_up, rope_up), dtype)
    rotated = rotate(rope, load(job.rope), job.rope_pairs, roll).astype(dtype)
    return absorbed, jnp.split(rotated, job.heads, axis=1)
