"""The checked way in. It gives the updated array."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.write_cache.operands import WriteOperands

write_rows = Entry[WriteOperands, Array](__package__, "write_rows")
