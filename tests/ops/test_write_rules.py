"""The rules of every write, against a NumPy loop, byte for byte."""

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    XLA,
    assert_same_bytes,
    normal,
    on_host,
    random_bytes,
    used_cache,
)

TOKENS = 24
KNOWN_TRAPS = [[0, 1], [1, 2], [0, 5, 1], [3, -1], [7, 7, 7], [6, 7, 8, 7], [127, 128], [-1, 0, 1]]
CACHES = [
    *[
        (layout, dtype, {})
        for layout in ("packed", "rows", "transposed")
        for dtype in (BF16, FP8, F32)
    ],
    *[(layout, dtype, {}) for layout in ("split", "nz") for dtype in (BF16, FP8, INT8)],
    ("packed", BF16, {"packing": 32}),
    ("packed", FP8, {"packing": 2}),
    ("rows", BF16, {"page_size": 12, "num_pages": 12}),
    ("transposed", BF16, {"page_size": 256}),
    ("transposed", BF16, {"page_size": 16, "num_pages": 9}),
    ("split", F32, {"page_size": 1, "num_pages": 7}),
]


def random_slots(rng, tokens, num_slots):
    """Runs, repeats, near misses and slots outside the cache."""
    slots = [int(rng.integers(num_slots))]
    while len(slots) < tokens:
        choices = [
            slots[-1] + 1,
            slots[-1] + 1,
            rng.choice(slots) + rng.integers(-3, 4),
            rng.integers(num_slots),
            rng.choice([-1, -num_slots, -(2**31), num_slots - 1, num_slots, 2**31 - 1]),
        ]
        slots.append(int(np.clip(choices[rng.integers(len(choices))], -(2**31), 2**31 - 1)))
    return jnp.array(slots, jnp.int32)


def batches(num_slots, rounds=4):
    """The traps come padded with skipped slots, so that one program serves all."""
    traps = [slot for trap in KNOWN_TRAPS for slot in (*trap, -1)]
    yield jnp.array(traps[:TOKENS], jnp.int32)
    yield jnp.array(traps[-TOKENS:], jnp.int32)
    rng = np.random.default_rng(num_slots)
    yield from (random_slots(rng, TOKENS, num_slots) for _ in range(rounds))


def check_writes(cache, want, slot_batches, backend):
    for seed, slots in enumerate(slot_batches):
        # Wide enough to saturate both 8-bit types.
        row = [normal(len(slots), width, dtype=F32, seed=seed) * 9 for width in cache.widths]
        want = reference.write_cache(want, *row, slots)
        cache = mla.write_cache(cache, *row, slots, **backend)
        assert_same_bytes(on_host(cache), want)
        got_rows, want_rows = mla.read_cache(cache, slots), reference.read_cache(want, slots)
        assert_same_bytes(got_rows, want_rows)


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    # By default, the interpreters take them in turn.
    [pytest.param(*c, marks=SLOW_ON_GPU if i % 2 else SLOW_ON_TPU) for i, c in enumerate(CACHES)],
    ids=str,
)
def test_write_cache(backend, layout, dtype, options):
    rounds = 1 if backend["interpret"] else 4
    cache, before = used_cache(SMALL_V3, dtype=dtype, layout=layout, **options)
    check_writes(cache, before, batches(cache.num_pages * cache.page_size, rounds), backend)


@pytest.mark.parametrize("layout", ["packed", "rows", "transposed", "split", "nz"])
def test_float16_on_xla(layout):
    check_writes(*used_cache(SMALL_V3, dtype=F16, layout=layout), batches(384, rounds=1), XLA)


@pytest.mark.parametrize(
    ("layout", "dtype"), [("packed", FP8), pytest.param("split", BF16, marks=SLOW_ON_TPU)]
)
@SLOW_ON_GPU
def test_several_tiles(backend, layout, dtype):
    slots = random_slots(np.random.default_rng(1), 300, 384)
    check_writes(*used_cache(SMALL_V3, dtype=dtype, layout=layout), [slots], backend)


@pytest.mark.parametrize("dtype", [F32, FP8], ids=str)
def test_a_layer_that_does_not_exist_is_not_written(dtype):
    cache, before = used_cache(SMALL_V3, dtype=dtype, layout="transposed", num_layers=2)
    for layer in jnp.array([-1, 2]):
        cache = mla.write_cache(cache, normal(2, 128), normal(2, 32), [0, 383], layer=layer)
    assert_same_bytes(cache, before)


@pytest.mark.parametrize(
    ("layout", "block_size", "heads", "widths", "dtypes"),
    [
        ("nd", 16, 8, (128, 256), (BF16, FP8)),
        ("nd", 16, 3, (128, 200), (BF16, F32)),
        ("nd", 128, 2, (64, 128), (BF16, INT8)),
        ("nz", 128, 2, (64, 24), (INT8, BF16)),
        ("nz", 16, 2, (256, 16), (BF16, BF16)),
    ],
)
def test_reshape_and_cache(backend, layout, block_size, heads, widths, dtypes):
    def cache_shape(width, dtype):
        c0 = 32 if dtype == INT8 else 16
        return (
            (3, block_size, heads, width)
            if layout == "nd"
            else (3, heads * width // c0, block_size, c0)
        )

    want = [random_bytes(cache_shape(w, d), d) for w, d in zip(widths, dtypes, strict=True)]
    caches = [jnp.array(cache) for cache in want]
    for seed, slots in enumerate(list(batches(3 * block_size, rounds=1))[1:], 1):
        slots = slots[-10:]
        sources = [
            random_bytes((10, heads, w), d, seed) for w, d in zip(widths, dtypes, strict=True)
        ]
        want = reference.reshape_and_cache(*sources, *want, slots, layout=layout)
        caches = mla.reshape_and_cache(*sources, *caches, slots, **backend)
        assert_same_bytes(on_host(caches), want)


def test_reshape_and_cache_with_keys_only(backend):
    key, before = normal(2, 1, 128), normal(2, 8, 1, 128)
    cache, no_values = mla.reshape_and_cache(key, None, jnp.array(before), None, [3, -1], **backend)
    before[0, 3] = key[0]
    assert no_values is None
    assert_same_bytes(cache, before)


def test_an_ambiguous_shape_needs_its_layout():
    key, cache = normal(1, 4, 16), jnp.zeros((2, 4, 4, 16), BF16)
    with pytest.raises(ValueError, match="fits both layouts"):
        mla.reshape_and_cache(key, None, cache, None, [1])
    written, _ = mla.reshape_and_cache(key, None, cache, None, [1], layout="nz")
    assert_same_bytes(written[0, :, 1], key[0])
