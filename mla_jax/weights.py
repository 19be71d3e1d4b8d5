"""A layer's weights, repacked once into the form that every backend reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax import checks
from mla_jax.checks import BF16, FLOATS
from mla_jax.config import V4, Config, check_config, head_width, row_widths
from mla_jax.quantization import QUANTS, as_row, float_weight, quantize, take_rows
from pallas_kernels.operands import Layer, Norm, Projection, megabytes, record, static, summary


@record
class Weights:
    """One layer, as a pytree. Only `config` is public."""

    config: Config = static()
    front: Layer
    value_up: Array | None = None  # [heads, v, latent]
    output: Projection | None = None

    def __repr__(self) -> str:
        names = "q_down", "kv_down", "q_up", "q_rope_up", "absorb"
        parts = {name: getattr(self.front, name) for name in names}
        parts |= {"value_up": self.value_up, "output": self.output}
        lines = (
            f"\n  {name:10}{summary(getattr(part, 'weight', part)):32}{megabytes(part):>10}"
            for name, part in parts.items()
            if part is not None
        )
        return f"Weights({self.config.model_type}, {megabytes(self)}){''.join(lines)}"


def check_weights(weights: Any) -> None:
    checks.instance("weights", weights, Weights, "load_layer, make_weights or random_weights")


def count_heads(weights: Weights) -> int:
    """From the arrays, which may be one shard's."""
    front, width = weights.front, head_width(weights.config)
    rows = sum(p.weight.shape[-2] for p in (front.q_up, front.q_rope_up) if p is not None)
    heads = rows // width if front.absorb is None else front.absorb.shape[-3]
    if rows != heads * width:
        raise ValueError(
            f"weights have {rows} rows of q, expected {heads} heads of {width}: "
            "shard every per-head array alike, by whole heads"
        )
    return heads


def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """Each projection's `[out, in]`, by its name in transformers."""
    hidden, rank, heads = config.hidden_size, config.q_lora_rank, config.num_attention_heads
    q_width, row = heads * head_width(config), row_widths(config)
    if rank is None:
        shapes = {"q_proj": (q_width, hidden)}
    else:
        shapes = {"q_a_proj": (rank, hidden), "q_b_proj": (q_width, rank)}
    if config.model_type == V4:
        return shapes | {"kv_proj": (row[0], hidden)}
    per_head = (config.qk_nope_head_dim or 0) + (config.v_head_dim or 0)
    return shapes | {
        "kv_a_proj_with_mqa": (sum(row), hidden),
        "kv_b_proj": (heads * per_head, row[0]),
        "o_proj": (hidden, heads * (config.v_head_dim or 0)),
    }


def norm_sizes(config: Config) -> dict[str, int]:
    """Each inner norm's channels, by its name in transformers: q's, if it has one, then kv's."""
    q, kv = (
        ("q_a_norm", "kv_norm") if config.model_type == V4 else ("q_a_layernorm", "kv_a_layernorm")
    )
    sizes = {} if config.q_lora_rank is None else {q: config.q_lora_rank}
    return sizes | {kv: row_widths(config)[0]}


