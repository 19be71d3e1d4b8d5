"""What the weights of every family have in common."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.models.config import Config, head_width
from mla_jax.quant.projections import in_floats, offset_corrections
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Split, count_shards, divide
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.types import FLOATS, MeshAxis
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import BlockQuantizer, MxQuantizer, Norm, Projection, Quantizer
from pallas_kernels.common.records import megabytes, record, summary
from pallas_kernels.qkv.operands import DownWeights, UpWeights

Part = TypeVar("Part")

INPUT_NORM = "input_layernorm"


class TensorShapes(NamedTuple):
    """Some of a layer's tensors, by their names in `make_weights`."""

    matrices: Mapping[str, tuple[int, int]] = {}  # each projection's `[out, in]`
    norms: Mapping[str, int] = {}  # each norm's channels
    tables: Mapping[str, tuple[int, ...]] = {}  # arrays that are no module, kept in float32

    @property
    def names(self) -> list[str]:
        return [*self.matrices, *self.norms, *self.tables]


class LayerTensors(NamedTuple):
    """All that a layer was given, once it has been checked."""

    matrices: Mapping[str, Projection]
    norms: Mapping[str, Norm]
    tables: Mapping[str, Array]


@record
class SettledOutput(Projection):
    """An output projection from `to_arrays`, whose quantiser `make_weights` is to keep."""


