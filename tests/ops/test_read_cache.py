"""A read touches only the rows that it is asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.shapes import V3
from tests.support import BF16, FP8, SMALL_V3, assert_same_bytes, normal, targeting


def large_cache(dtype):
    return jax.eval_shape(
        lambda: mla.init_cache(
            V3, 1000, dtype=dtype, layout="rows", scale=0.1 if dtype == FP8 else None
        )
    )


def temporary_bytes(function, *arguments, donate=()):
    """On the CPU."""
    compiled = jax.jit(function, donate_argnums=donate).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_read_in_a_loop_does_not_widen_the_cache(dtype):
    def total(cache, slots, count):
        def add(step, sums):
            return sums + mla.read_cache(cache, slots + step)[0]

        return jax.lax.fori_loop(0, count, add, jnp.zeros((2, 512)))

    assert temporary_bytes(total, large_cache(dtype), jnp.arange(2), 9) < 2**20


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_read_and_a_write_in_one_program_copy_nothing(dtype):
    """These are the cures in docs/cache.md."""

    def write_what_was_read(cache, slots):
        return mla.write_cache(cache, *mla.read_cache(cache, slots), slots + 9)

    def read_after_the_write(cache, slots):
        cache = mla.write_cache(cache, normal(2, 512), normal(2, 64), slots)
        return cache, mla.read_cache(cache, slots + 9)

    for step in (write_what_was_read, read_after_the_write):
        assert temporary_bytes(step, large_cache(dtype), jnp.arange(2), donate=0) < 2**20


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize(
    ("layout", "pages", "page_size"),
    [("transposed", 3, 128), ("nz", 3, 128), ("rows", 128, 3), ("packed", 3, 8)],
    ids=["tokens on lanes", "in blocks", "pages on lanes", "rows"],
)
def test_each_way_that_a_tpu_reads(layout, pages, page_size, tokens):
    count, rng = pages * page_size, np.random.default_rng(0)
    empty = mla.init_cache(SMALL_V3, pages, page_size, layout=layout)
    full = reference.write_cache(empty, normal(count, 128), normal(count, 32), range(count))
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), empty, full)
    slots = jnp.array(rng.integers(-2, count + 2, tokens))
    with targeting("TPU v6 lite"):
        got = mla.read_cache(full, slots), mla.read_cache(stacked, slots, layer=1)
    assert_same_bytes(got, [reference.read_cache(full, slots)] * 2)
