import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import ascend
from tests.ops.ascend import golden
from tests.support import (
    BF16,
    F16,
    F32,
    INT8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    XLA,
    assert_close,
    assert_same_bytes,
    normal,
    sampled,
)

pytestmark = SLOW_ON_GPU

PER_TENSOR, PER_TOKEN, NO_QUANT = "per_tensor_quant_asymm", "per_token_quant_symm", "no_quant"
CACHE_MODES = "kvcache", "krope_ctkv", "int8_nzcache", "nzcache"


def call(arguments, **options):
    arguments = dict(arguments)
    for name in ("kv_cache", "kv_cache_rope"):
        arguments[name] = jnp.array(arguments[name])
    op = ascend.npu_mla_preprocess if "gamma0" in arguments else ascend.mla_preprocess
    return op(arguments.pop("hidden_states"), **arguments, **options)


def rows(cache, width, mode):
    """The device's view of a buffer, as [slots, width]."""
    cache = np.asarray(cache)
    if "nz" in mode:
        cache = cache.reshape(-1, width // cache.shape[-1], *cache.shape[2:]).swapaxes(1, 2)
    return cache.reshape(-1, width)


def check(arguments, backend):
    mode, slots = arguments["cache_mode"], arguments["slot_mapping"]
    q0, kv_cache, q1, rope_cache, inner = call(arguments, enable_inner_out=True, **backend)
    q_nope, q_rope, k, k_rope, want_inner = golden.preprocess(arguments)
    pairs = [(inner, want_inner)]
    caches = [
        (kv_cache, arguments["kv_cache"], k),
        (rope_cache, arguments["kv_cache_rope"], k_rope),
    ]
    if mode == "kvcache":
        assert q1 is None
        assert_same_bytes(rope_cache, arguments["kv_cache_rope"])
        pairs += [(q0, np.concatenate([q_nope, q_rope], -1))]
        caches = [(kv_cache, arguments["kv_cache"], np.concatenate([k, k_rope], -1))]
    else:
        pairs += [(q0, q_nope), (q1, q_rope)]
    last_token = {slot: token for token, slot in enumerate(slots)}
    for cache, before, written in caches:
        assert cache.shape == before.shape
        cache, before = (rows(buffer, written.shape[1], mode) for buffer in (cache, before))
        # Row by row, since whole copies of the largest case would not fit beside another worker.
        is_changed = (cache.view(np.uint8) != before.view(np.uint8)).any(axis=1)
        assert set(np.flatnonzero(is_changed)) <= set(slots)
        pairs += [(cache[list(last_token)], written[list(last_token.values())])]
    for got, want in pairs:
        assert got.dtype == want.dtype
        assert_close(got, want, has_codes=True)
    return pairs


def with_input_norm(arguments):
    hidden, dtype = arguments["hidden_states"].shape[1], arguments["hidden_states"].dtype
    gamma0, beta0 = (normal(hidden, dtype=F32, seed=seed) / 10 for seed in range(2))
    return arguments | {"gamma0": (1 + gamma0).astype(dtype), "beta0": beta0.astype(dtype)}


@sampled(6, cache_mode=CACHE_MODES, quant_mode=[PER_TENSOR, PER_TOKEN, NO_QUANT])
def test_every_mode(backend, cache_mode, quant_mode):
    arguments = golden.preprocess_arguments(7, 4, BF16, cache_mode, quant_mode)
    # Each quant mode meets both signatures.
    check(with_input_norm(arguments) if "nz" in cache_mode else arguments, backend)


@pytest.mark.parametrize("quant_mode", [PER_TENSOR, PER_TOKEN, NO_QUANT])
def test_float16(quant_mode):
    check(golden.preprocess_arguments(7, 4, F16, "int8_nzcache", quant_mode), XLA)


def upstream_data(arguments, seed):
    """Integers in 0..6, de_scales in (0, 1), and normal floats, so that scales may be negative."""
    rng, dtype = np.random.default_rng(seed), arguments["hidden_states"].dtype

    def redraw(name, value):
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype.kind == "i":
            return rng.integers(0, 7, value.shape, value.dtype)
        if name.startswith("de_scale"):
            return rng.random(value.shape, F32)
        return rng.standard_normal(value.shape, F32).astype(dtype)

    return {name: redraw(name, value) for name, value in arguments.items()}


def test_upstream_case_a(backend):
    """The caches have NZ-like shapes, and are written as flat rows all the same."""
    arguments = golden.preprocess_arguments(1, 2, BF16, "krope_ctkv", PER_TENSOR, golden.FULL)
    arguments |= {"kv_cache": normal(1, 32, 128, 32), "kv_cache_rope": normal(1, 8, 128, 16)}
    check(upstream_data(arguments, seed=1), backend)


def case_b(tokens, dtype, blocks=1):
    """The caches are 128 times as large as their blocks need."""
    arguments = golden.preprocess_arguments(
        tokens, 128, dtype, "int8_nzcache", PER_TENSOR, golden.FULL
    )
    return with_input_norm(arguments) | {
        "kv_cache": np.zeros((blocks, 2048, 128, 32), INT8),
        "kv_cache_rope": np.zeros((blocks, 512, 128, 16), dtype),
        "slot_mapping": np.array([3, 0, 6, 3, 1, 6, 6, 2], np.int32)[:tokens],
    }


def test_upstream_case_b1():
    """An int64 scale of 0..6 decodes to zero, and so does all but inner_out."""
    _, *outputs = check(upstream_data(case_b(8, F16), seed=2), XLA)
    assert not any(np.any(got) for got, _ in outputs)


@pytest.mark.parametrize("blocks", [1, pytest.param(192, marks=SLOW)])
def test_upstream_case_b1_with_real_scales(blocks):
    assert all(np.any(got) for got, _ in check(case_b(8, F16, blocks), XLA))


@SLOW_IN_KERNELS
def test_upstream_case_b2(backend):
    arguments = upstream_data(case_b(1, BF16), seed=3)
    first = [got for got, _ in check(arguments, backend)]
    assert_same_bytes([got for got, _ in check(arguments, backend)], first)


def test_prepared_weights_serve_a_jitted_loop():
    arguments = golden.preprocess_arguments(7, 4, F16, "nzcache", PER_TENSOR)
    want = call(arguments)
    names = "hidden_states", "cos", "sin", "kv_cache", "kv_cache_rope", "slot_mapping"
    x, *rest = (arguments.pop(name) for name in names)
    for name in ("ctkv_scale", "q_nope_scale", "cache_mode"):
        del arguments[name]
    # wuk may come as NZ, modes as codes, and an int64 scale cut to its low word by JAX.
    arguments["wuk"] = np.concatenate([golden.to_nz(head.T) for head in arguments["wuk"]])
    arguments |= {"quant_mode": 0, "de_scale0": jnp.asarray(arguments["de_scale0"])}
    weights = ascend.prepare_preprocess(**arguments)
    step = jax.jit(ascend.preprocess_prepared, static_argnames="cache_mode")
    assert_same_bytes(step(x, weights, *rest, cache_mode=3), want)
    assert_same_bytes(mla.mla_preprocess(x, weights, *rest[:2]).q_nope, want[0])


def reshaped(arguments, *shapes):
    names = "kv_cache", "kv_cache_rope"
    return arguments | {n: arguments[n].reshape(s) for n, s in zip(names, shapes, strict=True)}


@pytest.mark.parametrize("shape", [(2, 128, 1, -1), (2, 128, -1), (2, 1, -1, 128, 16)], ids=str)
def test_an_nz_cache_may_show_its_block_size_in_other_shapes(shape):
    arguments = golden.preprocess_arguments(7, 4, BF16, "nzcache", PER_TOKEN)
    other = reshaped(arguments, shape, shape)
    got, want = call(other), call(arguments)
    assert got[1].shape == other["kv_cache"].shape
    assert_same_bytes(*(jax.tree.map(jnp.ravel, outputs) for outputs in (got, want)))


def test_nz_blocks_of_16_rows():
    arguments = golden.preprocess_arguments(7, 4, BF16, "nzcache", PER_TOKEN)
    check(reshaped(arguments, (16, 8, 16, 16), (16, 2, 16, 16)), XLA)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        # The last two axes happen to multiply to a row.
        ([(32, 8, 4, 32), (32, 4, 4, 16)], r"kv_cache has .* expected \[blocks, 8, block_size, 16"),
        ([(2, 128, 8, 16), (2, 128, 2, 16)], "kv_cache_rope has .* not show kv_cache's block size"),
        ([(2, 8, 128, 16), (16, 2, 16, 16)], r"kv_cache_rope has .* \[blocks, 2, 128, 16\]"),
        ([(2, 8, 128, 16), (256, 32)], "kv_cache_rope has"),
    ],
)
def test_an_nz_block_size_is_never_guessed(shapes, message):
    arguments = golden.preprocess_arguments(7, 4, BF16, "nzcache", PER_TOKEN)
    with pytest.raises(ValueError, match=message):
        call(reshaped(arguments, *shapes))


