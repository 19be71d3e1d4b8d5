"""On the CPU, one layer of stacked weights costs the same however deep the stack is."""

import jax
import jax.numpy as jnp

import mla_jax as mla
from tests.support import (
    SMALL_V3,
    SMALL_V4,
    assert_same_bytes,
    inputs,
    normal,
    sampled,
    small_weights,
)


def preprocess(weights, layer):
    x, cos, sin = inputs(SMALL_V3, 2)
    return mla.mla_preprocess(x, weights, cos, sin, layer=layer).q_nope


def prolog(weights, layer):
    x, cos, sin = inputs(SMALL_V4, 2)
    return mla.mla_prolog(x, weights, cos, sin, layer=layer).q


def project_out(weights, layer):
    return mla.project_out(normal(2, 3, 128), weights, layer)


def expand_kv(weights, layer):
    return jnp.concatenate(mla.expand_kv(normal(2, 128), weights, layer), axis=2)


OPS = {op.__name__: op for op in (preprocess, prolog, project_out, expand_kv)}


@sampled(4, name=OPS, quant=[None, "fp8_block"])
def test_a_scan_never_converts_the_whole_stack(name, quant):
    op, config = OPS[name], SMALL_V4 if name == "prolog" else SMALL_V3
    layers = [small_weights(config, quant, seed) for seed in range(2)]

    @jax.jit
    def last_of_a_scan(stack):
        return jax.lax.map(lambda layer: op(stack, layer), jnp.arange(4))[-1]

    def temporaries(pairs):
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays * pairs), *layers)
        compiled = last_of_a_scan.lower(stack).compile()
        assert_same_bytes(compiled(stack), op(layers[1], None))
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(32) == temporaries(2)
