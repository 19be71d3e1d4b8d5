"""Small V4 layers, and ragged steps over states that hold NaN wherever nothing was written."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.cache.cache import parts_of
from tests import reference
from tests.batches import describe, poison
from tests.shapes import batch_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, F32, normal, on_host, token_errors

RATIOS, CONTEXT = (0, 4, 128), 131_072
# A long decode that completes a group, an idle sequence, a draft over a page's end, a chunk that
# starts within a group, and a prompt too short to have an entry.
MIXED = (1, 640), (0, 9), (3, 257), (21, 139), (2, 2)


def v4_config(ratio, **fields):
    small = dict(hidden_size=256, num_attention_heads=4, q_lora_rank=128, head_dim=128)
    small |= dict(o_groups=2, o_lora_rank=128, index_topk=24, index_n_heads=16)
    name = "deepseek-v4-compressed" if ratio else "deepseek-v4"
    return mla.preset(name, compress_ratio=ratio, **small | fields)


def poisoned(config, pages, page_size, dtype, **options):
    def fill(cache):
        parts = {name: fill(part) for name, part in parts_of(cache).items()}
        arrays = tuple(jnp.asarray(poison(array)) for array in cache.arrays)
        return dataclasses.replace(cache, arrays=arrays, **parts)

    if dtype != "fp8_ds_mla" and jnp.dtype(dtype).itemsize == 1:
        options["scale"] = 0.03
    return fill(mla.init_cache(config, pages, page_size, dtype, **options))


def _slots(table, page_size, start, stop):
    positions = np.arange(start, stop)
    return table[positions // page_size] * page_size + positions % page_size


def state_before(config, sequences, dtype=BF16, page_size=16, window_page_size=128, **options):
    """A state with what `(new tokens, keys)` sequences may read of their past, and nothing else.

    Also returns the batch, and the window's table, whose pages before the window do not exist.
    """
    ratio, size = config.compress_ratio or 2**30, window_page_size
    pages, (table, _, _) = describe([(0, keys // ratio) for _, keys in sequences], page_size)
    window_pages, (window_table, kv_lens, cu_q_lens) = describe(sequences, size, seed=1)
    options |= dict(window_pages=window_pages, window_page_size=size)
    cache = on_host(poisoned(config, pages, page_size, dtype, **options))
    parts, ends = {"": cache, **parts_of(cache)}, np.zeros(window_pages, np.int32)

    def write(name, slots):
        rows = normal(len(slots), *parts[name].widths, seed=len(name))
        parts[name] = reference.write_cache(parts[name], rows, None, slots)

    reach = max(config.sliding_window, config.compress_ratio, 8)
    for (new, keys), entry_row, window_row in zip(sequences, table, window_table, strict=True):
        first_page = max(keys - new + 1 - reach, 0) // size
        slots = _slots(window_row, size, first_page * size, keys - new)
        window_row[:first_page] = -1
        np.maximum.at(ends, slots // size, np.arange(first_page * size, keys - new) + 1)
        write("window_rows", slots)
        if cache.tails is not None:
            page, offset = np.divmod(slots[-(7 if ratio == 4 else ratio - 1) :], size)
            write("tails", page * cache.tails.page_size + offset % cache.tails.page_size)
            for name in ("", "indexer") if cache.indexer else ("",):
                write(name, _slots(entry_row, page_size, 0, (keys - new) // ratio))
    holder = "window_rows" if cache.tails is None else "tails"
    parts[holder] = dataclasses.replace(parts[holder], ends=ends)
    cache = dataclasses.replace(parts.pop(""), **parts)
    return jax.tree.map(jnp.array, cache), (table, kv_lens, cu_q_lens), window_table


def assert_same_state(got, want, limit):
    """Every row agrees, and those that held NaN still do."""
    for own, theirs in zip(*([c, *parts_of(c).values()] for c in (got, want)), strict=True):
        np.testing.assert_array_equal(own.ends, theirs.ends)
        slots = np.arange(own.num_pages * own.page_size)
        a, b = (reference.read_cache(c, slots)[0].astype(F32) for c in (on_host(own), theirs))
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert len(slots) == 0 or token_errors(np.nan_to_num(a), np.nan_to_num(b)).max() < limit


def layer_shapes(
    config, quant, dtype, layout, tokens, sequences, context=CONTEXT, page_tokens=1024, layers=None
):
    """The arguments of `one_layer`. Each array of the state takes over 200 MB, so a copy shows."""
    options = dict(layout=layout, window_pages=4096, num_layers=layers)
    page_size, columns = page_tokens // (config.compress_ratio or 8), context // page_tokens
    cache = jax.eval_shape(
        lambda: mla.init_cache(config, 2**21 // page_size, page_size, dtype, **options)
    )
    weights, x = weight_shapes(config, quant), spec((tokens, config.hidden_size), BF16)
    if layers:
        weights = stacked_shapes(weights, layers)
    window_table = spec((sequences, context // 128), jnp.int32)
    return x, weights, cache, window_table, *batch_shapes(sequences, columns)


def one_layer(x, weights, cache, window_table, *batch, **options):
    result = mla.attention_layer(x, weights, cache, *batch, window_table=window_table, **options)
    return result.out, result.cache


def two_layers(x, weights, cache, *tables, **options):
    def step(carry, layer):
        return one_layer(carry[0], weights, carry[1], *tables, layer=layer, **options), None

    return jax.lax.scan(step, (x, cache), jnp.arange(2))[0]
