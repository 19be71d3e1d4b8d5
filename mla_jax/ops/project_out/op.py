"""`project_out`."""

import dataclasses
import functools
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.models.config import gate_width, row_widths
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, channel_order, check_has_output
from mla_jax.ops.project_out import xla
from mla_jax.ops.qkv.arguments import make_rope
from mla_jax.ops.qkv.xla import rotate_end
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.specs import leading_spec
from mla_jax.runtime.stacking import host_layer, layer_index, nan_unless_it_exists, one_layer
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import FLOATS, INT8, Index, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Projection, Rope
from pallas_kernels.project_out import entry
from pallas_kernels.project_out.gpu_tiling import GpuTiling
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.project_out.tpu_tiling import TpuTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands

PROJECT_VALUES: Stage[ValuesOperands, Array] = Stage(
    name="project_values",
    count_tokens=lambda operands: len(operands.latents),
    xla=xla.project_values,
    kernel=entry.project_values,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)
GROUPED_MATMUL = dataclasses.replace(QUANT_MATMUL, name="grouped_matmul")


def project_out(
    latents: Annotated[Tensor, "tokens heads width"],
    weights: Weights,
    layer: Index | None = None,
    *,
    absorbed: bool = True,
    head_major: bool = False,
    gate: Annotated[Tensor, "tokens heads gates"] | None = None,
    cos: Annotated[Tensor, "tokens rope"] | None = None,
    sin: Annotated[Tensor, "tokens rope"] | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Annotated[Array, "tokens hidden"]:
    """Finishes a layer after attention: each head's V projection, then the output projection.

    In V4 it undoes RoPE, and then projects each group of heads, and the groups together. If the
    output projection has a bias, padding rows get it too.

    Args:
      latents: floats `[T, heads, latent]`: `paged_attention`'s `out`, or that of an engine.
      weights: with `o_proj`, or V4's whole layer.
      layer: indexes stacked weights; it may be traced.
      absorbed: with False, `latents` is `[T, heads, v]`, the result of attention over the keys and
        values of `expand_kv`, and only the output projection runs.
      head_major: `latents` has its heads first, as `[heads, T, width]`. An engine's result does
        when its q came from `mla_preprocess(head_major=True)`.
      gate: floats `[T, heads, v or 1]`: that of `mla_preprocess`. A model with an output gate needs
        it, and other models take none.
      cos: floats `[T, rope]`, as `mla_prolog` got it. V4 needs it, and other models take none.
      sin: floats `[T, rope]`, likewise.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.

    Returns:
      `[T, hidden]`, in the dtype of `latents`. On a shard of the heads, that is the shard's term of
      a sum over the shards.

    Raises:
      ValueError: a shape or `layer` is wrong; the weights have no output projection; V4 lacks a
        table or gets `absorbed=False`; another model gets a table; `gate` does not suit the model;
        or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_has_output(weights)
    if gate is None and weights.config.output_gate:
        raise ValueError("gate is None, but weights have an output gate: pass mla_preprocess's")
    if gate is not None and not weights.config.output_gate:
        raise ValueError("gate was given, but weights have no output gate: drop it")
    if not isinstance(weights, V4Weights):
        if cos is not None or sin is not None:
            raise ValueError("cos or sin was given, but only V4's results are rotated: drop them")
    elif not absorbed:
        raise ValueError("absorbed is False, but V4 has no other form: drop it")
    elif cos is None and sin is None and weights.config.qk_rope_head_dim:
        raise ValueError("cos and sin are None, but V4's results must be turned back: pass both")
    layer = host_layer(layer, weights.num_layers)
    return _OP(
        Request(implementation, bool(interpret)),
        latents=latents,
        weights=weights,
        gate=gate,
        cos=cos,
        sin=sin,
        layer=layer,
        absorbed=bool(absorbed),
        head_major=bool(head_major),
    )


def _project_out(
    dispatcher: Dispatcher,
    latents: Array,
    weights: Weights,
    gate: Array | None,
    cos: Array | None,
    sin: Array | None,
    layer: Array | None,
    absorbed: bool,
    head_major: bool,
) -> Array:
    config = weights.config
    width = {"latent": row_widths(config)[0]} if absorbed else {"v": config.v_head_dim}
    if head_major:
        checks.array("latents", latents, FLOATS, heads=weights.num_heads, tokens=None, **width)
        latents = latents.swapaxes(0, 1)
    else:
        checks.array("latents", latents, FLOATS, tokens=None, heads=weights.num_heads, **width)
    if gate is not None:
        sizes = {"tokens": len(latents), "heads": weights.num_heads, "gates": gate_width(config)}
        checks.array("gate", gate, FLOATS, **sizes)
    index = layer_index(layer, weights.num_layers)
    specs = leading_spec(latents)
    if isinstance(weights, V4Weights):
        rope = make_rope(cos, sin, len(latents), config)
        run = functools.partial(project_groups, dispatcher)
        out = partitioned_by_xla(run, specs, latents, weights, rope, index)
    else:
        run = functools.partial(run_project_out, dispatcher, absorbed=absorbed)
        out = partitioned_by_xla(run, specs, latents, weights, index, gate)
    return nan_unless_it_exists(index, out)


def project_groups(
    dispatcher: Dispatcher,
    latents: Array,
    weights: V4Weights,
    rope: Rope | None,
    layer: LayerIndex | None,
) -> Array:
    """V4's stages, for arguments that have been checked."""
    assert weights.group_down is not None and weights.output is not None
    config, (tokens, heads, width), layer = weights.config, latents.shape, weights.own_layer(layer)
    backwards = None if rope is None else Rope(rope.cos, -rope.sin)
    values = rotate_end(latents, backwards, config.rope_order == "pairs")
    # The weights keep the checkpoint's order, since their block scales cannot follow a column.
    if ((order := channel_order(config, width)) != np.arange(width)).any():
        values = values[..., np.argsort(order)]
    values = values.reshape(tokens, heads * width)
    groups = MatmulOperands(values, weights.group_down, layer, weights.num_groups)
    reduced = dispatcher.run(GROUPED_MATMUL, groups)
    return _project_output(dispatcher, reduced, weights, layer)


def run_project_out(
    dispatcher: Dispatcher,
    latents: Array,
    weights: MlaWeights,
    layer: LayerIndex | None,
    gate: Array | None,
    *,
    absorbed: bool = True,
) -> Array:
    """The stages, for arguments that have been checked."""
    assert weights.value_up is not None and weights.output is not None
    layer = weights.own_layer(layer)
    if absorbed:
        values = dispatcher.run(PROJECT_VALUES, ValuesOperands(latents, weights.value_up, layer))
    else:
        values = latents.reshape(len(latents), weights.output.fan_in)
    if gate is not None:
        values = xla.apply_gate(values, gate)
    return _project_output(dispatcher, values, weights, layer)


def _project_output(
    dispatcher: Dispatcher, values: Array, weights: Weights, layer: LayerIndex | None
) -> Array:
    output = _own_output(weights, layer)
    out = dispatcher.run(QUANT_MATMUL, MatmulOperands(values, output, layer))
    quantizer = output.quantizer
    if quantizer is None or quantizer.affine is None or quantizer.dtype != INT8:
        return out
    # Static int8 has neither a code nor a scale to carry the NaN of a row that attention refused.
    return jnp.where(jnp.isnan(values).any(1, keepdims=True), jnp.nan, out)


def _own_output(weights: Weights, layer: LayerIndex | None) -> Projection:
    """On a shard of the heads, it has a share of the bias, and cancels its own inputs' offset."""
    output, share = weights.output, weights.num_heads / weights.config.num_attention_heads
    assert output is not None
    if share == 1:
        return output
    if output.bias is not None:
        output = dataclasses.replace(output, bias=share * output.bias)
    if output.code_bias is not None:
        assert weights.output_corrections is not None
        # Only this layer's is read, so it stands in for those of the whole stack.
        own = one_layer(weights.output_corrections, layer).sum(0, dtype=jnp.int32)
        code_bias = lax.broadcast(own, output.code_bias.shape[:-1])
        output = dataclasses.replace(output, code_bias=code_bias)
    return output


_OP = Op(_project_out, static=("absorbed", "head_major"))
