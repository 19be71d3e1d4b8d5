"""`expand_kv`."""

import functools
from typing import Annotated

from jax import Array, P

from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.expand_kv import xla
from mla_jax.ops.expand_kv.xla import ExpandOperands
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.stacking import host_layer, layer_index, nan_unless_it_exists
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import FLOATS, Index, Tensor
from pallas_kernels.common.layer_index import LayerIndex

EXPAND_KV: Stage[ExpandOperands, tuple[Array, Array]] = Stage(
    name="expand_kv",
    count_tokens=lambda operands: len(operands.latent),
    xla=xla.expand_kv,
    left_to_xla=dict.fromkeys(("tpu", "gpu"), "it is two plain products, with nothing to fuse"),
)


def expand_kv(
    latent: Annotated[Tensor, "tokens latent"],
    weights: Weights,
    layer: Index | None = None,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Annotated[Array, "tokens heads nope"], Annotated[Array, "tokens heads v"]]:
    """`kv_b_proj`: each head's keys and values, for attention without absorption.

    A head's whole key is its `k_nope` and then the token's `k_rope`. Sums are float32.

    Args:
      latent: floats `[T, latent]`, from `mla_preprocess` or `read_cache`.
      weights: of the V2/V3 family.
      layer: indexes stacked weights; it may be traced.
      implementation: None, `"xla"`, `"tpu"` or `"gpu"`. With each, the products are XLA's.
      interpret: lets `"tpu"` or `"gpu"` be named on the CPU, as for the other ops.

    Returns:
      `k_nope`, `[T, heads, nope]`, and `values`, `[T, heads, v]`, in `latent`'s dtype.

    Raises:
      ValueError: a shape or `layer` is wrong; the weights are V4's, or have no V projection; or the
        named device is not the target.
      TypeError: an argument has the wrong type or dtype.
    """
    check_has_value_up(weights)
    layer = host_layer(layer, weights.num_layers)
    request = Request(implementation, bool(interpret))
    return _OP(request, latent=latent, weights=weights, layer=layer)


def check_has_value_up(weights: Weights) -> None:
    check_weights(weights, MlaWeights)
    if isinstance(weights, MlaWeights) and weights.value_up is None:
        raise ValueError(
            "weights have no V projection, expected all of kv_b_proj: "
            "take them from load_layer or make_weights"
        )


def _expand_kv(
    dispatcher: Dispatcher, latent: Array, weights: MlaWeights, layer: Array | None
) -> tuple[Array, Array]:
    checks.array("latent", latent, FLOATS, tokens=None, latent=weights.config.kv_lora_rank)
    index = layer_index(layer, weights.num_layers)
    spec = P(specs_of(latent)[0], specs_of(weights.up.absorb)[-3])
    latent = nan_unless_it_exists(index, latent)
    run = functools.partial(run_expand_kv, dispatcher)
    return partitioned_by_xla(run, (spec, spec), latent, weights, index)


def run_expand_kv(
    dispatcher: Dispatcher, latent: Array, weights: MlaWeights, layer: LayerIndex | None
) -> tuple[Array, Array]:
    """The stage, for arguments that have been checked."""
    assert weights.value_up is not None
    layer = weights.own_layer(layer)
    operands = ExpandOperands(latent, weights.up.absorb, weights.value_up, layer)
    return dispatcher.run(EXPAND_KV, operands)


_OP = Op(_expand_kv)
