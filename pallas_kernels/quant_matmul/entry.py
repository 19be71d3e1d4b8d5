"""The checked way in. It gives `[tokens, out]` in the operands' `dtype`."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.quant_matmul.operands import MatmulOperands

quant_matmul = Entry[MatmulOperands, Array](__package__, "quant_matmul")
