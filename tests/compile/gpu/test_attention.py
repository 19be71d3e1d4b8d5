"""Both forms of attention through the real compiler, down to SASS for sm_90a. Nothing runs."""

import functools

import pytest

import mla_jax as mla
from benchmarks import sass
from benchmarks.__main__ import main as benchmarks
from benchmarks.kernels import attention_step
from mla_jax.__main__ import main
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, two_layers
from tests.shapes import V3, batch_shapes, cache_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, F16, FP8, INT8, SLOW, changed

MINICPM3 = {"kv_lora_rank": 256, "qk_rope_head_dim": 32}  # Its rows are tiled by 32 channels.


def kernel_of(program, name):
    (kernel,) = (kernel for kernel in program.kernels if kernel.name.startswith(name))
    assert kernel.tensor_ops == ["HGMMA"]
    return kernel


def compile_absorbed(config, tokens, cache, dtype=BF16, **options):
    q = [spec((tokens, config.num_attention_heads, width), dtype) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=0.1, implementation="gpu", **options)
    program = compile_(op, *q, cache, *batch_shapes(min(tokens, 32), 1024))
    assert [kernel.name[:13] for kernel in program.kernels] == ["mla_attention", "mla_merge_par"]
    return program, kernel_of(program, "mla_attention")


@pytest.mark.parametrize(
    ("heads", "tokens", "options"),
    [
        (128, 32, ("rows", BF16)),
        (16, 1, ("rows", BF16)),
        pytest.param(128, 1, ("rows", BF16), marks=SLOW),
        pytest.param(128, 4096, ("rows", BF16), marks=SLOW),
        pytest.param(16, 32, ("rows", BF16), marks=SLOW),
        pytest.param(16, 4096, ("rows", BF16), marks=SLOW),
        (128, 32, ("rows", FP8)),
        (20, 13, ("rows", FP8)),
        (5, 4096, ("split", INT8)),
    ],
    ids=str,
)
def test_paged_attention(heads, tokens, options):
    config = changed(V3, num_attention_heads=heads)
    program, kernel = compile_absorbed(config, tokens, cache_shapes(V3, *options))
    # XLA reads the batch's description, and makes the plan. That takes longer sums for a prefill.
    assert program.launches <= (11 if tokens < 4096 else 16)
    # Each SM has two partial results, whatever the batch and the cache. There is no copy of q, but
    # the merge reads one lse and writes another.
    rows = 64 if heads == 128 or tokens == 4096 else -(-heads // 8) * 8
    by_token = 64 + 4 * -(-heads // 8) * 8
    assert program.temporary_bytes <= 2 * 132 * rows * 513 * 4 + tokens * by_token + 1e4

    # One warpgroup makes the scores, once, and no product has a column that is padding.
    cycles, ceiling = attention_step(kernel.name, sass.product_loops(kernel.sass))
    assert round(cycles * ceiling) == 2 * rows * 64 * (576 + 512) // 4096
    if heads == 128:
        assert ceiling >= 0.72


@pytest.mark.parametrize(
    ("changes", "tokens", "options"),
    [
        pytest.param({"num_attention_heads": 32}, 32, {"dtype": FP8, "page_size": 16}, marks=SLOW),
        pytest.param({"num_attention_heads": 64}, 32, {"dtype": FP8, "page_size": 8}, marks=SLOW),
        pytest.param({"num_attention_heads": 20}, 512, {"page_size": 24}, marks=SLOW),
        pytest.param({"num_attention_heads": 20}, 32, {"dtype": F16}, marks=SLOW),
        pytest.param({"qk_rope_head_dim": 0}, 32, {"dtype": FP8}, marks=SLOW),
        (MINICPM3 | {"num_attention_heads": 20}, 32, {"dtype": FP8}),
        pytest.param(MINICPM3 | {"num_attention_heads": 40}, 32, {"dtype": FP8}, marks=SLOW),
        pytest.param(MINICPM3 | {"num_attention_heads": 5}, 512, {}, marks=SLOW),
        pytest.param({"kv_lora_rank": 384, "qk_rope_head_dim": 96}, 32, {"dtype": FP8}, marks=SLOW),
        pytest.param({"kv_lora_rank": 320}, 32, {"layout": "packed"}, marks=SLOW),
        pytest.param({"kv_lora_rank": 64}, 32, {"dtype": FP8}, marks=SLOW),
        pytest.param({"kv_lora_rank": 576, "qk_rope_head_dim": 0}, 32, {}, marks=SLOW),
    ],
    ids=str,
)
def test_other_widths_and_pages_without_the_causal_mask(changes, tokens, options):
    config = changed(V3, **changes)
    cache = cache_shapes(config, **{"layout": "rows"} | options)
    compile_absorbed(config, tokens, cache, F16 if cache.dtype == F16 else BF16, causal=False)


@pytest.mark.parametrize(
    ("name", "tokens", "dtype"),
    [
        ("deepseek-v3", 4096, BF16),
        pytest.param("deepseek-v2-lite", 515, FP8, marks=SLOW),
        pytest.param("glm-5", 2048, BF16, marks=SLOW),
        pytest.param("minicpm3", 1000, BF16, marks=SLOW),
    ],
    ids=str,
)
def test_long_chunks_copy_neither_the_cache_nor_their_running_results(name, tokens, dtype):
    # Without its indexer, GLM-5 is expanded too, at widths of its own.
    config = mla.preset(name, model_type="deepseek_v3", index_topk=None)
    weights = stacked_shapes(weight_shapes(config, None), 2)
    cache, x = (
        cache_shapes(config, "rows", dtype, num_layers=2),
        spec((tokens, config.hidden_size), BF16),
    )
    program = compile_(two_layers, x, weights, cache, *batch_shapes(32, 1024), donate=(2,))
    assert program.aliased_bytes >= nbytes(cache)

    # Whatever the context: q, the running results, and one piece of K and V. The rest is for x, a
    # layer of `kv_b_proj`, and the short sequences.
    nope, v, piece = config.qk_nope_head_dim, config.v_head_dim, max(tokens, 1024)
    q_copies = 1 if tokens % 8 == 0 else 2
    a_head = tokens * (2 * q_copies * (nope + config.qk_rope_head_dim) + 6 * v) + 2 * piece * (
        nope + v
    )
    rest = 2 * nbytes(x) + nbytes(weights.up.absorb, weights.value_up) + 40e6
    assert program.temporary_bytes <= config.num_attention_heads * a_head + rest

    kernel = kernel_of(program, "mla_expanded_attention")
    loops = sass.product_loops(kernel.sass)
    assert all(loop.barriers == loop.fences == 0 for loop in loops)
    if name == "deepseek-v3":
        assert attention_step(kernel.name, loops) == (2 * 128 * 128 * (192 + 128) // 4096, 1)


def test_a_prompt_is_reported_without_its_peer(capsys):
    assert main(["report", "--target", "h100", "--ops", "prefill-16", "--tokens", "512"]) == 0
    assert "mla_expanded_attention" in capsys.readouterr().out
    assert benchmarks(["kernels", "--ops", "prefill-16", "--tokens", "512"]) == 0
    printed = capsys.readouterr().out
    assert "mla_expanded_attention" in printed and "tensor ceiling" in printed
