"""`npu_mla_prolog` in each mode, against a NumPy reference on the operator's own arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import ascend
from mla_jax.ascend.npu_prolog import reference
from mla_jax.ascend.npu_prolog.cases import RESULTS, mode_options, random_arguments
from mla_jax.ascend.npu_prolog.reference import Settings
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    assert_same_bytes,
    changed,
    token_errors,
)

CONFIG = changed(SMALL_V3, num_attention_heads=2, kv_lora_rank=256, qk_nope_head_dim=32)
PAGING, SLOTS = (3, 16), np.array([17, 0, -1, 40, 1, 46])
NUMBERS = dict(rmsnorm_epsilon_cq=0.3, rmsnorm_epsilon_ckv=0.05, qc_qr_scale=1.5, kc_scale=0.8)
WEIGHTS = [
    "weight_dq",
    "weight_uq_qr",
    "weight_uk",
    "weight_dkv_kr",
    "rmsnorm_gamma_cq",
    "rmsnorm_gamma_ckv",
]
MXFP8 = pytest.mark.refused_on("tpu", "do not take MXFP8")


def arguments(weights, rows, leading=(6,), paging=PAGING):
    return random_arguments(CONFIG, (weights, rows), leading, paging, seed=10 * weights + rows)


def call(given, weights, rows, **options):
    on_device = jax.tree.map(jnp.array, given)
    modes = {"weight_quant_mode": weights} | mode_options(rows)
    return ascend.npu_mla_prolog_v3(**on_device | modes | options)


def assert_follows_the_reference(results, given, settings, slots, cache_mode):
    *results, kv_cache, kr_cache = map(np.asarray, results)
    got, want = dict(zip(RESULTS, results, strict=True)), reference.npu_mla_prolog(given, settings)
    leading, is_nz = given["token_x"].shape[:-1], cache_mode.endswith("NZ")
    for name in ("query", "query_rope", "query_norm"):
        assert got[name].shape[: len(leading)] == leading
        got[name] = got[name].reshape(len(slots), *got[name].shape[len(leading) :])
    assert all(got[name].shape == (0,) for name in got.keys() - want.keys())
    written = reference.read_rows(kv_cache, kr_cache, slots[slots >= 0], 256, is_nz=is_nz)
    for name, wanted in want.items():
        own, wanted = (
            (written[name], wanted[slots >= 0]) if name in written else (got[name], wanted)
        )
        assert own.dtype == wanted.dtype, name
        # Most tokens agree to the last bit, and in the worst a code has rounded the other way.
        errors = token_errors(own, wanted)
        assert np.median(errors) < 2e-3 and errors.max() < 2e-2, (name, errors)
    for after, before in ((kv_cache, given["kv_cache"]), (kr_cache, given["kr_cache"])):
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        if before.size:
            rest = (
                np.delete(reference.by_slot(a, is_nz), slots[slots >= 0], 0)
                for a in (after, before)
            )
            assert_same_bytes(*rest)


@pytest.mark.parametrize(
    ("weights", "rows", "cache_mode"),
    [
        pytest.param(0, 0, "PA_BSND", marks=SLOW_IN_KERNELS),
        pytest.param(1, 0, "PA_NZ", marks=SLOW_IN_KERNELS),
        (1, 2, "PA_NZ"),
        pytest.param(1, 3, "PA_BSND", marks=SLOW_IN_KERNELS),
        pytest.param(2, 0, "PA_BSND", marks=SLOW_IN_KERNELS),
        (2, 1, "PA_NZ"),
        pytest.param(2, 3, "PA_BSND", marks=SLOW_ON_TPU),
        pytest.param(3, 0, "PA_NZ", marks=[MXFP8, SLOW_IN_KERNELS]),
        pytest.param(3, 1, "PA_BSND", marks=[MXFP8, SLOW_IN_KERNELS]),
        pytest.param(3, 3, "PA_BSND", marks=MXFP8),
        pytest.param(4, 0, "PA_BSND", marks=SLOW_IN_KERNELS),
        pytest.param(4, 1, "PA_NZ", marks=SLOW_IN_KERNELS),
        pytest.param(4, 3, "PA_BSND", marks=SLOW_IN_KERNELS),
    ],
)
def test_each_pair_of_modes(backend, weights, rows, cache_mode):
    given = arguments(weights, rows)
    if weights in (1, 2, 4):
        given["smooth_scales_cq"] = np.geomspace(0.5, 2, 128, dtype=F32)[None]
    options = dict(cache_index=SLOTS, cache_mode=cache_mode, query_norm_flag=True, **NUMBERS)
    results = call(given, weights, rows, **options, **backend)
    settings = Settings(weights, rows, **NUMBERS)
    assert_follows_the_reference(results, given, settings, SLOTS, cache_mode)


@pytest.mark.parametrize(
    ("cache_mode", "leading", "paging", "index", "ends", "slots"),
    [
        ("PA_BSND", (2, 2), (3, 4), [[3, 11], [-1, 4]], None, [3, 11, -1, 4]),
        ("PA_BLK_BSND", (2, 3), (5, 2), [[4, 0], [1, 3]], None, [8, 9, 0, 2, 3, 6]),
        ("PA_BLK_NZ", (6,), (5, 2), [4, 0, 1, -1], [3, 3, 4, 6], [8, 9, 0, 2, -1, -1]),
        ("BSND", (2, 3), (2, 3), None, None, range(6)),
        pytest.param("TND", (6,), (6,), None, None, range(6), marks=SLOW),
    ],
)
def test_each_cache_mode(cache_mode, leading, paging, index, ends, slots):
    given = arguments(2, 1, leading, paging)
    options = dict(cache_mode=cache_mode, cache_index=index, actual_seq_len=ends)
    results = call(given, 2, 1, query_norm_flag=True, **options)
    assert_follows_the_reference(results, given, Settings(2, 1), np.array(slots), cache_mode)


def test_pages_on_a_device_that_do_not_fit_write_nothing():
    """The second page is too large for int32's slots, the third is missing, and a token is left."""
    given = arguments(0, 0, paging=(3, 2))
    index, ends = jnp.array([1, 2**30]), jnp.array([2, 5])
    options = dict(cache_mode="PA_BLK_BSND", cache_index=index, actual_seq_len=ends)
    results = call(given, 0, 0, query_norm_flag=True, **options)
    slots = np.array([2, 3, -1, -1, -1, -1])
    assert_follows_the_reference(results, given, Settings(), slots, "PA_BLK_BSND")


