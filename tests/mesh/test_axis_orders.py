"""Arrays whose shape does not show the order of their axes."""

import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from tests import reference
from tests.mesh.cases import CONFIG, parallel
from tests.support import F32, assert_close, assert_same_bytes, normal, small_weights


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_project_out_takes_heads_first(axis_type):
    ops, latents = parallel(2, 4, axis_type), normal(8, 8, 128, dtype=F32)
    weights = small_weights(CONFIG, None, dtype=F32)
    got = ops.project_out(latents.swapaxes(0, 1), weights, head_major=True)
    assert_close(got, reference.project_out(latents, weights))
    with pytest.raises(ValueError, match="latents has 3 rows, .* 2 devices along 'data'"):
        ops.project_out(normal(8, 3, 128), weights, head_major=True)


def test_a_cache_that_fits_both_layouts_needs_its_layout():
    ops, key, before = parallel(1, 2), normal(1, 4, 16), normal(2, 4, 4, 16)
    cache = jnp.array(before)
    with pytest.raises(ValueError, match="key_cache .* fits both layouts: pass layout="):
        ops.reshape_and_cache(key, None, cache, None, [1])
    assert_same_bytes(cache, before)
    for layout in ("nd", "nz"):
        got = ops.reshape_and_cache(key, None, jnp.array(before), None, [1], layout=layout)
        want = mla.reshape_and_cache(key, None, jnp.array(before), None, [1], layout=layout)
        assert_same_bytes(got, want)
