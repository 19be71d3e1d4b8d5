"""A dense attention layer from its three ops, which hand q on in 8 bits, as in an engine."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla

from model.decoder import PAGE_SIZE


def attend_to_a_prompt(
    q_dtype: str,
    q_scales: np.ndarray | None,
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    page_table: Array,
    kv_lens: Array,
    cu_q_lens: Array,
    indices: None,
    *,
    layer: Array,
) -> mla.LayerResult:
    """`attention_layer`, for one sequence from its start. `q_scales` has one for each layer.

    Without them, each head has its own.
    """
    positions, config = jnp.arange(len(x)), weights.config
    slots = page_table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    scale = None if q_scales is None else jnp.asarray(q_scales)[layer]
    tables = mla.rope_tables(config, positions)
    front = mla.mla_preprocess(
        x, weights, *tables, cache, slots, layer=layer, q_dtype=q_dtype, q_scale=scale
    )
    assert front.cache is not None
    attended = mla.paged_attention(
        front.q_nope,
        front.q_rope,
        front.cache,
        page_table,
        kv_lens,
        cu_q_lens,
        sm_scale=config.softmax_scale,
        q_scale=front.q_scale if scale is None else scale,
        layer=layer,
    )
    return mla.LayerResult(mla.project_out(attended.out, weights, layer), front.cache, indices)
