"""Programs whose devices a trace cannot see, or sees only in part."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

import mla_jax as mla
from mla_jax.runtime import op, stages, target
from tests.interpret.tpu import fingerprints
from tests.mesh.cases import parallel
from tests.shapes import V3, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    FP8,
    SMALL_V3,
    SMALL_V32,
    assert_close,
    changed,
    normal,
    sampled,
    small_weights,
    targeting,
)
from tests.v4 import v4_config

HOSTS = {"tpu": target.Target("tpu", "TPU v6 lite"), "gpu": target.Target("gpu", "NVIDIA H100")}
KERNEL_CALLS = {"tpu": "tpu_custom_call", "gpu": "mosaic_gpu"}
V3_16 = changed(V3, num_attention_heads=16)
# It is part of every jit's cache key.
host = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def on_a_host_with(platform):
    """Traces take its accelerator for the default device, and programs still run on the CPU."""
    with pytest.MonkeyPatch.context() as patch, host(platform):
        patch.setattr(target, "_target_of", lambda device: HOSTS[platform])
        yield


def lower(platform, function, *arguments, **options):
    traced = jax.jit(function, **options).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,))


def layer(x, weights, cache, *batch, **options):
    result = mla.attention_layer(x, weights, cache, *batch, **options)
    return result.out, result.cache


def layer_shapes(platform):
    cache = cache_shapes(V3, "packed" if platform == "tpu" else "rows")
    return spec((8, 7168), BF16), weight_shapes(V3_16, "int8"), cache, *batch_shapes(8, 32)


LAYERS = {
    "a fused write": (SMALL_V3, {"layout": "packed", "num_layers": 2}),
    "two arrays": (SMALL_V3, {"layout": "split", "dtype": FP8, "scale": 0.05}),
    "sparse": (SMALL_V32, {}),
    "V4": (v4_config(4), {"layout": "packed", "window_pages": 1}),
}


def abstract_mesh(platform, shape, axis_type):
    device = AbstractDevice(HOSTS[platform].device_kind, 1, platform)
    return AbstractMesh(shape, ("data", "model"), (axis_type,) * 2, abstract_device=device)


def lower_on(mesh, platform, function, x_spec=P()):  # noqa: B008
    def placed(like, spec=P()):  # noqa: B008
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    x, *others = layer_shapes(platform)
    with use_abstract_mesh(mesh):
        return lower(platform, function, placed(x, x_spec), *jax.tree.map(placed, others))


def assert_runs_on_the_cpu(platform, config, options, **keywords):
    weights = small_weights(config)
    keywords |= {"layer": 1} if "num_layers" in options else {}
    keywords |= {"window_table": [[0]]} if "window_pages" in options else {}

    def step(x, weights):
        return layer(
            x,
            weights,
            mla.init_cache(config, 1, **{"layout": "rows"} | options),
            [[0]],
            [5],
            [0, 5],
            **keywords,
        )

    want = jax.jit(step)(normal(5, 256), weights)
    with on_a_host_with(platform):
        traced = jax.jit(lambda *arguments: step(*arguments)).trace(normal(5, 256), weights)
    assert "mla_jax_launch" in str(traced.jaxpr)
    got = traced.lower().compile()(normal(5, 256), weights)
    assert_close(got[0], want[0], has_codes=True)
    for own, theirs in zip(got[1].arrays, want[1].arrays, strict=True):
        assert_close(*(np.asarray(a, BF16).reshape(-1, a.shape[-1]) for a in (own, theirs)))


class OnAHost:
    """A subclass gives the fixture `platform`."""

    @sampled(2, name=LAYERS)
    def test_a_jit_over_cpu_arrays_on_a_host_with_an_accelerator(self, platform, name):
        assert_runs_on_the_cpu(platform, *LAYERS[name])

    def test_such_a_program_may_be_scanned_rematerialised_and_exported(self, platform):
        projection, x = mla.quantize(normal(256, 256) / 16, "int8"), normal(8, 256)

        def model(x):
            step = jax.checkpoint(lambda x, _: (mla.quant_matmul(x, projection), None))
            return jax.lax.scan(step, x, length=2)[0]

        with on_a_host_with(platform):
            assert mla.explain(mla.quant_matmul, x, projection).implementation == platform
            exported = jax.export.export(jax.jit(model), platforms=["cpu"])(x)
        assert_close(exported.call(x), model(x), has_codes=True)

    def test_a_jit_with_in_shardings_leaves_the_kernels_out(self, platform):
        everywhere = NamedSharding(parallel(2, 1).mesh, P())
        with on_a_host_with(platform):
            lowered = lower(platform, layer, *layer_shapes(platform), in_shardings=everywhere)
        assert KERNEL_CALLS[platform] not in lowered.as_text()

    def test_where_the_trace_was_right_the_program_is_the_kernels_own(
        self, platform, retrace, monkeypatch
    ):
        def kernels():
            # Pallas itself must be told of the device.
            with targeting(HOSTS[platform].device_kind, platform):
                lowered = lower(platform, layer, *layer_shapes(platform), donate_argnums=2)
            if platform == "tpu":
                return fingerprints.kernels_of(lowered)
            return lowered.as_text().count(KERNEL_CALLS[platform])

        named = kernels()
        jax.clear_caches()
        monkeypatch.setattr(op, "find_target", lambda *_: HOSTS[platform]._replace(is_assumed=True))
        monkeypatch.setattr(stages.Stage, "stand_in", None)  # XLA's form is not even traced.
        assert named and kernels() == named

    @pytest.mark.parametrize(
        ("axis_type", "check_vma"),
        [(AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)],
        ids=str,
    )
    def test_a_shard_map_that_leaves_an_axis_of_size_one_keeps_the_kernels(
        self, platform, axis_type, check_vma
    ):
        def model(x, weights, cache, *batch):
            x, cache = jax.lax.pcast((x, cache), "model", to="varying")
            return jax.lax.psum(layer(x, weights, cache, *batch)[0], "model")

        mesh = abstract_mesh(platform, (1, 4), axis_type)
        mapped = functools.partial(
            jax.shard_map, model, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=check_vma
        )
        partly, wholly = (
            lower_on(mesh, platform, mapped(axis_names=axes))
            for axes in ({"model"}, {"data", "model"})
        )
        counts = [lowered.as_text().count(KERNEL_CALLS[platform]) for lowered in (partly, wholly)]
        assert counts[0] == counts[1] > 0
        if platform == "tpu":
            assert fingerprints.kernels_of(partly) == fingerprints.kernels_of(wholly)

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
    def test_a_mesh_of_one_device_keeps_the_kernels(self, platform, axis_type):
        mesh = abstract_mesh(platform, (1, 1), axis_type)
        assert KERNEL_CALLS[platform] in lower_on(mesh, platform, layer).as_text()
