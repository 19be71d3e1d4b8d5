"""The unproved kernels through Pallas' lowering, which needs no libtpu. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.tools.cases import OPTIONS, RATIOS, flash
from pallas_kernels.common.compat import pltpu
from tests.interpret.tpu.test_sparse import CONTEXT, ROWS, cache_shapes
from tests.shapes import OTHER_MODELS, batch_shapes, front_shapes, spec, weight_shapes
from tests.support import BF16, F32, FP8, SLOW, sampled, targeting
from tests.v4 import layer_shapes, one_layer

KINDS = "TPU v5e", "TPU v6e", "TPU7x"


@pytest.fixture
def assert_dmas_keep_tiles_whole(monkeypatch, retrace):
    """Mosaic lets a DMA cut a tile's rows only in a 32-bit array that is one tile wide."""
    ends, make = [], pltpu.make_async_copy

    def recording(source, target, semaphore):
        for end in source, target:
            whole = getattr(end, "ref", end)
            ends.append((end.shape, whole.shape, whole.dtype))
        return make(source, target, semaphore)

    def check(op, *arguments):
        with targeting("TPU v6e"):
            jax.eval_shape(functools.partial(op, implementation="tpu"), *arguments)
        assert ends
        for part, whole, dtype in (end for end in ends if len(end[1]) > 1):
            keeps_tiles = part[-2] == whole[-2] or part[-2] % 8 == 0
            assert keeps_tiles or (dtype.itemsize, whole[-1]) == (4, 128), (part, whole, dtype)

    monkeypatch.setattr(pltpu, "make_async_copy", recording)
    return check


