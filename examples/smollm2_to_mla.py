"""Rewrites SmolLM2-135M-Instruct, a 0.3 GB Llama, as a DeepSeek-V3 that computes the same function.

    python examples/smollm2_to_mla.py FOLDER

Grouped-query attention is a special case of MLA. The key heads together become the rope key, and
each query is zero but for its own key head's channels. The value heads together become the latent,
from which `kv_b_proj` copies each head's own. No weight is rounded on the way.

The result has a trained model's activations, with their outliers and attention sinks. Its nope
channels are zero, so it says nothing about absorption.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp  # JAX also teaches NumPy, and so safetensors, bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "generation_config.json"

# A head is then four times as wide as it was, so doubling q restores the softmax's scale exactly.
NOPE = 64
# The values are padded to whole blocks of fp8 scales, which must not mix them with the keys.
LATENT = 256
# MLA norms its latent, and Llama does not. For a latent this small, the norm divides by the root of
# its epsilon alone, which its weights then undo.
SHRINK, LATENT_EPS = 2.0**-24, 1e-6


def convert(folder: Path) -> None:
    def download(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(SOURCE, name))

    folder.mkdir(parents=True, exist_ok=True)
    llama = json.loads(download("config.json").read_bytes())
    tensors = load_file(download("model.safetensors"))
    for layer in range(llama["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn."
        q, k, v = (tensors.pop(f"{prefix}{name}_proj.weight") for name in "qkv")
        rewritten = latent_attention(q, k, v, llama["num_attention_heads"])
        tensors |= {f"{prefix}{name}.weight": array for name, array in rewritten.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in TOKENIZER_FILES:
        shutil.copyfile(download(name), folder / name)
    (folder / "config.json").write_text(json.dumps(deepseek_config(llama), indent=2) + "\n")


def rope_channels(groups: int, head_dim: int) -> np.ndarray:
    """`[groups, head_dim]`: where each key head's channels lie in the rope key.

    RoPE pairs a channel with the one half a vector on, so all first halves come first.
    """
    return np.arange(groups * head_dim).reshape(2, groups, -1).swapaxes(0, 1).reshape(groups, -1)


def latent_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, heads: int
) -> dict[str, np.ndarray]:
    head_dim, (rope, hidden) = len(q) // heads, k.shape
    groups = rope // head_dim
    channels, gain = rope_channels(groups, head_dim), np.sqrt((NOPE + rope) / head_dim)
    q_proj = np.zeros((heads, NOPE + rope, hidden), jnp.bfloat16)
    kv_up = np.zeros((heads, NOPE + head_dim, LATENT), jnp.bfloat16)
    for head, rows in enumerate(np.split(q, heads)):
        group = head * groups // heads
        q_proj[head, NOPE + channels[group]] = rows.astype(np.float32) * gain
        kv_up[head, NOPE:] = np.eye(head_dim, LATENT, group * head_dim)
    kv_down = np.zeros((LATENT + rope, hidden), jnp.bfloat16)
    kv_down[: len(v)] = v.astype(np.float32) * SHRINK
    kv_down[LATENT + channels.ravel()] = k
    return {
        "q_proj": q_proj.reshape(-1, hidden),
        "kv_a_proj_with_mqa": kv_down,
        "kv_a_layernorm": np.full(LATENT, LATENT_EPS**0.5 / SHRINK, np.float32),
        "kv_b_proj": kv_up.reshape(-1, LATENT),
    }


def deepseek_config(llama: dict[str, Any]) -> dict[str, Any]:
    heads, groups = llama["num_attention_heads"], llama["num_key_value_heads"]
    head_dim, theta = llama["hidden_size"] // heads, llama["rope_theta"]
    rope = groups * head_dim
    # LongRoPE multiplies each pair's period by a factor. These give every key head Llama's periods.
    own_periods = theta ** (np.arange(0, rope, 2) / rope)
    llama_periods = np.tile(theta ** (np.arange(0, head_dim, 2) / head_dim), groups)
    factors = (llama_periods / own_periods).tolist()
    kept = (
        "vocab_size hidden_size intermediate_size hidden_act num_hidden_layers num_attention_heads "
        "rms_norm_eps max_position_embeddings tie_word_embeddings bos_token_id eos_token_id"
    )
    return {key: llama[key] for key in kept.split()} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "first_k_dense_replace": llama["num_hidden_layers"],
        "num_key_value_heads": heads,
        "q_lora_rank": None,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": NOPE,
        "qk_rope_head_dim": rope,
        "v_head_dim": head_dim,
        "rope_interleave": False,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": theta,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": llama["max_position_embeddings"],
            "short_factor": factors,
            "long_factor": factors,
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Rewrites {SOURCE} as an MLA checkpoint.")
    parser.add_argument("folder", type=Path, help="where to write it: new, or empty")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} exists, expected a new or empty folder")
    try:
        convert(folder)
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
