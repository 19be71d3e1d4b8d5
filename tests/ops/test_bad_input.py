"""Each refusal names its argument, and leaves the cache alive."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    INTERPRETED,
    SMALL_V3,
    SMALL_V4,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
    used_cache,
)

REFUSED_PREPROCESS = [
    (
        lambda: {"x": normal(2, 255)},
        r"x has shape \(2, 255\), expected \[tokens, hidden_size=256\]",
    ),
    (lambda: {"x": normal(1, 2, 256)}, "x has shape"),
    (lambda: {"x": np.zeros((2, 256), np.int32)}, "x has dtype int32, expected bfloat16"),
    (lambda: {"x": None}, "x must be an array, got None"),
    (lambda: {"cos": normal(2, 16)}, r"cos has shape \(2, 16\), expected \[tokens=2, rope=32\]"),
    (lambda: {"sin": None}, "sin is None: pass both"),
    (lambda: {"slots": [0, 1, 2]}, r"slots has shape \(3,\), expected \[tokens=2\]"),
    (lambda: {"slots": [0, 384]}, "slots holds 384, expected less than 384"),
    (lambda: {"slots": np.array([0, 2**32 + 1])}, "slots holds 4294967297"),
    (lambda: {"slots": np.array([0, -(2**32)])}, "does not fit int32"),
    (lambda: {"slots": np.array([0.0, 1.0])}, "slots has dtype float64"),
    (lambda: {"slots": jnp.zeros(2)}, "slots has dtype float32, expected int32"),
    (lambda: {"slots": None}, "slots is None"),
    (lambda: {"weights": {}}, "weights must be a Weights"),
    (lambda: {"weights": small_weights(SMALL_V4)}, "call mla_prolog"),
    (lambda: {"weights": small_weights(changed(SMALL_V3, kv_lora_rank=64))}, "cache holds rows of"),
    (lambda: {"weights": small_weights(changed(SMALL_V3, rope_order="pairs"))}, "rope_order"),
    (lambda: {"layer": 0}, "layer was given, but nothing is stacked"),
    (lambda: {"kv_dtype": FP8}, "kv_dtype or kv_scale was given with a cache"),
    (lambda: {"cache": None, "slots": None, "kv_dtype": FP8}, "kv_scale is missing"),
    (lambda: {"cache": jnp.zeros((3, 128, 160))}, "cache must be a Cache from init_cache or wrap"),
    (lambda: {"implementation": "cuda"}, "implementation is 'cuda', expected None, 'xla'"),
    (lambda: {"implementation": "tpu"}, "the target is cpu.*interpret=True"),
    (lambda: {"implementation": "gpu"}, "gpu.* cannot run"),
    (lambda: {"interpret": True}, 'pass implementation="tpu"'),
    (lambda: {"x": normal(2, 256, dtype=F16), **INTERPRETED}, "float16"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED_PREPROCESS)
def test_preprocess(change, message):
    (x, cos, sin), (cache, before) = inputs(SMALL_V3, 2), used_cache(SMALL_V3)
    good = dict(x=x, weights=small_weights(), cos=cos, sin=sin, cache=cache, slots=[0, 1])
    with pytest.raises((ValueError, TypeError), match=message):
        mla.mla_preprocess(**good | change())
    assert_same_bytes(cache, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"latent": normal(2, 127)},
            r"latent has shape \(2, 127\), expected \[tokens, latent=128\]",
        ),
        ({"latent": normal(2, 128, dtype=INT8)}, "latent has dtype int8"),
        ({"k_rope": None}, "k_rope must be an array"),
        ({"k_rope": normal(3, 32)}, "k_rope has shape"),
        ({"layer": None}, "layer is missing"),
        ({"layer": 2}, "layer holds 2, expected less than 2"),
        ({"layer": -1}, "layer is -1, expected 0 to 1"),
        ({"layer": [0, 1]}, "expected a scalar"),
    ],
)
def test_write_cache(change, message):
    cache, before = used_cache(SMALL_V3, num_layers=2)
    good = dict(latent=normal(2, 128), k_rope=normal(2, 32), slots=[0, 1], layer=0)
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        mla.write_cache(cache, **good | change)
    assert str(caught.value).split()[0] in change
    assert_same_bytes(cache, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": normal(2, 2, 64, dtype=F32)}, "key_cache has dtype bfloat16, expected float32"),
        ({"key": normal(2, 2, 32)}, r"key_cache has shape .* \[blocks, block_size, 2, 32\] \(nd\)"),
        ({"value": normal(3, 2, 32)}, "value has shape"),
        ({"value": None}, "value is None"),
        (
            {"value_cache": np.zeros((4, 8, 2, 32), BF16)},
            r"value_cache .* expected \[3, 8, 2, 32\]",
        ),
        ({"layout": "nz"}, "key_cache has shape"),
        ({"layout": "rows"}, "layout is 'rows'"),
        ({"slot_mapping": [0, 24]}, "slot_mapping holds 24"),
        ({"slot_mapping": [0]}, "slot_mapping has shape"),
    ],
)
def test_reshape_and_cache(change, message):
    caches = dict(
        key_cache=jnp.ones((3, 8, 2, 64), BF16), value_cache=jnp.ones((3, 8, 2, 32), BF16)
    )
    good = dict(key=normal(2, 2, 64), value=normal(2, 2, 32), slot_mapping=[0, 1], **caches)
    with pytest.raises((ValueError, TypeError), match=message):
        mla.reshape_and_cache(**good | change)
    assert all((cache == 1).all() for cache in caches.values())


def test_quant_matmul():
    with pytest.raises(ValueError, match=r"x has shape \(2, 8\), expected .*fan_in=16"):
        mla.quant_matmul(normal(2, 8), mla.quantize(normal(4, 16), "int8"))
    with pytest.raises(TypeError, match="projection must be a Projection from quantize"):
        mla.quant_matmul(normal(2, 8), normal(4, 8))


def test_a_donated_cache():
    cache, row = mla.init_cache(SMALL_V3, 1), (normal(1, 128), normal(1, 32))
    mla.write_cache(cache, *row, [0])
    x, cos, sin = inputs(SMALL_V3, 1)
    for call in (
        lambda: mla.write_cache(cache, *row, [0]),
        lambda: mla.read_cache(cache, [0]),
        lambda: mla.mla_preprocess(x, small_weights(), cos, sin, cache, [0]),
    ):
        with pytest.raises(ValueError, match="cache was already donated.*the call returned"):
            call()


def test_a_refusal_inside_a_donating_jit_spares_the_cache():
    cache, before = used_cache(SMALL_V3)
    step = jax.jit(lambda cache: mla.write_cache(cache, normal(1, 5), None, [0]), donate_argnums=0)
    with pytest.raises(ValueError, match="latent has shape"):
        step(cache)
    assert_same_bytes(cache, before)


MALFORMED = [[0, None], [[0], [1, 2]], ["0", "1"], "01", {0, 1}, [True, False], [0.5, 2**70], 1.0]


def calls_with_indices():
    (x, cos, sin), rows = inputs(SMALL_V3, 2), (normal(2, 128), normal(2, 32))
    cache, stacked = mla.init_cache(SMALL_V3, 2), mla.init_cache(SMALL_V3, 2, num_layers=2)
    weights, key, blocks = small_weights(), normal(2, 2, 64), jnp.ones((3, 8, 2, 64), BF16)
    return [
        ("slots", lambda bad: mla.write_cache(cache, *rows, bad)),
        ("slots", lambda bad: mla.read_cache(cache, bad)),
        ("slots", lambda bad: mla.mla_preprocess(x, weights, cos, sin, cache, bad)),
        ("slot_mapping", lambda bad: mla.reshape_and_cache(key, None, blocks, None, bad)),
        ("layer", lambda bad: mla.write_cache(stacked, *rows, [0, 1], layer=bad)),
        ("positions", lambda bad: mla.rope_tables(SMALL_V3, bad)),
        ("sources", lambda bad: mla.copy_pages(cache, bad, [0, 1])),
        ("targets", lambda bad: mla.copy_pages(cache, [0, 1], bad)),
        ("page_table", lambda bad: mla.attention_layer(x, weights, cache, [bad], [2], [0, 2])),
        ("kv_lens", lambda bad: mla.attention_layer(x, weights, cache, [[0], [1]], bad, [0, 1, 2])),
        ("cu_q_lens", lambda bad: mla.attention_layer(x, weights, cache, [[0]], [2], bad)),
    ]


@pytest.mark.parametrize("bad", MALFORMED, ids=str)
def test_malformed_integers_are_refused_by_name(bad):
    for name, call in calls_with_indices():
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            call(bad)


def test_a_ragged_list_of_traced_integers_is_refused_by_name():
    cache = mla.init_cache(SMALL_V3, 1)
    with pytest.raises(TypeError, match="^slots is ragged"):
        jax.jit(lambda slot: mla.read_cache(cache, [[slot], [1, 2]]))(0)


@pytest.mark.parametrize(
    "make_bad",
    [
        lambda: [0.1, None],
        lambda: [[0.1], [1, 2]],
        lambda: ["0.1"],
        lambda: jax.random.key(0),
        lambda: jnp.array(1j),
        lambda: np.array(1j),
    ],
    ids=["None", "ragged", "text", "a key", "complex", "complex on the host"],
)
def test_malformed_scales_are_refused_by_name(make_bad):
    bad, codes = make_bad(), np.ones((2, 16), np.int8)
    for name, call in [
        ("scale", lambda: mla.init_cache(SMALL_V3, 1, dtype=FP8, scale=bad)),
        ("scale", lambda: mla.quantize(codes, "int8", scale=bad)),
        ("input_scale", lambda: mla.quantize(codes, "int8", scale=1, input_scale=bad)),
        (
            "input_offset",
            lambda: mla.quantize(normal(2, 16), "int8", input_scale=1, input_offset=bad),
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            call()


@pytest.mark.parametrize("bad", ["table", object(), np.array([["a"]]), {0}], ids=type)
def test_what_jit_cannot_take_is_refused_by_name(bad):
    with pytest.raises(TypeError, match="^cos must be a JAX or NumPy array"):
        mla.mla_preprocess(normal(2, 256), small_weights(), bad, normal(2, 32))


def test_random_weights_takes_one_key():
    for bad in (0, None, np.zeros(2), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match="^key is .* expected one key from jax.random.key"):
            mla.random_weights(bad, SMALL_V3)
    assert_same_bytes(mla.random_weights(jax.random.PRNGKey(0), SMALL_V3, "int8"), small_weights())