class Weights(abc.ABC):
    """One layer, or a stack of layers, as a pytree.

    Only `config`, `kv_scale`, `to_arrays` and `sinks` are public.

    Each family of models has a subclass, which is repacked once into the form that all backends
    read. Tensors are named as in transformers.
    """

    config: Config
    down: DownWeights
    up: UpWeights
    stored_scale: Array | None  # `kv_scale`
    output: Projection | None  # the last projection, to the hidden size
    sinks: Array | None  # float32 [heads], for `paged_attention`, in a model that has them
    output_corrections: Array | None  # from `corrections_by_part`

    family_name: ClassVar[str]
    qkv_op: ClassVar[str]  # the op that takes x to this family's q and kv rows
    optional_matrices: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    @abc.abstractmethod
    def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
        """Each projection's `[out, in]`."""

    @staticmethod
    @abc.abstractmethod
    def norm_sizes(config: Config) -> dict[str, int]:
        """The channels of each norm inside the attention module."""

    @staticmethod
    def table_shapes(config: Config) -> dict[str, tuple[int, ...]]:
        """The arrays that are no module, and that the weights cannot do without."""
        return {}

    @staticmethod
    @abc.abstractmethod
    def float_matrices(config: Config) -> tuple[str, ...]:
        """These stay floats, whatever `quant` says."""

    @staticmethod
    @abc.abstractmethod
    def further_shapes(config: Config) -> TensorShapes:
        """What else the layer has. `qkv_op` needs none of it, and weights have all or none."""

    @classmethod
    @abc.abstractmethod
    def repack(cls, config: Config, tensors: LayerTensors, kv_scale: Array | None) -> Self:
        """Takes the tensors that those name, and `input_layernorm` if given."""

    @abc.abstractmethod
    def unpack(self) -> LayerTensors:
        """The reverse, for a stack too. It only moves values, and NumPy's stay in NumPy."""

    @usual_settings()
    def to_arrays(self, dtype: DTypeLike | None = None) -> dict[str, Array | Projection]:
        """The tensors as transformers names and orders them, with a stack's leading axis.

        `make_weights(weights.config, **arrays)` gives these weights again, to the byte.

        Args:
          dtype: makes every matrix an array of this float, and dequantises those in 8 bits. By
            default these stay a `Projection`, and the others keep their dtype.

        Returns:
          The arrays by their names in `make_weights`, with `kv_scale` if there is one. Norms and
          biases are float32.

        Raises:
          TypeError: `dtype` is no float that the ops take.
        """
        matrices, norms, tables = self.unpack()
        arrays: dict[str, Array | Projection | None] = {**tables, "kv_scale": self.kv_scale}
        for name, projection in matrices.items():
            if dtype is not None:
                projection = in_floats(projection, checks.dtype("dtype", dtype, FLOATS))
            arrays[name] = projection
            if projection.weight.dtype in FLOATS:
                arrays |= {name: projection.weight, f"{name}_bias": _flat(projection.bias)}
        for name, norm in norms.items():
            arrays |= {name: _flat(norm.gamma), f"{name}_bias": _flat(norm.beta)}
        return without_absent(arrays)

    @abc.abstractmethod
    def partition_specs(self, heads: MeshAxis, shards: int) -> Self:
        """What belongs to a head goes with it to one of `shards`, and the rest is replicated."""

    @abc.abstractmethod
    def check_is_whole(self) -> None:
        """Raises unless these weights can finish a layer."""

    @abc.abstractmethod
    def named_matrices(self) -> dict[str, Projection | Array | None]:
        """The large parts, for a summary."""

    def check_shards(self, shards: int) -> None:  # noqa: B027
        """Raises if whole heads are not all that a device's share needs."""

    def can_split(self, shards: int) -> bool:
        try:
            self.check_shards(shards)
        except ValueError:
            return False
        return self.num_heads % shards == 0

    @property
    def kv_scale(self) -> Array | None:
        """What the checkpoint's 8-bit cache divides by, in float32. A stack has one a layer.

        It is None if any layer has none.
        """
        return self.stored_scale

    @property
    def num_layers(self) -> int | None:
        """None unless the weights are stacked."""
        matrix = self.down.kv_down.weight
        return matrix.shape[0] if matrix.ndim == 3 else None

    def own_layer(self, layer: LayerIndex | None) -> LayerIndex | None:
        """A call's `layer` may index only its cache."""
        return None if self.num_layers is None else layer

    @property
    def num_heads(self) -> int:
        """It is read from the arrays, which may be one shard's."""
        rows = sum(projection.fan_out for projection in self.up.projections)
        heads, width = self._count_heads(), head_width(self.config)
        if rows != heads * width:
            raise ValueError(
                f"weights have {rows} rows of q, expected {heads} heads of {width}: "
                "shard every per-head array alike, by whole heads"
            )
        return heads

    @abc.abstractmethod
    def _count_heads(self) -> int: ...

    def __repr__(self) -> str:
        lines = [f"Weights({self.config.model_type}, {megabytes(self)})"]
        for name, part in self.named_matrices().items():
            if part is not None:
                matrix = part.weight if isinstance(part, Projection) else part
                lines.append(f"  {name:10}{summary(matrix):32}{megabytes(part):>10}")
        if self.kv_scale is not None:
            lines.append(f"  {'kv_scale':10}{summary(self.kv_scale)}")
        return "\n".join(lines)


def _flat(row: Array | None) -> Array | None:
    return None if row is None else row[..., 0, :]


def without_absent(parts: Mapping[str, Part | None]) -> dict[str, Part]:
    return {name: part for name, part in parts.items() if part is not None}


def check_weights(weights: object, family: type[Weights] = Weights) -> None:
    checks.instance("weights", weights, Weights, "load_layer, make_weights or random_weights")
    if isinstance(weights, Weights) and not isinstance(weights, family):
        raise ValueError(
            f"weights are of type {weights.config.model_type!r}, expected {family.family_name}: "
            f"call {weights.qkv_op}"
        )


def split_weights(axes: MeshAxes, weights: Weights) -> Split:
    check_weights(weights)
    divide(axes, axes.heads, weights.num_heads, f"weights have {weights.num_heads} heads")
    weights.check_shards(shards := count_shards(axes, axes.heads))
    return Split("weights", weights, weights.partition_specs(axes.heads, shards))


def for_split_inputs(output: Projection) -> Projection:
    """An input that would be scaled per token stays floats: its amax spans sharded heads."""
    if isinstance(output, SettledOutput):
        return Projection(**vars(output))
    return dataclasses.replace(output, quantizer=None) if has_token_scales(output) else output


