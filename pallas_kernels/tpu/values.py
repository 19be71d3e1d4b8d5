"""The V projection: each head's attended latent through its own matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels.tile_math import dot
from pallas_kernels.tpu import blocks
from pallas_kernels.tpu.launch import Blocked, Chip, launch
from pallas_kernels.tpu.pieces import store
from pallas_kernels.tpu.tiling import plan_values


def project_values(latents: Array, value_up: Array, layer: Array | None, chip: Chip) -> Array:
    """`[tokens, heads, latent]` to `[tokens, heads * v]`. `value_up` is `[heads, v, latent]`."""
    tile, group = plan_values(latents, value_up)
    (tokens, heads, latent), width = latents.shape, value_up.shape[-2]
    return launch(
        _kernel,
        name=f"mla_values_t{tile}_h{group}",
        chip=chip,
        grid=(pl.cdiv(heads, group), pl.cdiv(tokens, tile)),
        parallel_axes=2,
        layer=layer,
        inputs=(
            Blocked(latents, pl.BlockSpec((tile, group, latent), lambda h, t, _: (t, h, 0))),
            blocks.along(value_up, 0, group, lambda h, t, _: h, rank=3),
        ),
        outputs=Blocked(
            ShapeDtypeStruct((tokens, heads * width), latents.dtype),
            pl.BlockSpec((tile, group * width), lambda h, t, _: (t, h)),
        ),
    )


def _kernel(_: Any, inputs: Any, out: Any, __: Any) -> None:
    latents, value_up = inputs
    by_head = latents[...].swapaxes(0, 1)
    values = [dot(by_head[head], value_up[head]) for head in range(len(value_up))]
    store(out, jnp.concatenate(values, axis=1).astype(out.dtype))
