"""One batch, described for one device and for data-parallel shares."""

import jax
import numpy as np
from jax.sharding import AxisType

import mla_jax as mla
from tests.support import SMALL_V3, changed, normal

CONFIG = changed(SMALL_V3, num_attention_heads=8, v_head_dim=128)
TOKENS, PAGES, PAGE_SIZE = 48, 32, 8
# Eight sequences, with six rows of x and four pages each. The last has padding after it.
Q_LENS = np.array([6, 6, 6, 6, 6, 6, 6, 4])
PAGE_TABLE = np.arange(PAGES).reshape(8, 4)[:, [2, 0, 3]]


def parallel(data, heads, axis_type=AxisType.Auto):
    devices = jax.devices()[: data * heads]
    mesh = jax.make_mesh((data, heads), ("data", "model"), (axis_type,) * 2, devices=devices)
    return mla.Parallel(mesh, heads="model", data="data")


def batch(step, shares=1):
    cu_q_lens = np.pad(Q_LENS.reshape(shares, -1).cumsum(1), [(0, 0), (1, 0)])
    return PAGE_TABLE % (PAGES // shares), Q_LENS * (step + 1), cu_q_lens


def two_steps(ops, weights, shares=1, **options):
    """The second step's result. `ops` is `mla_jax`, or a `Parallel`."""
    cache = ops.init_cache(CONFIG, PAGES, PAGE_SIZE, layout="packed")
    for step in range(2):
        x = normal(TOKENS, CONFIG.hidden_size, seed=step)
        result = ops.attention_layer(x, weights, cache, *batch(step, shares), **options)
        cache = result.cache
    return result
