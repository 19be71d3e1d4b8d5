"""What the kernels take. Inside a kernel the same records hold refs in place of arrays.

Vectors are `[1, n]` and scalars `[1, 1]`, as a kernel reads them, so no call reshapes them.
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")

SCALE_BLOCK = 128  # inputs that share a block scale


class Unsupported(Exception):
    """Raised while planning a call that the kernel cannot take. The message says why."""


def static(**kwargs: Any) -> Any:
    """A field that belongs to a record's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def summary(array: Any) -> str:
    """A record's leaves may also be shapes, or partition specs."""
    return f"{array.dtype}{list(array.shape)}" if hasattr(array, "dtype") else repr(array)


def nbytes(*trees: Any) -> int:
    """Of the arrays and shapes among the leaves."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    return sum(array.size * array.dtype.itemsize for array in arrays)


def megabytes(tree: Any) -> str:
    return f"{nbytes(tree) / 1e6:,.1f} MB"


@record
class Quantizer:
    """How a projection's input becomes codes of `dtype`."""

    dtype: np.dtype = static()
    # [1, 2]: a static scale and offset, together since a lone value costs a TPU one more op.
    # None scales each token by its own peak.
    affine: Array | None = None
    via_fp16: bool = static(default=False)  # Ascend rounds to float16 on the way to int8


@record
class Encoding:
    """How a cache stores a part of a row: cast to `dtype`, after dividing by `scale` if 8-bit."""

    dtype: np.dtype = static()
    scale: Array | None = None
    via_fp16: bool = static(default=False)


@record
class Projection:
    """A linear map, `(quantizer(x) @ weight.T + code_bias) * scale + bias`. See `quantize`."""

    weight: Array  # [out, in]
    scale: Array | None = None  # [1, out]
    code_bias: Array | None = None  # int32 [1, out]; cancels the quantiser's offset
    bias: Array | None = None  # [1, out]
    quantizer: Quantizer | None = None
    # [blocks of inputs, out]. Spread over the output channels, so that rows can move and shard.
    block_scale: Array | None = None

    def __repr__(self) -> str:
        kind = (
            "float"
            if self.quantizer is None
            else "per-token"
            if self.quantizer.affine is None
            else "static"
        )
        return f"Projection({summary(self.weight)}, {kind} inputs, {megabytes(self)})"

    @property
    def vectors(self) -> "Projection":
        """Only the leaves that have a value for each output channel."""
        return dataclasses.replace(self, weight=None, quantizer=None)  # type: ignore[arg-type]


@record
class Norm:
    """An RMSNorm."""

    eps: float = static()
    gamma: Array | None = None
    beta: Array | None = None


@record
class Layer:
    """Every weight ahead of attention, for both model families."""

    input_norm: Norm | None
    q_down: Projection | None  # None without a q rank: q_up then reads the input
    q_norm: Norm | None
    kv_down: Projection
    kv_norm: Norm
    q_up: Projection  # each head's nope channels; in the prolog, whole heads
    q_rope_up: Projection | None = None  # each head's rope channels; takes q_up's input
    absorb: Array | None = None  # [heads, nope, latent]
    q_code_scale: Array | None = None  # [1, heads * latent]; if set, q_nope leaves as int8

    @property
    def shares_input(self) -> bool:
        """Whether q's first projection surely takes x as kv's does. Static scales are not known."""
        q, kv = (self.q_down or self.q_up).quantizer, self.kv_down.quantizer
        if q is None or kv is None:
            return q is kv
        is_dynamic = q.affine is None and kv.affine is None
        return is_dynamic and (q.dtype, q.via_fp16) == (kv.dtype, kv.via_fp16)


class Rope(NamedTuple):
    """Rotation tables, each `[tokens, rope]`."""

    cos: Array
    sin: Array


class Activations(NamedTuple):
    """A projection's input, with each token's scale if it was quantised per token."""

    values: Array
    scale: Array | None = None


@record
class Plane:
    """One array of a paged cache, and where a slot's channels lie in it.

    After the layer axis, if there is one, axis 0 counts pages and `token_axes` a page's tokens.
    The other axes, in order, spell out a token's row.
    """

    array: Array
    token_axes: tuple[int, ...] = static()
    stacked: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one layer."""
        return self.array.shape[self.stacked :]

    @property
    def slot_axes(self) -> tuple[int, ...]:
        return (0, *self.token_axes)

    @property
    def channel_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.slot_axes)

    def sizes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def num_layers(self) -> int:
        return self.array.shape[0] if self.stacked else 1

    @property
    def num_slots(self) -> int:
        return math.prod(self.sizes(self.slot_axes))

    @property
    def page_size(self) -> int:
        return math.prod(self.sizes(self.token_axes))

    @property
    def width(self) -> int:
        return math.prod(self.sizes(self.channel_axes))

    def coordinates(self, slots: Array) -> dict[int, Array]:
        """Each slot's index along each slot axis."""
        found = {}
        for axis in reversed(self.token_axes):
            slots, found[axis] = slots // self.shape[axis], slots % self.shape[axis]
        return {0: slots, **found}

    def holds(self, slots: Array, layer: Array | None) -> Array:
        """Which slots exist. The rest are skipped."""
        inside = (slots >= 0) & (slots < self.num_slots)
        return inside & (layer >= 0) & (layer < self.num_layers) if self.stacked else inside  # type: ignore[operator]


@record
class Write:
    """A cache write for a fused kernel to carry out."""

    planes: tuple[Plane, ...]
    slots: Array
    align: int = static()  # each part of a row is padded to a multiple of this


@record
class Job:
    """One call of preprocess or prolog."""

    x: Array
    weights: Layer
    rope: Rope | None
    kv_formats: tuple[Encoding, ...]  # one for each part of a kv row
    layer: Array | None  # indexes the weights and the cache, where they are stacked
    heads: int = static()
    rope_pairs: bool = static()
    head_major: bool = static(default=False)
    return_q_latent: bool = static(default=False)

    @property
    def stacked(self) -> bool:
        return self.weights.kv_down.weight.ndim == 3


class Results(NamedTuple):
    """What a `Job` gives. A kernel that was given a `Write` has `cache` in place of `kv`."""

    q: tuple[Array, ...]
    kv: tuple[Array, ...] | None
    q_latent: Activations | None
    cache: tuple[Array, ...] | None = None


class Batch(NamedTuple):
    """Ragged sequences, made consistent: each is empty, or has room for its tokens and keys."""

    page_table: Array  # [sequences, pages]; an entry may still name a page that does not exist
    kv_lens: Array  # [sequences], with the new tokens; 0 makes a sequence's rows padding
    cu_q_lens: Array  # [sequences + 1], rising, and within the tokens

    def sequence_of_rows(self, tokens: int) -> Array:
        """Padding counts to the nearest sequence."""
        rows = jnp.arange(tokens, dtype=jnp.int32)
        # One fused comparison: the other methods loop or sort.
        return jnp.searchsorted(self.cu_q_lens[1:-1], rows, side="right", method="compare_all")


class KeyPart(NamedTuple):
    """Where the latent or the rope key lies in a cache."""

    plane: int
    start: int
    width: int

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.width)


@record
class Attention:
    """One call of paged attention."""

    q: tuple[Array, Array]  # [tokens, heads, width]: absorbed, and rope
    planes: tuple[Plane, ...]
    batch: Batch
    # float32 [3]: for the latent's and the rope key's share of a base-2 score, and for the result.
    factors: Array
    layer: Array | None
    parts: tuple[KeyPart, ...] = static()
    with_lse: bool = static()
