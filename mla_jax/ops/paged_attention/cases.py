"""What `check` and `bench` run of `paged_attention`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.models.config import row_widths
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.mla_preprocess.reference import q_codes
from mla_jax.ops.paged_attention import reference
from mla_jax.ops.top_k.reference import top_k
from mla_jax.runtime.types import BF16, FP8, INT8
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload
from mla_jax.tools.cases import (
    MIXED_BATCH,
    PAGE_SIZE,
    SCALED_ROWS,
    Backend,
    CacheDtype,
    Case,
    Trial,
    full_cache,
    normal,
    on_device,
    with_heads,
)
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

# Each has the heads and the batch. A GPU splits a sequence's keys where that evens out its SMs.
BATCHES = {
    "mixed, split": (16, MIXED_BATCH),
    "one decode, split": (128, ((1, 4100),)),
    "4 decodes, split": (128, ((1, 2700), (1, 1), (1, 2048), (1, 1030))),
    "3 narrow decodes, split": (16, ((1, 4100), (1, 65), (1, 700))),
    "3 drafts, split": (20, ((2, 1500), (1, 64), (3, 129))),
    "40 decodes, unsplit": (128, tuple((1, 20 + 9 * n) for n in range(40))),
    "prefill, many for each SM": (16, ((900, 1300), (70, 70))),
}
# With these lengths, every backend takes a selection of 2,048 keys in that way.
_SELECTING = {"masked": ((13, 2100), (1, 90)), "gathered": ((2, 50_000), (1, 700))}
# Each has the page size and the table's columns. A TPU's SMEM holds about 240,000 entries.
_TABLES = {
    "pages of one token": (1, 300),
    "a long page table": (PAGE_SIZE, 100_000),
    "a page table with long rows": (PAGE_SIZE, 250_000),
}
_SELECTED_FROM: tuple[CacheDtype, ...] = BF16, FP8, SCALED_ROWS


def cases() -> Iterator[Case | Benchmark]:
    for name, (heads, sequences) in BATCHES.items():
        for dtype in (BF16, FP8, INT8) if sequences is MIXED_BATCH else (BF16, FP8):
            yield Case(
                f"paged_attention {dtype}, {heads} heads, {name}",
                limits.HALF,
                functools.partial(_trial, with_heads(heads), dtype, sequences, True),
                is_large=not name.endswith(", split"),
            )
    trial = functools.partial(_trial, with_heads(16), BF16, ((9, 3), (5, 1100)), False)
    yield Case("paged_attention bfloat16, 16 heads, not causal", limits.HALF, trial)
    for heads in (64, 8):
        trial = functools.partial(_trial, with_heads(heads), BF16, MIXED_BATCH, True, window=128)
        yield Case(f"paged_attention bfloat16, {heads} heads, a window", limits.HALF, trial)
    for name, (page_size, columns) in _TABLES.items():
        sequences = ((1, 300), (0, 9), (3, 130), (9, 20))
        trial = functools.partial(
            _trial, with_heads(16), BF16, sequences, True, page_size=page_size, columns=columns
        )
        yield Case(f"paged_attention bfloat16, {name}", limits.HALF, trial, is_large=True)
    for heads in (128, 16):
        trial = functools.partial(_trial, with_heads(heads), SCALED_ROWS, MIXED_BATCH, True)
        name = f"paged_attention {SCALED_ROWS}, {heads} heads"
        yield Case(name, limits.HALF, trial, is_large=heads > 16)
        for (way, sequences), kind in itertools.product(_SELECTING.items(), _SELECTED_FROM):
            trial = functools.partial(_trial, with_heads(heads), kind, sequences, True, k=2048)
            name = f"paged_attention {kind}, {heads} heads, {way}"
            yield Case(name, limits.HALF, trial, is_large=heads > 16 or way == "gathered")
    for heads, codes, scale in ((128, FP8, 2**-5), (20, FP8, None), (128, INT8, None)):
        form = "a scale a head" if scale is None else "one scale"
        trial = functools.partial(_codes_trial, with_heads(heads), codes, scale)
        name = f"paged_attention {codes} q with {form}, {heads} heads"
        yield Case(name, limits.HALF, trial, is_large=heads > 20)
    for name, heads in (("attention", 128), ("attention-16", 16)):
        yield Benchmark(name, functools.partial(_decode, heads), "sequences", has_weights=False)


def _trial(
    config: mla.Config,
    dtype: CacheDtype,
    sequences: Sequence[tuple[int, int]],
    causal: bool,
    seed: int,
    backend: Backend,
    k: int | None = None,
    window: int | None = None,
    page_size: int = PAGE_SIZE,
    columns: int = 0,
) -> Trial:
    """The last row is padding, whose `lse` is not finite."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, page_size, seed)
    layout = backend.layout if k or columns or isinstance(dtype, str) else None
    cache = on_device(full_cache(config, page_table.size, dtype, seed, layout, page_size))
    page_table = np.pad(page_table, [(0, 0), (0, max(columns - page_table.shape[1], 0))])
    rows, heads = int(cu_q_lens[-1]) + 1, config.num_attention_heads
    q_nope, q_rope = (normal(seed, rows, heads, width) for width in cache.widths)
    arguments = q_nope, q_rope, cache, page_table, kv_lens, cu_q_lens
    indices = None
    if k is not None:
        positions, _ = reference.locate(rows, cache, page_table, kv_lens, cu_q_lens)
        indices = top_k(normal(seed, rows, kv_lens.max()), k, positions + 1)

    def run() -> list[Array]:
        attend = backend.bind(mla.paged_attention)
        got = attend(*arguments, sm_scale=0.1, causal=causal, indices=indices, window=window)
        return [got.out, got.lse[:-1]]

    want = reference.paged_attention(
        *arguments, sm_scale=0.1, causal=causal, indices=indices, window=window
    )
    return Trial(run, [want.out, want.lse[:-1]])


