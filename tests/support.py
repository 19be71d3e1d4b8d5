"""Small models, seeded data and comparisons."""

import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import mla_jax as mla
from mla_jax.models.config import V4
from mla_jax.tools import compare
from mla_jax.tools.compare import qkv_op
from pallas_kernels.common.compat import OLDEST_FOR_GPU
from tests import reference
from tests.jax_internals import forget_failed_callbacks

ROOT = Path(__file__).parent.parent
BF16, F16, F32, FP8, INT8 = map(
    jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn, jnp.int8)
)
HAS_GPU_KERNELS = jax.__version_info__ >= OLDEST_FOR_GPU
XLA = {"implementation": "xla"}
INTERPRETED = {"implementation": "tpu", "interpret": True}
GPU = {"implementation": "gpu", "interpret": True}
SLOW, SLOW_IN_KERNELS = pytest.mark.slow, pytest.mark.slow_on("tpu", "gpu")
SLOW_ON_TPU, SLOW_ON_GPU = pytest.mark.slow_on("tpu"), pytest.mark.slow_on("gpu")
NO_FLOAT32_ON_GPU = pytest.mark.refused_on("gpu", "needs a float32 product")

SMALL_V3 = mla.preset(
    "deepseek-v3",
    hidden_size=256,
    num_attention_heads=3,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_nope_head_dim=48,
    qk_rope_head_dim=32,
    v_head_dim=32,
)
SMALL_V32 = dataclasses.replace(
    SMALL_V3, model_type="deepseek_v32", index_topk=24, index_n_heads=16
)
SMALL_V4 = mla.preset(
    "deepseek-v4",
    hidden_size=256,
    num_attention_heads=3,
    q_lora_rank=64,
    head_dim=128,
    qk_rope_head_dim=32,
    o_groups=1,
    o_lora_rank=16,
)


def sampled(count, **axes):
    """Parametrises over every combination. All but `count` of them are marked slow.

    Those that are kept cover as many values, and then pairs of values, as they can.
    """
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    kept, seen = [], set()

    def news(case, size):
        return set(itertools.combinations(map(str, case.items()), size)) - seen

    for _ in range(count):
        kept.append(max(cases, key=lambda case: (len(news(case, 1)), len(news(case, 2)))))
        seen |= news(kept[-1], 1) | news(kept[-1], 2)
    marked = [pytest.param(*c.values(), marks=() if c in kept else pytest.mark.slow) for c in cases]
    return pytest.mark.parametrize(tuple(axes), marked, ids=str)


def targeting(kind, platform="tpu", cores=None):
    """Within this, calls are planned for a device that is not here."""
    device = AbstractDevice(kind, cores or (1 if platform == "tpu" else None), platform)
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def stages_of(op, *args, **options):
    return {stage.name: stage for stage in mla.explain(op, *args, **options).stages}


def changed(config, **fields):
    return dataclasses.replace(config, **fields)


@functools.cache
def small_weights(config=SMALL_V3, quant="int8", seed=0, **options):
    return mla.random_weights(jax.random.key(seed), config, quant, **options)


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def inputs(config, tokens, dtype=BF16, seed=0):
    """x, cos and sin."""
    positions = np.random.default_rng(seed).integers(0, 9000, tokens)
    x = normal(tokens, config.hidden_size, dtype=dtype, seed=seed)
    return x, *mla.rope_tables(config, positions)


def random_bytes(shape, dtype, seed=0):
    """Any bit pattern, NaNs included: a write must not pass its neighbours through arithmetic."""
    size = int(np.prod(shape)) * jnp.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def used_cache(config, num_pages=3, dtype=BF16, **options):
    """A cache full of garbage, and a NumPy copy of it."""
    if jnp.dtype(dtype).itemsize == 1:
        options.setdefault("scale", 0.05)
    empty = jax.eval_shape(lambda: mla.init_cache(config, num_pages, dtype=dtype, **options))
    arrays = [random_bytes(a.shape, a.dtype, seed) for seed, a in enumerate(empty.arrays)]
    wrap = functools.partial(
        mla.wrap_cache, config, layout=empty.layout, scale=options.get("scale")
    )
    return wrap(*map(jnp.array, arrays)), on_host(wrap(*arrays))


def on_host(tree):
    return jax.tree.map(lambda array: np.array(jnp.copy(array)), tree)


def assert_same_bytes(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


@contextlib.contextmanager
def race_expected(capsys):
    """The interpreters of older JAX print a race, and newer ones raise."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        forget_failed_callbacks()
        print(error)
    assert "RACE DETECTED" in capsys.readouterr().out


def token_errors(got, want):
    """`check`'s measure. One that is not finite fails here, where a median would hide it."""
    assert got.shape == want.shape
    errors = compare.token_errors(got, want)
    assert np.isfinite(errors).all(), errors
    return errors


def assert_close(got, want, *, has_codes=False):
    """Most tokens agree to the last bits; the worst may have a sum or a code that rounded apart.

    The typical limit for 16 bits lies well under the 2e-3 that one missed rounding step costs.
    """
    errors, is_float32 = token_errors(got, want), got.dtype == F32
    assert np.median(errors) <= (5e-6 if is_float32 else 6e-4), errors
    assert errors.max() <= (2e-2 if has_codes else 2e-5 if is_float32 else 5e-3), errors


def assert_matches_reference(x, weights, cos, sin, backend):
    """Without a cache."""
    got = qkv_op(weights)(x, weights, cos, sin, **backend)
    if weights.config.model_type == V4:
        want, fields = reference.mla_prolog(x, weights, cos, sin), ("q", "kv")
        assert got.qr.dtype == want.qr.dtype
        assert_close(got.qr, want.qr, has_codes=True)
        assert (got.qr_scale is None) == (want.qr_scale is None)
        if want.qr_scale is not None:
            assert_close(got.qr_scale, want.qr_scale, has_codes=True)
    else:
        want = reference.mla_preprocess(x, weights, cos, sin)
        fields = "q_nope", "q_rope", "latent", "k_rope"
    has_codes = weights.up.projections[0].quantizer is not None
    for field in fields:
        assert getattr(got, field).dtype == x.dtype
        assert_close(getattr(got, field), getattr(want, field).astype(x.dtype), has_codes=has_codes)
    assert got.cache is None
    return got