@pytest.mark.parametrize(("dtype", "page_size"), [(FP8, 256), (FP8, 64), (BF16, 1)], ids=str)
def test_the_dmas_of_scores(dtype, page_size, assert_dmas_keep_tiles_whole):
    keys = cache_shapes(BF16, page_size, indexer_dtype=dtype).indexer
    q = spec((16, 64, 128), BF16), spec((16, 64), F32)
    assert_dmas_keep_tiles_whole(run_scores, *q, keys, *batch_shapes(16, CONTEXT // page_size))


@pytest.mark.parametrize(("dtype", "page_size"), [(BF16, 1), (FP8, 2), (ROWS, 64)], ids=str)
def test_the_dmas_of_masked_and_gathered_attention(dtype, page_size, assert_dmas_keep_tiles_whole):
    def op(indices, *arguments, **options):
        return mla.paged_attention(*arguments, sm_scale=0.1, indices=indices, **options)

    cache, described = cache_shapes(dtype, page_size), batch_shapes(8, CONTEXT // page_size)
    q = [spec((8, 16, width), BF16) for width in cache.widths]
    assert_dmas_keep_tiles_whole(op, spec((8, 2048), jnp.int32), *q, cache, *described)


def lowered_kernels(kind, op, *arguments, **options):
    """Pallas' lowering to Mosaic, which stops short of the compiler and so needs no libtpu."""
    with targeting(kind):
        traced = jax.jit(functools.partial(op, implementation="tpu", **options)).trace(*arguments)
        return traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")


@sampled(3, kind=KINDS, rows=[1, 128], k=[512, 1024, 2048])
def test_top_k_lowers(kind, rows, k):
    def op(scores, lengths, **options):
        return mla.top_k(scores, k, lengths, **options)

    assert lowered_kernels(kind, op, spec((rows, CONTEXT), F32), spec((rows,), jnp.int32)) == 1


@sampled(
    4,
    kind=KINDS,
    keys=[(BF16, 128), (FP8, 128), (FP8, 64), (F32, 16)],
    batch=[(1, 1, 64), (128, 1, 64), (128, 512, 32)],
)
def test_scores_lower(kind, keys, batch):
    (dtype, page_size), (tokens, sequences, heads) = keys, batch
    cache = cache_shapes(BF16, page_size, indexer_dtype=dtype).indexer
    q = spec((tokens, heads, 128), BF16), spec((tokens, heads), F32)
    described = batch_shapes(sequences, CONTEXT // page_size)
    assert lowered_kernels(kind, run_scores, *q, cache, *described) == 1


@sampled(
    4,
    kind=KINDS,
    cache=[(BF16, 128), (ROWS, 64), (FP8, 128), (BF16, 1)],
    batch=[(1, 1, 128), (128, 1, 16), (128, 128, 128)],
)
def test_attention_lowers_masked_and_gathered(kind, cache, batch):
    (tokens, sequences, heads), cache = batch, cache_shapes(*cache)

    def op(indices, *arguments, **options):
        return mla.paged_attention(*arguments, sm_scale=0.1, indices=indices, **options)

    q = [spec((tokens, heads, width), BF16) for width in cache.widths]
    described = batch_shapes(sequences, CONTEXT // cache.page_size)
    assert lowered_kernels(kind, op, spec((tokens, 2048), jnp.int32), *q, cache, *described) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_dense_attention_lowers_with_scaled_rows(kind):
    cache = cache_shapes(ROWS)
    q = [spec((32, 128, width), BF16) for width in cache.widths]
    assert (
        lowered_kernels(kind, mla.paged_attention, *q, cache, *batch_shapes(8, 16), sm_scale=1) == 1
    )


# The prolog, the window, and two projections; then the writes, and attention to the entries.
FEWEST_KERNELS = {0: 4, 4: 11, 128: 7}


@sampled(3, ratio=RATIOS, kind=KINDS, dtype=[BF16, ROWS], batch=[(64, 64), (2048, 1)])
def test_flash_lowers(ratio, kind, dtype, batch):
    arguments = layer_shapes(flash(ratio), "fp8_block", dtype, "packed", *batch)
    assert lowered_kernels(kind, one_layer, *arguments) >= FEWEST_KERNELS[ratio]


@SLOW
@pytest.mark.parametrize("kind", KINDS)
def test_pro_lowers(kind):
    arguments = layer_shapes(mla.preset("deepseek-v4-pro"), "fp8_block", ROWS, "packed", 64, 64)
    assert lowered_kernels(kind, one_layer, *arguments) >= FEWEST_KERNELS[4]


@pytest.mark.parametrize(
    ("model", "quant", "tokens", "head_major"),
    [
        ("v3-16-heads", "int8", 4096, False),
        ("glm-5", None, 1, True),
        ("no-rope", "fp8_block", 32, False),
    ],
)
def test_preprocess_lowers_to_mosaic_without_the_absorption_weights(
    model, quant, tokens, head_major
):
    arguments = front_shapes(OTHER_MODELS[model], quant, tokens, "packed")
    op = functools.partial(
        mla.mla_preprocess, absorbed=False, head_major=head_major, implementation="tpu"
    )
    with targeting("TPU v6 lite"):
        text = jax.jit(op).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    (launch,) = (line for line in text.splitlines() if "@tpu_custom_call" in line)
    up = arguments[1].up
    assert "x".join(map(str, up.q_nope_up.weight.shape)) in launch
    assert "x".join(map(str, up.absorb.shape)) not in launch


@sampled(1, model=dict.fromkeys(["TransMLA", *OPTIONS]), tokens=[32, 512])
def test_another_models_layer_lowers_with_the_automatic_choice(model, tokens):
    config = mla.preset("deepseek-v3", **OPTIONS[model])
    x, weights = spec((tokens, 7168), BF16), weight_shapes(config, "int8", input_norm=True)
    with targeting("TPU v6e"):
        cache = jax.eval_shape(lambda: mla.init_cache(config, 4096))
        traced = jax.jit(mla.attention_layer).trace(x, weights, cache, *batch_shapes(8, 64))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    # A sparse layer's long step is not absorbed, which leaves its preprocess to XLA.
    is_on_xla = model in ("A.X-K2", "GLM-5.3-Flash") or (model, tokens) == ("Hy4", 512)
    assert ('kernel_name = "mla_preprocess' in text) != is_on_xla
