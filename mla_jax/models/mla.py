"""The weights of the V2/V3 family, which has every model with a latent and a rope key."""

import dataclasses
import functools
from typing import Self

import jax
import numpy as np
from jax import Array

from mla_jax.models import indexer
from mla_jax.models.config import Config, gate_width, head_width, input_width, row_widths
from mla_jax.models.indexer import HEAD_WEIGHTS, POOL_GATE, IndexerWeights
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
    join_by_head,
    join_heads,
    without_absent,
)
from mla_jax.quant.projections import float_matrix, map_outputs, take_rows
from mla_jax.quant.sharding import along, by_input, by_output, replicated
from mla_jax.runtime.types import MeshAxis
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import record, static
from pallas_kernels.mla_preprocess.operands import PreprocessUp
from pallas_kernels.qkv.operands import DownWeights

GATE, SINKS = "g_proj", "sinks"


@record
class MlaWeights(Weights):
    config: Config = static()
    down: DownWeights
    up: PreprocessUp
    value_up: Array | None = None  # [heads, v, latent]: the V half of `kv_b_proj`
    output: Projection | None = None
    stored_scale: Array | None = None
    indexer: IndexerWeights | None = None
    output_corrections: Array | None = None
    gate: Projection | None = None  # to the logits of the output gate, with its heads in order
    sinks: Array | None = None

    family_name = "the V2/V3 family"
    qkv_op = "mla_preprocess"
    optional_matrices = ("o_proj",)

    @staticmethod
    def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
        hidden, rank, heads = input_width(config), config.q_lora_rank, config.num_attention_heads
        (latent, rope), q_width = row_widths(config), heads * head_width(config)
        nope, v, gates = config.qk_nope_head_dim, config.v_head_dim, heads * gate_width(config)
        assert nope is not None and v is not None
        if rank is None:
            shapes = {"q_proj": (q_width, hidden)}
        elif config.fused_q_gate:
            shapes = {"q_a_proj": (rank, hidden), "q_b_proj": (q_width + gates, 2 * rank)}
        else:
            shapes = {"q_a_proj": (rank, hidden), "q_b_proj": (q_width, rank)}
        shapes |= {
            "kv_a_proj_with_mqa": (latent + rope, hidden),
            "kv_b_proj": (heads * (nope + v), latent),
            "o_proj": (config.hidden_size, heads * v),
        }
        if gates and not config.fused_q_gate:
            shapes[GATE] = gates, hidden
        return shapes

    @staticmethod
    def norm_sizes(config: Config) -> dict[str, int]:
        if not config.qk_latent_layernorm:
            return {}
        sizes = {} if config.q_lora_rank is None else {"q_a_layernorm": config.q_lora_rank}
        return sizes | {"kv_a_layernorm": row_widths(config)[0]}

    @staticmethod
    def table_shapes(config: Config) -> dict[str, tuple[int, ...]]:
        return {SINKS: (config.num_attention_heads,)} if config.learnable_sink else {}

    @staticmethod
    def float_matrices(config: Config) -> tuple[str, ...]:
        always = "kv_b_proj", HEAD_WEIGHTS, POOL_GATE
        return (*always, GATE) if config.output_gate == "head" else always

    @staticmethod
    def further_shapes(config: Config) -> TensorShapes:
        return indexer.tensor_shapes(config)

    @classmethod
    def repack(cls, config: Config, tensors: LayerTensors, kv_scale: Array | None) -> Self:
        """Parts q's nope rows from its rope rows, and `kv_b_proj`'s K half from its V half."""
        matrices, norms, tables = tensors
        (latent, rope), heads = row_widths(config), config.num_attention_heads
        nope, rows = head_width(config) - rope, channel_order(config, head_width(config))
        q_up = matrices["q_proj" if config.q_lora_rank is None else "q_b_proj"]
        kv_up = _as_floats(matrices["kv_b_proj"]).reshape(heads, -1, latent)
        down = DownWeights(
            input_norm=norms.get(INPUT_NORM),
            q_down=matrices.get("q_a_proj"),
            q_norm=norms.get("q_a_layernorm"),
            kv_down=take_rows(matrices["kv_a_proj_with_mqa"], channel_order(config, latent + rope)),
            kv_norm=norms.get("kv_a_layernorm"),
            keeps_raw_q=config.fused_q_gate,
        )
        up = PreprocessUp(
            q_nope_up=take_rows(q_up, rows[:nope], heads),
            q_rope_up=take_rows(q_up, rows[nope:], heads) if rope else None,
            absorb=kv_up[:, :nope],
        )
        gate = matrices.get(GATE)
        if config.fused_q_gate:
            gate = take_rows(q_up, len(rows) + np.arange(gate_width(config)), heads)
        weights = cls(
            config,
            down,
            up,
            value_up=kv_up[:, nope:],
            stored_scale=kv_scale,
            indexer=indexer.collect(tensors),
            gate=gate,
            sinks=tables.get(SINKS),
        )
        return weights.with_output(matrices["o_proj"]) if "o_proj" in matrices else weights

    def unpack(self) -> LayerTensors:
        config, down, absorb, heads = self.config, self.down, self.up.absorb, self.num_heads
        q_up = map_outputs(functools.partial(join_heads, config, heads), *self.up.projections)
        if config.fused_q_gate and self.gate is not None:
            q_up = map_outputs(functools.partial(join_by_head, heads), q_up, self.gate)
        kv_up = absorb.__array_namespace__().concatenate([absorb, self.value_up], axis=-2)
        matrices = {
            "q_a_proj": down.q_down,
            "q_proj" if down.q_down is None else "q_b_proj": q_up,
            "kv_a_proj_with_mqa": map_outputs(
                functools.partial(in_stored_order, config), down.kv_down
            ),
            "kv_b_proj": Projection(kv_up.reshape(*absorb.shape[:-3], -1, absorb.shape[-1])),
            "o_proj": as_settled(self.output),
            GATE: None if config.fused_q_gate else self.gate,
        }
        norms = {
            INPUT_NORM: down.input_norm,
            "q_a_layernorm": down.q_norm,
            "kv_a_layernorm": down.kv_norm,
        }
        tables = {SINKS: self.sinks}
        if self.indexer is not None:
            own = indexer.unpack(self.indexer)
            matrices.update(own.matrices)
            norms.update(own.norms)
            tables.update(own.tables)
        return LayerTensors(without_absent(matrices), without_absent(norms), without_absent(tables))

    @property
    def scaled_down(self) -> DownWeights:
        """`down`, with any gain on the latent in its norm. Stored so, it could not be undone."""
        if not self.config.mla_scale_kv_lora:
            return self.down
        gain = (self.config.hidden_size / row_widths(self.config)[0]) ** 0.5
        kv_norm = jax.tree.map(lambda vector: vector * gain, self.down.kv_norm)
        return dataclasses.replace(self.down, kv_norm=kv_norm)

    def with_output(self, output: Projection) -> Self:
        corrections = corrections_by_part(output, self.config.num_attention_heads)
        return dataclasses.replace(
            self, output=for_split_inputs(output), output_corrections=corrections
        )

    def check_is_whole(self) -> None:
        if self.output is None:
            raise ValueError("weights have no output projection: pass o_proj to make_weights")

    def partition_specs(self, heads: MeshAxis, shards: int) -> Self:
        rope_up = self.up.q_rope_up
        up = PreprocessUp(
            q_nope_up=by_output(self.up.q_nope_up, heads),
            q_rope_up=None if rope_up is None else by_output(rope_up, heads),
            absorb=along(self.up.absorb, -3, heads),
        )
        # All heads share one selection, so every device has the whole indexer, and none is sent.
        return dataclasses.replace(
            replicated(self),
            up=up,
            value_up=along(self.value_up, -3, heads),
            output=None if self.output is None else by_input(self.output, heads),
            output_corrections=along(self.output_corrections, -2, heads),
            gate=None if self.gate is None else by_output(self.gate, heads),
            sinks=along(self.sinks, -1, heads),
        )

    def check_shards(self, shards: int) -> None:
        if shards == 1 or self.output is None or self.output.block_scale is None:
            return
        if (width := self.output.fan_in // shards) % (block := self.output.scale_block):
            raise ValueError(
                f"weights give each of {shards} devices {width} inputs of o_proj, expected a "
                f'multiple of its scale blocks\' {block}: use fewer devices, or quant="fp8"'
            )

    def named_matrices(self) -> dict[str, Projection | Array | None]:
        return {
            "q_down": self.down.q_down,
            "kv_down": self.down.kv_down,
            "q_nope_up": self.up.q_nope_up,
            "q_rope_up": self.up.q_rope_up,
            "absorb": self.up.absorb,
            "value_up": self.value_up,
            "gate": self.gate,
            "output": self.output,
            "index_q": None if self.indexer is None else self.indexer.q_up,
            "index_k": None if self.indexer is None else self.indexer.k_down,
        }

    def _count_heads(self) -> int:
        return self.up.absorb.shape[-3]


def _as_floats(kv_up: Projection) -> Array:
    if kv_up.bias is not None:
        raise ValueError("kv_b_proj has a bias, expected none: absorption cannot apply it")
    return float_matrix(kv_up)
