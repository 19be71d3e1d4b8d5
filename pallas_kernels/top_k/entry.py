"""The checked way in. It gives the positions of the highest scores."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.top_k.operands import Located, LocateOperands, TopKOperands

top_k = Entry[TopKOperands, Array](__package__, "top_k")
locate = Entry[LocateOperands, Located](__package__, "locate")