def as_settled(output: Projection | None) -> Projection | None:
    """What `for_split_inputs` turns into `output`, also after `quantize_o_proj_input`."""
    if output is not None and has_token_scales(output):
        return SettledOutput(**vars(output))
    return output


def has_token_scales(projection: Projection) -> bool:
    is_dynamic = projection.quantizer is not None and projection.quantizer.affine is None
    return is_dynamic and not projection.has_block_inputs


def corrections_by_part(output: Projection, parts: int) -> Array | None:
    """`output.code_bias` as int32 `[parts, out]`: a row for each head's inputs, or each group's.

    A shard must cancel the offset in its own sums. Otherwise the shards' terms are far larger than
    their total, and so are the errors of rounding them.
    """
    if output.code_bias is None:
        return None
    assert output.quantizer is not None and output.quantizer.affine is not None
    return offset_corrections(output.weight, output.quantizer.affine[0, 1], parts)


def check_has_output(weights: Weights) -> None:
    check_weights(weights)
    weights.check_is_whole()


def quantize_o_proj_input(weights: Weights) -> Weights:
    """The same weights, whose 8-bit `o_proj` also takes 8-bit activations. No array is copied.

    Its product then runs at the 8-bit rate. The input is scaled for each token or, with block
    scales, for each block. On a mesh, a device scales a token by the peak of its own heads.

    Args:
      weights: for one layer or a stack. In V4, `o_b_proj` is the one that changes.

    Returns:
      `Weights` that share their arrays with those given.

    Raises:
      ValueError: they have no output projection, or one in floats.
      TypeError: `weights` are no `Weights`.
    """
    check_has_output(weights)
    assert weights.output is not None
    output = weights.output
    if output.weight.dtype in FLOATS:
        raise ValueError(
            f"weights have a {output.weight.dtype} o_proj, expected int8 or fp8: "
            "make or load them with quant="
        )
    if output.quantizer is not None:
        return weights
    kind = Quantizer if output.block_scale is None else BlockQuantizer
    kind = MxQuantizer if output.has_microscales else kind
    output = dataclasses.replace(output, quantizer=kind(output.weight.dtype))
    return dataclasses.replace(weights, output=output)  # type: ignore[type-var]


def channel_order(config: Config, width: int) -> np.ndarray:
    """The checkpoint's channel for each of ours, in a vector that ends with the rope channels."""
    start = width - config.qk_rope_head_dim
    rope = np.arange(start, width)
    if config.mla_use_nope:
        return np.arange(width)
    if config.rope_interleave and config.rope_order == "halves":
        rope = rope.reshape(-1, 2).T.ravel()
    elif not config.rope_interleave and config.rope_order == "pairs":
        rope = rope.reshape(2, -1).T.ravel()
    return np.concatenate([np.arange(start), rope])


def in_stored_order(config: Config, axis: int, array: Array) -> Array:
    """Undoes `channel_order` along an axis."""
    stored = np.argsort(channel_order(config, array.shape[axis]))
    if np.array_equal(stored, np.arange(len(stored))):
        return array
    return array.__array_namespace__().take(array, stored, axis=axis)


def join_by_head(heads: int, axis: int, *parts: Array) -> Array:
    """Joins parts that each have some channels of every head, along a negative axis."""
    before, after = parts[0].shape[:axis], parts[0].shape[axis:][1:]
    by_head = [part.reshape(*before, heads, -1, *after) for part in parts]
    joined = parts[0].__array_namespace__().concatenate(by_head, axis=axis)
    return joined.reshape(*before, -1, *after)


def join_heads(config: Config, heads: int, axis: int, *parts: Array) -> Array:
    """The same for q, whose channels go back to the checkpoint's order."""
    joined = join_by_head(heads, axis, *parts)
    by_head = joined.reshape(*joined.shape[:axis], heads, -1, *joined.shape[axis:][1:])
    return in_stored_order(config, axis, by_head).reshape(joined.shape)
