"""The two steps of the fused TPU kernel that are DeepSeek-V4's own."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Activations, Norm
from pallas_kernels.common.tile_math import rms_norm, rotate, rotate_tail
from pallas_kernels.common.types import Ref
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.operands import QkvResults
from pallas_kernels.qkv.tpu import launch_fused
from pallas_kernels.qkv.tpu_body import Family
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.tpu.limits import LANES
from pallas_kernels.tpu.vmem import load, project_block, roll, round_to


def mla_prolog(operands: PrologOperands, tiling: TpuTiling, device: Device) -> QkvResults:
    return launch_fused(Family("mla_prolog", _finish_kv, _project_up), operands, tiling, device)


def _finish_kv(kv: Array, refs: PrologOperands[Ref]) -> tuple[Array]:
    return (_norm_and_rotate(kv, load(refs.down.kv_norm), refs),)


def _project_up(
    q_latents: Activations, matrices: list[Ref], refs: PrologOperands[Ref]
) -> tuple[list[Array]]:
    heads = jnp.split(project_block(q_latents, refs.q_up, matrices[0]), refs.num_heads, axis=1)
    return ([_norm_and_rotate(head, refs.head_norm, refs).astype(refs.dtype) for head in heads],)


def _norm_and_rotate(values: Array, norm: Norm | None, refs: PrologOperands[Ref]) -> Array:
    values, rope, dtype = rms_norm(values, norm), load(refs.rope), refs.dtype
    if rope is None or values.shape[1] % LANES or LANES % refs.rope_width:
        return rotate_tail(values, rope, refs.rope_pairs, dtype, round_to, roll)
    # Rotating all of the last lane tile costs far less than cutting the rope channels out of it.
    start = values.shape[1] - LANES
    last = values[:, start:]
    is_rope = lax.broadcasted_iota(jnp.int32, (1, LANES), 1) >= LANES - refs.rope_width
    last = jnp.where(is_rope, rotate(round_to(last, dtype), rope, refs.rope_pairs, roll), last)
    return jnp.concatenate([values[:, :start], last], axis=1) if start else last
