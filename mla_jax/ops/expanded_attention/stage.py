"""The stage. Only `attention_layer` runs it."""

from mla_jax.ops.expanded_attention import xla
from mla_jax.runtime.stages import Stage
from pallas_kernels.expanded_attention import entry
from pallas_kernels.expanded_attention.gpu_tiling import GpuTiling
from pallas_kernels.expanded_attention.operands import ExpandedOperands, Running

EXPANDED_ATTENTION: Stage[ExpandedOperands, Running] = Stage(
    name="expanded_attention",
    count_tokens=lambda operands: len(operands.q[0]),
    xla=xla.expanded_attention,
    kernel=entry.expanded_attention,
    tilings={"gpu": GpuTiling},
)
