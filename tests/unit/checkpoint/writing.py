"""Writes checkpoints in each format, with the float tensors that they stand for.

`python -m tests.unit.checkpoint.writing FOLDER` writes a DeepSeek-V3 layer in the official layout.
"""

import dataclasses
import itertools
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.models import indexer
from mla_jax.models.families import family_of

FP8, E8M0, BF16 = map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e8m0fnu, jnp.bfloat16))
F32 = np.float32
ATTENTION = "model.layers.0.self_attn."
FP8_SETTINGS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
    "activation_scheme": "dynamic",
}
V4_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
_DTYPE_NAMES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}


def save_tensors(path, tensors):
    """By hand, since safetensors takes no 8-bit floats from NumPy."""
    header, end = {}, 0
    for name, array in tensors.items():
        span = [end, end := end + array.nbytes]
        header[name] = dict(
            dtype=_DTYPE_NAMES[array.dtype.name], shape=array.shape, data_offsets=span
        )
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in tensors.values():
            file.write(array.tobytes())


def config_fields(config):
    fields = {k: v for k, v in dataclasses.asdict(config).items() if v is not None}
    fields["q_lora_rank"] = config.q_lora_rank
    del fields["qk_latent_layernorm"]  # Only TransMLA writes it.
    if config.model_type == "kimi_linear":
        fields |= {"mla_use_output_gate": True, "layer_types": ["full_attention"] * 2}
    if scaling := fields.get("rope_scaling"):
        scaling["type"] = scaling.pop("rope_type")
    if kind := fields.pop("indexer_type", None):
        fields["indexer_types"] = [kind] * 2
    del fields["latent_norm_eps"], fields["rope_order"]
    fields.pop("compress_ratio", None)
    return fields | {"num_hidden_layers": 2}


