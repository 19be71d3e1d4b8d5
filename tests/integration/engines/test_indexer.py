"""Our selection beside tokamax's, in decode: its prefill is not causal."""

import jax.numpy as jnp
import numpy as np

from benchmarks.selection import tokamax_call
from mla_jax.ops.indexer.stages_alone import run_scores
from tests.batches import filled
from tests.support import F32, FP8, SMALL_V32, normal


def test_it_selects_the_same_keys():
    cache, batch = filled(SMALL_V32, [(1, 900), (1, 40), (1, 257)], indexer_dtype=FP8)
    arguments = jnp.array(normal(3, 64, 128)), jnp.array(normal(3, 64, dtype=F32)), cache.indexer
    arguments += tuple(map(jnp.array, batch))
    theirs = tokamax_call(*arguments, k=128)
    want = np.sort(theirs.function(*theirs.arguments))
    np.testing.assert_array_equal(np.sort(run_scores(*arguments, k=128)), want)
