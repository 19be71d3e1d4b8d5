"""The options by which other models differ from V3. transformers is in tests/integration."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import ascend
from mla_jax.models.config import input_width
from tests import reference
from tests.batches import filled, layout_for, queries
from tests.support import (
    BF16,
    F32,
    FP8,
    INTERPRETED,
    SLOW_IN_KERNELS,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    assert_close,
    changed,
    normal,
    on_host,
    sampled,
    small_weights,
    stages_of,
    targeting,
    token_errors,
)
from tests.weights import OTHERS, stack

MIXED = (1, 300), (0, 9), (3, 129), (11, 60)
TOKENS = 17


def tokens(config, count, dtype=F32):
    return normal(count, input_width(config), dtype=dtype)


def assert_selects_as_the_reference(got, x, weights, before, batch):
    """Rounding may swap a key, or a pool, that lies near a tie."""
    q_latent = reference.mla_preprocess(x, weights, None, None).q_latent
    want = reference.indexer(x, q_latent, weights, before, *batch).indices
    np.testing.assert_array_equal(got < 0, want < 0)
    missed = [len({*theirs} - {*ours.tolist()}) for ours, theirs in zip(got, want, strict=True)]
    assert np.median(missed) == 0 and max(missed) <= (weights.config.index_kpool or 1)


def refused_if_it_has_no_kernel(model, backend):
    if (model, backend["implementation"]) != ("A.X-K2", "tpu"):
        return contextlib.nullcontext()
    return pytest.raises(ValueError, match="the up projection also takes the raw q latent")


def assert_layer_matches(model, quant, backend, is_stacked):
    config = OTHERS[model]
    weights, x = small_weights(config, quant, input_norm=True), tokens(config, TOKENS, BF16)
    cache, batch = filled(config, MIXED, with_new=False, layout=layout_for(backend))
    before, x[15:] = on_host(cache), np.nan
    if is_stacked:
        layers = stack([small_weights(config, quant, 1, input_norm=True), weights])
        got = mla.attention_layer(x, layers, stack([before] * 2), *batch, layer=1, **backend)
    else:
        got = mla.attention_layer(x, weights, cache, *batch, **backend)
    x[15:] = 0
    if config.index_topk is not None:
        assert_selects_as_the_reference(np.asarray(got.indices), x, weights, before, batch)
    want = reference.attention_layer(x, weights, before, *batch, indices=got.indices)
    assert token_errors(got.out, want.out).max() < 1e-2 and not got.out[15:].any()


@SLOW_IN_KERNELS
@sampled(4, model=OTHERS, quant=["int8", "fp8_block"], is_stacked=[True, False])
def test_the_layer_matches_the_reference(model, quant, is_stacked, backend):
    with refused_if_it_has_no_kernel(model, backend):
        assert_layer_matches(model, quant, backend, is_stacked)


@pytest.mark.slow_on("xla", "tpu")
@sampled(
    2, model=["A.X-K2", "Kimi-K3", "TransMLA"], quant=["fp8", None, "fp8_block", "int8_static"]
)
def test_preprocess_matches_the_reference(model, quant, backend):
    """These are the options that change its kernels."""
    config = OTHERS[model]
    weights, x = small_weights(config, quant, input_norm=True), tokens(config, 11, BF16)
    tables = mla.rope_tables(config, range(11))
    with refused_if_it_has_no_kernel(model, backend):
        got = mla.mla_preprocess(x, weights, *tables, return_q_latent=True, **backend)
        for field, want in reference.mla_preprocess(x, weights, *tables)._asdict().items():
            if want is not None:
                assert_close(getattr(got, field), want.astype(BF16), has_codes=True)
        assert (got.gate is None) == (config.output_gate is None)


def prefill(x, weights, **options):
    cache = mla.init_cache(weights.config, 5, 8, F32)
    return mla.attention_layer(x, weights, cache, [[3, 1, 4, 0, 2]], [40], [0, 40], **options)


@sampled(3, model=dict.fromkeys(["Hy4", "Mistral 4", "GLM-5.3-Flash", *OTHERS]))
def test_the_ops_one_by_one_and_plain_attention_are_the_layer(model):
    config, batch, positions = OTHERS[model], ([[0, 1, 2, 3, 4]], [40], [0, 40]), range(40)
    weights, x = small_weights(config, None, dtype=F32, input_norm=True), tokens(config, 40)
    want, is_sparse = prefill(x, weights), config.index_topk is not None

    inputs = x, weights, *mla.rope_tables(config, positions), mla.init_cache(config, 5, 8, F32)
    front = mla.mla_preprocess(*inputs, positions, positions=positions, return_q_latent=is_sparse)
    cache, indices = front.cache, None
    if is_sparse:
        selected = mla.indexer(x, front.q_latent, weights, cache, *batch)
        cache, indices = selected.cache, selected.indices
    options = dict(sm_scale=config.softmax_scale, indices=indices, sinks=weights.sinks)
    attended = mla.paged_attention(front.q_nope, front.q_rope, cache, *batch, **options)
    out, plain = (
        mla.project_out(attended.out, weights, gate=front.gate),
        mla.plain_attention(x, weights),
    )

    for got, selection in ((out, indices), (plain.out, plain.indices)):
        assert token_errors(got, want.out).max() < 2e-5
        np.testing.assert_array_equal(selection, want.indices)


@sampled(1, model=["Ling", "Kimi-K3", "Mistral 4", "LongCat", "EAGLE-3", "TransMLA"])
def test_both_forms_agree(model):
    weights, x = small_weights(OTHERS[model], None, dtype=F32), tokens(OTHERS[model], 40)
    expanded, absorbed = (prefill(x, weights, form=form).out for form in ("expanded", "absorbed"))
    assert token_errors(expanded, absorbed).max() < 2e-5


@sampled(1, model=["Hy4", "GLM-5.3-Flash"])
def test_a_long_call_goes_in_blocks_of_rows(model, monkeypatch, retrace):
    weights, x = small_weights(OTHERS[model], None, dtype=F32), tokens(OTHERS[model], 40)
    want = mla.plain_attention(x, weights)
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", 1)
    got = prefill(x, weights)
    np.testing.assert_array_equal(got.indices, want.indices)
    assert token_errors(got.out, want.out).max() < 2e-5


def test_sinks_count_without_a_selection_too():
    weights, x = small_weights(OTHERS["Hy4"], None, dtype=F32), tokens(OTHERS["Hy4"], 40)
    want = mla.plain_attention(x, weights, dense=True)
    assert want.probabilities.sum(axis=2)[:, 0].min() < 0.9
    assert token_errors(prefill(x, weights, dense=True).out, want.out).max() < 2e-5


def test_q_gets_its_factor_ahead_of_its_codes():
    config, positions = OTHERS["Mistral 4"], np.array([0, 7, 8, 900])
    inputs = tokens(config, 4), small_weights(config, None, dtype=F32)
    inputs += mla.rope_tables(config, positions)
    options = dict(head_major=True, q_dtype=FP8)
    got, plain = (mla.mla_preprocess(*inputs, positions=p, **options) for p in (positions, [0] * 4))
    factors = np.broadcast_to(1 + 0.1 * np.log([1, 1, 2, 113]), (3, 4))
    np.testing.assert_allclose((got.q_scale / plain.q_scale)[..., 0], factors, rtol=1e-5)


@SLOW_IN_KERNELS
def test_a_gate_for_each_of_many_heads(backend):
    """With 3 heads a GPU leaves it to XLA."""
    weights, x = small_weights(changed(OTHERS["Ling"], num_attention_heads=16)), normal(11, 256)
    got = mla.mla_preprocess(x, weights, None, None, **backend)
    assert_close(got.gate, reference.mla_preprocess(x, weights, None, None).gate)


def test_a_tpus_idle_norms_change_no_value():
    config = OTHERS["TransMLA"]
    x = tokens(config, 8) * np.logspace(-6, 6, 8, dtype=F32)[:, None]
    inputs = x, small_weights(config, None, dtype=F32), None, None
    got, want = mla.mla_preprocess(*inputs, **INTERPRETED), reference.mla_preprocess(*inputs)
    assert_close(got.latent, want.latent)
    assert_close(got.q_nope, want.q_nope)


@SLOW_IN_KERNELS
@pytest.mark.refused_on("tpu", "")
@sampled(1, quant=["fp8_block_w8a8", "mxfp8"])
def test_the_raw_q_latent_has_blocks_of_its_own(quant, backend):
    weights, x = small_weights(OTHERS["A.X-K2"], quant), normal(11, 256)
    got = mla.mla_preprocess(x, weights, None, None, **backend)
    assert_close(
        got.q_nope, reference.mla_preprocess(x, weights, None, None).q_nope, has_codes=True
    )


@pytest.mark.parametrize("model", sorted(OTHERS.keys() - {"A.X-K2", "GLM-5.3-Flash"}))
def test_on_a_tpu_preprocess_keeps_its_kernel_and_the_new_steps_are_xlas(model):
    config = OTHERS[model]
    weights = jax.eval_shape(lambda: mla.random_weights(jax.random.key(0), config, "int8"))
    with targeting("TPU v6 lite"):
        cache = jax.eval_shape(lambda: mla.init_cache(config, 4))
        stages = stages_of(
            mla.attention_layer, tokens(config, 8, BF16), weights, cache, [[0]], [8], [0, 8]
        )
    assert stages["mla_preprocess"].implementation == "tpu"
    gates = [stage.implementation for name, stage in stages.items() if "gate" in name]
    assert gates == (["xla"] if config.output_gate else [])


def test_a_step_that_the_model_needs_cannot_be_left_out():
    x, latents, cache = normal(4, 256), normal(4, 3, 128), mla.init_cache(OTHERS["Hy4"], 1)
    gated, scaled = small_weights(OTHERS["Hy4"]), small_weights(OTHERS["Mistral 4"])
    tables = mla.rope_tables(scaled.config, range(4))
    with pytest.raises(ValueError, match="positions is None, but this model scales q"):
        mla.mla_preprocess(x, scaled, *tables)
    with pytest.raises(ValueError, match="gate is None, but weights have an output gate"):
        mla.project_out(latents, gated)
    with pytest.raises(ValueError, match="gate was given, but weights have no output gate"):
        mla.project_out(latents, scaled, gate=normal(4, 3, 1))
    with pytest.raises(ValueError, match=r"gate has shape \(4, 3, 1\)"):
        mla.project_out(latents, gated, gate=normal(4, 3, 1))
    with pytest.raises(ValueError, match="x holds codes, but weights have an output gate"):
        mla.mla_preprocess(x.astype(np.int8), gated, *tables, x_scale=1.0)
    with pytest.raises(ValueError, match="only the absorbed form has sinks"):
        mla.attention_layer(x, gated, cache, [[0]], [4], [0, 4], form="expanded", dense=True)
    with pytest.raises(ValueError, match="Ascend's operator has no place for them"):
        ascend.preprocess_prepared(x, scaled, *tables, cache.arrays[0], None, range(4))
    with pytest.raises(ValueError, match="Ascend's operator has no place for them"):
        ascend.npu_prolog_prepared(x, gated, *tables, cache.arrays[0], cache.arrays[0])
    with pytest.raises(ValueError, match="sinks is None, but the cache is of a model that has"):
        mla.paged_attention(latents, normal(4, 3, 32), cache, [[0]], [4], [0, 4], sm_scale=1)
    assert not cache.arrays[0].is_deleted()


@SLOW_IN_KERNELS
def test_a_sink_of_minus_infinity_counts_for_nothing(backend):
    cache, batch = filled(SMALL_V3, MIXED, layout=layout_for(backend))
    attend = functools.partial(mla.paged_attention, *queries(SMALL_V3, TOKENS), cache, *batch)
    got = attend(sm_scale=0.2, sinks=np.full(3, -np.inf, F32), **backend)
    want = reference.paged_attention(*attend.args, sm_scale=0.2)
    assert token_errors(got.out, want.out).max() < 4e-3
    np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("base", "fields", "message"),
    [
        (SMALL_V3, dict(output_gate=True), "output_gate is True, expected None, 'head' or"),
        (SMALL_V3, dict(learnable_sink=1), "learnable_sink is 1, expected a bool"),
        (SMALL_V3, dict(input_size=0), "input_size is 0"),
        (SMALL_V3, dict(mla_use_nope=True), "rope_scaling is yarn, expected None with mla_use"),
        (SMALL_V3, dict(fused_q_gate=True), "fused_q_gate is True, but it needs output_gate"),
        (SMALL_V3, dict(mla_scale_q_lora=True, q_lora_rank=None), "it needs q_lora_rank"),
        (SMALL_V32, dict(index_kpool=5), "index_topk is 24, expected a multiple of index_kpool"),
        (SMALL_V32, dict(index_kpool=4), "qk_rope_head_dim is 32, expected 0 with index_kpool"),
        (SMALL_V4, dict(output_gate="head"), "output_gate is 'head', expected None in deepseek_v4"),
    ],
)
def test_options_that_cannot_hold(base, fields, message):
    with pytest.raises(ValueError, match=message):
        changed(base, **fields)
