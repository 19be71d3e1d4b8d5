"""What an op's `cases.py` builds its cases from: production widths, and real paths."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.cache.cache import parts_of
from mla_jax.cache.page_ends import for_repeating
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.quant.schemes import SCHEMES
from mla_jax.runtime.types import BF16, FP8, Tensor
from mla_jax.tuning.limits import CODES, FP8_CODES, HALF, Limits
from pallas_kernels.common.masks import window_pages
from pallas_kernels.common.operands import Quantizer

T = TypeVar("T")
CacheDtype: TypeAlias = np.dtype | str  # a dtype, or `SCALED_ROWS`

PAGE_SIZE = 128
SCALED_ROWS = "fp8_ds_mla"
# These have neighbours in a word, a return to a group, a duplicate, a skip and a page's last slot.
AWKWARD_SLOTS = np.array([0, 5, 1, 2, 130, 5, -1, 511], np.int32)
# These fill several tiles of tokens, and start off a group's edge.
PREFILL_SLOTS = np.arange(3, 303, dtype=np.int32)
# Kernels take 4,096 tokens at a time. The second chunk overwrites rows of the first.
TWO_CHUNKS = np.arange(3, 4203, dtype=np.int32) % 4150
# A batch gives each sequence's new tokens and keys. This one has a long decode, an idle sequence, a
# draft and a later chunk of a prefill.
MIXED_BATCH = ((1, 1100), (0, 9), (3, 129), (19, 200))
# The same for a model that selects 2,048 keys.
SPARSE_BATCH = ((1, 4500), (0, 9), (3, 2050), (9, 200))
_SPARSE = {"model_type": "deepseek_v32", "index_topk": 2048}
# How each of these models differs from V3, in what reaches a kernel.
OPTIONS: dict[str, dict[str, object]] = {
    "Kimi-K3": {"mla_use_nope": True, "rope_scaling": None, "output_gate": "channel"},
    "Ling": {"q_lora_rank": None, "output_gate": "head"},
    "LongCat": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "Mistral 4": {
        "rope_scaling": mla.RopeScaling(
            rope_type="yarn", factor=8, original_max_position_embeddings=8, llama_4_scaling_beta=0.1
        )
    },
    "TransMLA": {"qk_latent_layernorm": False},
    "Hy4": _SPARSE
    | {"output_gate": "channel", "learnable_sink": True, "indexer_rope_last": True}
    | {"indexer_rope_interleave": True},
    "A.X-K2": _SPARSE | {"output_gate": "channel", "fused_q_gate": True},
    "GLM-5.3-Flash": _SPARSE | {"qk_rope_head_dim": 0, "index_kpool": 4},
}
RATIOS = 0, 4, 128  # of V4's kinds of layer
# A page of entries has this many tokens at either ratio, so that all layers can share one table.
PAGE_TOKENS = 1024
# A long decode that completes a group, an idle sequence, a draft over the end of a window's page, a
# chunk that starts within a group, and a prompt with no entry.
V4_BATCH = (1, 2560), (0, 9), (3, 257), (13, 135), (2, 2)


class Backend(NamedTuple):
    implementation: str | None
    interpret: bool

    @property
    def name(self) -> str:
        return (self.implementation or "default") + (", interpreted" if self.interpret else "")

    @property
    def layout(self) -> str | None:
        """An interpreter takes the default of the device that it stands in for."""
        return "packed" if self.implementation == "tpu" else None

    def bind(self, op: Callable[..., T]) -> Callable[..., T]:
        return functools.partial(op, implementation=self.implementation, interpret=self.interpret)


class Trial(NamedTuple):
    """One input. `run` may be called again and again, and should give the arrays of `want`.

    Each has its tokens along the first axis, unless its bytes are compared.
    """

    run: Callable[[], Sequence[Tensor]]
    want: Sequence[np.ndarray]


class Case(NamedTuple):
    """What `check` runs. Making one touches no device, and it can be sent to another process."""

    name: str
    limits: Limits
    make_trial: Callable[[int, Backend], Trial]  # It takes a seed.
    is_large: bool = False
    has_no_kernel_on: tuple[str, ...] = ()


class Tables(NamedTuple):
    """A step of V4, as `attention_layer` takes it."""

    page_table: np.ndarray
    kv_lens: np.ndarray
    cu_q_lens: np.ndarray
    window_table: np.ndarray

    @property
    def batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.page_table, self.kv_lens, self.cu_q_lens

    @property
    def window_pages(self) -> int:
        return int(self.window_table.max()) + 1


def with_heads(heads: int, model: str = "deepseek-v3") -> mla.Config:
    return mla.preset(model, num_attention_heads=heads)


def limits_for(quant: str | None) -> Limits:
    if quant is None:
        return HALF
    quantizer = SCHEMES[quant].quantizer if quant in SCHEMES else None
    return FP8_CODES if quantizer is not None and quantizer.dtype == FP8 else CODES


def platforms_without_kernel(quant: str | None) -> tuple[str, ...]:
    return ("tpu",) if quant in SCHEMES and SCHEMES[quant].has_block_inputs else ()


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(BF16)


@functools.lru_cache(maxsize=3)
def layer_weights(
    config: mla.Config, quant: str | None, layer: int, input_norm: bool = True
) -> mla.Weights:
    return mla.random_weights(jax.random.key(layer), config, quant, input_norm=input_norm)


def with_float_inputs(weights: T) -> T:
    """As a checkpoint of 8-bit weights alone loads."""

    def is_quantizer(node: object) -> bool:
        return isinstance(node, Quantizer)

    return jax.tree.map(lambda n: None if is_quantizer(n) else n, weights, is_leaf=is_quantizer)


def stack(layers: Sequence[T]) -> T:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)


def on_device(cache: T) -> T:
    """A copy on the device, for an op to take."""
    return jax.tree.map(jnp.array, cache)


def empty_cache(
    config: mla.Config,
    pages: int,
    dtype: CacheDtype,
    layout: str | None,
    page_size: int = PAGE_SIZE,
) -> mla.Cache:
    # A power of two divides exactly on every device, so the bytes must be equal.
    scale = 2**-5 if isinstance(dtype, np.dtype) and dtype.itemsize == 1 else None
    return jax.device_get(
        mla.init_cache(config, pages, page_size, dtype, layout=layout, scale=scale)
    )


def full_cache(
    config: mla.Config,
    pages: int,
    dtype: CacheDtype,
    seed: int,
    layout: str | None = None,
    page_size: int = PAGE_SIZE,
) -> mla.Cache:
    cache = empty_cache(config, pages, dtype, layout, page_size)
    slots = np.arange(pages * page_size)
    if cache.indexer is not None:
        own = slots[: pages * cache.indexer.page_size]
        keys = normal(seed, len(own), *cache.indexer.widths)
        cache = dataclasses.replace(cache, indexer=write_cache(cache.indexer, keys, None, own))
    latent, k_rope = (normal(seed, len(slots), width) for width in cache.widths)
    return write_cache(cache, latent, k_rope, slots)


def flash(ratio: int, share: int = 1) -> mla.Config:
    """A layer of V4-Flash, or one of that many shares of its heads and groups."""
    config = mla.preset("deepseek-v4-compressed" if ratio else "deepseek-v4", compress_ratio=ratio)
    heads, groups = config.num_attention_heads // share, max((config.o_groups or 0) // share, 1)
    return dataclasses.replace(config, num_attention_heads=max(heads, 1), o_groups=groups)


def entries_a_page(config: mla.Config) -> int:
    return PAGE_TOKENS // config.compress_ratio if config.compress_ratio else PAGE_SIZE


def random_tables(sequences: Sequence[tuple[int, int]], seed: int) -> Tables:
    """For (new tokens, keys) pairs. Each sequence has the shortest ring that is sure to serve."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, PAGE_TOKENS, seed)
    ring = window_pages(int(np.diff(cu_q_lens).max()), PAGE_SIZE, flash(0).sliding_window or 0)
    rings = np.random.default_rng(seed).permutation(len(sequences) * ring).reshape(-1, ring)
    columns = np.arange(max(-(-kv_lens.max() // PAGE_SIZE), ring)) % ring
    return Tables(page_table, kv_lens, cu_q_lens, rings[:, columns].astype(np.int32))


def full_state(
    config: mla.Config, tables: Tables, dtype: CacheDtype, seed: int, layout: str | None
) -> mla.Cache:
    """On the host, with every row filled."""

    def filled(cache: mla.Cache) -> mla.Cache:
        slots = np.arange(cache.num_pages * cache.page_size)
        cache = write_cache(cache, normal(seed, len(slots), *cache.widths), None, slots)
        parts = {name: filled(part) for name, part in parts_of(cache).items()}
        return dataclasses.replace(cache, **parts)  # type: ignore[arg-type]

    pages, size = tables.page_table.size, entries_a_page(config)
    empty = mla.init_cache(
        config, pages, size, dtype, layout=layout, window_pages=tables.window_pages
    )
    return filled(jax.device_get(for_repeating(empty)))
