"""Our q, rows and caches through tokamax and tpu-inference."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.batches import describe
from tests.integration.engines.clients import needs, tpu_inference
from tests.shapes import V3, cache_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    F32,
    FP8,
    assert_same_bytes,
    changed,
    normal,
    small_weights,
    token_errors,
)
from tests.tpu_compiler import largest_array

pytestmark = [pytest.mark.engines, pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)]
CONFIG = changed(V3, hidden_size=256, q_lora_rank=128, num_attention_heads=16, rope_order="pairs")
SEQUENCES = [(1, 130), (1, 7), (14, 140)]
LAYOUTS = {
    "tokamax": {"layout": "transposed"},
    "tpu_inference": {"layout": "packed", "packing": 32},
}
ENGINES = [pytest.param(name, marks=needs(name)) for name in LAYOUTS]


def attend(engine, front, array, page_table, kv_lens, cu_q_lens, scale, kernel):
    """The engine's attention, which also writes the cache. `front.q_nope` is head-major."""
    batch = kv_lens, page_table.reshape(-1), cu_q_lens, jnp.array([2, 2, len(kv_lens)])
    rest = front.q_rope, front.latent, front.k_rope, array, *batch
    options = {"sm_scale": CONFIG.softmax_scale, "k_scale": scale, "v_scale": scale}
    if engine == "tokamax":
        import tokamax
        from tokamax._src.ops.experimental.mla.api import multi_head_latent_attention

        options |= {"implementation": "mosaic_tpu" if kernel else "xla", "s_dtype": jnp.float32}
        with tokamax.config.cross_compile(kernel):
            return multi_head_latent_attention(front.q_nope, *rest, **options)
    if kernel:
        options |= {"num_kv_pages_per_block": 4, "num_queries_per_block": 8}
        run = tpu_inference("kernels.mla.v2.kernel").mla_ragged_paged_attention
        return run(front.q_nope, *rest, **options)
    run = tpu_inference("kernels.mla.v1.kernel").ref_mla_ragged_paged_attention
    # The reference wants groups of one word, which are the same bytes.
    regrouped = array.reshape(len(array), -1, 4 // array.itemsize, array.shape[-1])
    out, regrouped = run(front.q_nope.swapaxes(0, 1), *rest[:3], regrouped, *batch, **options)
    return out.swapaxes(0, 1), regrouped.reshape(array.shape)


def rows_for(dtype):
    scale = 2**-5 if dtype == FP8 else None
    return scale, {"head_major": True, "kv_dtype": dtype, "kv_scale": scale}


@pytest.mark.parametrize("engine", ENGINES)
def test_their_attention_and_their_bytes_match_ours(engine, dtype):
    (scale, options), weights = rows_for(dtype), small_weights(CONFIG)
    pages, (table, kv_lens, cu_q_lens) = describe(SEQUENCES, 128)
    table = np.clip(table, 0, pages - 1)
    cache = mla.init_cache(CONFIG, pages, dtype=dtype, scale=scale, **LAYOUTS[engine])
    cache = mla.write_cache(
        cache, normal(pages * 128, 512), normal(pages * 128, 64), range(pages * 128)
    )
    theirs = jnp.copy(cache.arrays[0])

    sequence = np.repeat(range(3), np.diff(cu_q_lens))
    positions = np.concatenate([np.arange(keys - new, keys) for new, keys in SEQUENCES])
    slots = table[sequence, positions // 128] * 128 + positions % 128
    x, tables = normal(16, 256), mla.rope_tables(CONFIG, positions)
    ours = mla.mla_preprocess(x, weights, *tables, cache, slots)
    batch, sm_scale = (table, kv_lens, cu_q_lens), CONFIG.softmax_scale
    want = mla.paged_attention(ours.q_nope, ours.q_rope, ours.cache, *batch, sm_scale=sm_scale).out

    front = mla.mla_preprocess(x, weights, *tables, **options)
    out, theirs = attend(engine, front, theirs, *map(jnp.asarray, batch), scale, kernel=False)
    assert_same_bytes(theirs, ours.cache.arrays[0])
    # With an fp8 cache they round the softmax's weights to fp8 too, by up to 6% each.
    assert token_errors(out.swapaxes(0, 1), want).max() < (8e-3 if dtype == BF16 else 6e-2)
    got = mla.project_out(out, weights, head_major=True)  # There are as many tokens as heads.
    assert_same_bytes(got, mla.project_out(out.swapaxes(0, 1), weights))


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("engine", ENGINES)
def test_their_kernel_follows_ours_with_no_copy_of_the_cache(engine, dtype):
    (scale, options), table = rows_for(dtype), spec((128, 64), F32)
    (array,) = cache_shapes(V3, dtype=dtype, **LAYOUTS[engine]).arrays
    preprocess = functools.partial(mla.mla_preprocess, **options)

    def step(array, x, weights, cos, sin, *batch):
        return attend(engine, preprocess(x, weights, cos, sin), array, *batch, scale, kernel=True)

    weights = weight_shapes(changed(V3, num_attention_heads=16), "int8")
    batch = [spec(shape, jnp.int32) for shape in ((16, 32), (16,), (17,))]
    arguments = array, spec((128, 7168), BF16), weights, table, table, *batch
    chip = "v7x" if engine == "tokamax" else "v6e"  # tokamax's kernel needs v7x
    executable = compile_for(chip, step, *arguments, donate=(0,))
    assert any(op.name.startswith("mla_preprocess") for op in kernels(executable))
    assert len(kernels(executable)) > 1
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(array)
    assert executable.memory_analysis().temp_size_in_bytes < nbytes(array) / 10
    assert all(largest_array(op) < array.size for op in other_ops(executable))