@pytest.mark.parametrize(("weights", "rows"), [(0, 0), (1, 2), (2, 1)])
def test_the_older_calls_read_their_modes_from_the_dtypes(weights, rows):
    given, shared = arguments(weights, rows), dict(cache_index=SLOTS, cache_mode="PA_NZ")
    query, query_rope, scale, norm, norm_scale, *caches = call(given, weights, rows, **shared)
    assert [(a.shape, a.dtype) for a in (norm, norm_scale)] == [
        ((0,), given["weight_uq_qr"].dtype),
        ((0,), F32),
    ]
    if rows == 1:  # Only the first is read.
        given["quant_scale_ckv"] = given["quant_scale_ckv"] * np.arange(1, 257, dtype=F32)[None]
    *got, own_scale = ascend.npu_mla_prolog_v2(**given, **shared)
    assert_same_bytes(got, (query, query_rope, *caches))
    if weights < 2:
        assert (own_scale.shape, own_scale.dtype) == ((1,), F32)
        assert_same_bytes(ascend.npu_mla_prolog(**given, **shared), got)
        return
    assert_same_bytes(own_scale, scale)
    with pytest.raises(TypeError, match="token_x .*npu_mla_prolog_v2.* has dtype int8"):
        ascend.npu_mla_prolog(**given, **shared)


def test_prepared_weights_serve_a_jitted_step_and_our_own_op():
    given = arguments(2, 1)
    want = call(given, 2, 1, cache_index=SLOTS)
    scales = {name: given.pop(name) for name in list(given) if name.startswith("dequant_scale_w")}
    weights = ascend.prepare_npu_prolog(*map(given.pop, WEIGHTS), weight_quant_mode=2, **scales)

    def step(caches, weights, arrays):
        return ascend.npu_prolog_prepared(weights=weights, **caches, **arrays, **mode_options(1))

    caches = {name: jnp.array(given.pop(name)) for name in ("kv_cache", "kr_cache")}
    got = jax.jit(step, donate_argnums=0)(caches, weights, given | {"cache_index": SLOTS})
    assert_same_bytes(got, want)
    assert all(cache.is_deleted() for cache in caches.values())

    tables, scale = (given["rope_cos"], given["rope_sin"]), given["dequant_scale_x"]
    own = mla.mla_preprocess(given["token_x"], weights, *tables, x_scale=scale, q_dtype=INT8)
    assert_same_bytes((own.q_nope, own.q_scale), (want[0], want[2]))


