"""The checked way in. It carries out `operands.write` only if the tiling fuses it."""

from pallas_kernels.common.entry import Entry
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.operands import QkvResults

mla_prolog = Entry[PrologOperands, QkvResults](__package__, "mla_prolog")
