"""What attention takes: queries, a source of keys, and a mask."""

import dataclasses
from typing import Generic, NamedTuple, Self

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.cache_array import CacheArray, FieldPlace
from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.scaled_rows import ScaledRow
from pallas_kernels.common.scaled_vectors import ScaledVector, ScalePages
from pallas_kernels.common.types import Leaf, Ref
from pallas_kernels.paged_attention.gpu_plan import Plan


@record
class PagedKeys:
    """The key source: each sequence's pages of a cache. A latent is both key and value.

    If it `is_gathered`, the table lists slots. A page is then one token's row, wherever that lies.
    """

    arrays: tuple[CacheArray, ...]
    page_table: Array  # [sequences, pages]
    layer: LayerIndex | None  # None unless the cache is stacked
    fields: tuple[FieldPlace, ...] = static()  # the latent, and the rope key if there is one
    # With this, `fields` tell only widths.
    scaled_row: ScaledRow | ScaledVector | None = static(default=None)
    is_gathered: bool = static(default=False)

    @property
    def page_size(self) -> int:
        return 1 if self.is_gathered else self.stored_page_size

    @property
    def scale_pages(self) -> ScalePages | None:
        """Where the scales lie, if that is after a page's rows."""
        return self.scaled_row.pages if isinstance(self.scaled_row, ScaledVector) else None

    @property
    def stored_page_size(self) -> int:
        rows = self.arrays[0].page_size
        return rows if self.scale_pages is None else self.scale_pages.page_size(rows)

    @property
    def num_pages(self) -> int:
        return self.arrays[0].num_pages * self.stored_page_size // self.page_size

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.pages_per_sequence * self.page_size

    @property
    def pages_per_sequence(self) -> int:
        return self.page_table.shape[1]

    def nearest_page(self, entry: Array) -> Array:
        """An entry of the table may name a page that does not exist."""
        return jnp.clip(entry, 0, self.num_pages - 1)

    def first_page(self, layer: LayerIndex[Leaf] | None) -> Array | int:
        """Where the layer starts, among the pages of all layers."""
        return self.arrays[0].layer_number(layer) * self.num_pages

    def check(self) -> None:
        for cache in self.arrays:
            cache.check(self.layer)
        chex.assert_rank(self.page_table, 2)
        chex.assert_type(self.page_table, jnp.int32)


class Scales(NamedTuple):
    """Scalars that hold the softmax scale, the change to base 2, and the cache's own scales."""

    latent: Array  # It multiplies q_nope's product with a stored latent.
    rope: Array  # It multiplies q_rope's product with a stored rope key.
    out: Array  # It multiplies the weighted mean of the stored latents.

    def pack(self) -> Array:
        """One array costs a TPU fewer launches than three."""
        return jnp.stack(self)

    @classmethod
    def unpack(cls, packed: Array | Ref) -> "Scales":
        return cls(packed[0], packed[1], packed[2])


class Attended(NamedTuple, Generic[Leaf]):
    out: Leaf  # [tokens, heads, latent]
    lse: Leaf | None  # float32 [tokens, heads]


@record
class Finish(Generic[Leaf]):
    """What is done to attention's result, in this order. A GPU's merge does it on the way."""

    other: Attended[Leaf] | None = None  # The same rows' result over other keys is merged in.
    sinks: Leaf | None = None  # [heads]: the score of one more key, whose value is zero
    sink_layer: LayerIndex[Leaf] | None = None  # None unless the sinks are stacked
    # Each is [tokens, latent]. A channel becomes itself times cos, plus its neighbour times sin.
    rotation: Rope[Leaf] | None = None
    is_faulty: Leaf | None = None  # int32 [tokens]: these rows become NaN

    @property
    def changes_every_row(self) -> bool:
        return any(part is not None for part in (self.other, self.sinks, self.rotation))

    def check(self, shape: tuple[int, ...]) -> None:
        tokens, heads, latent = shape
        if self.other is not None:
            chex.assert_shape(list(self.other), [shape, (tokens, heads)])
        if self.sinks is not None:
            chex.assert_shape(self.sinks, (*layer_axis(self.sink_layer), heads))
        if self.rotation is not None:
            chex.assert_shape(list(self.rotation), (tokens, latent))
        if self.is_faulty is not None:
            chex.assert_shape(self.is_faulty, (tokens,))
            chex.assert_type(self.is_faulty, jnp.int32)


