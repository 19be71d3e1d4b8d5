import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.support import BF16, F16, F32, FP8, INT8, SLOW, normal

V3, V4 = mla.preset("deepseek-v3"), mla.preset("deepseek-v4")


@pytest.mark.parametrize(
    ("config", "options", "arrays"),
    [
        (V3, {"layout": "packed"}, [((5, 64, 2, 640), BF16)]),
        (V3, {"layout": "packed", "dtype": FP8, "scale": 1}, [((5, 32, 4, 640), FP8)]),
        (V3, {"packing": 32}, [((5, 4, 32, 640), BF16)]),
        (V3, {"page_size": 64, "dtype": F16}, [((5, 64, 576), F16)]),
        (V3, {"layout": "transposed", "num_layers": 2}, [((2, 5, 640, 128), BF16)]),
        (V3, {"dtype": INT8, "scale": 1}, [((5, 128, 512), INT8), ((5, 128, 64), BF16)]),
        (V3, {"layout": "nz"}, [((5, 32, 128, 16), BF16), ((5, 4, 128, 16), BF16)]),
        (
            V3,
            {"layout": "nz", "dtype": INT8, "scale": 1},
            [((5, 16, 128, 32), INT8), ((5, 4, 128, 16), BF16)],
        ),
        (V4, {"layout": "packed", "dtype": F32}, [((5, 128, 1, 512), F32)]),
        (V4, {"layout": "split"}, [((5, 128, 512), BF16)]),
    ],
)
def test_layouts(config, options, arrays):
    cache = mla.init_cache(config, 5, **options)
    assert [(array.shape, array.dtype) for array in cache.arrays] == arrays
    assert not any(array.any() for array in cache.arrays)
    assert (cache.num_pages, cache.page_size) == (5, options.get("page_size", 128))
    wrapped = mla.wrap_cache(config, *cache.arrays, layout=cache.layout, scale=cache.scale)
    assert all(a is b for a, b in zip(wrapped.arrays, cache.arrays, strict=True))
    assert jax.tree.structure(wrapped) == jax.tree.structure(cache)


