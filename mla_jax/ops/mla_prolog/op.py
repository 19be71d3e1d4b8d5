"""`mla_prolog`."""

import dataclasses
from typing import Annotated

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.cache.cache import Cache
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.mla_prolog import xla
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import (
    Input,
    count_layers,
    host_optional_slots,
    make_input,
    make_operands,
)
from mla_jax.ops.qkv.xla import write_kv
from mla_jax.ops.write_cache.steps import outdate_the_rest
from mla_jax.quant.codes import host_x_scale, public_scale, result_dtype
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer, nan_unless_it_exists
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import Index, Indices, Scale, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.records import record
from pallas_kernels.mla_prolog import entry
from pallas_kernels.mla_prolog.gpu_tiling import GpuTiling
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.operands import QkvResults, Side
from pallas_kernels.qkv.tpu_tiling import TpuTiling

MLA_PROLOG: Stage[PrologOperands, QkvResults] = Stage(
    name="mla_prolog",
    count_tokens=lambda operands: len(operands.x),
    xla=xla.mla_prolog,
    kernel=entry.mla_prolog,
    finish_fused=write_kv,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)
PROJECT_SIDE: Stage[PrologOperands, Array] = Stage(
    name="project_side",
    count_tokens=MLA_PROLOG.count_tokens,
    xla=xla.project_side,
    left_to_xla={"tpu": "no TPU compiler has accepted the prolog with the compressors' projection"},
)


@record
class PrologResult:
    """What `mla_prolog` returns. Fields that do not apply are None.

    Attributes:
      q: `[T, heads, head_dim]`, in x's dtype.
      kv: `[T, head_dim]`, in x's dtype, without a cache.
      qr: `[T, q rank]`: the q latent as the up projection takes it, in 8-bit codes or x's dtype.
      qr_scale: where `qr` has dynamic scales, float32 `[T, 1]`, or a column for each 128 channels.
        With `"mxfp8"` it is float8_e8m0fnu, and has one for each 32.
      cache: the one given, with the new rows.
    """

    q: Annotated[Array, "tokens heads head_dim"]
    kv: Annotated[Array, "tokens head_dim"] | None
    qr: Annotated[Array, "tokens q_rank"]
    qr_scale: Annotated[Array, "tokens scales"] | None
    cache: Cache | None


