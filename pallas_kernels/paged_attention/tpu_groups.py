"""A batch whose page table does not fit SMEM is attended to a group of sequences at a time.

XLA cuts the table and joins the results, so the kernel is the same as for a short one.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands


def in_groups(
    attend: Callable[[AttentionOperands], Attended], operands: AttentionOperands, size: int
) -> Attended:
    keys, mask = operands.keys, operands.mask
    sequences, (tokens, heads, _) = len(mask.kv_lens), operands.q_nope.shape

    def attend_group(index: Array, so_far: Attended) -> Attended:
        # The last group is as large as the others, so it may repeat a few sequences.
        first = jnp.minimum(index * size, sequences - size)
        page_table = lax.dynamic_slice_in_dim(keys.page_table, first, size)
        kv_lens = lax.dynamic_slice_in_dim(mask.kv_lens, first, size)
        cu_q_lens = lax.dynamic_slice_in_dim(mask.cu_q_lens, first, size + 1)
        group = dataclasses.replace(
            operands,
            keys=dataclasses.replace(keys, page_table=page_table),
            mask=dataclasses.replace(mask, kv_lens=kv_lens, cu_q_lens=cu_q_lens),
        )
        rows = jnp.arange(tokens, dtype=jnp.int32)
        is_own = (rows >= cu_q_lens[0]) & (rows < cu_q_lens[-1])

        def join(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_own, range(1, new.ndim)), new, old)

        return jax.tree.map(join, attend(group), so_far)

    lse = jnp.full((tokens, heads), -jnp.inf, jnp.float32) if operands.with_lse else None
    padding = Attended(jnp.zeros(operands.q_nope.shape, operands.q_nope.dtype), lse)
    padding = varying_over(varying_axes(operands), padding)
    return lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(sequences, size)), attend_group, padding)
