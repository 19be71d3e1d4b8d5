"""Our q, rows and caches through tokamax and tpu-inference."""

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.batches import describe
from tests.integration.engines.clients import tpu_inference
from tests.shapes import V3
from tests.support import BF16, FP8, assert_same_bytes, changed, normal, small_weights, token_errors

CONFIG = changed(V3, hidden_size=256, q_lora_rank=128, num_attention_heads=16, rope_order="pairs")
SEQUENCES = [(1, 130), (1, 7), (14, 140)]
LAYOUTS = {
    "tokamax": {"layout": "transposed"},
    "tpu_inference": {"layout": "packed", "packing": 32},
}


def attend(engine, front, array, page_table, kv_lens, cu_q_lens, scale, kernel, q_scale=None):
    """The engine's attention, which also writes the cache. `front.q_nope` is head-major."""
    batch = kv_lens, page_table.reshape(-1), cu_q_lens, jnp.array([2, 2, len(kv_lens)])
    rest = front.q_rope, front.latent, front.k_rope, array, *batch
    options = {"sm_scale": CONFIG.softmax_scale, "k_scale": scale, "v_scale": scale}
    options |= {"q_scale": q_scale}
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


@pytest.mark.parametrize(("dtype", "q_scale"), [(BF16, None), (FP8, None), (FP8, 0.011)], ids=str)
@pytest.mark.parametrize("engine", LAYOUTS)
def test_their_attention_and_their_bytes_match_ours(engine, dtype, q_scale):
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
    codes = {} if q_scale is None else {"q_dtype": FP8, "q_scale": q_scale}
    ours = mla.mla_preprocess(x, weights, *tables, cache, slots, **codes)
    batch, scales = (
        (table, kv_lens, cu_q_lens),
        {"sm_scale": CONFIG.softmax_scale, "q_scale": q_scale},
    )
    want = mla.paged_attention(ours.q_nope, ours.q_rope, ours.cache, *batch, **scales).out

    front = mla.mla_preprocess(x, weights, *tables, **options, **codes)
    out, theirs = attend(engine, front, theirs, *map(jnp.asarray, batch), scale, False, q_scale)
    out = out.astype(BF16)  # It has q's dtype.
    assert_same_bytes(theirs, ours.cache.arrays[0])
    # With an fp8 cache they round the softmax's weights to fp8 too, by up to 6% each.
    assert token_errors(out.swapaxes(0, 1), want).max() < (8e-3 if dtype == BF16 else 6e-2)
    got = mla.project_out(out, weights, head_major=True)  # There are as many tokens as heads.
    assert_same_bytes(got, mla.project_out(out.swapaxes(0, 1), weights))
