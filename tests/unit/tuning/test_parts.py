"""How `autotune` compares values, and the programs that it times on an accelerator."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.runtime import programs
from mla_jax.runtime.trials import Trial
from mla_jax.tuning import calls, values
from mla_jax.tuning.calls import Outcome
from mla_jax.tuning.limits import CODES, EXACT, HALF
from tests.batches import filled, queries
from tests.mesh.cases import parallel
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
)
from tests.v4 import v4_config

pytestmark = pytest.mark.usefixtures("no_winners")


@pytest.mark.parametrize("layout", ["rows", "nz", "packed", "bare"])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_large_cache_hides_no_error(layout, dtype):
    scale = 0.05 if dtype == FP8 else None
    full = mla.init_cache(
        SMALL_V3, 16, 128, dtype, layout=layout.replace("bare", "rows"), scale=scale
    )
    full = changed(full, arrays=tuple(jnp.full_like(a, 3).at[-1].set(jnp.nan) for a in full.arrays))

    def written(factor=1, slot=7):
        rows = normal(1, 128, dtype=F32) * factor, normal(1, 32, dtype=F32) * factor
        cache = mla.write_cache(programs.copy_arrays(full), *rows, [slot])
        return Outcome([], {"cache": cache.arrays[0].ravel() if layout == "bare" else cache})

    def difference(got):
        return values.difference(got, written(), 1, CODES)

    assert difference(written()) is None
    assert "over the limit" in difference(written(factor=1.2))
    assert difference(written(slot=8)) is not None


@pytest.mark.parametrize("layout", ["rows", "packed"])
def test_rows_with_their_own_scales_are_judged_by_their_values(layout):
    def written(factor=1, key_factor=1):
        # The peak of 448 lies at the edge of its scale, so the least rise changes every code.
        latent, cache = (
            np.full((1, 128), 448, F32),
            mla.init_cache(SMALL_V32, 1, 8, "fp8_ds_mla", layout=layout),
        )
        cache = mla.write_cache(cache, latent * factor, normal(1, 32), [3])
        keys = mla.write_cache(cache.indexer, latent * key_factor, None, [3])
        return Outcome([], {"cache": changed(cache, indexer=keys)})

    assert values.difference(written(1.0001, 1.0001), written(), 1, CODES) is None
    assert "the cache is" in values.difference(written(1.2), written(), 1, CODES)
    assert "cache's indexer is" in values.difference(written(1, 1.2), written(), 1, CODES)


@pytest.mark.parametrize("dtype", [BF16, "fp8_ds_mla"], ids=str)
@pytest.mark.parametrize(
    ("ratio", "parts"), [(0, ["window_rows"]), (4, ["", "window_rows", "tails", "indexer"])]
)
def test_every_part_of_a_v4_state_is_compared(ratio, parts, dtype):
    def written(wrong_part=None):
        def write(name, cache):
            row = normal(1, *cache.widths, dtype=F32) * (1.2 if name == wrong_part else 1)
            return mla.write_cache(cache, row, None, [cache.page_size + 3])

        cache = mla.init_cache(v4_config(ratio), 2, 16, dtype, window_pages=2)
        cache = write("", cache) if ratio else cache
        own = {name: write(name, getattr(cache, name)) for name in parts if name}
        return Outcome([], {"cache": changed(cache, **own)})

    assert values.difference(written(), written(), 1, CODES) is None
    for part in parts:
        found = values.difference(written(part), written(), 1, CODES)
        assert str(found).startswith(f"the cache's {part} is" if part else "the cache is")


def test_a_selection_may_swap_a_few_keys():
    def difference(out, picks):
        return values.difference(Outcome([out, picks], {}), Outcome([same, usual], {}), 2, HALF)

    same, usual = jnp.ones((2, 8)), jnp.tile(jnp.arange(100), (2, 1))
    swapped = usual.at[0].add(5)
    assert difference(same.at[0].mul(2), swapped) is None
    assert "over the limit" in difference(same.at[1].mul(2), swapped)
    assert "6 other keys" in difference(same, usual.at[0].add(6))
    assert "other keys" in difference(same, usual.at[1, 50:].set(-1))


def test_a_token_is_judged_alone_and_with_the_rest():
    def difference(got, want):
        return values.difference(Outcome([got], {}), Outcome([want], {}), 4096, CODES)

    want = jnp.ones((4096, 2, 8)).at[0].set(-jnp.inf).at[1].set(0)
    assert difference(want, want) is None
    assert "one row" in difference(want.at[9].mul(1.03), want)
    assert "zero or not finite" in difference(want.at[0, 0, 0].set(1), want)
    assert "zero or not finite" in difference(want.at[1, 0, 0].set(1), want)
    for dtype in INT8, FP8:
        codes = jnp.full((4096, 8), 9, dtype)
        assert difference(codes.at[0, 0].set(10), codes) is None
        assert "one row" in difference(codes.at[0, 0].set(11), codes)
        assert "over the limit" in difference(codes.at[:, 0].set(10), codes)


def writes(ops):
    cache = ops.init_cache(SMALL_V3, 2)
    x, cos, sin = inputs(SMALL_V3, 2)
    weights = small_weights()
    return ops.mla_preprocess, dict(
        x=x, weights=weights, cos=cos, sin=sin, cache=cache, slots=[0, 1]
    )


def reads():
    cache, (table, kv_lens, cu_q_lens) = filled(SMALL_V3, [(1, 5)])
    q_nope, q_rope = queries(SMALL_V3, 1)
    batch = dict(page_table=table, kv_lens=kv_lens, cu_q_lens=cu_q_lens)
    return mla.paged_attention, dict(q_nope=q_nope, q_rope=q_rope, cache=cache, **batch, sm_scale=1)


def writes_bare_arrays():
    key, caches = normal(2, 1, 16), [jnp.zeros((2, 4, 1, 16), BF16) for _ in range(2)]
    arguments = dict(key=key, value=-key, key_cache=caches[0], value_cache=caches[1])
    return mla.reshape_and_cache, arguments | {"slot_mapping": [1, 6]}


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda: writes(mla), ["cache"]),
        (lambda: writes(parallel(2, 1, AxisType.Auto)), ["cache"]),
        (lambda: writes(parallel(2, 1, AxisType.Explicit)), ["cache"]),
        (reads, []),
        (writes_bare_arrays, ["key_cache", "value_cache"]),
    ],
    ids=["one device", "auto axes", "explicit axes", "read only", "bare arrays"],
)
def test_an_accelerator_s_program_loops_over_layers_that_share_caches(monkeypatch, make, written):
    """The interpreters are timed on one layer and one pass, so this runs on XLA."""
    counts = iter([3, 2])
    monkeypatch.setattr(calls, "count_layers", lambda size: next(counts))
    monkeypatch.setattr(programs, "_count_passes", lambda: 2)
    op, arguments = make()
    before, call = on_host(arguments), calls.GivenCall(op, arguments)
    assert list(call.written) == written
    want = call.run(Trial({}))
    layers = calls.Layers(call, programs.copy_arrays(want), interpret=False)
    program = layers.compile(Trial({}))
    for timed in layers.timer(program), layers.timer(program):
        timed()
    assert (len(layers._others), len(layers._caches)) == (3, 2)
    assert_same_bytes(layers._caches, [want.caches] * 2)
    assert_same_bytes(on_host(arguments), before)
    for limits in EXACT, HALF:
        assert values.difference(call.run(Trial({})), want, 2, limits) is None
