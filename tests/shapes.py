"""Production sizes, as shapes alone."""

import functools

import jax
import jax.numpy as jnp

import mla_jax as mla
from tests.support import BF16, F32, changed

spec = jax.ShapeDtypeStruct
V3, V4 = mla.preset("deepseek-v3"), mla.preset("deepseek-v4")
NO_ROPE = mla.preset("glm-5", qk_nope_head_dim=256, qk_rope_head_dim=0)
MODELS = {"v3": V3, "v3-16-heads": changed(V3, num_attention_heads=16), "v4": V4}


@functools.cache
def weight_shapes(config, quant, **options):
    return jax.eval_shape(lambda: mla.random_weights(jax.random.key(0), config, quant, **options))


def stacked_shapes(shapes, layers):
    return jax.tree.map(lambda array: spec((layers, *array.shape), array.dtype), shapes)


def cache_shapes(config, layout="packed", dtype=BF16, pages=4096, **options):
    scale = 0.1 if dtype.itemsize == 1 else None
    return jax.eval_shape(
        lambda: mla.init_cache(config, pages, dtype=dtype, layout=layout, scale=scale, **options)
    )


def batch_shapes(sequences, pages):
    return [
        spec(shape, jnp.int32) for shape in ((sequences, pages), (sequences,), (sequences + 1,))
    ]


OTHER_MODELS = {
    "v3-16-heads": MODELS["v3-16-heads"],
    "no-rope": NO_ROPE,
    # No cluster could absorb at these widths.
    "narrow": changed(V3, num_attention_heads=3, qk_nope_head_dim=40, kv_lora_rank=72),
    "wide": changed(V3, num_attention_heads=3, qk_nope_head_dim=368, kv_lora_rank=96),
    **{name: mla.preset(name) for name in ("deepseek-v2-lite", "glm-5", "minicpm3")},
}


def front_shapes(config, quant, tokens, layout):
    x, table = (
        spec((tokens, config.hidden_size), BF16),
        spec((tokens, config.qk_rope_head_dim), F32),
    )
    weights = weight_shapes(config, quant, input_norm=quant is not None)
    # To mark a sparse model's indexer keys as missing is a write of its own.
    cache = changed(cache_shapes(config, layout), indexer=None)
    return x, weights, table, table, cache, spec((tokens,), jnp.int32)
