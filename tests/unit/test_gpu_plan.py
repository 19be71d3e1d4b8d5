"""How GPU attention shares a batch among the SMs."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from tests.unit.plans import segments_of_parts

V3_ON_AN_H100 = GpuTiling(block_heads=64, block_q=1, num_parts=66)


def plan(sequences, tiling, tokens=None):
    q_lens, kv_lens = np.array(sequences, np.int32).T
    mask = RaggedMask(jnp.array(kv_lens), jnp.array(np.append(0, q_lens.cumsum()), jnp.int32))
    return segments_of_parts(mask, tokens or q_lens.sum(), tiling)


def test_one_long_sequence_among_short_ones_is_spread():
    parts = plan([(1, 4096)] * 20 + [(1, 131_072)] + [(1, 4096)] * 43, V3_ON_AN_H100)
    steps = [sum(segment.steps for segment in part) for part in parts]
    assert sum(steps) == 63 * 64 + 2048
    assert min(steps) > 0 and max(steps) <= 1.04 * np.mean(steps)
    assert sum(any(segment.token == 20 for segment in part) for part in parts) >= 22


def test_a_lone_long_sequence_takes_the_sms():
    steps = [part[0].steps for part in plan([(1, 131_072)], V3_ON_AN_H100) if part]
    assert len(steps) >= 65 and max(steps) == 32


def test_an_even_batch_is_not_split():
    parts = plan([(1, 4096 - n) for n in range(64)], V3_ON_AN_H100)
    assert [[bool(segment.is_whole) for segment in part] for part in parts] == [[True]] * 64 + [
        []
    ] * 2


@pytest.mark.parametrize("seed", range(8))
def test_every_block_of_keys_is_taken_once(seed):
    rng = np.random.default_rng(seed)
    tiling = GpuTiling(8, block_q=(1, 4)[seed % 2], num_parts=(1, 3, 20, 132)[seed // 2])
    q_lens = rng.choice([0, 1, 1, 2, 9], 6)
    kv_lens = (q_lens + rng.choice([0, 63, 64, 500, 4000], 6)) * (
        q_lens * rng.integers(0, 5, 6) > 0
    )
    wanted, token = {}, 0
    for rows, keys in [*zip(q_lens, kv_lens, strict=True), (60 - q_lens.sum(), 0)]:
        for first in range(0, rows, tiling.block_q if keys else 1):
            seen = keys and keys - rows + min(first + tiling.block_q, rows)
            wanted[token + first] = list(range(-(-seen // 64)))
        token += rows

    taken = collections.defaultdict(list)
    for part in plan([*zip(q_lens, kv_lens, strict=True)], tiling, tokens=60):
        slots = [int(segment.slot) for segment in part if not segment.is_whole]
        assert len(slots) == len(set(slots))
        for segment in part:
            taken[int(segment.token)] += range(
                segment.first_block, segment.first_block + segment.steps
            )
            assert segment.is_whole == (segment.steps == len(wanted[int(segment.token)]))
    assert taken == wanted
