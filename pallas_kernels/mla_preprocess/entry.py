"""The checked way in. It carries out `operands.write` only if the tiling fuses it."""

from pallas_kernels.common.entry import Entry
from pallas_kernels.mla_preprocess.operands import PreprocessOperands
from pallas_kernels.qkv.operands import QkvResults

mla_preprocess = Entry[PreprocessOperands, QkvResults](__package__, "mla_preprocess")
