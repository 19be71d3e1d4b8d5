"""Finds a layer's projection, also where an export has fused it, split it or left it bare."""

import dataclasses

from mla_jax.checkpoint.formats import Coding, StoredProjection, read_projection
from mla_jax.checkpoint.kv_halves import KvHalves
from mla_jax.checkpoint.modules import STORED_FLOATS, Module, checked
from mla_jax.checkpoint.names import BARE_MATRICES, DOWN_MODULES, LayerNames
from mla_jax.checkpoint.quant_config import QuantConfig
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.models.config import Config
from mla_jax.models.families import family_of


def read_stored(
    module: Module, name: str, names: LayerNames, config: Config, quant_config: QuantConfig
) -> StoredProjection:
    """`module` is where `make_weights`' `name` usually lies."""
    if name in BARE_MATRICES:
        tensor = checked(names.tensors[module.name], STORED_FLOATS, [module.shape])
        return StoredProjection(tensor, None, Coding())
    if not (stand_ins := names.stand_ins(name)):
        return read_projection(module, quant_config)
    if name not in DOWN_MODULES:
        return StoredProjection(_halves(stand_ins, names, config), None, Coding())
    if config.mla_scale_q_lora or config.mla_scale_kv_lora:
        raise ValueError(
            f"{stand_ins[0]} is of an engine's export, and engines fold LongCat's gains into its "
            "norms: if this one did, pass mla_scale_q_lora=False and mla_scale_kv_lora=False, and "
            "otherwise load the original checkpoint"
        )
    shapes = family_of(config).matrix_shapes(config)
    parts = {own: shapes[own][0] for own in DOWN_MODULES if own in shapes}
    shape = sum(parts.values()), module.shape[1]
    fused = Module(names.tensors, stand_ins[0], shape, module.spellings)
    start = 0 if name == "q_a_proj" else parts.get("q_a_proj", 0)
    return _rows_of(read_projection(fused, quant_config), start, parts[name])


def _rows_of(fused: StoredProjection, start: int, count: int) -> StoredProjection:
    blocks = fused.coding.blocks
    if blocks is not None and start % blocks.block[0]:
        raise ValueError(
            f"{fused.weight} has {start} rows of q, expected whole blocks of {blocks.block[0]}: "
            "nothing says which scales the next rows have"
        )
    bias = None if fused.bias is None else fused.bias[start : start + count]
    return dataclasses.replace(fused, bias=bias, span=slice(start, start + count))


def _halves(modules: list[str], names: LayerNames, config: Config) -> KvHalves:
    heads, latent = config.num_attention_heads, config.kv_lora_rank or 0
    shapes = (heads, latent, config.qk_nope_head_dim or 0), (heads, config.v_head_dim or 0, latent)
    halves: list[Tensor] = []
    for name, shape in zip(modules, shapes, strict=True):
        half = Module(names.tensors, name, shape)
        if half.has("scales"):
            raise ValueError(f"{name} is stored as MLX's packed codes, expected floats")
        halves.append(
            half.tensor("weight", [halves[0].dtype] if halves else STORED_FLOATS, [shape])
        )
        half.expect_nothing_else()
    return KvHalves(*halves)
