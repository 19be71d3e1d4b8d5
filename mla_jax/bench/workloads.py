"""What `bench` times and `report` compiles: each op, its plain version, and its floor."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.bench import plain
from mla_jax.bench.hardware import Hardware
from mla_jax.bench.libraries import Jax
from mla_jax.checks import BF16
from mla_jax.cli.compare import front_op
from mla_jax.config import row_widths
from mla_jax.synthetic import random_batch
from pallas_kernels.operands import Projection, nbytes
from pallas_kernels.tile_math import bits_dtype, round_up

FRONTS = {
    "v3": ("deepseek-v3", 128),
    "v3-16": ("deepseek-v3", 16),
    "v4": ("deepseek-v4", 64),
    # Ascend's prolog keeps its down projections in bfloat16.
    "v4-mixed": ("deepseek-v4", 64),
}
# These give the heads. An attention or a layer decodes sequences, and a prefill is one prompt.
ATTENTIONS = {"attention": 128, "attention-16": 16}
PREFILLS = {"prefill": 128, "prefill-16": 16}
LAYERS = {"layer": 128, "layer-16": 16}
NAMES = (*FRONTS, "matmul", *ATTENTIONS, *PREFILLS, *LAYERS)
QUANTS = "float", "int8", "int8_static", "fp8", "fp8_block"
CONTEXT = 4096
_PAGE_SIZE, _LARGEST_DECODE = 128, 128


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()  # the cache, which is then the last result


class Workload(NamedTuple):
    ours: Call  # Its function also takes `implementation=`.
    plain: Call  # Its function also takes a `libraries.Jax` first.
    floor_bytes: int  # weights, inputs and outputs, each moved once
    operations: dict[str, int]  # of the matmuls, by their operands' dtype
    indices: tuple[np.ndarray, ...] = ()  # the integers that steer the kernel

    def roofline(self, hardware: Hardware) -> float:
        peak = hardware.peak
        compute = sum(n / peak.get(kind, peak["bfloat16"]) for kind, n in self.operations.items())
        return max(self.floor_bytes / hardware.bandwidth, compute)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a workload is made for."""

    platform: str
    quant: str = "int8"
    cache_dtype: np.dtype = BF16
    has_data: bool = True  # Without data, arrays are shapes.

    def build(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.has_data:
            return jax.eval_shape(function, *arguments)
        return jax.jit(function)(*arguments)

    def normal(self, *shape: int) -> Any:
        if not self.has_data:
            return jax.ShapeDtypeStruct(shape, BF16)
        return jax.device_put(np.resize(_noise(), shape))


def make(name: str, tokens: int, setup: Setup) -> Workload:
    if name in FRONTS:
        model, heads = FRONTS[name]
        config = mla.preset(model, num_attention_heads=heads)
        return _front(setup, *_weights(setup, config, name == "v4-mixed"), tokens)
    if name == "matmul":
        return _matmul(setup, tokens)
    config = mla.preset("deepseek-v3", num_attention_heads=(ATTENTIONS | PREFILLS | LAYERS)[name])
    if name in LAYERS:
        return _layer(setup, *_weights(setup, config, False), tokens)
    return (_decode if name in ATTENTIONS else _prefill)(setup, config, tokens)


@functools.cache
def _noise() -> np.ndarray:
    """Arrays repeat these values. Their count is prime, so that no two rows are alike."""
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(BF16)


@functools.lru_cache(maxsize=8)
def _weights(
    setup: Setup, config: mla.Config, has_float_down: bool
) -> tuple[mla.Weights, plain.PlainWeights]:
    def random_weights() -> mla.Weights:
        key = jax.random.key(0)
        weights = mla.random_weights(key, config, None if setup.quant == "float" else setup.quant)
        if not has_float_down:
            return weights
        front = dataclasses.replace(mla.random_weights(key, config).front, q_up=weights.front.q_up)
        return dataclasses.replace(weights, front=front)

    weights = setup.build(random_weights)
    return weights, setup.build(plain.plain_weights, weights)


def _caches(setup: Setup, config: mla.Config, pages: int, *, is_full: bool) -> tuple[Any, Any]:
    """Ours, and the baselines' `[pages, page_size, width]`, with the same rows."""
    dtype, widths, slots = setup.cache_dtype, row_widths(config), pages * _PAGE_SIZE
    on_tpu = setup.platform == "tpu"
    layout = "split" if dtype == jnp.int8 else "packed" if on_tpu else "rows"
    scale = plain.CACHE_SCALE if dtype.itemsize == 1 else None
    # At any other width, XLA would copy a TPU's whole cache to write a row.
    width = round_up(sum(widths), 128) if on_tpu else sum(widths)

    def both(rows: Array | None) -> tuple[mla.Cache, Array]:
        cache = mla.init_cache(config, pages, _PAGE_SIZE, dtype, layout=layout, scale=scale)
        flat = jnp.zeros((slots, width), bits_dtype(dtype))
        if rows is not None:
            cache = _filled(cache, rows)
            flat = flat.at[:, : sum(widths)].set(
                plain.encode(Jax(setup.platform), rows, str(dtype))
            )
        return cache, flat.reshape(pages, _PAGE_SIZE, width)

    return setup.build(both, setup.normal(slots, sum(widths)) if is_full else None)


def _filled(cache: mla.Cache, rows: Array) -> mla.Cache:
    latent, k_rope = jnp.split(rows, cache.widths[:1], axis=1)
    return mla.write_cache(cache, latent, k_rope, jnp.arange(len(rows)), implementation="xla")


def _operations(tokens: int, *matrices: Projection | Array | None) -> collections.Counter[str]:
    operations: collections.Counter[str] = collections.Counter()
    for matrix in matrices:
        if isinstance(matrix, Projection):
            kind = "bfloat16" if matrix.quantizer is None else str(matrix.weight.dtype)
            operations[kind] += 2 * tokens * matrix.weight.size
        elif matrix is not None:
            operations["bfloat16"] += 2 * tokens * matrix.size
    return operations


def _front_operations(tokens: int, weights: mla.Weights) -> collections.Counter[str]:
    front = weights.front
    return _operations(
        tokens, front.q_down, front.kv_down, front.q_up, front.q_rope_up, front.absorb
    )


def _matmul(setup: Setup, tokens: int) -> Workload:
    """DeepSeek-V3's up projection."""
    x, w = setup.normal(tokens, 1536), setup.normal(24576, 1536)

    def quantize(w: Array) -> Projection:
        if setup.quant == "int8_static":
            return mla.quantize(w, "int8", input_scale=0.035, input_offset=3)
        return mla.quantize(w, None if setup.quant == "float" else setup.quant)

    projection = setup.build(quantize, w)
    return Workload(
        Call(mla.quant_matmul, (x, projection)),
        Call(plain.matmul, (x, setup.build(plain.joined, projection))),
        nbytes(x, projection) + tokens * len(w) * 2,
        _operations(tokens, projection),
    )


def _front(setup: Setup, weights: mla.Weights, theirs: plain.PlainWeights, tokens: int) -> Workload:
    config = weights.config
    # Decode writes into a page for each token, and prefill along its pages.
    slots = np.arange(tokens, dtype=np.int32) * (_PAGE_SIZE + 1 if tokens <= _LARGEST_DECODE else 1)
    cache, pages = _caches(setup, config, _LARGEST_DECODE + 1 + tokens // _PAGE_SIZE, is_full=False)
    flat = setup.build(lambda pages: pages.reshape(-1, pages.shape[2]), pages)
    x, on_device = setup.normal(tokens, config.hidden_size), setup.build(jnp.asarray, slots)
    tables = setup.build(lambda: mla.rope_tables(config, slots))
    results = jax.eval_shape(
        functools.partial(front_op(weights), implementation="xla"), x, weights, *tables
    )
    baseline = functools.partial(plain.front, cache_dtype=str(setup.cache_dtype))
    theirs = theirs._replace(value_up=None, output=None)
    weights = dataclasses.replace(weights, value_up=None, output=None)
    return Workload(
        Call(_q_and_cache, (x, weights, *tables, cache, on_device), (4,)),
        Call(baseline, (x, theirs, *tables, flat, on_device), (4,)),
        nbytes(x, weights, tables, slots, results),
        _front_operations(tokens, weights),
        (slots,),
    )


def _q_and_cache(
    x: Array, weights: mla.Weights, *rest: Any, implementation: str | None = None
) -> tuple[Any, mla.Cache]:
    fields = dict(vars(front_op(weights)(x, weights, *rest, implementation=implementation)))
    cache = fields.pop("cache")
    return tuple(fields.values()), cache


def _attention_options(setup: Setup, config: mla.Config) -> dict[str, Any]:
    return {"cache_dtype": str(setup.cache_dtype), "sm_scale": config.softmax_scale}


def _key_cost(setup: Setup, config: mla.Config, sequences: int) -> tuple[int, int]:
    """The bytes and operations of absorbed attention in decode."""
    (latent, rope), keys = row_widths(config), sequences * CONTEXT
    operations = 2 * keys * config.num_attention_heads * (2 * latent + rope)
    return keys * (latent + rope) * setup.cache_dtype.itemsize, operations


def _decode(setup: Setup, config: mla.Config, sequences: int) -> Workload:
    indices = random_batch([(1, CONTEXT)] * sequences, _PAGE_SIZE, seed=0)
    cache, pages = _caches(setup, config, indices[0].size, is_full=True)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    q = [setup.normal(sequences, config.num_attention_heads, width) for width in cache.widths]
    key_bytes, operations = _key_cost(setup, config, sequences)
    ours = functools.partial(mla.paged_attention, sm_scale=config.softmax_scale)
    baseline = functools.partial(plain.decode_attention, **_attention_options(setup, config))
    return Workload(
        Call(ours, (*q, cache, *batch)),
        Call(baseline, (*q, pages, *batch[:2])),
        nbytes(q, q[0]) + key_bytes,
        {"bfloat16": operations},
        indices,
    )


def _prefill(setup: Setup, config: mla.Config, tokens: int) -> Workload:
    """Ours takes q absorbed. The floor is the cheaper form's, which expands K and V."""
    indices = random_batch([(tokens, tokens)], _PAGE_SIZE, seed=0)
    cache, pages = _caches(setup, config, indices[0].size, is_full=True)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    weights, _ = _weights(dataclasses.replace(setup, quant="float"), config, False)
    absorb, value_up = weights.front.absorb, weights.value_up
    assert absorb is not None and value_up is not None
    (heads, nope, _), rope, v = absorb.shape, config.qk_rope_head_dim, value_up.shape[1]

    def absorbed(q: Array, absorb: Array) -> tuple[Array, Array]:
        return jnp.einsum("thn,hnl->thl", q[..., :nope], absorb), q[..., nope:]

    q = setup.normal(tokens, heads, nope + rope)
    operations = _operations(tokens, absorb, value_up)
    operations["bfloat16"] += tokens * (tokens + 1) * heads * (nope + rope + v)
    ours = functools.partial(mla.paged_attention, sm_scale=config.softmax_scale)
    baseline = functools.partial(plain.prefill_attention, **_attention_options(setup, config))
    return Workload(
        Call(ours, (*setup.build(absorbed, q, absorb), cache, *batch)),
        Call(baseline, (q, absorb, value_up, pages, batch[0])),
        nbytes(q, absorb, value_up, pages) + tokens * heads * v * 2,
        operations,
        indices,
    )


def _layer(
    setup: Setup, weights: mla.Weights, theirs: plain.PlainWeights, sequences: int
) -> Workload:
    config, indices = weights.config, random_batch([(1, CONTEXT)] * sequences, _PAGE_SIZE, seed=0)
    cache, pages = _caches(setup, config, indices[0].size, is_full=True)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    x = setup.normal(sequences, config.hidden_size)
    # The baselines are given what ours works out from the batch.
    tables = setup.build(lambda: mla.rope_tables(config, np.full(sequences, CONTEXT - 1)))
    slots = setup.build(jnp.asarray, indices[0][:, -1] * _PAGE_SIZE + (CONTEXT - 1) % _PAGE_SIZE)
    key_bytes, attention = _key_cost(setup, config, sequences)
    operations = _front_operations(sequences, weights)
    operations += _operations(sequences, weights.value_up, weights.output)
    operations["bfloat16"] += attention
    baseline = functools.partial(plain.decode_layer, **_attention_options(setup, config))
    return Workload(
        Call(_out_and_cache, (x, weights, cache, *batch), (2,)),
        Call(baseline, (x, theirs, *tables, pages, slots, *batch[:2]), (4,)),
        nbytes(x, x, weights) + key_bytes,
        operations,
        indices,
    )


def _out_and_cache(*arguments: Any, implementation: str | None = None) -> tuple[Array, mla.Cache]:
    result = mla.attention_layer(*arguments, implementation=implementation)
    return result.out, result.cache
