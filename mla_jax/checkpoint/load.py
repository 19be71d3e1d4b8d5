"""`load_layer` and `load_config`."""

import os

import jax.numpy as jnp
from jax.typing import DTypeLike

from mla_jax.checkpoint.checkpoint import Checkpoint
from mla_jax.models.config import Config
from mla_jax.models.weights import Weights
from mla_jax.runtime import checks


def load_layer(
    path_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    input_norm: bool | None = None,
    revision: str | None = None,
    prolog_only: bool = False,
    kv_dtype: DTypeLike = jnp.float8_e4m3fn,
    adapter: str | os.PathLike[str] | None = None,
    **overrides: object,
) -> Weights:
    """One attention layer of a safetensors checkpoint.

    Args:
      path_or_hub_id: a folder with config.json, or a Hugging Face id such as
        `"deepseek-ai/DeepSeek-V3"`, of which only the layer's shards are downloaded.
      layer: counted from 0. Draft (MTP) layers follow the others, and LongCat has two a block.
      quant: None keeps what is stored. A kind that `quantize` takes converts every projection
        that is not already of it, and `"float"` dequantises. `"fp8_block_w8a8"` and `"mxfp8"` keep
        the codes of a checkpoint in their blocks, and quantise its activations too.
      dtype: of the matrices that end up as floats. By default stored floats keep theirs, and
        dequantised ones are bfloat16.
      input_norm: also load the layer's input RMSNorm, which the ops then apply to x. By default
        only weights that `save_layers` saved with one get it.
      revision: a branch, tag or commit on the hub.
      prolog_only: load only what `mla_prolog` needs of a V4 layer. Its config then has
        `compress_ratio=0` beside its own RoPE, so the two compressed kinds can share a stack.
      kv_dtype: float8_e4m3fn or int8: the cache that `weights.kv_scale` is for. It is None if the
        checkpoint was calibrated for another. `save_layers` keeps a scale whatever it is for.
      adapter: the folder or hub id of a PEFT LoRA adapter to merge, in the place of any that lies
        beside the weights. What it changes becomes floats, unless `quant` is given.
      **overrides: fields of `Config` to replace, such as `rope_order` or `latent_norm_eps`.

    Returns:
      `Weights`, with the layer's `config`, and the checkpoint's `kv_scale` or None.

    Raises:
      OSError: `FileNotFoundError` if a file, repository or revision does not exist,
        `PermissionError` if the hub refuses, and `ConnectionError` if it cannot be reached.
      ValueError: `layer` or an option is wrong, or the files hold what the ops cannot follow.
      TypeError: an argument has the wrong type, or an override is no field of `Config`.
    """
    layer = checks.count("layer", layer, may_be_zero=True)
    checkpoint = Checkpoint(
        path_or_hub_id,
        quant,
        dtype,
        input_norm,
        revision,
        prolog_only,
        kv_dtype,
        adapter,
        overrides,
    )
    return checkpoint.load(checkpoint.find(layer))


def load_config(
    path_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None = None,
    **overrides: object,
) -> Config:
    """The config of a whole layer, without reading a weight.

    Args:
      path_or_hub_id: as for `load_layer`, like `layer`, `revision` and `**overrides`.

    Returns:
      A `Config`. Layers can share a stack if theirs are equal. If config.json leaves out
      `q_lora_rank`, the tensors' names say whether there is one. That downloads the index, or
      else the only file of weights. If the layer's names cannot be read, it is the type's default.

    Raises:
      OSError: as `load_layer` does, like `ValueError` and `TypeError`.
    """
    layer = checks.count("layer", layer, may_be_zero=True)
    return Checkpoint(path_or_hub_id, revision=revision, overrides=overrides).config(layer)