@record
class AttentionOperands:
    q_nope: Array  # [tokens, heads, latent]
    q_rope: Array  # [tokens, heads, rope]
    keys: PagedKeys
    mask: RaggedMask
    scales: Array  # from `Scales.pack`
    has_one_scale: bool = static()  # whether `Scales.latent` and `Scales.rope` are surely equal
    with_lse: bool = static()
    # [tokens, k]: a token sees only the keys at these positions. They are distinct, and among those
    # that the mask shows it. The rest is -1.
    selected: Array | None = None
    # q may hold 8-bit codes, which are then widened to `out_dtype`. A static scale is among
    # `scales`. Or q_nope alone has codes, which are multiplied by this as they are widened.
    q_scale: Array | None = None  # float32 [tokens, heads, 1]
    out_dtype: np.dtype | None = static(default=None)
    plan: Plan | None = None  # a GPU's, for this mask, if it was made ahead
    finish: Finish | None = None  # A TPU's kernel takes none.

    def for_tuning(self) -> Self:
        """What a tiling depends on, which is known before there is a plan."""
        return dataclasses.replace(self, with_lse=True, plan=None, finish=None)

    @property
    def dtype(self) -> np.dtype:
        """That of the products' operands, and of the result."""
        return self.q_nope.dtype if self.out_dtype is None else self.out_dtype

    def with_float_q(self) -> "AttentionOperands":
        if self.out_dtype is None:
            return self
        q_nope = self.q_nope.astype(jnp.float32)
        q_nope = q_nope if self.q_scale is None else q_nope * self.q_scale
        q_nope, q_rope = q_nope.astype(self.dtype), self.q_rope.astype(self.dtype)
        return dataclasses.replace(self, q_nope=q_nope, q_rope=q_rope, q_scale=None, out_dtype=None)

    @property
    def q(self) -> tuple[Array, ...]:
        """The part of q for each of the keys' fields."""
        return (self.q_nope, self.q_rope) if self.q_rope.shape[2] else (self.q_nope,)

    @property
    def kernel_name(self) -> str:
        """What a profile calls the kernel, before its tiling."""
        if self.keys.is_gathered:
            return "mla_attention_gathered"
        if self.mask.sliding_window is not None:
            return "mla_attention_window"
        return "mla_attention" if self.selected is None else "mla_attention_masked"

    def check(self) -> None:
        chex.assert_rank([self.q_nope, self.q_rope], 3)
        for q, field in zip(self.q, self.keys.fields, strict=True):
            chex.assert_shape(q, (*self.q_nope.shape[:2], field.width))
            if self.out_dtype is None or q.dtype.itemsize > 1:
                chex.assert_type(q, float)
                chex.assert_type(q, self.dtype)
        if self.q_scale is not None:
            chex.assert_shape(self.q_scale, (*self.q_nope.shape[:2], 1))
        self.keys.check()
        chex.assert_shape(self.scales, (len(Scales._fields),))
        chex.assert_type(self.scales, jnp.float32)
        if self.mask.sliding_window is not None:
            assert self.mask.causal and self.selected is None
        if self.selected is not None:
            chex.assert_shape(self.selected, (len(self.q_nope), None))
            chex.assert_type(self.selected, jnp.int32)
        if self.finish is not None:
            self.finish.check(self.q_nope.shape)
        self.mask.check(sequences=len(self.keys.page_table))
