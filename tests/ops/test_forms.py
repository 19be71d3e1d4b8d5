"""`attention_layer` with long chunks, which it attends to over expanded keys and values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.layers.attention_layer.forms import is_cheaper_expanded
from pallas_kernels.common.masks import RaggedMask
from tests import reference
from tests.batches import assert_layer_matches, describe, filled
from tests.shapes import V3, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    NO_FLOAT32_ON_GPU,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    XLA,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    sampled,
    small_weights,
    stages_of,
    targeting,
    token_errors,
)

NO_TPU_KERNEL = pytest.mark.refused_on("tpu", "expanded_attention has no TPU kernel")
ONE_HEAD = changed(SMALL_V3, num_attention_heads=1)
# (new tokens, keys): decode, a chunk over two pieces, nothing, a draft, a whole prompt that shares
# a tile with the chunk, a padded slot, and a chunk too short to expand, with over 64 rows.
MIXED = [(1, 130), (230, 1100), (0, 0), (3, 9), (200, 200), (1, 0), (75, 140)]
TOKENS = 515
SHORT = [(1, 130), (0, 0), (6, 6), (1, 0), (9, 1030), (2, 2)]


def layer(x, weights, cache, batch, **options):
    return mla.attention_layer(x, weights, jax.tree.map(jnp.copy, cache), *batch, **options).out


@SLOW_IN_KERNELS
def test_a_mixed_batch_takes_each_sequence_in_its_own_form(backend):
    """A TPU has a kernel only for the absorbed form, and keeps to it."""
    cache, batch = filled(ONE_HEAD, MIXED, with_new=False, layout="packed")
    x, expanded = normal(TOKENS, 256), () if backend["implementation"] == "tpu" else (1, 4)
    x[[434, 510, 514]] = np.nan
    weights = small_weights(ONE_HEAD, None)
    got = assert_layer_matches(x, weights, cache, batch, backend, 8e-3, expanded=expanded)
    assert not np.asarray(got.out)[[434, 510, 514]].any()


@NO_TPU_KERNEL
@pytest.mark.filterwarnings("ignore:invalid value")  # the reference quantises the padding's NaN
@pytest.mark.parametrize(
    ("config", "dtype", "cache_dtype", "options"),
    [
        pytest.param(
            SMALL_V3, F32, F32, {"layout": "packed", "page_size": 24}, marks=NO_FLOAT32_ON_GPU
        ),
        (ONE_HEAD, BF16, FP8, {"layout": "transposed"}),
        pytest.param(SMALL_V3, BF16, INT8, {"layout": "nz"}, marks=SLOW_ON_GPU),
        pytest.param(changed(ONE_HEAD, qk_rope_head_dim=0), BF16, BF16, {}, marks=SLOW_ON_GPU),
    ],
    ids=["float32", "fp8", "int8", "no rope"],
)
def test_every_sequence_expanded(backend, config, dtype, cache_dtype, options):
    cache, batch = filled(config, SHORT, cache_dtype, with_new=False, **options)
    x, weights = normal(21, 256, dtype=dtype), small_weights(config, None, dtype=dtype)
    x[[7, 19, 20]] = np.nan
    limit = 1e-5 if dtype == F32 else 8e-3
    assert_layer_matches(
        x, weights, cache, batch, backend, limit, form="expanded", expanded=range(6)
    )


def test_xla_as_it_runs_on_an_accelerator():
    """There its products take 16-bit operands, and its pieces follow the tokens."""
    cache, batch = filled(SMALL_V3, MIXED, F16, with_new=False)
    x, weights = normal(1030, 256, dtype=F16), small_weights(SMALL_V3, None, dtype=F16)
    with targeting("NVIDIA A100", "gpu"):
        assert_layer_matches(x, weights, cache, batch, XLA, 2e-3, expanded=(1, 4))


@functools.cache
def prompt():
    weights, x = small_weights(quant=None, dtype=F32), normal(1300, 256, dtype=F32)
    pages, batch = describe([(1300, 1300)], 48)
    empty = functools.partial(mla.init_cache, SMALL_V3, pages, 48, F32)
    return x, weights, empty, batch[0], reference.attention_layer(x, weights, empty(), *batch).out


@pytest.mark.parametrize(
    "form", [None, pytest.param("absorbed", marks=SLOW), pytest.param("expanded", marks=SLOW)]
)
def test_any_way_of_cutting_a_prompt_gives_one_result_from_one_program(form, compiles):
    x, weights, empty, table, want = prompt()
    rng = np.random.default_rng(0)
    ways = [[600, 424, 1, 275], [127, 128, 129, 600, 316], [1, 599, 600, 99, 1]]
    ways += [np.diff([0, *(np.arange(1, 6) * 216 + rng.integers(-99, 99, 5)), 1300])]
    for count, chunks in enumerate(ways):
        cache, outs, before = empty(), [], len(compiles)
        for stop, size in zip(np.cumsum(chunks), chunks, strict=True):
            rows = np.pad(x[stop - size : stop], [(0, 600 - size), (0, 0)])
            result = mla.attention_layer(rows, weights, cache, table, [stop], [0, size], form=form)
            cache = result.cache
            outs.append(np.asarray(result.out)[:size])
        assert token_errors(np.concatenate(outs), want).max() < 1e-5
        assert count == 0 or len(compiles) == before


@SLOW
def test_in_16_bits_both_forms_are_as_near_to_float32():
    cache, batch = filled(SMALL_V3, [(300, 1300)], with_new=False)
    x, weights = normal(300, 256), small_weights(quant=None)
    wide = jax.tree.map(lambda array: array.astype(F32), (x, weights, cache))
    want = layer(*wide, batch)
    absorbed, expanded = (
        token_errors(layer(x, weights, cache, batch, form=form), want)
        for form in ("absorbed", "expanded")
    )
    assert expanded.mean() < 1.1 * absorbed.mean() and expanded.max() < 1.25 * absorbed.max()


@NO_TPU_KERNEL
def test_a_nan_key_stays_in_its_sequence(backend):
    cache, batch = filled(ONE_HEAD, [(2, 100), (3, 140), (2, 9)], with_new=False)
    x, weights, options = (
        normal(7, 256),
        small_weights(ONE_HEAD, None),
        {"form": "expanded"} | backend,
    )
    clean = layer(x, weights, cache, batch, **options)
    bad_row = jnp.full((1, 128), jnp.nan), jnp.zeros((1, 32))
    cache = mla.write_cache(cache, *bad_row, [batch[0][1, 0] * 128])
    got = np.asarray(layer(x, weights, cache, batch, **options))
    assert np.isnan(got[2:5].astype(F32)).all()
    assert_same_bytes(np.delete(got, range(2, 5), 0), np.delete(clean, range(2, 5), 0))


def test_stacked_layers_and_one_that_is_missing():
    layers, scales = [small_weights(seed=seed) for seed in range(2)], [0.05, 0.02]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    pages, batch = describe([(500, 500), (12, 12)], 128)
    x, cache = (
        normal(512, 256),
        mla.init_cache(SMALL_V3, pages, dtype=FP8, scale=scales, num_layers=2),
    )

    def step(cache, layer):
        result = mla.attention_layer(x, stacked, cache, *batch, layer=layer)
        return result.cache, result.out

    _, outs = jax.lax.scan(step, cache, jnp.arange(3))
    for out, weights, scale in zip(outs, layers, scales, strict=False):
        empty = mla.init_cache(SMALL_V3, pages, dtype=FP8, scale=scale)
        want = reference.attention_layer(x, weights, empty, *batch, expanded=[0])
        assert token_errors(out, want.out).max() < 2e-2
    assert jnp.isnan(outs[2]).all()


def test_wrong_traced_metadata_spares_the_other_sequences():
    cache, big = mla.init_cache(SMALL_V3, 4), 2**31 - 1
    x, weights = normal(512, 256), small_weights()
    faults = [([4, -1], 256, 456), ([2, 3], 255, 456), ([2, 3], big, 456), ([2, 3], 200, -big)]
    outs = []
    for pages, keys, end in [([2, 3], 256, 456), *faults]:
        batch = map(jnp.array, ([[0, 1], pages], [200, keys], [0, 200, end]))
        outs.append(np.asarray(layer(x, weights, cache, batch)))
        is_nan = np.isnan(outs[-1].astype(F32)).any(axis=1)
        assert np.flatnonzero(is_nan).tolist() == list(range(200, end if len(outs) > 1 else 0))
    assert_same_bytes([out[:200] for out in outs], [outs[0][:200]] * len(outs))


@pytest.mark.parametrize(
    "explicit", [False, pytest.param(True, marks=SLOW)], ids=["shard_map", "partitioned by XLA"]
)
def test_on_a_mesh(explicit):
    config = changed(SMALL_V3, num_attention_heads=4)
    parallel = mla.Parallel(
        jax.make_mesh((2,), ("model",), devices=jax.devices()[:2]), heads="model"
    )
    cache, batch = filled(config, MIXED, F32, with_new=False)
    x, weights = normal(TOKENS, 256, dtype=F32), small_weights(config, None, dtype=F32)
    want = reference.attention_layer(x, weights, on_host(cache), *batch).out
    op = mla.attention_layer if explicit else parallel.attention_layer
    got = op(x, parallel.shard(weights), parallel.shard(cache), *batch).out
    assert token_errors(got, want).max() < 1e-5


@sampled(1, dtype=[FP8, BF16])
def test_temporaries_ignore_the_context_and_hold_no_cache(dtype):
    def temporaries(keys):
        cache = jax.eval_shape(
            lambda: mla.init_cache(
                SMALL_V3, keys // 8, dtype=dtype, scale=0.1 if dtype == FP8 else None
            )
        )
        arguments = spec((512, 256), BF16), small_weights(), cache, *batch_shapes(2, keys // 128)
        compiled = jax.jit(mla.attention_layer, donate_argnums=2).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(65_536) <= temporaries(4096) + 8192


def test_the_cost_of_each_form():
    """With a long prefix, V3 breaks even at 512 * 256 / (1024 - 256) = 170.7 new tokens."""
    sequences = [(170, 100_000), (171, 100_000), (127, 127), (128, 128), (128, 400), (300, 0)]
    q_lens, kv_lens = np.array(sequences).T
    mask = RaggedMask(jnp.array(kv_lens), jnp.array(np.append(0, q_lens.cumsum())))
    assert is_cheaper_expanded(V3, mask)[:5].tolist() == [False, True, False, True, False]


def stage_names(tokens, sequences, layout="packed", config=V3, pages=64, **options):
    arguments = spec((tokens, 7168), BF16), weight_shapes(config, "int8"), cache_shapes(V3, layout)
    stages = stages_of(mla.attention_layer, *arguments, *batch_shapes(sequences, pages), **options)
    return {name: stage.implementation for name, stage in stages.items() if "attention" in name}


def test_which_calls_have_both_forms():
    both = {"expanded_attention": "xla", "paged_attention": "xla"}
    assert stage_names(512, 255) == both
    assert stage_names(511, 1) == stage_names(512, 256) == {"paged_attention": "xla"}
    assert stage_names(4096, 1, form="absorbed") == {"paged_attention": "xla"}
    assert stage_names(1, 1, form="expanded") == {"expanded_attention": "xla"}
    with targeting("TPU v6 lite", "tpu"):
        assert stage_names(4096, 1) == {"paged_attention": "tpu"}
        assert stage_names(4096, 1, implementation="xla") == both


def test_a_named_kernel_that_takes_neither_form_gives_the_absorbed_one_s_reason():
    cache, x = mla.init_cache(ONE_HEAD, 32, 16, layout="rows"), normal(512, 256)
    arguments = x, small_weights(ONE_HEAD), cache, [range(32)], [512], [0, 512]
    with targeting("TPU v6 lite", "tpu"), pytest.raises(ValueError, match='Use layout="packed"'):
        mla.explain(mla.attention_layer, *arguments, implementation="tpu")


def test_contexts_past_32_bits_stay_absorbed():
    assert stage_names(8192, 64, pages=2**18) == {"paged_attention": "xla"}
    with pytest.raises(
        ValueError, match="can hold 64 contexts of 33,554,432 keys, expected at most"
    ):
        stage_names(8192, 64, pages=2**18, form="expanded")


def test_an_unknown_form_leaves_the_cache():
    cache = mla.init_cache(SMALL_V3, 1)
    with pytest.raises(ValueError, match="form is 'mha', expected .*'absorbed'.*'expanded'"):
        mla.attention_layer(normal(2, 256), small_weights(), cache, [[0]], [2], [0, 2], form="mha")
    assert not cache.arrays[0].is_deleted()


@pytest.mark.parametrize(("tokens", "sequences"), [(0, [(0, 9)]), (2, []), (2, [(2, 0)])])
def test_nothing_to_expand(tokens, sequences):
    cache, batch = filled(SMALL_V3, sequences)
    got = layer(normal(tokens, 256), small_weights(), cache, batch, form="expanded")
    assert_same_bytes(got, np.zeros((tokens, 256), BF16))
