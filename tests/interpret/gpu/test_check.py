"""The cases of `check` take the paths that they are named for."""

import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.paged_attention.cases import BATCHES
from pallas_kernels.common.masks import RaggedMask
from tests.shapes import V3, cache_shapes, spec
from tests.support import BF16
from tests.unit.plans import segments_of_parts


@pytest.mark.parametrize("name", BATCHES)
def test_attention_is_split_as_its_name_says(name):
    heads, sequences = BATCHES[name]
    batch, cache = random_batch(sequences, 128, 0), cache_shapes(V3, "rows")
    tokens = batch[2][-1] + 1
    q = [spec((tokens, heads, width), BF16) for width in cache.widths]
    options = dict(sm_scale=1, implementation="gpu", interpret=True)
    (stage,) = mla.explain(mla.paged_attention, *q, cache, *batch, **options).stages
    parts = segments_of_parts(RaggedMask(*map(jnp.array, batch[1:])), tokens, stage.tiling)
    assert all(segment.is_whole for part in parts for segment in part) == ("unsplit" in name)
    assert (max(map(len, parts)) > 2) >= ("many" in name)