@pytest.mark.parametrize(
    ("layout", "latent_at", "rope_at"),
    [
        ("packed", (0, (1, 18, 1, 70)), (0, (1, 18, 1, 259))),
        ("rows", (0, (1, 37, 70)), (0, (1, 37, 195))),
        ("transposed", (0, (1, 70, 37)), (0, (1, 259, 37))),
        ("split", (0, (1, 37, 70)), (1, (1, 37, 3))),
        ("nz", (0, (1, 4, 37, 6)), (1, (1, 0, 37, 3))),
    ],
)
def test_where_a_channel_lies(layout, latent_at, rope_at):
    """Layouts are API. This is slot 165, latent channel 70 of 192 and rope channel 3."""
    latent, k_rope = np.zeros((1, 192), F32), np.zeros((1, 64), F32)
    latent[0, 70], k_rope[0, 3] = 1, 2
    cache = mla.init_cache(mla.preset("deepseek-v3", kv_lora_rank=192), 2, layout=layout)
    arrays = mla.write_cache(cache, latent, k_rope, [165]).arrays
    assert [arrays[i][index] for i, index in (latent_at, rope_at)] == [1, 2]
    assert sum(float(array.sum()) for array in arrays) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": INT8}, "scale is missing"),
        ({"dtype": FP8}, "scale is missing"),
        ({"scale": 0.5}, "scale was given, but bfloat16 is stored unscaled"),
        ({"dtype": FP8, "scale": 0}, "scale is 0.0, expected finite and positive"),
        ({"dtype": FP8, "scale": float("nan")}, "scale is nan"),
        ({"dtype": FP8, "scale": [1, 2]}, "scale has 2 values, expected 1"),
        ({"dtype": INT8, "scale": 1, "layout": "packed"}, "expected 'split' or 'nz' for int8"),
        ({"dtype": jnp.int32}, "dtype is int32, expected bfloat16"),
        ({"dtype": "brain"}, "dtype is brain"),
        ({"layout": "paged"}, "layout is 'paged', expected 'packed', 'rows'"),
        ({"layout": "rows", "packing": 2}, "packing was given"),
        ({"page_size": 16, "packing": 32}, "page_size is 16, expected a multiple of packing=32"),
        ({"num_pages": 0}, "num_pages is 0, expected a positive integer"),
        ({"num_pages": 2.5}, "num_pages is 2.5"),
        ({"num_pages": 2**24}, "is 2147483648, expected at most 2147483647"),
        ({"config": "deepseek-v3"}, "config must be a Config"),
    ],
)
def test_init_cache_refuses(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.init_cache(**{"config": V3, "num_pages": 1} | options)


@pytest.mark.parametrize(
    ("arrays", "layout", "message"),
    [
        ([(2, 8, 640)], "rows", r"arrays\[0\] has shape \(2, 8, 640\), expected .*row=576"),
        ([(16, 576)], "rows", "expected 3 axes"),
        ([(2, 8, 512)], "split", "got 1 arrays, expected 2"),
        ([(2, 8, 512), (3, 8, 64)], "split", r"arrays\[1\] has shape .*pages=2"),
        ([(2, 16, 8, 32), (2, 4, 8, 16)], "nz", "block=16"),
        ([(10, 64, 1, 576)], "rows", r"one head.* \(10, 64, 576\).*num_layers=10"),
        ([(10, 1, 64, 576)], "rows", r"one head.* \(10, 64, 576\)"),
        ([(10, 64, 1, 512), (10, 64, 1, 64)], "split", "one head"),
        ([(4, 1, 32, 16, 16), (4, 1, 4, 16, 16)], "nz", r"one head.* \(4, 32, 16, 16\)"),
        ([(3, 10, 64, 1, 576)], "rows", "expected 3 axes"),
    ],
)
def test_wrap_cache_refuses(arrays, layout, message):
    with pytest.raises(ValueError, match=message):
        mla.wrap_cache(V3, *(normal(*shape) for shape in arrays), layout=layout)


def test_a_stored_stack_of_one_token_pages_opens_by_its_num_layers():
    (array,) = mla.init_cache(V3, 8, 1, layout="rows", num_layers=3).arrays
    cache = mla.wrap_cache(V3, array, layout="rows", num_layers=3)
    assert (cache.num_layers, cache.num_pages, cache.page_size) == (3, 8, 1)
    with pytest.raises(ValueError, match="num_layers is 8, expected 3"):
        mla.wrap_cache(V3, array, layout="rows", num_layers=8)


def test_an_engine_s_head_axis_costs_no_copy_inside_jit():
    def step(array):
        cache = mla.wrap_cache(V3, array.squeeze(2), layout="rows")
        cache = mla.write_cache(cache, jnp.ones((1, 512)), jnp.ones((1, 64)), [70])
        return cache.arrays[0][:, :, None]

    array = jnp.zeros((100, 64, 1, 576))
    compiled = jax.jit(step, donate_argnums=0).lower(array).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == array.nbytes > 100 * memory.temp_size_in_bytes
    assert np.argwhere(compiled(array).any(axis=(2, 3))).tolist() == [[1, 6]]


@SLOW
def test_a_cache_past_2_to_the_31_elements():
    pages = 2**31 // (128 * 576) + 2
    cache = mla.init_cache(V3, pages, dtype=FP8, scale=1)
    latent, k_rope = normal(2, 512).astype(FP8).astype(F32), normal(2, 64).astype(FP8).astype(F32)
    slots = np.array([pages * 128 - 1, 7])
    cache = mla.write_cache(cache, latent, k_rope, slots)
    np.testing.assert_array_equal(mla.read_cache(cache, slots)[0], latent)
    stored = np.asarray(cache.arrays[0])
    np.testing.assert_array_equal(stored[-1, -1, 512:].astype(F32), k_rope[0])
    assert np.count_nonzero(stored.view(np.uint8)) <= 2 * 576
