"""The kinds of quantisation. Each is one record, which `quantize` and the loaders follow.

The kernels never see these. They read the `Projection` that results: its dtypes, and which of its
scales it has.
"""

import dataclasses

import numpy as np

from mla_jax.runtime import checks
from mla_jax.runtime.types import FP8, INT8
from pallas_kernels.common.operands import BlockQuantizer, MxQuantizer, Quantizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantScheme:
    codes: np.dtype
    # Weights have a scale for each 128 x 128 block, or else one for each output channel.
    has_block_scales: bool = False
    # A block is then 32 inputs of one channel, and its scale a power of two.
    has_microscales: bool = False
    # Activations become codes too, by each token's peak or a static scale, or else stay floats.
    quantizes_inputs: bool = False
    # Their scales are then one for each block of inputs, and never static.
    has_block_inputs: bool = False
    has_input_offset: bool = False

    @property
    def quantizer(self) -> Quantizer | None:
        if not self.quantizes_inputs:
            return None
        if self.has_microscales:
            return MxQuantizer(self.codes)
        return BlockQuantizer(self.codes) if self.has_block_inputs else Quantizer(self.codes)

    @property
    def takes_static_inputs(self) -> bool:
        return self.quantizes_inputs and not self.has_block_inputs

    def takes(self, other: "QuantScheme") -> bool:
        """Whether the other's weights are this one's too."""
        own, theirs = ((s.codes, s.has_block_scales, s.has_microscales) for s in (self, other))
        return own == theirs


SCHEMES = {
    "int8": QuantScheme(codes=INT8, quantizes_inputs=True, has_input_offset=True),
    "fp8": QuantScheme(codes=FP8, quantizes_inputs=True),
    "fp8_block": QuantScheme(codes=FP8, has_block_scales=True),
    "fp8_block_w8a8": QuantScheme(
        codes=FP8, has_block_scales=True, quantizes_inputs=True, has_block_inputs=True
    ),
    "mxfp8": QuantScheme(
        codes=FP8,
        has_block_scales=True,
        has_microscales=True,
        quantizes_inputs=True,
        has_block_inputs=True,
    ),
}


def check_quant(quant: str | None, *also: str) -> None:
    """Takes None for floats, a scheme's name, or one of `also`."""
    checks.one_of("quant", quant, (None, *SCHEMES, *also))
