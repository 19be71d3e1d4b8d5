"""`plain_attention`: a layer of the V2/V3 family as it is trained, with nothing hidden."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from mla_jax.cache.sparsity import check_dense, dense_refused
from mla_jax.models.config import Config
from mla_jax.models.indexer import IndexerWeights
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope import LONG_FACTOR_CURE
from mla_jax.models.weights import Weights, check_has_output
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.qkv.arguments import check_x
from mla_jax.ops.qkv.xla import for_heads, tables_at
from mla_jax.quant.projections import float_weight
from mla_jax.runtime import checks
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.stacking import host_layer, layer_index, nan_unless_it_exists, one_layer
from mla_jax.runtime.transforms import without_gradients_of_codes
from mla_jax.runtime.types import CODES, F32, Index, Indices, Tensor
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import quantize_input, rms_norm, rotate, scale_blocks

MOST_PROBABILITIES = 2**30

# Accelerators would multiply float32 in fewer bits by default.
_einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=F32)


@record
class PlainResult:
    """What `plain_attention` returns. Rope channels come last, in `config.rope_order`.

    Attributes:
      out: `[T, hidden]`, in x's dtype, like the next four.
      q: `[T, heads, nope + rope]`.
      k: likewise. All heads have the same rope channels.
      v: `[T, heads, v]`.
      latent: `[T, latent]`: what a cache would hold beside the rope key.
      probabilities: float32 `[heads, T, T]`, by query and then by key.
      indices: in a sparse model, as in `LayerResult`. Otherwise None.
      index_scores: float32 `[T, T]`, by which this layer's indexer selected. Otherwise None.
    """

    out: Annotated[Array, "tokens hidden"]
    q: Annotated[Array, "tokens heads width"]
    k: Annotated[Array, "tokens heads width"]
    v: Annotated[Array, "tokens heads v"]
    latent: Annotated[Array, "tokens latent"]
    probabilities: Annotated[Array, "heads tokens tokens"]
    indices: Annotated[Array, "tokens k"] | None = None
    index_scores: Annotated[Array, "tokens tokens"] | None = None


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
    config, down, up, dtype, tokens = weights.config, weights.down, weights.up, x.dtype, len(x)
    (heads, nope, rank), pairs = up.absorb.shape, config.rope_order == "pairs"
    rope = tables_at(config, jnp.arange(tokens), pairs)

    normed = q_latent = rms_norm(x, down.input_norm)
    if down.q_down is not None:
        q_latent = rms_norm(_linear(normed, down.q_down, dtype), down.q_norm)
    q = _linear(q_latent, up.q_nope_up, dtype).reshape(tokens, heads, nope)
    if up.q_rope_up is not None:
        q_rope = _linear(q_latent, up.q_rope_up, dtype)
        q_rope = q_rope.reshape(tokens, heads, config.qk_rope_head_dim)
        q = jnp.concatenate([q, rotate(q_rope, for_heads(rope), pairs).astype(dtype)], axis=2)

    row = _linear(normed, down.kv_down, dtype)
    latent = rms_norm(row[:, :rank], down.kv_norm).astype(dtype)
    k_rope = jnp.repeat(rotate(row[:, rank:], rope, pairs)[:, None], heads, axis=1)
    k = jnp.concatenate([_einsum("sl,hnl->shn", latent, up.absorb), k_rope], axis=2).astype(dtype)
    v = _einsum("sl,hvl->shv", latent, weights.value_up).astype(dtype)

    is_seen, index_scores = jnp.tri(tokens, dtype=bool), None
    if indices is None and not dense and weights.indexer is not None:
        index_scores = _index_scores(normed, q_latent, weights.indexer, config, dtype)
        index_scores = jnp.where(is_seen, index_scores, -jnp.inf)
        indices = jnp.argsort(-lax.stop_gradient(index_scores), stable=True)[:, : config.index_topk]
    if indices is not None:
        count = indices.shape[1] if index_scores is None else config.index_topk or 0
        is_seen &= _as_mask(checks.indices("indices", indices))
        indices = _as_indices(is_seen, count)

    scores = _einsum("thd,shd->hts", q, k) * config.softmax_scale
    probabilities = jax.nn.softmax(scores, where=is_seen)
    attended = _einsum("hts,shv->thv", probabilities, v).astype(dtype)
    assert weights.output is not None
    out = _linear(lax.collapse(attended, 1), weights.output, dtype)
    return PlainResult(out, q, k, v, latent, probabilities, indices, index_scores)


def _index_scores(
    normed: Array, q_latent: Array, own: IndexerWeights, config: Config, dtype: np.dtype
) -> Array:
    """The indexer's first channels turn, where attention's last ones do."""
    tokens, pairs = len(normed), bool(config.indexer_rope_interleave)
    rope = for_heads(tables_at(config, jnp.arange(tokens), pairs))

    def rotate_start(values: Array) -> Array:
        turning, rest = jnp.split(values, [config.qk_rope_head_dim], axis=2)
        return jnp.concatenate([rotate(turning, rope, pairs), rest], axis=2).astype(dtype)

    normed, q_latent = normed.astype(dtype), q_latent.astype(dtype)
    q = _linear(q_latent, own.q_up, dtype)
    q = rotate_start(q.reshape(tokens, own.head_weights.fan_out, own.k_down.fan_out))
    k = _linear(normed, own.k_down, dtype).astype(F32)
    k = rotate_start(rms_norm(k - k.mean(axis=1, keepdims=True), own.k_norm)[:, None])[:, 0]
    head_weights = _linear(normed, own.head_weights, F32) * own.q_up.fan_out**-0.5
    return _einsum("th,ths->ts", head_weights, jax.nn.relu(_einsum("thd,sd->ths", q, k)))


def _as_mask(indices: Array) -> Array:
    """`[T, T]`. Negative and too-large indices are ignored."""
    rows = jnp.arange(len(indices))[:, None]
    at = jnp.zeros((len(indices), len(indices)), bool).at[rows, indices]
    return at.set(True, mode="drop", wrap_negative_indices=False)


def _as_indices(is_seen: Array, count: int) -> Array:
    """Rising, and then -1."""
    first = jnp.argsort(~is_seen, stable=True)[:, :count].astype(jnp.int32)
    first = jnp.where(jnp.take_along_axis(is_seen, first, axis=1), first, -1)
    return jnp.pad(first, [(0, 0), (0, count - first.shape[1])], constant_values=-1)


def _linear(values: Array, projection: Projection, dtype: np.dtype) -> Array:
    if projection.weight.dtype in CODES:
        projection = without_gradients_of_codes(projection)
    product = _einsum("ti,oi->to", _rounded(values, projection, dtype), float_weight(projection))
    return (product if projection.bias is None else product + projection.bias).astype(dtype)


def _rounded(values: Array, projection: Projection, dtype: np.dtype) -> Array:
    """What a projection's input becomes: floats of `dtype`, or the values of its codes."""
    quantizer = projection.quantizer
    if quantizer is None:
        return values.astype(dtype)
    values = values.astype(F32)
    codes, scales = quantize_input(lax.stop_gradient(values), quantizer, dtype)
    if scales is None:
        assert quantizer.affine is not None
        scale, offset = quantizer.affine[0]
        rounded = (codes.astype(F32) - offset) * scale
    elif projection.has_block_inputs:
        rounded = scale_blocks(codes, scales, projection.scale_block)
    else:
        rounded = codes.astype(F32) * scales
    # Rounding has a gradient of zero, which would hide how the result depends on its input.
    return lax.stop_gradient(rounded) + (values - lax.stop_gradient(values))
