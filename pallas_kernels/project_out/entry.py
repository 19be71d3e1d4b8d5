"""The checked way in. It gives `[tokens, heads * v]` in the latents' dtype."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.project_out.operands import ValuesOperands

project_values = Entry[ValuesOperands, Array](__package__, "project_values")
