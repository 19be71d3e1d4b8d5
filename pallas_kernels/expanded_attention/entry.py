"""The checked way in. It updates the running results in place."""

from pallas_kernels.common.entry import Entry
from pallas_kernels.expanded_attention.operands import ExpandedOperands, Running

expanded_attention = Entry[ExpandedOperands, Running](__package__, "expanded_attention")
