"""The checked way in."""

from pallas_kernels.common.entry import Entry
from pallas_kernels.page_ends.operands import EndsOperands, EndsResults

page_ends = Entry[EndsOperands, EndsResults](__package__, "page_ends")
