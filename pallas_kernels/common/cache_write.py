"""A write of one row for each token, which a kernel may carry out as it makes them."""

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.clipped_rows import ClippedRow
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record, static
from pallas_kernels.common.scaled_rows import ScaledKey, ScaledRow
from pallas_kernels.common.scaled_vectors import ScaledVector, ScalePages
from pallas_kernels.common.types import Leaf


@record
class CacheWrite:
    arrays: tuple[CacheArray, ...]  # one for the whole row, or one for each field
    slots: Array
    align: int = static(default=1)  # Each field is padded to a multiple of this.
    # Rows of such a format get their scales as they are written, from fields in float32.
    own_scales: ScaledRow | ScaledVector | ScaledKey | ClippedRow | None = static(default=None)
    clip: Array | None = None  # float32 [1], for a `ClippedRow`

    @property
    def scale_pages(self) -> ScalePages | None:
        return self.own_scales.pages if isinstance(self.own_scales, ScaledVector) else None

    @property
    def page_size(self) -> int:
        """In slots. Where scales follow a page's rows, the array has more rows than that."""
        rows, pages = self.arrays[0].page_size, self.scale_pages
        return rows if pages is None else pages.page_size(rows)

    def check(self, tokens: int, layer: LayerIndex[Leaf] | None) -> None:
        chex.assert_shape(self.slots, (tokens,))
        chex.assert_type(self.slots, jnp.int32)
        for cache in self.arrays:
            cache.check(layer)
