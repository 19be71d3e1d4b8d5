"""`attention_layer`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.batch import host_batch, make_batch, positions_and_slots, warn_if_sparse
from mla_jax.cache import Cache, check_cache
from mla_jax.dispatch import Op
from mla_jax.ops.attention import attend
from mla_jax.ops.cache_access import layer_index
from mla_jax.ops.front import host_layer_of, run_front
from mla_jax.ops.project_out import check_has_output, run_project_out
from mla_jax.rope import rope_tables
from mla_jax.weights import Weights
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.operands import record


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

    Runs `mla_preprocess`, `paged_attention` and `project_out`. Each token's position and slot
    follow from the batch's description. Padding rows write nothing and get zeros. On a shard of the
    heads, `out` is that shard's term of a sum over the shards.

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
    check_has_output(weights)
    check_cache(cache)
    checks.array("x", x, tokens=None, hidden_size=weights.config.hidden_size)
    batch = host_batch(x.shape[0], cache, page_table, kv_lens, cu_q_lens)
    warn_if_sparse(weights.config.index_topk, batch["page_table"], cache)
    return _OP(
        implementation,
        interpret,
        x=x,
        weights=weights,
        cache=cache,
        **batch,
        layer=host_layer_of(weights, cache, layer),
    )


def _attention_layer(backend: Backend, **arguments: Any) -> LayerResult:
    specs = LayerResult(*specs_of((arguments["x"], arguments["cache"])))
    return partitioned_by_xla(lambda given: _run(backend, **given), specs, arguments)


def _run(
    backend: Backend, x: Array, weights: Weights, cache: Cache, layer: Any, **description: Any
) -> LayerResult:
    assert weights.output is not None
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
        out = run_project_out(backend, latents, weights, layer)
        # Padding would otherwise get the constant terms.
        if weights.output.bias is not None or weights.output.code_bias is not None:
            out = jnp.where(positions[:, None] < 0, 0, out)
    return LayerResult(out, written)


_OP = Op(_attention_layer, donated=("cache",))
