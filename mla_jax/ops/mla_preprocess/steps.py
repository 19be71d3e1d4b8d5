"""The stages of preprocess, for arguments that have been checked."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from mla_jax.models.mla import MlaWeights
from mla_jax.ops.mla_preprocess import gate, xla
from mla_jax.ops.mla_preprocess.result import PreprocessResult
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input
from mla_jax.ops.qkv.kv_rows import KvRows
from mla_jax.ops.qkv.xla import write_kv
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.mla_preprocess import entry
from pallas_kernels.mla_preprocess.gpu_tiling import GpuTiling
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, PreprocessUp, UnabsorbedUp
from pallas_kernels.mla_preprocess.q_codes import QCodes
from pallas_kernels.qkv.operands import DownWeights, QkvResults, Side
from pallas_kernels.qkv.tpu_tiling import TpuTiling

MLA_PREPROCESS: Stage[PreprocessOperands, QkvResults] = Stage(
    name="mla_preprocess",
    count_tokens=lambda operands: len(operands.x),
    xla=xla.mla_preprocess,
    kernel=entry.mla_preprocess,
    finish_fused=write_kv,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)
QUANTIZE_Q: Stage[tuple[QkvResults, QCodes], QkvResults] = Stage(
    name="quantize_q",
    count_tokens=lambda operands: len(operands[0].q[-1]),
    xla=lambda operands, target: xla.quantize_q(*operands, target),
    left_to_xla={
        "tpu": "the kernel that a TPU compiler has accepted gives q in floats",
        "gpu": "it follows q's factor by position, in the same pass",
    },
)
# The square of this swallows any row's mean square in float32.
_SWAMPING = 2.0**40


def run_preprocess(
    dispatcher: Dispatcher,
    given: Input,
    weights: MlaWeights,
    rope: Rope | None,
    rows: KvRows,
    layer: LayerIndex | None,
    *,
    absorbed: bool = True,
    head_major: bool = False,
    return_q_latent: bool = False,
    q_codes: QCodes | None = None,
    q_factors: Array | None = None,
    sides: tuple[Side, ...] = (),
) -> tuple[PreprocessResult, tuple[Array, ...]]:
    """Also gives the result of each of `sides`."""
    plain = preprocess_operands(given, weights, rope, rows, layer)
    operands = dataclasses.replace(
        plain,
        down=dataclasses.replace(plain.down, sides=sides),
        up=weights.up if absorbed else _without_absorption(weights.up),
        head_major=head_major,
        return_q_latent=return_q_latent,
        return_gate_input=gate.needs_input(weights, dispatcher.platform),
        q_codes=q_codes,
    )
    results = run_stages(dispatcher, operands, q_factors)
    result = _as_result(results, operands, rows)
    if weights.gate is not None:
        values = gate.compute(dispatcher, given.x, results.gate_input, weights, layer)
        result = dataclasses.replace(result, gate=values)
    return result, results.sides


def _as_result(results: QkvResults, operands: PreprocessOperands, rows: KvRows) -> PreprocessResult:
    if not operands.rope_width:
        results = _with_empty_rope(results, operands)
    q_nope, q_rope = results.q
    latent, k_rope = (None, None) if results.kv is None else results.kv
    q_latent = None if results.q_latent is None else results.q_latent.values
    cache = rows.written(results)
    return PreprocessResult(q_nope, q_rope, cache, latent, k_rope, q_latent, results.q_scale)


def preprocess_operands(
    given: Input, weights: MlaWeights, rope: Rope | None, rows: KvRows, layer: LayerIndex | None
) -> PreprocessOperands:
    """For an absorbed q in floats, and the kv rows."""
    return PreprocessOperands(
        x=given.x,
        x_scale=given.scale,
        out_dtype=given.out_dtype,
        down=weights.scaled_down,
        up=weights.up,
        rope=rope,
        kv_codecs=rows.codecs,
        write=rows.write,
        layer=layer,
        stacked_weights=weights.num_layers is not None,
        num_heads=weights.num_heads,
        rope_pairs=weights.config.rope_order == "pairs",
        head_major=False,
        return_q_latent=False,
    )


def run_stages(
    dispatcher: Dispatcher, operands: PreprocessOperands, q_factors: Array | None = None
) -> QkvResults:
    """`q_factors` has a value for each token."""
    is_tpu, codes = dispatcher.platform == "tpu", operands.q_codes
    if is_tpu and operands.down.kv_norm is None:
        operands = dataclasses.replace(operands, down=_with_idle_norms(operands))
    if q_factors is None and (codes is None or not is_tpu):
        results = dispatcher.run(MLA_PREPROCESS, operands)
    else:
        results = dispatcher.run(MLA_PREPROCESS, dataclasses.replace(operands, q_codes=None))
        if q_factors is not None:
            results = xla.scale_q(results, q_factors, operands.head_major)
        if codes is not None:
            results = dispatcher.run(QUANTIZE_Q, (results, codes))
    return kv_rows.finish_write(dispatcher, operands, results)


def _with_idle_norms(operands: PreprocessOperands) -> DownWeights:
    """The kernel that a TPU compiler has accepted norms both latents. These change no value."""
    down, layers = operands.down, layer_axis(operands.weight_layer)

    def idle(width: int) -> Norm:
        return Norm(eps=_SWAMPING**2, gamma=jnp.full((*layers, 1, width), _SWAMPING, F32))

    q_norm = None if down.q_down is None else idle(down.q_down.fan_out)
    return dataclasses.replace(down, q_norm=q_norm, kv_norm=idle(operands.latent_width))


def _without_absorption(up: PreprocessUp) -> UnabsorbedUp:
    if up.q_code_scale is not None:
        raise ValueError(
            "absorbed is False, but weights have scales for an int8 q_nope, which are for its "
            "absorbed channels: expected absorbed=True"
        )
    return UnabsorbedUp(up.q_nope_up, up.q_rope_up, up.latent_width)


def _with_empty_rope(results: QkvResults, operands: PreprocessOperands) -> QkvResults:
    """The backends leave out parts of no channels, but callers get the usual fields."""
    dtype = operands.dtype if operands.scales_each_head else results.q[0].dtype
    q_rope = jnp.zeros((len(operands.x), operands.num_heads, 0), dtype)
    kv = None if results.kv is None else (*results.kv, results.kv[0][:, :0])
    return results._replace(q=(*results.q, q_rope), kv=kv)
