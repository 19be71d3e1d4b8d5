"""Reads the GPU's plan for attention on the host, as its blocks do."""

import jax
import numpy as np

from pallas_kernels.paged_attention.gpu_plan import Cut, make_plan


@jax.jit
def _look(plan, part, token):
    return plan.has_segment(part, token), plan.segment(part, token)


def segments_of_parts(mask, tokens, tiling):
    plan, parts = (
        jax.jit(make_plan, static_argnums=(1, 2))(
            mask, int(tokens), Cut(tiling.block_q, tiling.num_parts)
        ),
        [],
    )
    for part, token in enumerate(np.asarray(plan.first_tokens)):
        parts.append([])
        while (found := jax.device_get(_look(plan, part, token)))[0]:
            parts[-1].append(found[1])
            token += found[1].group.size
    return parts
