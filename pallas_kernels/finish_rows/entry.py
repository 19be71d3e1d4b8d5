"""The checked way in. It gives each cache's updated arrays."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.finish_rows.operands import FinishOperands

finish_rows = Entry[FinishOperands, list[tuple[Array, ...]]](__package__, "finish_rows")
