"""Codes in and out, and MXFP8, with the tokens and the heads split."""

import jax
import numpy as np

import mla_jax as mla
from mla_jax.tools.cases import with_float_inputs
from tests.mesh.cases import CONFIG, PAGE_SIZE, PAGES, TOKENS, batch, parallel, two_steps
from tests.support import (
    BF16,
    F32,
    FP8,
    SMALL_V4,
    assert_close,
    changed,
    inputs,
    normal,
    sampled,
    small_weights,
    token_errors,
)

OWN_SCALES = np.linspace(0.5, 2, TOKENS, dtype=F32)[:, None]


@sampled(2, x_scale=["each", "one"], q_scale=[None, 0.05])
def test_from_codes_to_attention(x_scale, q_scale):
    weights, (x, cos, sin) = small_weights(CONFIG, "fp8"), inputs(CONFIG, TOKENS)
    options = dict(x_scale=OWN_SCALES if x_scale == "each" else 0.5, q_dtype=FP8, q_scale=q_scale)
    results = []
    for ops, shares in ((mla, 1), (parallel(2, 4), 2)):
        slots = (np.arange(TOKENS) * 5 + 8) % (PAGES * PAGE_SIZE // shares)
        cache = ops.init_cache(CONFIG, PAGES, PAGE_SIZE)
        front = ops.mla_preprocess(x.astype(FP8), weights, cos, sin, cache, slots, **options)
        scales = dict(sm_scale=0.1, q_scale=q_scale or front.q_scale)
        q = front.q_nope, front.q_rope
        attended = ops.paged_attention(*q, front.cache, *batch(1, shares), **scales)
        by_head = ops.mla_preprocess(x.astype(FP8), weights, cos, sin, head_major=True, **options)
        results.append((*q, front.q_scale, by_head.q_nope, by_head.q_scale, attended.out))
    jax.tree.map(assert_close, results[1], results[0])


def test_the_prolog_and_the_matmul_take_codes():
    config, ops = changed(SMALL_V4, num_attention_heads=4), parallel(2, 4)
    weights, (x, cos, sin) = small_weights(config, "fp8"), inputs(config, TOKENS)
    got, want = (
        runner.mla_prolog(x.astype(FP8), weights, cos, sin, x_scale=OWN_SCALES)
        for runner in (ops, mla)
    )
    jax.tree.map(assert_close, got, want)
    arguments = x.astype(FP8), mla.quantize(normal(64, 256), "fp8")
    got, want = (runner.quant_matmul(*arguments, x_scale=OWN_SCALES) for runner in (ops, mla))
    assert got.dtype == BF16
    assert_close(got, want)


@sampled(2, quantizes_inputs=[False, True])
def test_a_layer_in_mxfp8(quantizes_inputs):
    """Each device's term is rounded. With codes, a sum in another order may also flip one."""
    ops, weights = parallel(2, 4), small_weights(CONFIG, "mxfp8")
    weights = weights if quantizes_inputs else with_float_inputs(weights)
    errors = token_errors(two_steps(ops, ops.shard(weights), 2).out, two_steps(mla, weights).out)
    assert (errors >= 6e-3).sum() <= quantizes_inputs and errors.max() < 2e-2
