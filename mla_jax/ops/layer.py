"""`attention_layer`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.batch import host_batch, make_batch, positions_and_slots
from mla_jax.cache import Cache, check_cache
from mla_jax.config import V4
from mla_jax.dispatch import Op
from mla_jax.ops.attention import attend
from mla_jax.ops.cache_access import layer_index
from mla_jax.ops.front import host_layer_of, run_front
from mla_jax.rope import rope_tables
from mla_jax.weights import Weights, check_weights
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.operands import Projection, record


@record
class LayerResult:
    out: Array  # [T, hidden]
    cache: Cache


def attention_layer(
    x: Any,
    weights: Weights,
    cache: Cache,
    page_table: Any,
    kv_lens: Any,
    cu_q_lens: Any,
    *,
    layer: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> LayerResult:
    """A whole attention module of the V2/V3 family, from hidden states to hidden states.

    Runs `mla_preprocess`, `paged_attention`, and the V and output projections. Each token's
    position and slot follow from the batch's description. Padding rows write nothing and get zeros.
    On a shard of the heads, `out` is that shard's term of a sum over the shards.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32. The result has its dtype.
      weights: from `load_layer`, `random_weights`, or `make_weights` with `o_proj`.
      cache: donated, and returned in the result with the new tokens' rows.
      page_table: as for `paged_attention`, with pages for the new tokens too.
      kv_lens: likewise.
      cu_q_lens: likewise.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.
    """
    check_weights(weights)
    check_cache(cache)
    if weights.config.model_type == V4:
        raise ValueError(f"weights are of type {V4!r}, expected the V2/V3 family: call mla_prolog")
    if weights.output is None:
        raise ValueError("weights have no output projection: pass o_proj to make_weights")
    checks.array("x", x, tokens=None, hidden_size=weights.config.hidden_size)
    return _OP(
        implementation,
        interpret,
        x=x,
        weights=weights,
        cache=cache,
        **host_batch(x.shape[0], cache, page_table, kv_lens, cu_q_lens),
        layer=host_layer_of(weights, cache, layer),
    )


def _attention_layer(backend: Backend, **arguments: Any) -> LayerResult:
    specs = LayerResult(*specs_of((arguments["x"], arguments["cache"])))
    return partitioned_by_xla(lambda given: _run(backend, **given), specs, arguments)


def _run(
    backend: Backend, x: Array, weights: Weights, cache: Cache, layer: Any, **description: Any
) -> LayerResult:
    assert weights.value_up is not None and weights.output is not None
    config, layer = weights.config, layer_index(layer)
    backend = for_tokens(backend, len(x))
    with jax.named_scope("locate"):
        batch = make_batch(len(x), cache, **description)
        positions, slots = positions_and_slots(batch, len(x), cache)
        cos, sin = rope_tables(config, positions)
    with jax.named_scope("preprocess"):
        front, written = run_front(backend, x, weights, cos, sin, cache, slots, layer)
        assert written is not None
    with jax.named_scope("attend"):
        q, scale = (front.q[0], front.q[1]), config.softmax_scale
        latents, _ = attend(backend, q, written, batch, scale, layer, with_lse=False)
    with jax.named_scope("project_out"):
        values = backend.project_values(latents, weights.value_up, layer)
        output = _share_of(weights.output, latents.shape[1] / config.num_attention_heads)
        out = backend.quant_matmul(values, output, layer)
        if output.bias is not None:  # or padding would get the bias
            out = jnp.where(positions[:, None] < 0, 0, out)
    return LayerResult(out, written)


def _share_of(output: Projection, share: float) -> Projection:
    """For a shard with that share of the heads: its constant terms, which all shards would add."""
    if share == 1:
        return output
    terms = [] if output.bias is None else [output.bias]
    if output.code_bias is not None and output.scale is not None:
        terms.append(output.code_bias * output.scale)
    bias = share * functools.reduce(jnp.add, terms) if terms else None
    return dataclasses.replace(output, code_bias=None, bias=bias)


_OP = Op(_attention_layer, donated=("cache",))
