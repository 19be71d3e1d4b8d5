import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_
from tests.shapes import V3, spec
from tests.support import BF16, INT8, SLOW

V32, V4 = mla.preset("deepseek-v3.2"), mla.preset("deepseek-v4-compressed")


def shapes(config, dtype, pages, page_size, layout):
    options = dict(layout=layout, scale=0.1 if dtype == INT8 else None, num_layers=4)
    if config is V4:
        options |= dict(window_pages=pages, window_page_size=page_size)
    return jax.eval_shape(lambda: mla.init_cache(config, pages, page_size, dtype, **options))


def move(cache, part, pages):
    window = {} if cache.window_rows is None else dict(window_pages=pages)
    cache = mla.import_pages(cache, part, pages, **window)
    return cache, mla.export_pages(cache, pages + 1, **window)


@pytest.mark.parametrize(
    ("config", "dtype", "layout", "other"),
    [
        (V3, BF16, "rows", "transposed"),
        (V4, "fp8_ds_mla", "rows", "packed"),
        pytest.param(V32, "fp8_ds_mla", "rows", "packed", marks=SLOW),
        pytest.param(V3, INT8, "split", "nz", marks=SLOW),
    ],
    ids=["v3", "v4", "v3.2", "int8"],
)
def test_no_cache_is_copied_and_temporaries_follow_the_pages(config, dtype, layout, other):
    """The part has another layout and page size, and ends within a page."""
    part, pages = shapes(config, dtype, 15, 64, other), spec((8,), jnp.int32)
    temporaries = []
    for num_pages in (128, 64 * 128):
        cache = shapes(config, dtype, num_pages, 128, layout)
        program = compile_(move, cache, part, pages, donate=(0,))
        assert program.aliased_bytes >= nbytes(cache)
        temporaries.append(program.temporary_bytes)
    assert temporaries[0] == temporaries[1] <= 3 * nbytes(part)