@pytest.mark.parametrize(("weights", "rows"), [(2, 1), (3, 1), (2, 3), (3, 3)])
def test_a_token_of_zeros_gives_zeros_and_finite_scales(weights, rows):
    given = arguments(weights, rows)
    given["token_x"][0] = 0
    options = dict(cache_index=SLOTS, query_norm_flag=True, **NUMBERS)
    *results, kv_cache, kr_cache = map(np.asarray, call(given, weights, rows, **options))
    got = dict(zip(RESULTS, results, strict=True))
    got |= reference.read_rows(kv_cache, kr_cache, SLOTS[:1], 256, is_nz=False)
    for name, values in got.items():
        first = values[:1].astype(F32)
        assert (np.isfinite(first) & (first > 0)).all() if "scale" in name else not first.any()


@SLOW_ON_GPU
def test_bytes_that_are_nan_in_fp8_pass_through_a_row_unchanged(backend):
    given = arguments(4, 3)
    given["kv_cache"].view(np.uint8)[..., ::2] = 0x7F
    given["kv_cache"].view(np.uint8)[..., 1::2] = 0xFF
    results = call(given, 4, 3, cache_index=SLOTS, query_norm_flag=True, **backend)
    assert_follows_the_reference(results, given, Settings(4, 3), SLOTS, "PA_BSND")
    beside_codes = reference.by_slot(np.asarray(results[5]), False)[SLOTS[SLOTS >= 0], 256:]
    assert np.isnan(beside_codes.astype(F32)).any()


@pytest.mark.parametrize(("cache_mode", "paging"), [("PA_BSND", PAGING), ("TND", (0,))])
def test_no_tokens(cache_mode, paging):
    given = arguments(3, 1, (0,), paging)
    index = None if cache_mode == "TND" else []
    results = call(given, 3, 1, cache_index=index, cache_mode=cache_mode, query_norm_flag=True)
    shapes = [(0, 2, 256), (0, 2, 32), (0, 2, 1), (0, 128), (0, 4)]
    assert [result.shape for result in results[:5]] == shapes
    assert_same_bytes(results[5:], (given["kv_cache"], given["kr_cache"]))


ONE, BY_PAGE = np.ones(1, F32), {"cache_mode": "PA_BLK_BSND"}


