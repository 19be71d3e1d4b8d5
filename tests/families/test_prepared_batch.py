"""`prepare_batch`: a layer gives the same bytes with it, and refuses one that is for another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import filled, layout_for, queries
from tests.families.test_sparse_layer import FULL, SHARED
from tests.support import (
    SLOW,
    SLOW_IN_KERNELS,
    SMALL_V3,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    small_weights,
)
from tests.v4 import MIXED, state_before, v4_config

SHORT = (1, 200), (0, 9), (3, 129)


def step_of(config, sequences=SHORT, layout="rows", **options):
    """x, the weights and a cache; and the description, as keywords. One row is padding."""
    if config.sliding_window is None:
        cache, batch = filled(config, sequences, with_new=False, layout=layout, **options)
        window = {}
    else:
        cache, batch, table = state_before(config, sequences, layout=layout, **options)
        window = {"window_table": table}
    described = dict(zip(("page_table", "kv_lens", "cu_q_lens"), batch, strict=True)) | window
    return (normal(batch[2][-1] + 1, 256), small_weights(config, None), cache), described


def layer(x, weights, cache, **options):
    return mla.attention_layer(x, weights, jax.tree.map(jnp.copy, cache), **options)


@pytest.mark.parametrize(
    ("config", "sequences"),
    [
        pytest.param(SMALL_V3, SHORT, id="v3"),
        pytest.param(FULL, SHORT, id="v3.2", marks=SLOW_IN_KERNELS),
        pytest.param(v4_config(4), SHORT, id="ratio 4", marks=SLOW_IN_KERNELS),
        pytest.param(v4_config(0), MIXED, id="window", marks=SLOW),
        pytest.param(v4_config(128), MIXED, id="ratio 128", marks=SLOW),
    ],
)
def test_a_layer_gives_the_same_bytes(config, sequences, backend):
    arguments, described = step_of(config, sequences, layout_for(backend))
    batch = mla.prepare_batch(*arguments, **described, **backend)
    got = layer(*arguments, batch=batch, **backend)
    assert np.isfinite(got.out).all()
    assert_same_bytes(got, layer(*arguments, **described, **backend))


@pytest.mark.parametrize("config", [SMALL_V3, v4_config(128)], ids=["v3", "v4"])
def test_what_a_caller_sees(config):
    (x, weights, cache), described = step_of(config)
    batch = mla.prepare_batch(x, weights, cache, **described)
    table = described.get("window_table", described["page_table"])
    want = reference.prepare_batch(5, cache, table, described["kv_lens"], described["cu_q_lens"])
    np.testing.assert_array_equal(batch.positions, [199, 126, 127, 128, -1])
    np.testing.assert_array_equal((batch.positions, batch.slots), want)
    np.testing.assert_array_equal((batch.cos, batch.sin), mla.rope_tables(config, want[0]))
    assert repr(batch) == f"PreparedBatch(5 tokens, {config.model_type})"


def test_explain_finds_it_on_xla(backend):
    arguments, described = step_of(SMALL_V3)
    choice = mla.explain(mla.prepare_batch, *arguments, **described, **backend)
    assert (choice.implementation, choice.stages) == ("xla", ())


def test_attention_alone_takes_it():
    cache, described = filled(SMALL_V3, SHORT)
    batch = mla.prepare_batch(normal(5, 256), small_weights(SMALL_V3, None), cache, *described)
    attend = functools.partial(mla.paged_attention, *queries(SMALL_V3, 5), cache, sm_scale=0.1)
    assert_same_bytes(attend(batch=batch), attend(*described))
    for options in {"causal": False}, {"window": 8}:
        with pytest.raises(ValueError, match=f"batch does not serve {next(iter(options))}"):
            attend(batch=batch, **options)


@SLOW_IN_KERNELS
def test_shared_layers_take_a_selection_that_is_ordered_once(backend):
    full, described = step_of(FULL, layout=layout_for(backend))
    shared, _ = step_of(SHARED, layout=layout_for(backend))
    indices = np.random.default_rng(0).integers(-5, 210, (5, 24))
    batch = mla.prepare_batch(*full, **described, **backend)
    with pytest.raises(ValueError, match="pass .*indices"):
        layer(*shared, batch=batch, **backend)
    batch = mla.prepare_batch(*shared, batch=batch, indices=indices, **backend)
    want = layer(*shared, **described, indices=indices, **backend)
    assert_same_bytes(layer(*shared, batch=batch, **backend), want)


def test_a_scan_finds_no_position_and_no_angle():
    def model(x, weights, cache, **described):
        batch = mla.prepare_batch(x, weights, cache, **described)

        def step(carry, index):
            result = mla.attention_layer(carry[0], weights, carry[1], batch=batch, layer=index)
            return (result.out, result.cache), None

        return jax.lax.scan(step, (x, cache), jnp.arange(2))[0]

    (x, weights, cache), described = step_of(SMALL_V3)
    stacked = jax.tree.map(lambda array: jnp.stack([array, array]), (weights, cache))
    traced = jax.jit(model).trace(x, *stacked, **described)
    (scan,) = (step for step in traced.jaxpr.eqns if step.primitive.name == "scan")
    assert " cos " in str(traced.jaxpr) and " cos " not in str(scan)
    first = layer(x, weights, cache, **described)
    want = layer(first.out, weights, cache, **described)
    assert_same_bytes(traced.lower().compile()(x, *stacked, **described)[0], want.out)


def test_a_faulty_sequence_is_marked_once_for_all_layers():
    arguments, described = step_of(SMALL_V3)
    described["page_table"][0, 0] = 10**6
    with pytest.raises(ValueError, match="page_table"):
        mla.prepare_batch(*arguments, **described)
    batch = mla.prepare_batch(*arguments, **jax.tree.map(jnp.asarray, described))
    assert batch.slots[0] == batch.positions[0] == -1
    out = layer(*arguments, batch=batch).out
    np.testing.assert_array_equal(np.isnan(out).all(axis=1), [True, False, False, False, False])


@pytest.mark.parametrize(
    ("config", "other", "options", "message"),
    [
        (SMALL_V3, SMALL_V3, {"sequences": (*SHORT, (1, 1))}, "tokens=5, but this call has 6"),
        (SMALL_V3, SMALL_V3, {"page_size": 64}, "page_size=128, but this call has 64"),
        (SMALL_V3, changed(SMALL_V3, rope_theta=5.0), {}, "rope_theta=10000"),
        (v4_config(4), v4_config(128), {}, "batch was prepared for "),
        (v4_config(4), v4_config(4), {"window_page_size": 256}, "window_page_size=128"),
        (SMALL_V3, v4_config(0), {}, "batch was prepared for "),
    ],
    ids=["tokens", "pages", "RoPE", "ratio", "window", "family"],
)
def test_a_batch_for_another_call_is_refused(config, other, options, message):
    arguments, described = step_of(config)
    batch = jax.eval_shape(mla.prepare_batch, *arguments, **described)
    batch = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), batch)
    (x, weights, cache), _ = step_of(other, **options)
    before = on_host(cache)
    with pytest.raises(ValueError, match=message):
        mla.attention_layer(x, weights, cache, batch=batch)
    assert_same_bytes(cache, before)


def test_a_batch_is_described_exactly_once():
    arguments, described = step_of(SMALL_V3)
    batch = mla.prepare_batch(*arguments, **described)
    with pytest.raises(ValueError, match="kv_lens was given with batch"):
        mla.attention_layer(*arguments, kv_lens=described["kv_lens"], batch=batch)
    with pytest.raises(TypeError, match="kv_lens must be an array, got None: pass it, or a prep"):
        mla.attention_layer(*arguments)
    with pytest.raises(TypeError, match="batch .*prepare_batch"):
        mla.attention_layer(*arguments, batch=tuple(described.values()))


@SLOW
@pytest.mark.parametrize("config", [FULL, v4_config(4)], ids=["v3.2", "v4"])
def test_x64_and_strict_promotion_change_nothing(config):
    arguments, described = step_of(config)
    want = mla.prepare_batch(*arguments, **described)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same_bytes(mla.prepare_batch(*arguments, **described), want)
