"""The two steps of the fused TPU kernel that are the V2/V3 family's own."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Activations
from pallas_kernels.common.tile_math import absorbed_codes, dot, rms_norm, rotate
from pallas_kernels.common.types import Ref
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, PreprocessUp
from pallas_kernels.qkv.operands import QkvResults
from pallas_kernels.qkv.tpu import launch_fused
from pallas_kernels.qkv.tpu_body import Family
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.tpu.vmem import load, project_block, roll, round_to


def mla_preprocess(operands: PreprocessOperands, tiling: TpuTiling, device: Device) -> QkvResults:
    assert operands.q_codes is None, "XLA quantises q after this kernel"
    family = Family("mla_preprocess", _finish_kv, _project_up)
    return launch_fused(family, operands, tiling, device)


def _finish_kv(kv: Array, refs: PreprocessOperands[Ref]) -> tuple[Array, ...]:
    """Normalises the latent, and rotates the rope key."""
    norm = load(refs.down.kv_norm)
    latent = rms_norm(kv[:, : refs.latent_width], norm)
    if not refs.rope_width:
        return (latent,)
    k_rope = rotate(kv[:, refs.latent_width :], load(refs.rope), refs.rope_pairs, roll)
    return latent, k_rope


def _project_up(
    q_latents: Activations, matrices: list[Ref], refs: PreprocessOperands[Ref]
) -> tuple[list[Array], ...]:
    """For one group of heads: absorbs each one's nope channels, and rotates its rope channels."""
    up, nope_up, heads, dtype = refs.up, matrices[0], refs.num_heads, refs.dtype
    nope = jnp.split(project_block(q_latents, up.q_nope_up, nope_up).astype(dtype), heads, axis=1)
    if isinstance(up, PreprocessUp):
        absorb = matrices[-1]
        nope = [dot(q, absorb[head], contract=0).astype(dtype) for head, q in enumerate(nope)]
        if up.q_code_scale is not None:
            scales = jnp.split(up.q_code_scale[...], heads, axis=1)
            nope = list(map(absorbed_codes, nope, scales))
    if up.q_rope_up is None:
        return (nope,)
    rope = round_to(project_block(q_latents, up.q_rope_up, matrices[1]), dtype)
    rotated = rotate(rope, load(refs.rope), refs.rope_pairs, roll).astype(dtype)
    return nope, jnp.split(rotated, heads, axis=1)
