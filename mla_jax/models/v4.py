"""The weights of DeepSeek-V4."""

import dataclasses
import functools
from typing import Self

import jax
from jax import Array

from mla_jax.models import compressor
from mla_jax.models.compressor import FLOAT_MATRICES, CompressorWeights
from mla_jax.models.config import Config, head_width
from mla_jax.models.weights import (
    INPUT_NORM,
    LayerTensors,
    TensorShapes,
    Weights,
    as_settled,
    channel_order,
    corrections_by_part,
    for_split_inputs,
    in_stored_order,
    join_heads,
    without_absent,
)
from mla_jax.quant.projections import map_outputs, take_rows, with_float_inputs
from mla_jax.quant.sharding import along, by_input, by_output, replicated
from mla_jax.runtime.types import MeshAxis
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import record, static
from pallas_kernels.mla_prolog.operands import PrologUp
from pallas_kernels.qkv.operands import DownWeights


@record
class V4Weights(Weights):
    config: Config = static()
    down: DownWeights
    up: PrologUp
    stored_scale: Array | None = None
    # The prolog needs none of the rest.
    sinks: Array | None = None  # float32 [heads]
    group_down: Projection | None = None  # [groups * o_lora_rank, channels of a group of heads]
    output: Projection | None = None
    compressor: CompressorWeights | None = None
    index_q_up: Projection | None = None
    output_corrections: Array | None = None

    family_name = "DeepSeek-V4"
    qkv_op = "mla_prolog"

    @staticmethod
    def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
        hidden, rank, width = config.hidden_size, config.q_lora_rank, head_width(config)
        assert rank is not None
        return {
            "q_a_proj": (rank, hidden),
            "q_b_proj": (config.num_attention_heads * width, rank),
            "kv_proj": (width, hidden),
        }

    @staticmethod
    def norm_sizes(config: Config) -> dict[str, int]:
        assert config.q_lora_rank is not None
        return {"q_a_norm": config.q_lora_rank, "kv_norm": head_width(config)}

    @staticmethod
    def float_matrices(config: Config) -> tuple[str, ...]:
        return FLOAT_MATRICES

    @staticmethod
    def further_shapes(config: Config) -> TensorShapes:
        assert config.o_groups is not None and config.o_lora_rank is not None
        heads, ranks = config.num_attention_heads, config.o_groups * config.o_lora_rank
        group_width, rest = divmod(heads * head_width(config), config.o_groups)
        if rest:  # Such a config serves only the prolog.
            return TensorShapes()
        output = {"o_a_proj": (ranks, group_width), "o_b_proj": (config.hidden_size, ranks)}
        matrices, norms, tables = compressor.tensor_shapes(config)
        return TensorShapes({**output, **matrices}, norms, {"sinks": (heads,), **tables})

    @classmethod
    def repack(cls, config: Config, tensors: LayerTensors, kv_scale: Array | None) -> Self:
        """Puts the rope channels into `config.rope_order`."""
        (matrices, norms, tables), channels = tensors, channel_order(config, head_width(config))
        down = DownWeights(
            input_norm=norms.get(INPUT_NORM),
            q_down=matrices["q_a_proj"],
            q_norm=norms["q_a_norm"],
            kv_down=take_rows(matrices["kv_proj"], channels),
            # A row is normed before it is rotated, so the norm's weights follow their channels.
            kv_norm=jax.tree.map(lambda vector: vector[:, channels], norms["kv_norm"]),
        )
        up = PrologUp(take_rows(matrices["q_b_proj"], channels, config.num_attention_heads))
        if "sinks" not in tables:
            return cls(config, down, up, kv_scale)
        assert config.o_groups is not None
        return cls(
            config,
            down,
            up,
            kv_scale,
            sinks=tables["sinks"],
            # DeepSeek's own code leaves this input in floats too.
            group_down=with_float_inputs(matrices["o_a_proj"]),
            output=for_split_inputs(matrices["o_b_proj"]),
            output_corrections=corrections_by_part(matrices["o_b_proj"], config.o_groups),
            compressor=compressor.collect(config, tensors),
            index_q_up=matrices.get(compressor.INDEX_Q),
        )

    def unpack(self) -> LayerTensors:
        config, down = self.config, self.down
        restore = functools.partial(in_stored_order, config)
        join = functools.partial(join_heads, config, self.num_heads)
        matrices = {
            "q_a_proj": down.q_down,
            "q_b_proj": map_outputs(join, self.up.q_up),
            "kv_proj": map_outputs(restore, down.kv_down),
            "o_a_proj": self.group_down,
            "o_b_proj": as_settled(self.output),
            compressor.INDEX_Q: self.index_q_up,
        }
        norms = {
            INPUT_NORM: down.input_norm,
            "q_a_norm": down.q_norm,
            "kv_norm": jax.tree.map(functools.partial(restore, -1), down.kv_norm),
        }
        tables = {"sinks": self.sinks}
        if self.compressor is not None:
            own = compressor.unpack(config, self.compressor)
            matrices.update(own.matrices)
            norms.update(own.norms)
            tables.update(own.tables)
        return LayerTensors(without_absent(matrices), without_absent(norms), without_absent(tables))

    def check_is_whole(self) -> None:
        config, heads = self.config, self.num_heads
        if self.group_down is None:
            needed = self.further_shapes(config).names
            cure = f"load them without prolog_only, or make them with {needed}"
            if not needed:
                cure = f"o_groups={config.o_groups} must divide the heads' channels"
            raise ValueError(f"weights have only the prolog's tensors, expected all: {cure}")
        if self.num_groups * self.group_down.fan_in != heads * head_width(config):
            raise ValueError(
                f"weights have {heads} of {config.num_attention_heads} heads on a device, expected "
                f"whole groups of o_a_proj: split them over a divisor of o_groups={config.o_groups}"
                " devices, which with scales in blocks leaves each whole blocks of the inputs of "
                "o_b_proj"
            )

    @property
    def num_groups(self) -> int:
        """It is read from the arrays, which may be one shard's."""
        assert self.group_down is not None and self.config.o_lora_rank is not None
        return self.group_down.fan_out // self.config.o_lora_rank

    def partition_specs(self, heads: MeshAxis, shards: int) -> Self:
        """Groups that cannot be split stay whole, so that the prolog runs on any such mesh."""
        specs = dataclasses.replace(
            replicated(self),
            up=PrologUp(by_output(self.up.q_up, heads)),
            sinks=along(self.sinks, -1, heads),
        )
        if self.group_down is None or self.output is None or self.num_groups % shards:
            return specs
        cuts_blocks = self.output.fan_in // shards % self.output.scale_block
        if self.output.block_scale is not None and cuts_blocks:
            return specs
        return dataclasses.replace(
            specs,
            group_down=by_output(self.group_down, heads),
            output=by_input(self.output, heads),
            output_corrections=along(self.output_corrections, -2, heads),
        )

    def named_matrices(self) -> dict[str, Projection | Array | None]:
        return {
            "q_down": self.down.q_down,
            "kv_down": self.down.kv_down,
            "q_up": self.up.q_up,
            "compress": None if self.compressor is None else self.compressor.projection,
            "index_q": self.index_q_up,
            "groups": self.group_down,
            "output": self.output,
        }

    def _count_heads(self) -> int:
        return self.up.q_up.fan_out // head_width(self.config)
