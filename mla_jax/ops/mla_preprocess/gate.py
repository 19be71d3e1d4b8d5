"""The output gate's values. Its projection takes floats, whatever its weights are."""

import dataclasses

import jax
from jax import Array

from mla_jax.models.config import gate_width
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.qkv.xla import normed_x
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.quant.projections import with_float_inputs
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.quant_matmul.operands import MatmulOperands

OUTPUT_GATE = dataclasses.replace(
    QUANT_MATMUL,
    name="output_gate",
    tilings={"gpu": QUANT_MATMUL.tilings["gpu"]},
    left_to_xla={"tpu": "no TPU compiler has accepted the matmul at a gate's shapes"},
)
# A device may have only a few heads, and that is no reason to refuse its layer's kernels.
NARROW_GATE = dataclasses.replace(
    OUTPUT_GATE,
    left_to_xla={**OUTPUT_GATE.left_to_xla, "gpu": "a value for each head does not fill a tile"},
)


def needs_input(weights: MlaWeights, platform: str) -> bool:
    """Whether preprocess is to return it. A GPU would otherwise norm x in one more launch."""
    return weights.gate is not None and (weights.config.fused_q_gate or platform == "gpu")


def compute(
    dispatcher: Dispatcher,
    x: Array,
    gate_input: Array | None,
    weights: MlaWeights,
    layer: LayerIndex | None,
) -> Array:
    """`[tokens, heads, v or 1]`, in x's dtype."""
    assert weights.gate is not None
    config, layer = weights.config, weights.own_layer(layer)
    if gate_input is None:
        gate_input = normed_x(x, weights.down.input_norm, layer, dispatcher.target)
    operands = MatmulOperands(gate_input, with_float_inputs(weights.gate), layer)
    is_narrow = config.output_gate == "head" and not dispatcher.has_kernel(OUTPUT_GATE, operands)
    stage = NARROW_GATE if is_narrow else OUTPUT_GATE
    with jax.named_scope("gate"):
        logits = dispatcher.run(stage, operands)[: len(x)]
        values = jax.nn.sigmoid(logits.astype(F32)).astype(x.dtype)
    return values.reshape(len(x), weights.num_heads, gate_width(config))
