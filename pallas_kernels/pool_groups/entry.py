"""The checked way in. It gives each group's weighted mean."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.pool_groups.operands import PoolOperands

pool_groups = Entry[PoolOperands, Array](__package__, "pool_groups")