def test_the_operators_own_spellings():
    arguments = golden.preprocess_arguments(7, 4, BF16, "krope_ctkv", PER_TOKEN)
    tables = {name: arguments[name][:, None, None] for name in ("cos", "sin")}
    for mode in (None, np.int64(1)):
        got = call(arguments | tables | {"cache_mode": mode, "quant_mode": mode})
        assert_same_bytes(got, call(arguments))


def test_only_an_offset_of_zero_goes_without_its_bias():
    arguments = golden.preprocess_arguments(7, 4, BF16, "krope_ctkv", PER_TENSOR)
    arguments |= {"quant_offset0": 0, "bias0": np.zeros(288, np.int32)}
    assert_same_bytes(call(arguments | {"bias0": None}), call(arguments))
    with pytest.raises(ValueError, match="bias0 is missing, but quant_offset0 is traced"):
        jax.jit(lambda offset: call(arguments | {"bias0": None, "quant_offset0": offset}))(0)


@pytest.mark.parametrize(
    ("quant_mode", "hidden", "most"), [(PER_TOKEN, 131_072, 131_071), (PER_TENSOR, 65_824, 65_793)]
)
def test_the_sums_must_fit_int32(quant_mode, hidden, most):
    arguments = golden.preprocess_arguments(7, 4, BF16, "krope_ctkv", quant_mode)
    arguments |= {"wdqkv": np.zeros((1, hidden // 32, 288, 32), INT8), "quant_offset0": -128}
    with pytest.raises(ValueError, match=f"wdqkv has {hidden} inputs, expected at most {most} "):
        call(arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_mode": "per_token_quant_asymm"}, "has no Ascend kernel"),
        ({"quant_mode": "w8a8"}, "quant_mode is 'w8a8', expected 'per_tensor_quant_asymm'"),
        ({"quant_mode": NO_QUANT}, r"wdqkv \(for no_quant\) has dtype int8"),
        ({"cache_mode": 4}, "cache_mode is 4, expected 'kvcache'"),
        ({"cache_mode": "nzcache"}, r"kv_cache \(for nzcache\) has dtype int8"),
        ({"quant_scale1": None}, "quant_scale1 is missing: per_tensor_quant_asymm needs it"),
        ({"quant_offset0": None}, "quant_offset0 is missing"),
        ({"bias0": None}, "bias0 is missing, but quant_offset0 is 4"),
        ({"bias1": None}, "bias1 is missing, but quant_offset1 is -5"),
        ({"bias0": np.full(288, -(2**31), np.int32)}, "bias0 reaches 2147483648 in size"),
        ({"cache_mode": True}, "cache_mode is True"),
        ({"cos": normal(1, 1, 7, 32)}, r"cos has shape \(1, 1, 7, 32\), expected \[tokens, rope"),
        ({"q_nope_scale": np.full(4, np.nan, F32)}, "q_nope_scale is .*nan"),
        ({"de_scale0": None}, "de_scale0 is missing"),
        ({"ctkv_scale": None}, "ctkv_scale is missing: int8_nzcache needs it"),
        ({"q_nope_scale": normal(3)}, r"q_nope_scale has shape \(3,\), expected \[heads=4\]"),
        ({"de_scale1": np.ones(5, F32)}, "de_scale1 has shape"),
        ({"bias0": np.ones(288, F32)}, "bias0 has dtype float32, expected int32"),
        ({"wdqkv": np.zeros((256, 288), INT8)}, "wdqkv has shape"),
        ({"wuk": normal(5, 32, 128)}, "wuq has shape"),
        ({"hidden_states": normal(7, 128)}, "hidden_states has shape"),
        ({"kv_cache_rope": normal(3, 2, 128, 16)}, "kv_cache_rope has shape .* 2 whole blocks"),
        ({"slot_mapping": np.arange(7) + 250}, "slot_mapping holds 256"),
        ({"slot_mapping": np.arange(6)}, "slot_mapping has shape"),
    ],
)
def test_bad_input(change, message):
    arguments = golden.preprocess_arguments(7, 4, BF16, "int8_nzcache", PER_TENSOR) | change
    kv_cache = jnp.array(arguments["kv_cache"])
    with pytest.raises((ValueError, TypeError), match=message):
        ascend.mla_preprocess(**arguments | {"kv_cache": kv_cache})
    assert_same_bytes(kv_cache, arguments["kv_cache"])
