"""A V4 sequence goes on in another cache, whatever the sizes of its pages, or else gets NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.families.test_v4_rollback import DRAFTS, ROWS, TOKENS, small
from tests.support import F32, SLOW, assert_same_bytes, changed, on_host, random_bytes, token_errors
from tests.v4 import v4_config


class Sequence:
    """Its window's page j is page j of the cache, and so are those of its entries."""

    def __init__(self, ratio, window_page_size, page_size=8, layout="rows"):
        config, self.weights = small(ratio)
        self.window_table, self.table = (
            np.arange(128 // window_page_size),
            np.arange(32 // page_size),
        )
        sizes = dict(window_pages=len(self.window_table), window_page_size=window_page_size)
        self.cache = mla.init_cache(config, len(self.table), page_size, F32, layout=layout, **sizes)

    def feed(self, x, start, stop):
        for first in range(start, stop, ROWS):
            count = min(ROWS, stop - first)
            rows = np.pad(x[first : first + count], [(0, ROWS - count), (0, 0)])
            batch = self.table[None], [first + count], [0, count]
            result = mla.attention_layer(
                rows, self.weights, self.cache, *batch, window_table=self.window_table[None]
            )
            self.cache = result.cache
        return np.asarray(result.out)[:count]

    def export(self, window_pages=None):
        window_pages = self.window_table if window_pages is None else window_pages
        return jax.device_get(mla.export_pages(self.cache, self.table, window_pages=window_pages))

    def take(self, part):
        self.cache = mla.import_pages(self.cache, part, self.table, window_pages=self.window_table)
        return self


def unbroken(ratio, size, length):
    sequence = Sequence(ratio, size)
    sequence.feed(TOKENS, 0, length)
    return sequence.feed(TOKENS, length, length + 12)


@pytest.mark.parametrize(
    ("ratio", "old", "new"),
    [
        (4, 32, 32),
        (4, 32, 8),
        (4, 8, 32),
        (0, 32, 8),
        pytest.param(4, 64, 32, marks=SLOW),
        pytest.param(4, 32, 64, marks=SLOW),
        pytest.param(8, 32, 8, marks=SLOW),
        pytest.param(8, 8, 32, marks=SLOW),
    ],
)
def test_it_goes_on_from_any_length_and_after_rejected_drafts(ratio, old, new):
    for length, drafts in ((1, 0), (29, 5), (32, 0), (35, 9), (64, 2), (70, 0), (95, 9)):
        source = Sequence(ratio, old)
        source.feed(TOKENS, 0, length)
        if drafts:
            source.feed(DRAFTS, length, length + drafts)
        # The pages before the window have been freed.
        held = np.where(
            source.window_table >= (length - 7) // new * new // old, source.window_table, -1
        )
        target = Sequence(ratio, new) if old != new else Sequence(ratio, new, 16, "packed")
        got = target.take(source.export(held)).feed(TOKENS, length, length + 12)
        assert token_errors(got, unbroken(ratio, old, length)).max() < 1e-5


@pytest.mark.parametrize(
    ("old", "new", "window_pages", "start"),
    [
        (8, 32, [*range(1, 16), -1], 70),  # It begins where no page of 32 does.
        (8, 32, [-1] * 9 + [9] + [-1] * 6, 76),  # It lacks the start of the window.
        (32, 8, range(4), 44),  # The tails of those tokens were gone before the move.
    ],
)
def test_what_the_part_lacks_gives_nan(old, new, window_pages, start):
    source = Sequence(4, old)
    source.feed(TOKENS, 0, 76)
    target = Sequence(4, new).take(source.export(list(window_pages)))
    assert np.isnan(target.feed(TOKENS, start, start + 4)).any()


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_every_array_of_a_stacked_state_moves_to_the_byte(ratio):
    options = dict(dtype="fp8_ds_mla", window_pages=4, window_page_size=32, num_layers=2)
    config = v4_config(ratio)
    shapes = jax.eval_shape(lambda: mla.init_cache(config, 3, 4, **options))
    before = jax.tree.map(lambda like: random_bytes(like.shape, like.dtype), shapes)
    part = mla.export_pages(jax.tree.map(jnp.array, before), [2, 0, 1], window_pages=[3, 1, 0, 2])
    assert_same_bytes(part, reference.export_pages(before, [2, 0, 1], [3, 1, 0, 2]))
    cache = mla.init_cache(config, 3, 4, **options)
    cache = mla.import_pages(cache, part, [2, 0, 1] if ratio else None, window_pages=[3, 1, 0, 2])
    assert_same_bytes(cache, before)


def test_a_stack_of_8_bit_windows_is_cut_anew_and_back():
    def state(size):
        options = dict(window_pages=64 // size, window_page_size=size, num_layers=2)
        return mla.init_cache(v4_config(128), 1, 4, "fp8_ds_mla", **options)

    before = jax.tree.map(lambda like: random_bytes(like.shape, like.dtype), state(32))
    rows = mla.write_cache(state(32).window_rows, TOKENS[:64, :128], None, range(64), layer=1)
    tails = changed(before.tails, ends=np.array([[32, 64], [160, 192]], np.int32))
    part = before = changed(before, window_rows=on_host(rows), tails=tails)
    for size in (16, 64, 32):
        part = mla.import_pages(state(size), part, [0], window_pages=range(64 // size))
    assert_same_bytes(part, before)


def test_a_window_is_never_left_behind_unasked():
    sequence = Sequence(4, 32)
    sequence.feed(TOKENS, 0, 40)
    before, part = on_host(sequence.cache), sequence.export()
    with pytest.raises(ValueError, match="window_pages is missing"):
        mla.export_pages(sequence.cache, [0])
    with pytest.raises(ValueError, match="window_pages has 0 pages, expected at least 4 of 32"):
        mla.import_pages(sequence.cache, part, range(4), window_pages=[])
    with pytest.raises(ValueError, match="compress_ratio 8, expected the cache's 4"):
        sequence.take(Sequence(8, 32).export())
    assert_same_bytes(on_host(sequence.cache), before)

    entries = mla.export_pages(sequence.cache, range(4), window_pages=[])
    cache = mla.import_pages(Sequence(4, 8).cache, entries, range(4), window_pages=[])
    assert_same_bytes((cache.arrays, cache.indexer), (before.arrays, before.indexer))
    assert not cache.tails.ends.any()
