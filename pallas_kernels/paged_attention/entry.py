"""The checked way in. It gives `lse` only if the operands ask for it."""

from pallas_kernels.common.entry import Entry
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands

paged_attention = Entry[AttentionOperands, Attended](__package__, "paged_attention")
