"""Compares loaded weights with the float tensors that they stand for."""

import mla_jax as mla
from tests.support import F32, SMALL_V3, changed, inputs, normal, token_errors

# Heads of 80 rows straddle scale blocks, and no width is a whole number of them.
CONFIG = changed(SMALL_V3, hidden_size=272, q_lora_rank=144, num_attention_heads=5)
# A little over the noise of two activation quantisers in a row; without any, of bfloat16's.
LIMITS = {None: 1e-5, "fp8_block": 3e-3, "int8": 0.02, "static": 0.03, "fp8": 0.06}


def worst_error(weights, floats):
    config, op = weights.config, mla.mla_prolog if "kv_proj" in floats else mla.mla_preprocess
    x, cos, sin = inputs(config, 16, F32)
    got, want = (op(x, w, cos, sin) for w in (weights, mla.make_weights(config, **floats)))
    fields = ("q", "kv") if "kv_proj" in floats else ("q_nope", "q_rope", "latent", "k_rope")
    errors = [token_errors(getattr(got, f), getattr(want, f)).mean() for f in fields]
    if "o_proj" in floats:
        values = normal(16, floats["o_proj"].shape[1], dtype=F32)
        projected = mla.quant_matmul(values, weights.output)
        errors.append(token_errors(projected, values @ floats["o_proj"].T).mean())
    return max(errors)
