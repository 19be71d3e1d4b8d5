"""`plain_attention`: a layer of the V2/V3 family as it is trained, with nothing hidden."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from mla_jax.cache.sparsity import check_dense, dense_refused
from mla_jax.layers.plain_attention import selection
from mla_jax.layers.plain_attention.products import einsum, linear
from mla_jax.models.config import gate_width, selection_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope import LONG_FACTOR_CURE, q_factors
from mla_jax.models.weights import Weights, check_has_output
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.qkv.arguments import check_x
from mla_jax.ops.qkv.xla import for_heads, tables_at
from mla_jax.quant.projections import with_float_inputs
from mla_jax.runtime import checks
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.stacking import host_layer, layer_index, nan_unless_it_exists, one_layer
from mla_jax.runtime.types import F32, Index, Indices, Tensor
from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import rms_norm, rotate

MOST_PROBABILITIES = 2**30


@record
class PlainResult:
    """What `plain_attention` returns. Rope channels come last, in `config.rope_order`.

    Attributes:
      out: `[T, hidden]`, in x's dtype, like the next four.
      q: `[T, heads, nope + rope]`.
      k: likewise. All heads have the same rope channels.
      v: `[T, heads, v]`.
      latent: `[T, latent]`: what a cache would hold beside the rope key.
      probabilities: float32 `[heads, T, T]`, by query and then by key. A sink takes the rest of 1.
      indices: in a sparse model, as in `LayerResult`. Otherwise None.
      index_scores: float32 `[T, T]`, by which this layer's indexer selected. Otherwise None.
        With `index_kpool`, it has a column for each whole pool.
    """

    out: Annotated[Array, "tokens hidden"]
    q: Annotated[Array, "tokens heads width"]
    k: Annotated[Array, "tokens heads width"]
    v: Annotated[Array, "tokens heads v"]
    latent: Annotated[Array, "tokens latent"]
    probabilities: Annotated[Array, "heads tokens tokens"]
    indices: Annotated[Array, "tokens k"] | None = None
    index_scores: Annotated[Array, "tokens keys"] | None = None


@usual_settings()
def plain_attention(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    indices: Annotated[Indices, "tokens k"] | None = None,
    *,
    dense: bool = False,
    layer: Index | None = None,
) -> PlainResult:
    """What `attention_layer` computes for one causal sequence, in plain JAX and with no cache.

    It is for looking inside a layer: `vmap` works, and so does `grad`, in x and in float weights.
    A gradient passes straight through the rounding of 8-bit activations, and not through a
    selection of keys.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32: the tokens at positions 0 to T - 1.
      weights: of the V2/V3 family, dense or sparse, with the output projection.
      indices: as for `attention_layer`, like `dense` and `layer`.

    Returns:
      A `PlainResult`: `out`, `probabilities`, `q`, `k`, `v` and `latent`, and in a sparse model
      `indices` and `index_scores`.

    Raises:
      ValueError: a shape or `layer` is wrong; the weights are V4's, or have no output projection;
        the call needs `indices`, or gets them with `dense`; or T passes `config.position_limit`,
        or gives over 2**30 probabilities.
      TypeError: an argument has the wrong type or dtype, or 8-bit weights are differentiated.
    """
    check_has_output(weights)
    if not isinstance(weights, MlaWeights):
        raise ValueError(f"weights are {weights.family_name}'s, expected {MlaWeights.family_name}")
    check_x(x, config := weights.config)
    _check_length(tokens := x.shape[0], weights)
    indices, dense = host_selection(indices, tokens), bool(dense)
    check_dense(dense, indices)
    cannot_select = indices is None and not dense and weights.indexer is None
    if cannot_select and config.index_topk is not None and tokens > config.index_topk:
        cure = "weights have no indexer, so pass the indices of the nearest full layer before it"
        raise dense_refused(config.index_topk, cure)
    return _run(x, weights, indices, host_layer(layer, weights.num_layers), dense)


def _check_length(tokens: int, weights: Weights) -> None:
    config = weights.config
    if (limit := config.position_limit) is not None and tokens > limit:
        raise ValueError(f"x has {tokens} tokens, expected at most {limit}, {LONG_FACTOR_CURE}")
    heads = max(weights.num_heads, config.index_n_heads or 0)
    if heads * tokens**2 > MOST_PROBABILITIES:
        raise ValueError(
            f"x has {tokens} tokens, expected at most {int((MOST_PROBABILITIES / heads) ** 0.5)}: "
            f"each of {heads} heads holds a score for each pair. attention_layer has no such limit"
        )


@functools.partial(jax.jit, static_argnums=4)
def _run(
    x: Array, weights: MlaWeights, indices: Array | None, layer: Array | None, dense: bool
) -> PlainResult:
    def run(
        x: Array, weights: MlaWeights, indices: Array | None, layer: Array | None
    ) -> PlainResult:
        index = layer_index(layer, weights.num_layers)
        return _layer(nan_unless_it_exists(index, x), one_layer(weights, index), indices, dense)

    return partitioned_by_xla(run, P(), x, weights, indices, layer)


def _layer(x: Array, weights: MlaWeights, indices: Array | None, dense: bool) -> PlainResult:
    config, down, up, dtype, tokens = (
        weights.config,
        weights.scaled_down,
        weights.up,
        x.dtype,
        len(x),
    )
    (heads, nope, rank), pairs = up.absorb.shape, config.rope_order == "pairs"
    rope = tables_at(config, jnp.arange(tokens), pairs)

    normed = q_latent = q_input = rms_norm(x, down.input_norm)
    if down.q_down is not None:
        raw = linear(normed, down.q_down, dtype).astype(F32)
        q_latent = q_input = rms_norm(raw, down.q_norm)
        if config.fused_q_gate:
            q_input = jnp.concatenate([q_latent, raw], axis=1)
    q = linear(q_input, up.q_nope_up, dtype).reshape(tokens, heads, nope)
    if up.q_rope_up is not None:
        q_rope = linear(q_input, up.q_rope_up, dtype)
        q_rope = q_rope.reshape(tokens, heads, config.qk_rope_head_dim)
        q = jnp.concatenate([q, rotate(q_rope, for_heads(rope), pairs).astype(dtype)], axis=2)
    if (factors := q_factors(config, jnp.arange(tokens))) is not None:
        q = (q.astype(F32) * factors[:, None, None]).astype(dtype)

    row = linear(normed, down.kv_down, dtype)
    latent = rms_norm(row[:, :rank], down.kv_norm).astype(dtype)
    k_rope = jnp.repeat(rotate(row[:, rank:], rope, pairs)[:, None], heads, axis=1)
    k = jnp.concatenate([einsum("sl,hnl->shn", latent, up.absorb), k_rope], axis=2).astype(dtype)
    v = einsum("sl,hvl->shv", latent, weights.value_up).astype(dtype)

    is_seen, index_scores = jnp.tri(tokens, dtype=bool), None
    if indices is not None:
        is_seen &= selection.as_mask(checks.indices("indices", indices))
        indices = selection.as_indices(is_seen, indices.shape[1])
    elif not dense and weights.indexer is not None:
        index_scores = selection.index_scores(normed, q_latent, weights.indexer, config, dtype)
        is_seen &= selection.best_keys(index_scores, config)
        indices = selection.as_indices(is_seen, selection_width(config))

    scores = einsum("thd,shd->hts", q, k) * config.softmax_scale
    probabilities = _softmax(scores, is_seen, weights.sinks)
    attended = einsum("hts,shv->thv", probabilities, v).astype(dtype)
    if weights.gate is not None:
        gate_input = q_input if config.fused_q_gate else normed
        logits = linear(gate_input, with_float_inputs(weights.gate), dtype).astype(F32)
        attended *= jax.nn.sigmoid(logits).astype(dtype).reshape(tokens, heads, gate_width(config))
    assert weights.output is not None
    out = linear(lax.collapse(attended, 1), weights.output, dtype)
    return PlainResult(out, q, k, v, latent, probabilities, indices, index_scores)


def _softmax(scores: Array, is_seen: Array, sinks: Array | None) -> Array:
    if sinks is None:
        return jax.nn.softmax(scores, where=is_seen)
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))
    scores = jnp.concatenate([jnp.where(is_seen[None], scores, -jnp.inf), column], axis=2)
    return jax.nn.softmax(scores)[..., :-1]