@pytest.mark.parametrize(
    ("modes", "changes", "message"),
    [
        ((2, 1), {"weight_quant_mode": 5}, "weight_quant_mode is 5, which is HiFloat8"),
        ((2, 1), {"weight_quant_mode": 6}, "weight_quant_mode is 6, expected 0, 1, 2, 3 or 4"),
        ((2, 1), {"weight_quant_mode": 4}, r"weight_dq \(for weight_quant_mode=4\) has dtype int8"),
        ((2, 1), {"kv_cache_dtype": 290}, "kv_cache_dtype is 290, expected None"),
        ((2, 1), {"kv_cache_quant_mode": 2}, "kv_cache_quant_mode is 2, expected 0, 1 or 3 with"),
        ((1, 2), {"kv_cache_quant_mode": 1}, "kv_cache_quant_mode is 1, expected 0, 2 or 3 with"),
        ((0, 0), {"kv_cache_quant_mode": 3}, "kv_cache_quant_mode is 3, expected 0 with"),
        ((2, 1), {"query_quant_mode": 0}, "query_quant_mode is 0, expected 1 with"),
        ((2, 0), {"query_quant_mode": 1}, "query_quant_mode is 1, expected 0 with"),
        ((2, 3), {"ckvkr_repo_mode": 0}, "ckvkr_repo_mode is 0, expected 1"),
        ((2, 0), {"quant_scale_repo_mode": 1}, "quant_scale_repo_mode is 1, expected 0"),
        ((2, 3), {"tile_size": 64}, "tile_size is 64, expected 128"),
        ((2, 3), {"cache_mode": "PA_NZ"}, "cache_mode .* is 'PA_NZ', expected 'PA_BSND', 'BSND'"),
        ((2, 1), {"cache_mode": "NZ"}, "cache_mode is 'NZ', expected"),
        ((2, 1), {"dequant_scale_x": None}, "dequant_scale_x is missing"),
        ((2, 1), {"dequant_scale_w_dkv_kr": None}, "dequant_scale_w_dkv_kr is missing"),
        ((2, 1), {"quant_scale_ckv": None}, "quant_scale_ckv is missing"),
        ((1, 2), {"quant_scale_ckr": None}, "quant_scale_ckr is missing"),
        ((2, 3), {"k_nope_clip_alpha": None}, "k_nope_clip_alpha is missing"),
        ((1, 0), {"dequant_scale_x": np.ones((6, 1), F32)}, "dequant_scale_x was given, but"),
        ((1, 0), {"dequant_scale_w_dq": ONE}, "dequant_scale_w_dq was given, but"),
        ((2, 0), {"quant_scale_ckv": ONE}, "quant_scale_ckv was given, but"),
        ((2, 1), {"quant_scale_ckr": ONE}, "quant_scale_ckr was given, but"),
        ((4, 3), {"k_nope_clip_alpha": ONE}, "k_nope_clip_alpha was given, but"),
        ((3, 0), {"smooth_scales_cq": np.ones((1, 128), F32)}, "smooth_scales_cq was given, but"),
        ((3, 0), {"dequant_scale_x": np.ones((6, 1), F32)}, r"dequant_scale_x has shape \(6, 1\)"),
        ((2, 1), {"quant_scale_ckv": 0 * ONE}, "quant_scale_ckv is .*, expected finite"),
        ((2, 1), {"token_x": np.zeros((6, 256), FP8)}, "token_x .* has dtype float8_e4m3fn"),
        ((2, 1), {"rope_sin": np.zeros((5, 32), BF16)}, r"rope_sin has shape \(5, 32\)"),
        ((2, 1), {"rmsnorm_epsilon_cq": 0}, "rmsnorm_epsilon_cq is 0, expected a positive number"),
        ((2, 0), {"kv_cache": np.zeros((3, 16, 1, 256), INT8)}, "kv_cache has dtype int8"),
        (
            (2, 0),
            {"kr_cache": np.zeros((3, 8, 1, 32), BF16)},
            r"kr_cache has shape \(3, 8, 1, 32\)",
        ),
        ((2, 3), {"kr_cache": np.zeros((3, 16, 1, 32), BF16)}, r"kr_cache .* expected \[empty=0\]"),
        ((0, 0), {"cache_index": None}, "cache_index is missing: PA_BSND needs it"),
        (
            (0, 0),
            {"cache_index": [0, 1, 2, 3, 4, 48]},
            "cache_index holds 48, expected less than 48",
        ),
        ((0, 0), {"actual_seq_len": [6]}, "actual_seq_len was given, but PA_BSND"),
        ((0, 0), BY_PAGE | {"cache_index": [0]}, "actual_seq_len is missing"),
        ((0, 0), BY_PAGE | {"cache_index": [0], "actual_seq_len": [2, 5]}, "actual_seq_len is"),
        ((0, 0), BY_PAGE | {"cache_index": [0], "actual_seq_len": [2, 6]}, r"expected \[pages=2\]"),
        ((0, 0), {"cache_mode": "BSND"}, r"token_x has 2 axes, expected \[B, S, hidden\] for BSND"),
    ],
)
def test_bad_input_leaves_the_caches(modes, changes, message):
    given = arguments(*modes)
    caches = {name: jnp.array(given[name]) for name in ("kv_cache", "kr_cache")}
    options = {"weight_quant_mode": modes[0], "cache_index": SLOTS} | mode_options(modes[1])
    with pytest.raises((ValueError, TypeError), match=message):
        ascend.npu_mla_prolog_v3(**given | caches | options | changes)
    assert not any(cache.is_deleted() for cache in caches.values())
