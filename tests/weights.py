"""Small weights of every family and kind."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.models.config import input_width
from mla_jax.models.families import family_of
from mla_jax.models.indexer import POOL_GATE
from mla_jax.quant.projections import with_float_inputs
from mla_jax.tools.cases import OPTIONS
from tests.support import BF16, F16, F32, SMALL_V3, SMALL_V32, assert_same_bytes, changed
from tests.v4 import v4_config

_LONGROPE = mla.RopeScaling(
    rope_type="longrope",
    factor=4,
    original_max_position_embeddings=64,
    short_factor=np.linspace(1, 2, 16),
    long_factor=np.linspace(1, 5, 16),
)
_SMALL_SELECTION = {"index_topk": 24, "index_n_heads": 16}
# V3 with the options of each other model.
OTHERS = {
    model: changed(SMALL_V3, **options | (_SMALL_SELECTION if "index_topk" in options else {}))
    for model, options in OPTIONS.items()
}
OTHERS["EAGLE-3"] = changed(SMALL_V3, input_size=512)
FAMILIES = {
    "v3": SMALL_V3,
    "no q rank, in pairs": changed(SMALL_V3, q_lora_rank=None, rope_order="pairs"),
    "no rope": changed(SMALL_V3, qk_rope_head_dim=0, model_type="own", rope_scaling=None),
    "longrope": changed(
        SMALL_V3,
        model_type="minicpm3",
        rope_scaling=_LONGROPE,
        use_long_factor=True,
        rope_interleave=False,
        rope_order="pairs",
        latent_norm_eps=1e-5,
    ),
    "sparse": changed(SMALL_V32, indexer_rope_interleave=True),
    "shared": changed(SMALL_V32, model_type="glm_moe_dsa", indexer_type="shared"),
    "v4 window": v4_config(0),
    "v4 ratio 4": v4_config(4, rope_order="halves"),
    "v4 ratio 128": v4_config(128),
    **OTHERS,
}
_STATIC = {
    "static int8": dict(quant="int8", input_scale=0.037),
    "static int8 with an offset": dict(quant="int8", input_scale=0.043, input_offset=-7),
    "static fp8": dict(quant="fp8", input_scale=0.011),
}
_FLOATS = {"bfloat16": BF16, "float16": F16, "float32": F32}
_QUANTS = ["int8", "fp8", "fp8_block", "fp8_block_w8a8", "mxfp8"]
KINDS = [*_FLOATS, *_QUANTS, *_STATIC, "int8 alone", "mxfp8 alone", "int8, o_proj too", "the least"]


def float_arrays(config, seed=0, *, layers=(), extras=False):
    """In NumPy and float32. The extras are biases, and the input norm."""
    family, rng = family_of(config), np.random.default_rng(seed)
    further, arrays = family.further_shapes(config), {}
    norms = {**family.norm_sizes(config), **further.norms}
    if extras:
        norms["input_layernorm"] = input_width(config)
    for name, shape in {**family.matrix_shapes(config), **further.matrices}.items():
        arrays[name] = rng.standard_normal((*layers, *shape), F32) * shape[1] ** -0.5
        if extras and name not in ("kv_b_proj", POOL_GATE):
            arrays[f"{name}_bias"] = rng.standard_normal((*layers, shape[0]), F32) / 8
    for name, size in norms.items():
        arrays[name] = 1 + rng.standard_normal((*layers, size), F32) / 8
        if extras or name == "indexer_k_norm":
            arrays[f"{name}_bias"] = rng.standard_normal((*layers, size), F32) / 8
    for name, shape in {**family.table_shapes(config), **further.tables}.items():
        arrays[name] = rng.standard_normal((*layers, *shape), F32)
    return arrays


@functools.cache
def weights_of(family, kind, seed=0):
    """Every other kind has biases, the input norm and a `kv_scale`."""
    config, extras = FAMILIES[family], KINDS.index(kind) % 2 == 1
    arrays, scale = float_arrays(config, seed, extras=extras), 0.1 / 3 if extras else None
    matrices = [name for name, array in arrays.items() if "proj" in name and array.ndim == 2]
    make = functools.partial(mla.make_weights, config, kv_scale=scale)
    if kind in _FLOATS:
        return make(dtype=_FLOATS[kind], **arrays)
    if kind == "the least":  # No output projection, indexer or compressor.
        own = {*family_of(config).matrix_shapes(config), *family_of(config).norm_sizes(config)}
        own |= family_of(config).table_shapes(config).keys()
        return make(**{name: arrays[name] for name in own - {"o_proj"}})
    quant = _STATIC[kind]["quant"] if kind in _STATIC else kind.split()[0].rstrip(",")
    if kind in _STATIC:
        arrays |= {name: mla.quantize(arrays[name], **_STATIC[kind]) for name in matrices}
    elif kind.endswith("alone"):
        arrays |= {name: with_float_inputs(mla.quantize(arrays[name], quant)) for name in matrices}
    weights = make(quant=quant, dtype=BF16, **arrays)
    return mla.quantize_o_proj_input(weights) if kind.endswith("too") else weights


def stack(layers):
    return jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays)), *layers)


def assert_same_weights(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bytes(got, want)