def mla_prolog(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    cos: Annotated[Tensor, "tokens rope"] | None,
    sin: Annotated[Tensor, "tokens rope"] | None,
    cache: Cache | None = None,
    slots: Annotated[Indices, "tokens"] | None = None,
    *,
    x_scale: Scale | None = None,
    out_dtype: DTypeLike | None = None,
    float_qr: bool = False,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> PrologResult:
    """Everything ahead of attention for DeepSeek-V4: normed and rotated queries and kv rows.

    Sums are 32-bit and all other arithmetic is float32. `q` and `kv` are rounded to x's dtype
    before and after RoPE.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32. With `x_scale`, the 8-bit codes that the
        weights would quantise it to. They must then have no input norm.
      weights: of V4, from `load_layer`, `make_weights` or `random_weights`.
      cos: floats `[T, rope]`, from `rope_tables`. `cos=sin=None` turns RoPE off.
      sin: floats `[T, rope]`, likewise.
      cache: donated, and returned in the result. Of a layer's whole state, pass `window_rows`.
        Without it the rows are returned.
      slots: int32 `[T]`, with the rules of `write_cache`.
      x_scale: what x's codes are multiplied by: floats `[T, 1]`, or one value. For inputs that are
        scaled by block it has a column for each, and for `"mxfp8"` it may be float8_e8m0fnu.
      out_dtype: with `x_scale`, the float that stands for x's dtype. It is bfloat16 by default.
      float_qr: `qr` has x's dtype and is never 8-bit codes, which is how `indexer` takes it.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      A `PrologResult`: `q`, `[T, heads, head_dim]`, `qr`, `[T, q rank]`, with its `qr_scale`, and
      the cache or, without one, `kv`, `[T, head_dim]`.

    Raises:
      ValueError: a shape, `layer` or a slot on the host is wrong; the weights are not V4's, or
        cannot take x's codes; codes and `x_scale`, `cos` and `sin`, or `cache` and `slots` do not
        come together; the cache is a whole state, is for other weights, or cannot be donated; or
        the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights, V4Weights)
    x_scale = host_x_scale(x, x_scale)
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        x_scale=x_scale,
        weights=weights,
        cos=cos,
        sin=sin,
        cache=cache,
        slots=host_optional_slots(slots, cache),
        layer=host_layer(layer, count_layers(weights, cache)),
        out_dtype=result_dtype(x_scale, out_dtype),
        float_qr=bool(float_qr),
    )


def _mla_prolog(
    dispatcher: Dispatcher,
    x: Array,
    x_scale: Array | None,
    weights: V4Weights,
    cos: Array | None,
    sin: Array | None,
    cache: Cache | None,
    slots: Array | None,
    layer: Array | None,
    out_dtype: np.dtype | None,
    float_qr: bool,
) -> PrologResult:
    given, weights = make_input(x, x_scale, out_dtype, weights)
    rope, rows, index = make_operands(given, weights, cos, sin, cache, slots, layer)
    results, cache = run_prolog(
        dispatcher, given, weights, rope, rows, index, for_layer=False, float_qr=float_qr
    )
    if cache is not None and rows.write is not None:
        cache = outdate_the_rest(dispatcher, cache, rows.write.slots, index)
    q, kv = results.q[0], None if results.kv is None else results.kv[0]
    if rope is None:
        q, kv = nan_unless_it_exists(index, (q, kv))
    assert results.q_latent is not None
    return PrologResult(
        q=q,
        kv=kv,
        qr=results.q_latent.values,
        qr_scale=public_scale(results.q_latent.scale),
        cache=cache,
    )


def run_prolog(
    dispatcher: Dispatcher,
    given: Input,
    weights: V4Weights,
    rope: Rope | None,
    rows: kv_rows.KvRows,
    layer: LayerIndex | None,
    *,
    for_layer: bool,
    float_qr: bool,
) -> tuple[QkvResults, Cache | None]:
    """`for_layer`, the compressors are projected too, and only an indexer needs the q latent."""
    own = weights.compressor if for_layer else None
    sides = () if own is None else (Side(own.projection, np.dtype(np.float32)),)
    operands = PrologOperands(
        x=given.x,
        x_scale=given.scale,
        out_dtype=given.out_dtype,
        down=dataclasses.replace(weights.down, sides=sides),
        up=weights.up,
        rope=rope,
        kv_codecs=rows.codecs,
        write=rows.write,
        layer=layer,
        stacked_weights=weights.num_layers is not None,
        num_heads=weights.num_heads,
        rope_pairs=weights.config.rope_order == "pairs",
        head_major=False,
        return_q_latent=not for_layer or weights.index_q_up is not None,
        returns_latent_codes=not float_qr,
    )
    results = kv_rows.finish_write(dispatcher, operands, _run_stages(dispatcher, operands))
    return results, rows.written(results)


def _run_stages(dispatcher: Dispatcher, operands: PrologOperands) -> QkvResults:
    """A layer does not give up the prolog's kernel for an unproved variant of it."""
    down = dataclasses.replace(operands.down, sides=())
    alone = dataclasses.replace(operands, down=down, return_q_latent=True)
    if not dispatcher.holds_back(MLA_PROLOG, operands) or dispatcher.holds_back(MLA_PROLOG, alone):
        return dispatcher.run(MLA_PROLOG, operands)
    results = dispatcher.run(MLA_PROLOG, alone)
    if not operands.down.sides:
        return results
    return results._replace(sides=(dispatcher.run(PROJECT_SIDE, operands),))


_OP = Op(_mla_prolog, donated=("cache",), static=("out_dtype", "float_qr"))