def save(folder, fields, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=1))
    if shards == 1:
        save_tensors(folder / "model.safetensors", tensors)
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    where = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_tensors(folder / file, {n: t for n, t in tensors.items() if where[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def layer_tensors(config, encode, prefix=ATTENTION, seed=0):
    """The stored tensors, and the arrays for `make_weights` that they stand for."""
    rng, stored, floats = np.random.default_rng(seed), {}, {}
    for name, shape in family_of(config).matrix_shapes(config).items():
        parts, floats[name] = encode(rng, shape)
        stored |= {f"{prefix}{name}.{part}": array for part, array in parts.items()}
    for name, size in family_of(config).norm_sizes(config).items():
        stored[f"{prefix}{name}.weight"] = floats[name] = rng.uniform(0.5, 1.5, size).astype(F32)
    return stored, floats


def indexer_tensors(config, encode, prefix=ATTENTION, seed=0):
    """As `layer_tensors`. Published checkpoints keep the head weights in floats."""
    rng, stored, floats = np.random.default_rng([seed, 1]), {}, {}
    for name, shape in indexer.tensor_shapes(config).matrices.items():
        parts, floats[name] = (plain if name == indexer.HEAD_WEIGHTS else encode)(rng, shape)
        module = name.replace("_", ".", 1)
        stored |= {f"{prefix}{module}.{part}": array for part, array in parts.items()}
    for name, part in (("indexer_k_norm", "weight"), ("indexer_k_norm_bias", "bias")):
        floats[name] = rng.uniform(0.5, 1.5, config.index_head_dim).astype(F32)
        stored[f"{prefix}indexer.k_norm.{part}"] = floats[name]
    return stored, floats


def save_layers(folder, config, encodings, **fields):
    """A layer for each encoding, each with values of its own."""
    tensors = {}
    for layer, encode in enumerate(encodings):
        tensors |= layer_tensors(config, encode, f"model.layers.{layer}.self_attn.", layer)[0]
    fields = config_fields(config) | {"num_hidden_layers": len(encodings)} | fields
    return save(folder, fields, tensors, shards=2)


def write_adapter(folder, config, targets, layers=(0,), size=0.1, extra=None, **settings):
    """A LoRA of rank 4. Also returns what it adds to each weight, by layer and name."""
    rng, tensors, updates = np.random.default_rng(7), {}, {}
    for layer, name in itertools.product(layers, targets):
        fan_out, fan_in = family_of(config).matrix_shapes(config)[name]
        down, up = plain(rng, (4, fan_in))[1], plain(rng, (fan_out, 4))[1] * F32(size)
        module = f"base_model.model.model.layers.{layer}.self_attn.{name}"
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        updates[layer, name] = 2 * up @ down
    folder.mkdir(parents=True, exist_ok=True)
    fields = dict(peft_type="LORA", r=4, lora_alpha=8, target_modules=targets) | settings
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    save_tensors(folder / "adapter_model.safetensors", tensors | (extra or {}))
    return folder, updates


def plain(rng, shape):
    weight = rng.standard_normal(shape, F32) / F32(shape[1] ** 0.5)
    return {"weight": weight}, weight


def fp8_blocks(rng, shape, part="weight_scale_inv", dtype=F32):
    codes = (rng.standard_normal(shape, F32) * 64).astype(FP8)
    grid = [-(-size // 128) for size in shape]
    scale = (2 ** rng.uniform(-1.5, 1.5, grid) / 64 / shape[1] ** 0.5).astype(dtype)
    spread = np.kron(scale.astype(F32), np.ones((128, 128), F32))[: shape[0], : shape[1]]
    return {"weight": codes, part: scale}, codes.astype(F32) * spread


def channel_int8(rng, shape):
    codes = rng.integers(-127, 128, shape, np.int8)
    scale = (2 ** rng.uniform(-1.5, 1.5, (shape[0], 1)) / 73 / shape[1] ** 0.5).astype(F32)
    return {"weight": codes, "weight_scale": scale}, codes * scale


def tensor_fp8(rng, shape, **others):
    codes = (rng.standard_normal(shape, F32) * 64).astype(FP8)
    scale = np.array(2 ** rng.uniform(-0.5, 0.5) / 64 / shape[1] ** 0.5, F32)
    return {"weight": codes, "weight_scale": scale, **others}, codes.astype(F32) * scale


def channel_fp8(rng, shape):
    parts, _ = channel_int8(rng, shape)
    codes = parts["weight"].astype(FP8)
    return parts | {"weight": codes}, codes.astype(F32) * parts["weight_scale"]


def nvfp4(rng, shape, *, modelopt=True):
    codes = rng.integers(0, 16, shape, np.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    scales = (2 ** rng.uniform(2, 5, (shape[0], shape[1] // 16))).astype(FP8)
    whole = F32(1 / 45 / shape[1] ** 0.5)
    values = codes.view(jnp.float4_e2m1fn).astype(F32) * np.repeat(scales.astype(F32), 16, 1)
    if modelopt:
        parts = dict(weight=packed, weight_scale_2=np.array(whole), input_scale=np.ones((), F32))
    else:
        parts = dict(
            weight_packed=packed,
            weight_global_scale=np.array([1 / whole]),
            input_global_scale=np.ones(1, F32),
        )
    return parts | {"weight_scale": scales}, values * whole


def renamed_as_deepseek(tensors):
    """V4's tensors, under DeepSeek's own names."""
    own = {"q_a_proj": "wq_a", "q_a_norm": "q_norm", "q_b_proj": "wq_b", "kv_proj": "wkv"}
    return {".".join(own.get(p, p) for p in name.split(".")): t for name, t in tensors.items()}


def msmodelslim_static(rng, shape, int64_scales=False):
    parts, weight = channel_int8(rng, shape)
    input_scale, offset = np.array([0.05], np.float16), np.array([-9], np.float16)
    deq_scale = parts["weight_scale"][:, 0] * input_scale.astype(F32)
    return {
        "weight": parts["weight"],
        "input_scale": input_scale,
        "input_offset": offset,
        "deq_scale": deq_scale.view(np.int32).astype(np.int64) if int64_scales else deq_scale,
        "quant_bias": 9 * parts["weight"].sum(1, dtype=np.int32),
    }, weight


def save_official_v3(folder):
    config = mla.preset("deepseek-v3")
    stored, floats = layer_tensors(config, fp8_blocks)
    save(folder, config_fields(config) | {"quantization_config": FP8_SETTINGS}, stored, shards=2)
    return floats


if __name__ == "__main__":
    save_official_v3(Path(sys.argv[1]))
