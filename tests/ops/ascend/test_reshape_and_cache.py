import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import BF16, F16, INT8, SLOW, assert_same_bytes, normal, random_bytes

TOKENS, BLOCKS = 14, 53_535


def distinct_slots(num_slots):
    return np.append(
        np.random.default_rng(0).choice(num_slots - 1, TOKENS - 1, False), num_slots - 1
    )


@pytest.mark.parametrize("blocks", [535, pytest.param(BLOCKS, marks=SLOW)])
@pytest.mark.parametrize("widths", [(1, 255), (37, 200), (128, 77)])
def test_upstream_case_d1(blocks, widths):
    sources = [normal(TOKENS, 1, width, dtype=F16) for width in widths]
    caches = [random_bytes((blocks, 16, 1, width), F16) for width in widths]
    slots = distinct_slots(blocks * 16)
    got = mla.reshape_and_cache(*sources, *map(jnp.array, caches), slots)
    assert_same_bytes(got, reference.reshape_and_cache(*sources, *caches, slots, layout="nd"))


def check_case_d2(blocks, **backend):
    sources = random_bytes((TOKENS, 1, 512), INT8), normal(TOKENS, 1, 64)
    caches = jnp.zeros((blocks, 16, 128, 32), INT8), jnp.zeros((blocks, 4, 128, 16), BF16)
    slots = distinct_slots(blocks * 128)
    for cache, source in zip(
        mla.reshape_and_cache(*sources, *caches, slots, **backend), sources, strict=True
    ):
        cache = np.asarray(cache)
        assert_same_bytes(cache[slots // 128, :, slots % 128].reshape(source.shape), source)
        assert np.count_nonzero(cache.view(np.uint8)) == np.count_nonzero(source.view(np.uint8))


def test_upstream_case_d2(backend):
    check_case_d2(35, **backend)


@SLOW
def test_upstream_case_d2_at_full_size():
    check_case_d2(BLOCKS)
