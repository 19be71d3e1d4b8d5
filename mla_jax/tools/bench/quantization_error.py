"""How far each kind of quantisation moves preprocess from float32."""

import jax
import numpy as np

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.runtime.types import BF16, F32, FP8, INT8
from mla_jax.tools.compare import token_errors

KINDS = (None, "int8", "int8_static", "fp8", "fp8_block", "fp8_block_w8a8", "mxfp8")
# Beside bfloat16 weights: q's dtype, and its largest code for one scale, or None for one a head.
QUERIES = {
    "fp8 q": (FP8, 448),
    "int8 q": (INT8, 127),
    "fp8 q by head": (FP8, None),
    "int8 q by head": (INT8, None),
}
_TOKENS = 64
_OUTLIER_CHANNELS, _OUTLIER_GAIN = 8, 50


def run() -> None:
    config = mla.preset("deepseek-v3", num_attention_heads=16)
    print(f"mla_preprocess of {_TOKENS} tokens in bfloat16: relative L2 error against float32")
    print(f"With outliers, {_OUTLIER_CHANNELS} channels of x are {_OUTLIER_GAIN} times the rest.")
    print(f"{'quant':16}{'x':10}{'q_nope':>9}{'latent':>9}{'scores':>9}")
    for outliers in (False, True):
        for kind, errors in measure(config, outliers).items():
            cells = "".join(f"{error:9.2%}" for error in errors)
            print(f"{kind!s:16}{'outliers' if outliers else 'normal':10}{cells}", flush=True)


def measure(config: mla.Config, outliers: bool) -> dict[str | None, list[float]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_TOKENS, config.hidden_size), F32)
    if outliers:
        x[:, rng.choice(config.hidden_size, _OUTLIER_CHANNELS, replace=False)] *= _OUTLIER_GAIN
    arrays = random_arrays(jax.random.key(0), config, F32, False)
    tables = mla.rope_tables(config, np.arange(_TOKENS))

    def results(
        x: np.ndarray,
        weights: mla.Weights,
        dtype: np.dtype | None = None,
        scale: float | None = None,
    ) -> list[np.ndarray]:
        out = mla.mla_preprocess(
            x, weights, *tables, return_q_latent=True, q_dtype=dtype, q_scale=scale
        )
        q_nope, q_rope, latent, k_rope, q_latent = (
            np.asarray(a, F32)
            for a in (out.q_nope, out.q_rope, out.latent, out.k_rope, out.q_latent)
        )
        if scale is not None:
            q_nope, q_rope = q_nope * scale, q_rope * scale
        elif out.q_scale is not None:
            q_nope = q_nope * np.asarray(out.q_scale)
        return [q_nope, latent, q_nope @ latent.T + q_rope @ k_rope.T, q_latent, q_rope]

    *exact, q_latent, q_rope = results(x, mla.make_weights(config, **arrays))
    halves = {name: array.astype(BF16) for name, array in arrays.items()}
    # Static scales are calibrated on these very inputs, which is the best that they can do.
    static = {
        name: mla.quantize(halves[name], "int8", input_scale=np.abs(inputs).max() / 127)
        for name, inputs in (("q_a_proj", x), ("kv_a_proj_with_mqa", x), ("q_b_proj", q_latent))
    }
    found: dict[str | None, list[np.ndarray]] = {}
    for kind in KINDS:
        options = halves | (static if kind == "int8_static" else {"quant": kind})
        found[kind] = results(x.astype(BF16), mla.make_weights(config, **options))
    peak = float(max(np.abs(exact[0]).max(), np.abs(q_rope).max()))
    for name, (dtype, top) in QUERIES.items():
        weights, scale = mla.make_weights(config, **halves), None if top is None else peak / top
        found[name] = results(x.astype(BF16), weights, dtype, scale)
    # Each array counts as one token, so that the large values weigh most.
    return {
        kind: [float(token_errors(a[None], b[None])[0]) for a, b in zip(own, exact, strict=False)]
        for kind, own in found.items()
    }
