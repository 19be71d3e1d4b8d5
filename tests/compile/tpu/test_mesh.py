"""Compiled for eight v6e chips. Nothing runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_jitted, devices, kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.chips import largest_array
from tests.shapes import V3, cache_shapes, spec, weight_shapes
from tests.support import BF16, F32

pytestmark = pytest.mark.parametrize("shape", [(8, 1), (1, 8), (2, 4)], ids=str)
TOKENS = 256
COLLECTIVES = "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-"


def compile_on(ops, method, *arguments):
    """Each argument is split by its rows, but for the weights and the cache, which is donated."""

    def placed(value):
        specs = P("data") if isinstance(value, spec) else ops.specs(value)
        return jax.tree.map(
            lambda a, s: a.update(sharding=jax.NamedSharding(ops.mesh, s)), value, specs
        )

    arguments = list(map(placed, arguments))
    (at,) = (i for i, value in enumerate(arguments) if isinstance(value, mla.Cache))
    executable = compile_jitted(jax.jit(method, donate_argnums=at), *arguments)

    (array,), (returned,) = arguments[at].arrays, executable.output_shardings.cache.arrays
    assert returned.is_equivalent_to(array.sharding, array.ndim)
    share = nbytes(array) // ops.mesh.shape["data"]
    assert executable.memory_analysis().alias_size_in_bytes >= share
    assert executable.memory_analysis().temp_size_in_bytes < share
    assert all(largest_array(op) <= TOKENS * 128 * 64 for op in other_ops(executable))
    return executable


def on_eight_chips(shape):
    mesh = jax.sharding.Mesh(np.reshape(devices("v6e:2x4"), shape), ("data", "model"))
    return mla.Parallel(mesh, heads="model", data="data")


def collectives(executable):
    return [op.opcode for op in other_ops(executable) if op.opcode.startswith(COLLECTIVES)]


def test_preprocess_has_no_collective(shape):
    ops, table = on_eight_chips(shape), spec((TOKENS, 64), F32)
    x, weights, slots = (
        spec((TOKENS, 7168), BF16),
        weight_shapes(V3, "int8"),
        spec((TOKENS,), jnp.int32),
    )
    executable = compile_on(
        ops, ops.mla_preprocess, x, weights, table, table, cache_shapes(V3), slots
    )
    assert (len(kernels(executable)), collectives(executable)) == (1, [])


def test_the_layer_has_one_reduction(shape):
    ops, (shares, heads) = on_eight_chips(shape), shape
    batch = [spec(size, jnp.int32) for size in ((32, 64), (32,), (shares, 32 // shares + 1))]
    arguments = spec((TOKENS, 7168), BF16), weight_shapes(V3, "fp8_block"), cache_shapes(V3), *batch
    executable = compile_on(ops, ops.attention_layer, *arguments)
    assert len(kernels(executable)) == 4
    assert collectives(executable) == ["all-reduce"] * (heads > 1)
