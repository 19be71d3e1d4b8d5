"""What preprocess and prolog both take, and give."""

import abc
from typing import Generic, NamedTuple

import chex
import numpy as np
from jax import Array

from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.operands import Activations, Norm, Projection, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.types import Leaf, placeholder


@record
class Side(Generic[Leaf]):
    """One more projection of x, in floats: for V4's compressors, or for an indexer."""

    projection: Projection[Leaf]
    dtype: np.dtype = static()  # of its result


@record
class DownWeights(Generic[Leaf]):
    """The weights that all heads share."""

    input_norm: Norm[Leaf] | None
    q_down: Projection[Leaf] | None  # Without a q rank, the up projection reads x itself.
    q_norm: Norm[Leaf] | None
    kv_down: Projection[Leaf]
    kv_norm: Norm[Leaf] | None
    sides: tuple[Side[Leaf], ...] = ()  # A layer adds these.
    # Ascend's prolog does not round the results of its 8-bit down projections.
    keeps_float32: bool = static(default=False)
    # Whether the up projection takes the q latent and then, beside it, what that was normed from.
    keeps_raw_q: bool = static(default=False)

    @property
    def projections(self) -> list[Projection[Leaf]]:
        """kv's, and then any of q's and the sides'."""
        own = [self.kv_down] if self.q_down is None else [self.kv_down, self.q_down]
        return own + [side.projection for side in self.sides]


class UpWeights(abc.ABC, Generic[Leaf]):
    """The weights that take the q latent to the heads. Every array has its heads in order."""

    @property
    @abc.abstractmethod
    def projections(self) -> list[Projection[Leaf]]:
        """One for each part of q. They share the first one's quantiser."""

    @property
    def matrices(self) -> list[Leaf]:
        """The large arrays, which have the heads on the first axis of a layer."""
        return [projection.weight for projection in self.projections]


class QPart(NamedTuple):
    """One head of one of the arrays that q comes in."""

    width: int
    dtype: np.dtype


@record
class QkvOperands(abc.ABC, Generic[Leaf]):
    x: Leaf  # [tokens, hidden]
    down: DownWeights[Leaf]
    up: UpWeights[Leaf]
    rope: Rope[Leaf] | None
    kv_codecs: tuple[Codec[Leaf], ...]  # one for each field of a kv row
    write: CacheWrite | None
    layer: LayerIndex[Leaf] | None  # It indexes the weights, the cache, or both.
    stacked_weights: bool = static()
    num_heads: int = static()
    rope_pairs: bool = static()  # whether RoPE turns neighbouring channels together, or halves
    head_major: bool = static()  # whether q's first part is `[heads, tokens, width]`
    return_q_latent: bool = static()
    # Whether the q latent is returned as the up projection takes it, or else in `dtype`.
    returns_latent_codes: bool = static(default=False)
    # With these two, x holds the codes that the first projections' quantisers would give.
    x_scale: Leaf | None = None
    out_dtype: np.dtype | None = static(default=None)
    return_gate_input: bool = static(default=False)

    @property
    def dtype(self) -> np.dtype:
        """That of the floats between the steps, and of the results."""
        return self.x.dtype if self.out_dtype is None else self.out_dtype

    @property
    @abc.abstractmethod
    def q_parts(self) -> tuple[QPart, ...]: ...

    @property
    @abc.abstractmethod
    def kv_widths(self) -> tuple[int, ...]:
        """The width of each field of a kv row."""

    @property
    @abc.abstractmethod
    def down_dtype(self) -> np.dtype:
        """What the results of the down projections are rounded to."""

    @property
    def rope_width(self) -> int:
        return 0 if self.rope is None else self.rope.cos.shape[1]

    @property
    def weight_layer(self) -> LayerIndex[Leaf] | None:
        return self.layer if self.stacked_weights else None

    @property
    def q_up(self) -> Projection[Leaf]:
        """The projection whose quantiser takes the q latent."""
        return self.up.projections[0]

    @property
    def head_width(self) -> int:
        """Of what `q_up` gives."""
        return self.q_up.fan_out // self.num_heads

    @property
    def shares_input(self) -> bool:
        """Whether q's first projection surely takes x as kv's does. Static scales are not known."""
        if self.x_scale is not None:
            return True
        q, kv = (self.down.q_down or self.q_up).quantizer, self.down.kv_down.quantizer
        if q is None or kv is None:
            return q is kv
        is_dynamic = q.affine is None and kv.affine is None
        return is_dynamic and (type(q), q.dtype, q.via_fp16) == (type(kv), kv.dtype, kv.via_fp16)

    @property
    def side_shares_input(self) -> bool:
        return self.down.kv_down.quantizer is None

    def kv_shapes(self) -> tuple[Array, ...]:
        """Of the results' `kv`."""
        fields = zip(self.kv_widths, self.kv_codecs, strict=True)
        return tuple(placeholder((len(self.x), width), codec.dtype) for width, codec in fields)

    def check(self) -> None:
        chex.assert_rank(self.x, 2)
        (tokens, hidden), down, layers = self.x.shape, self.down, layer_axis(self.weight_layer)
        if self.x_scale is None:
            chex.assert_type(self.x, float)
        else:
            assert down.input_norm is None
            for projection in (*down.projections, down.q_down or self.q_up):
                projection.check_codes(self.x, self.x_scale)
        rank = hidden if down.q_down is None else down.q_down.fan_out
        for projection in down.projections:
            projection.check(layers, fan_in=hidden)
        for side in down.sides:
            assert down.q_down is not None and side.projection.quantizer is None
        for projection in self.up.projections:
            projection.check(layers, fan_in=2 * rank if down.keeps_raw_q else rank)
            chex.assert_is_divisible(projection.fan_out, self.num_heads)
        norms = (down.input_norm, hidden), (down.q_norm, rank), (down.kv_norm, self.kv_widths[0])
        for norm, width in norms:
            if norm is not None:
                norm.check(layers, width)
        if self.rope is not None:
            chex.assert_shape(list(self.rope), (tokens, self.rope_width))
            chex.assert_type(list(self.rope), float)
        if self.write is not None:
            self.write.check(tokens, self.layer)


class QkvResults(NamedTuple, Generic[Leaf]):
    """Where the write was carried out there is `cache`, and otherwise `kv`."""

    q: tuple[Leaf, ...]  # `[tokens, heads, width]` for each of the operands' `q_parts`
    kv: tuple[Leaf, ...] | None  # each field of the rows, encoded
    q_latent: Activations[Leaf] | None
    cache: tuple[Leaf, ...] | None = None
    sides: tuple[Leaf, ...] = ()  # [tokens, out], for each of `down.sides`
    q_scale: Leaf | None = None  # float32: q's first part has codes, and this a scale for each head
    # Floats for an output gate: x after its norm or, with `keeps_raw_q`, the up projection's input.
    # It has whole tiles of rows, as a GPU's matmul takes them.
    gate_input: Leaf | None = None
