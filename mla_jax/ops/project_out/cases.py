"""What `check` runs of `project_out`."""

import functools
from collections.abc import Iterator

import mla_jax as mla
from mla_jax.ops.project_out import reference
from mla_jax.tools.cases import Backend, Case, Trial, flash, layer_weights, normal, with_heads
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    trial = functools.partial(_trial, with_heads(16))
    yield Case("project_out fp8_block, 16 heads", limits.HALF, functools.partial(trial, True))
    yield Case("project_out fp8_block, unabsorbed", limits.HALF, functools.partial(trial, False))
    for share, tokens in ((4, 5), (1, 300)):
        trial = functools.partial(_by_group, flash(0, share), tokens)
        name = f"project_out fp8_block, V4, {tokens} tokens"
        yield Case(name, limits.HALF, trial, is_large=share == 1)


def _by_group(config: mla.Config, tokens: int, seed: int, backend: Backend) -> Trial:
    weights = layer_weights(config, "fp8_block", 0)
    cos, sin = mla.rope_tables(config, range(tokens))
    latents = normal(seed, tokens, config.num_attention_heads, config.head_dim or 0)
    return Trial(
        lambda: [backend.bind(mla.project_out)(latents, weights, cos=cos, sin=sin)],
        [reference.project_out(latents, weights, cos=cos, sin=sin)],
    )


def _trial(config: mla.Config, absorbed: bool, seed: int, backend: Backend) -> Trial:
    weights = layer_weights(config, "fp8_block", 0)
    width = config.kv_lora_rank if absorbed else config.v_head_dim
    assert width is not None
    latents = normal(seed, 5, config.num_attention_heads, width)
    return Trial(
        lambda: [backend.bind(mla.project_out)(latents, weights, absorbed=absorbed)],
        [reference.project_out(latents, weights, absorbed=absorbed)],
    )
