"""A dense attention layer from its three ops, which hand q on in 8 bits, as in an engine."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla


def attend_in_codes(
    q_dtype: str,
    q_scales: np.ndarray | None,
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    *,
    batch: mla.PreparedBatch,
    layer: Array,
) -> mla.LayerResult:
    """As `attention_layer`. `q_scales` has one for each layer, or else each head has its own."""
    scale = None if q_scales is None else jnp.asarray(q_scales)[layer]
    given = batch.cos, batch.sin, cache, batch.slots
    front = mla.mla_preprocess(x, weights, *given, layer=layer, q_dtype=q_dtype, q_scale=scale)
    assert front.cache is not None
    attended = mla.paged_attention(
        front.q_nope,
        front.q_rope,
        front.cache,
        batch=batch,
        sm_scale=weights.config.softmax_scale,
        q_scale=front.q_scale if scale is None else scale,
        layer=layer,
    )
    return mla.LayerResult(mla.project_out(attended.out, weights, layer), front.cache)
