"""What `finish_rows` takes. All of its arithmetic is float32."""

import chex
from jax import Array

from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.row_codecs import Codec


@record
class Rows:
    """Those for one cache. The norm and RoPE are for a row's first field."""

    sources: tuple[Array, ...]  # floats [tokens, n], for each field
    codecs: tuple[Codec, ...]
    write: CacheWrite
    layer: LayerIndex | None  # It indexes the norm, the cache, or both.
    width: int = static()  # The first field is this many channels of its source, from `start` on.
    start: int = static(default=0)
    norm: Norm | None = None
    stacked_norm: bool = static(default=False)
    is_centred: bool = static(default=False)  # A LayerNorm subtracts the mean first.
    rope: Rope | None = None
    rope_start: int = static(default=0)
    rope_pairs: bool = static(default=False)

    @property
    def tokens(self) -> int:
        return len(self.sources[0])

    def check(self) -> None:
        chex.assert_shape(list(self.sources), (self.tokens, None))
        chex.assert_type(list(self.sources), float)
        chex.assert_axis_dimension_gteq(self.sources[0], 1, self.start + self.width)
        if self.norm is not None:
            self.norm.check(layer_axis(self.layer if self.stacked_norm else None), self.width)
        if self.rope is not None:
            chex.assert_shape(list(self.rope), (self.tokens, None))
            chex.assert_axis_dimension_lteq(self.rope.cos, 1, self.width - self.rope_start)
        self.write.check(self.tokens, self.layer)


@record
class FinishOperands:
    targets: tuple[Rows, ...]  # They share a launch.

    @property
    def tokens(self) -> int:
        return max(rows.tokens for rows in self.targets)

    def check(self) -> None:
        for rows in self.targets:
            rows.check()