def _codes_trial(
    config: mla.Config, codes: np.dtype, scale: float | None, seed: int, backend: Backend
) -> Trial:
    page_table, kv_lens, cu_q_lens = random_batch(MIXED_BATCH, PAGE_SIZE, seed)
    cache = on_device(full_cache(config, page_table.size, FP8, seed))
    shape = int(cu_q_lens[-1]), config.num_attention_heads
    q_nope, q_rope = (normal(seed, *shape, width) for width in cache.widths)
    q_nope, q_scale = q_codes(q_nope, codes, scale)
    q_rope = q_rope if scale is None else q_codes(q_rope, codes, scale)[0]
    arguments = q_nope, q_rope, cache, page_table, kv_lens, cu_q_lens

    def run() -> list[Array]:
        got = backend.bind(mla.paged_attention)(*arguments, sm_scale=0.1, q_scale=q_scale)
        return [got.out, got.lse]

    return Trial(run, list(reference.paged_attention(*arguments, sm_scale=0.1, q_scale=q_scale)))


def decode_cost(setup: Setup, config: mla.Config, keys: int) -> tuple[int, int]:
    """The bytes and operations of absorbed attention, where each of `keys` serves one token."""
    latent, rope = row_widths(config)
    operations = 2 * keys * config.num_attention_heads * (2 * latent + rope)
    return keys * setup.row_bytes(config), operations


def _decode(heads: int, setup: Setup, sequences: int) -> Workload:
    config = with_heads(heads)
    indices, batch = setup.batch([(1, setup.dense_context)] * sequences)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    q = [setup.normal(sequences, config.num_attention_heads, width) for width in cache.widths]
    key_bytes, operations = decode_cost(setup, config, sequences * setup.dense_context)
    attend = functools.partial(mla.paged_attention, sm_scale=config.softmax_scale)
    ours = Call(attend, (*q, cache, *batch))
    if setup.platform != "tpu":  # The TPU's model finds the kernel's integers among the arguments.
        x, (weights, _) = setup.normal(sequences, config.hidden_size), setup.weights(config)
        prepared = setup.prepared(x, weights, cache, batch)
        ours = Call(functools.partial(_attend_to_prepared, attend), (*q, cache, prepared))
    baseline = functools.partial(
        plain.decode_attention, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        ours,
        Call(baseline, (*q, pages, *batch[:2])),
        nbytes(q, q[0]) + key_bytes,
        {"bfloat16": operations},
        indices,
    )


def _attend_to_prepared(
    attend: Callable[..., mla.AttentionResult],
    q_nope: Array,
    q_rope: Array,
    cache: mla.Cache,
    batch: mla.PreparedBatch,
    implementation: str | None = None,
) -> mla.AttentionResult:
    return attend(q_nope, q_rope, cache, batch=batch, implementation=implementation)