def make_weights(config: Config, *, quant: str | None = None, **arrays: Any) -> Weights:
    """Repacks your own tensors, named and shaped as in transformers.

    V2/V3 family: `q_a_proj`, `q_a_layernorm` and `q_b_proj` (or `q_proj` without a q rank),
    `kv_a_proj_with_mqa`, `kv_a_layernorm`, `kv_b_proj`, and for `attention_layer`, `o_proj`.
    V4: `q_a_proj`, `q_a_norm`, `q_b_proj`, `kv_proj`, `kv_norm`.
    Optional: `input_layernorm`, which the ops then apply to x, and `<norm>_bias` for any norm.

    A projection is a float `[out, in]` array, which is quantised as `quant` says, or the result of
    `quantize`, which is kept as it is. Absorption runs in floats, so `kv_b_proj` is dequantised.
    """
    check_config(config)
    checks.one_of("quant", quant, QUANTS)
    arrays = {name: value for name, value in arrays.items() if value is not None}
    shapes, sizes = matrix_shapes(config), norm_sizes(config)
    _check_names(arrays, [*shapes, *sizes], norms=["input_layernorm", *sizes])
    matrices = {
        name: _projection(name, arrays[name], shape, None if name == "kv_b_proj" else quant)
        for name, shape in shapes.items()
        if name in arrays
    }

    def norm(name: str, size: int, eps: float) -> Norm:
        names = name, f"{name}_bias"
        return Norm(eps, *(as_row(n, arrays[n], size) if n in arrays else None for n in names))

    input_norm = None
    if "input_layernorm" in arrays:
        input_norm = norm("input_layernorm", config.hidden_size, config.rms_norm_eps)
    *q_norm, kv_norm = (norm(name, size, config.latent_norm_eps) for name, size in sizes.items())
    shared: dict[str, Any] = {
        "input_norm": input_norm,
        "q_down": matrices.get("q_a_proj"),
        "q_norm": q_norm[0] if q_norm else None,
    }
    q_up = matrices.get("q_b_proj") or matrices["q_proj"]
    head, heads = _rope_last(config, head_width(config)), config.num_attention_heads
    q_rows = np.arange(heads)[:, None] * len(head) + head
    kv_rows = _rope_last(config, sum(row_widths(config)))

    if config.model_type == V4:
        kv_down = take_rows(matrices["kv_proj"], kv_rows)
        # V4 norms a row before it rotates it, so the norm's weights follow their channels.
        kv_norm = jax.tree.map(lambda vector: vector[:, kv_rows], kv_norm)
        q_up = take_rows(q_up, q_rows.ravel())
        return Weights(config, Layer(**shared, kv_down=kv_down, kv_norm=kv_norm, q_up=q_up))

    nope = len(head) - config.qk_rope_head_dim
    kv_up = _float_kv_up(matrices["kv_b_proj"]).reshape(heads, -1, row_widths(config)[0])
    front = Layer(
        **shared,
        kv_down=take_rows(matrices["kv_a_proj_with_mqa"], kv_rows),
        kv_norm=kv_norm,
        q_up=take_rows(q_up, q_rows[:, :nope].ravel()),
        q_rope_up=take_rows(q_up, q_rows[:, nope:].ravel()),
        absorb=kv_up[:, :nope],
    )
    weights = Weights(config, front, kv_up[:, nope:])
    return with_output(weights, matrices["o_proj"]) if "o_proj" in matrices else weights


def _check_names(arrays: dict[str, Any], names: list[str], norms: list[str]) -> None:
    required = [name for name in names if name != "o_proj"]
    optional = [*{*names} - {*required}, "input_layernorm", *(f"{name}_bias" for name in norms)]
    if unknown := [name for name in arrays if name not in (*required, *optional)]:
        raise ValueError(f"unknown arrays {unknown}: this config takes {required}, and {optional}")
    if "input_layernorm_bias" in arrays:
        required = [*required, "input_layernorm"]
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"missing arrays {missing}: this config needs {required}")


def _projection(name: str, value: Any, shape: tuple[int, int], quant: str | None) -> Projection:
    is_projection = isinstance(value, Projection)
    checks.array(name, value.weight if is_projection else value, out=shape[0], fan_in=shape[1])
    if is_projection:
        return value
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize == 1:
        raise TypeError(
            f"{name} has dtype {value.dtype}, expected {checks.either(FLOATS)}. "
            "Codes need their scale: pass quantize(codes, quant, scale=...)"
        )
    return quantize(value, quant)


def _float_kv_up(projection: Projection) -> Array:
    if projection.bias is not None:
        raise ValueError("kv_b_proj has a bias, expected none: absorption cannot apply it")
    is_float = projection.weight.dtype in FLOATS
    return projection.weight if is_float else float_weight(projection).astype(BF16)


def with_output(weights: Weights, projection: Projection) -> Weights:
    """A token's peak spans heads, which may lie on several devices. So its input stays floats."""
    if projection.quantizer is not None and projection.quantizer.affine is None:
        projection = dataclasses.replace(projection, quantizer=None)
    return dataclasses.replace(weights, output=projection)


def _rope_last(config: Config, width: int) -> np.ndarray:
    """The checkpoint's channel for each of ours, in a vector that ends with the rope channels."""
    start = width - config.qk_rope_head_dim
    rope = np.arange(start, width)
    if config.rope_interleave and config.rope_order == "halves":
        rope = rope.reshape(-1, 2).T.ravel()
    elif not config.rope_interleave and config.rope_order == "pairs":
        rope = rope.reshape(2, -1).T.ravel()
    return np.concatenate([np.arange(start), rope])
