"""What `check` runs of `expand_kv`."""

import functools
from collections.abc import Iterator

import mla_jax as mla
from mla_jax.models.config import row_widths
from mla_jax.ops.expand_kv import reference
from mla_jax.tools.cases import Backend, Case, Trial, layer_weights, normal, with_heads
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    for tokens in (5, 300):
        trial = functools.partial(_trial, with_heads(16), tokens)
        yield Case(f"expand_kv, 16 heads, {tokens} tokens", limits.HALF, trial)


def _trial(config: mla.Config, tokens: int, seed: int, backend: Backend) -> Trial:
    weights, latent = layer_weights(config, None, 0), normal(seed, tokens, row_widths(config)[0])
    return Trial(
        lambda: backend.bind(mla.expand_kv)(latent, weights), reference.expand_kv(latent, weights)
    )
