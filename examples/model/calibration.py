"""Static scales from a sample of text: for 8-bit caches and queries, and for int8 activations.

All take the sample's plain range. A tool that first smooths outliers would do better.
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla

from model.decoder import Decoder, rms_norm, whole_prompt
from model.tokenizer import Tokenizer

FP8 = "float8_e4m3fn"
SCALED_CACHES = FP8, "int8"
TEXT = "".join(topics.values())  # the language reference that ships with Python
SAMPLE_TOKENS = 1024


def find_cache_scale(model: Decoder, tokenizer: Tokenizer, dtype: str) -> np.ndarray:
    """A scale for each layer: the checkpoint's, if all were made for `dtype`, or else from `TEXT`.

    A short prompt would be too small a sample for the tokens that follow it.
    """
    checkpoint = model.checkpoint
    stored = [checkpoint.kv_scale(layer, dtype) for layer in range(checkpoint.num_layers)]
    if None not in stored:
        return np.array(stored, np.float32)
    limits = SAMPLE_TOKENS, model.rope_limit, model.fields.get("max_position_embeddings")
    sample = tokenizer.encode(TEXT)[: min(filter(None, limits))]
    return cache_scales(model, np.array(sample))[dtype]


def cache_scales(model: Decoder, sample: np.ndarray) -> dict[str, np.ndarray]:
    """By cache dtype, a scale for each layer."""
    stacks, inputs = model.parameters.attention, _inputs_by_layer(model, sample)
    layers = list(zip(inputs, model.places, strict=True))
    return {
        dtype: np.array([mla.cache_scale(x, stacks[i], dtype, layer=n) for x, (i, n) in layers])
        for dtype in SCALED_CACHES
    }


def q_peaks(model: Decoder, sample: np.ndarray) -> np.ndarray:
    """For each layer of a dense model, the largest value in either part of its absorbed q."""
    (weights,), peaks = model.parameters.attention, []
    cos, sin = mla.rope_tables(weights.config, np.arange(len(sample)))
    for layer, x in enumerate(_inputs_by_layer(model, sample)):
        front = mla.mla_preprocess(x, weights, cos, sin, layer=layer)
        peaks.append(max(float(jnp.abs(q).max()) for q in (front.q_nope, front.q_rope)))
    return np.array(peaks, np.float32)


def static_int8(model: Decoder, sample: np.ndarray) -> list[mla.Weights]:
    """The model's attention in int8, with a scale and an offset for each projection's input."""
    layers = [_static_layer(model, n, x) for n, x in enumerate(_inputs_by_layer(model, sample))]
    groups = ([layers[number] for number in group] for group in model.groups)
    stacks = (jax.tree.map(lambda *arrays: jnp.stack(arrays), *group) for group in groups)
    return list(map(model.parallel.shard, stacks))


def _inputs_by_layer(model: Decoder, sample: np.ndarray) -> np.ndarray:
    """`[layers, T, hidden]`: the hidden states that enter each layer."""
    batch = whole_prompt(sample, model.parallel.mesh.shape["data"])
    inputs, _ = model.layer_inputs(model.init_cache(batch.page_table.size, model.dtype), batch)
    return np.asarray(inputs)[: len(sample)].swapaxes(0, 1)


def _static_layer(model: Decoder, layer: int, x: np.ndarray) -> mla.Weights:
    config = model.parameters.attention[model.places[layer].stack].config
    stored, norms = model.checkpoint.read_attention(layer, model.dtype)
    floats = {name: mla.quantize(w, None, bias=bias) for name, (w, bias) in stored.items()}
    weights = mla.make_weights(config, **floats, **norms)
    q_latent, latents = _attend(weights, x)
    kv_up = stored["kv_b_proj"][0].reshape(config.num_attention_heads, -1, config.kv_lora_rank)
    normed = rms_norm(x, norms["input_layernorm"], model.fields)
    seen = dict.fromkeys(("q_proj", "q_a_proj", "kv_a_proj_with_mqa"), normed) | {
        "q_b_proj": q_latent,
        "o_proj": jnp.einsum("thl,hvl->thv", latents, kv_up[:, config.qk_nope_head_dim :]),
    }
    static = {
        name: mla.quantize(w, "int8", bias=bias, **_input_range(seen[name]))
        for name, (w, bias) in stored.items()
        if name in seen
    }
    return mla.make_weights(config, **floats | static, **norms)


def _attend(weights: mla.Weights, x: np.ndarray) -> tuple[Array | None, Array]:
    """q's latent, if the model has one, and attention's result ahead of the V projection."""
    config, positions = weights.config, np.arange(len(x))
    cos, sin = mla.rope_tables(config, positions)
    cache = mla.init_cache(config, 1, len(x), x.dtype)
    has_q_latent = config.q_lora_rank is not None
    front = mla.mla_preprocess(x, weights, cos, sin, cache, positions, return_q_latent=has_q_latent)
    q, description = (front.q_nope, front.q_rope), ([[0]], [len(x)], [0, len(x)])
    attended = mla.paged_attention(*q, front.cache, *description, sm_scale=config.softmax_scale)
    return front.q_latent, attended.out


def _input_range(values: Array) -> dict[str, float]:
    """The least value gets the code -128 and the greatest 127. Zero always has a code."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    scale = (high - low) / 255
    return {"input_scale": scale, "input_offset": round(-128 - low / scale)}
