"""What `check` runs of `top_k`."""

import functools
from collections.abc import Iterator

import numpy as np

import mla_jax as mla
from mla_jax.ops.top_k import reference
from mla_jax.tools.cases import Backend, Case, Trial
from mla_jax.tuning import limits


def cases() -> Iterator[Case]:
    """A GPU splits rows that are few and long."""
    for rows, keys in ((5, 9000), (3, 131_072), (140, 40_001)):
        trial = functools.partial(_trial, rows, keys)
        yield Case(
            f"top_k 2,048 of {keys:,}, {rows} rows", limits.EXACT, trial, is_large=keys > 10_000
        )


def _trial(rows: int, keys: int, seed: int, backend: Backend) -> Trial:
    """Every other row is rounded, so that many scores tie with its k-th."""
    rng = np.random.default_rng(seed)
    scores = rng.standard_normal((rows, keys), np.float32)
    scores[::2] = scores[::2].round(1)
    lengths = np.array([keys, keys - 1, 1500, *rng.integers(0, keys, rows - 3)], np.int32)
    want = reference.top_k(scores, 2048, lengths)
    return Trial(lambda: [backend.bind(mla.top_k)(scores, 2048, lengths)], [want])
