"""`project_out`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.config import V4
from mla_jax.dispatch import Op
from mla_jax.ops.cache_access import layer_index
from mla_jax.ops.front import host_layer_of
from mla_jax.weights import Weights, check_weights, count_heads
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.operands import Projection


def project_out(
    latents: Any,
    weights: Weights,
    layer: Any = None,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """Finishes a layer after attention: each head's V projection, then the output projection.

    Returns `[T, hidden]`. On a shard of the heads, that is the shard's term of a sum over the
    shards. If `o_proj` has a bias, padding rows get it too.

    Args:
      latents: floats `[T, heads, latent]`: `paged_attention`'s `out`, or that of an engine's
        kernel. The result has its dtype.
      weights: of the V2/V3 family, with `o_proj`.
      layer: indexes stacked weights; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.
    """
    check_has_output(weights)
    layer = host_layer_of(weights, None, layer)
    return _OP(implementation, interpret, latents=latents, weights=weights, layer=layer)


def check_has_output(weights: Weights) -> None:
    check_weights(weights)
    if weights.config.model_type == V4:
        raise ValueError(f"weights are of type {V4!r}, expected the V2/V3 family: call mla_prolog")
    if weights.output is None:
        raise ValueError("weights have no output projection: pass o_proj to make_weights")


def run_project_out(
    backend: Backend, latents: Array, weights: Weights, layer: Array | None
) -> Array:
    assert weights.value_up is not None and weights.output is not None
    backend = for_tokens(backend, len(latents))
    values = backend.project_values(latents, weights.value_up, layer)
    output = _share_of(weights.output, latents.shape[1] / weights.config.num_attention_heads)
    return backend.quant_matmul(values, output, layer)


def _project_out(backend: Backend, latents: Array, weights: Weights, layer: Any) -> Array:
    heads, latent = count_heads(weights), weights.config.kv_lora_rank
    checks.array("latents", latents, checks.FLOATS, tokens=None, heads=heads, latent=latent)
    by_token = jax.P(*specs_of(latents)[:1])
    run = functools.partial(run_project_out, backend)
    return partitioned_by_xla(run, by_token, latents, weights, layer_index(layer))


def _share_of(output: Projection, share: float) -> Projection:
    """For a shard with that share of the heads: its constant terms, which all shards would add."""
    if share == 1:
        return output
    terms = [] if output.bias is None else [output.bias]
    if output.code_bias is not None and output.scale is not None:
        terms.append(output.code_bias * output.scale)
    bias = share * functools.reduce(jnp.add, terms) if terms else None
    return dataclasses.replace(output, code_bias=None, bias=bias)


_OP = Op(_project_out)
