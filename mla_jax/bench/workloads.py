"""What `bench` times and `report` compiles: each op, its plain version, and its floor."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.bench import plain
from mla_jax.bench.hardware import Hardware
from mla_jax.cli.compare import front_op

FRONTS = {
    "v3": ("deepseek-v3", 128),
    "v3-16": ("deepseek-v3", 16),
    "v4": ("deepseek-v4", 64),
}
ATTENTIONS = {"attention": 128, "attention-16": 16}
NAMES = (*FRONTS, "matmul", *ATTENTIONS)
CONTEXT = 4096
_PAGE_SIZE, _LARGEST_DECODE = 128, 128


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()  # the cache, which is then the last result


class Workload(NamedTuple):
    ours: Call
    plain: Call  # its function also takes a `plain.JaxOps` first
    floor_bytes: int  # weights, inputs and outputs, each moved once
    operations: dict[str, int]  # of the matmuls, by their operands' dtype
    indices: tuple[np.ndarray, ...] = ()  # the integers that steer the kernel

    def roofline(self, hardware: Hardware) -> float:
        peak = hardware.peak
        compute = sum(n / peak.get(kind, peak["bfloat16"]) for kind, n in self.operations.items())
        return max(self.floor_bytes / hardware.bandwidth, compute)


def make(name: str, tokens: int, quant: str, layout: str | None, *, real: bool) -> Workload:
    """With random data if `real`, and else with shapes. Attention decodes `tokens` sequences."""

    def build(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if real else jax.eval_shape(function, *arguments)

    if name in ATTENTIONS:
        return _attention(build, ATTENTIONS[name], tokens, layout)
    if name in FRONTS:
        return _front(
            build,
            mla.preset(FRONTS[name][0], num_attention_heads=FRONTS[name][1]),
            tokens,
            quant,
            layout,
        )
    x, w = build(lambda: (_normal(tokens, 1536), _normal(24576, 1536)))
    projection = build(lambda w: mla.quantize(w, quant), w)
    return Workload(
        Call(mla.quant_matmul, (x, projection)),
        Call(plain.linear, (x, *build(plain.joined, projection))),
        _nbytes(x, projection) + tokens * len(w) * 2,
        {str(projection.weight.dtype): 2 * tokens * w.size},
    )


def _front(build: Any, config: mla.Config, tokens: int, quant: str, layout: str | None) -> Workload:
    weights = build(lambda: mla.random_weights(jax.random.key(0), config, quant))
    # Decode writes into a page for each token, and prefill along its pages.
    slots = np.arange(tokens, dtype=np.int32) * (_PAGE_SIZE + 1 if tokens <= _LARGEST_DECODE else 1)
    pages = _LARGEST_DECODE + 1 + tokens // _PAGE_SIZE
    x, tables = build(lambda: (_normal(tokens, config.hidden_size), mla.rope_tables(config, slots)))
    cache = build(lambda: mla.init_cache(config, pages, layout=layout))
    flat = build(lambda: jnp.zeros((pages * _PAGE_SIZE, sum(cache.widths)), jnp.bfloat16))
    on_device, front = build(jnp.asarray, slots), weights.front

    projections = [
        p for p in (front.q_down, front.kv_down, front.q_up, front.q_rope_up) if p is not None
    ]
    operations = collections.Counter(
        {"bfloat16": 0 if front.absorb is None else 2 * tokens * front.absorb.size}
    )
    for projection in projections:
        kind = "bfloat16" if projection.quantizer is None else str(projection.weight.dtype)
        operations[kind] += 2 * tokens * projection.weight.size
    results = jax.eval_shape(front_op(weights), x, weights, *tables)
    return Workload(
        Call(_q_and_cache, (x, weights, *tables, cache, on_device), (4,)),
        Call(plain.front, (x, build(plain.plain_weights, weights), *tables, flat, on_device), (4,)),
        _nbytes(x, front, tables, slots, results),
        dict(operations),
        (slots,),
    )


def _q_and_cache(x: Any, weights: mla.Weights, *rest: Any) -> tuple[Any, mla.Cache]:
    fields = dict(vars(front_op(weights)(x, weights, *rest)))
    cache = fields.pop("cache")
    return tuple(fields.values()), cache


def _attention(build: Any, heads: int, sequences: int, layout: str | None) -> Workload:
    config, pages = mla.preset("deepseek-v3"), sequences * CONTEXT // _PAGE_SIZE
    table = np.random.default_rng(0).permutation(pages).reshape(sequences, -1)
    indices = tuple(
        np.int32(a) for a in (table, np.full(sequences, CONTEXT), np.arange(sequences + 1))
    )
    empty = jax.eval_shape(lambda: mla.init_cache(config, pages, layout=layout))
    cache = build(lambda: jax.tree.map(lambda array: _normal(*array.shape), empty))
    q = build(lambda: [_normal(sequences, heads, width) for width in cache.widths])
    batch, width = [build(jnp.asarray, array) for array in indices], sum(cache.widths)
    rows = build(lambda: _normal(pages, _PAGE_SIZE, width))
    return Workload(
        Call(
            functools.partial(mla.paged_attention, sm_scale=plain.SOFTMAX_SCALE),
            (*q, cache, *batch),
        ),
        Call(plain.decode_attention, (*q, rows, *batch[:2])),
        _nbytes(q, q[0], rows),
        {"bfloat16": 2 * sequences * heads * CONTEXT * (width + cache.widths[0])},
        indices,  # type: ignore[arg-type]
    )


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape, jnp.bfloat16)


def _nbytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))
