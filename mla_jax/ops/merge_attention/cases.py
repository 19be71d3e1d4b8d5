"""What `check` runs of `merge_attention`."""

from collections.abc import Iterator

import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.merge_attention import reference
from mla_jax.tools.cases import Backend, Case, Trial, normal
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    yield Case("merge_attention, 4 parts, 16 heads", limits.HALF, _trial)


def _trial(seed: int, backend: Backend) -> Trial:
    out, lse = normal(seed, 4, 33, 16, 512), 100 + 3 * normal(seed, 4, 33, 16).astype(np.float32)
    out[1, ::2], lse[1, ::2] = np.nan, -np.inf  # Half of one part's rows have no keys.

    def run() -> list[Array]:
        merged = backend.bind(mla.merge_attention)(out, lse)
        return [merged.out, merged.lse]

    return Trial(run, reference.merge_attention(out, lse))
