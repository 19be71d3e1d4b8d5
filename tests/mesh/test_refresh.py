"""A trainer refreshes a server's weights from its own arrays."""

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import mla_jax as mla
from tests.mesh.cases import CONFIG, parallel, two_steps
from tests.support import BF16, F32, assert_same_bytes
from tests.unit.checkpoint.writing import plain, save_layers
from tests.v4 import v4_config
from tests.weights import assert_same_weights, float_arrays


def trainer_arrays(config, seed, axis_type):
    """Fully sharded along their last axis, on other devices than the server's."""
    mesh = jax.make_mesh((4,), ("fsdp",), (axis_type,), devices=jax.devices()[6:])
    arrays = float_arrays(config, seed, layers=(2,))
    specs = {name: P(*[None] * (array.ndim - 1), "fsdp") for name, array in arrays.items()}
    return mesh, jax.device_put(arrays, {n: NamedSharding(mesh, s) for n, s in specs.items()})


@pytest.mark.parametrize(
    ("quant", "axis_type"), [("fp8_block", AxisType.Auto), (None, AxisType.Explicit)]
)
def test_neither_the_server_nor_the_refresh_compiles_again(tmp_path, compiles, quant, axis_type):
    ops, options = parallel(2, 2, axis_type), dict(quant=quant, dtype=BF16)
    loaded = ops.load_layers(save_layers(tmp_path, CONFIG, [plain] * 2), **options)
    step = jax.jit(lambda weights: two_steps(ops, weights, 2, layer=1).out)
    outputs = [np.asarray(step(loaded))]
    for seed in (1, 2):
        mesh, arrays = trainer_arrays(CONFIG, seed, axis_type)
        compiles.clear()
        with jax.set_mesh(mesh):
            weights = mla.make_weights(CONFIG, parallel=ops, **options, **arrays)
        assert bool(compiles) == (seed == 1)
        compiles.clear()
        outputs.append(np.asarray(step(weights)))
        assert not compiles
        assert_same_weights(weights, mla.make_weights(CONFIG, **options, **jax.device_get(arrays)))
    assert len({out.tobytes() for out in outputs}) == 3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("config", [CONFIG, v4_config(4, rope_order="halves")], ids=["v3", "v4"])
def test_sharded_weights_give_their_arrays(config, axis_type):
    ops, arrays = parallel(2, 2, axis_type), float_arrays(config, layers=(2,))
    whole = mla.make_weights(config, quant="fp8_block", **arrays)
    sharded = mla.make_weights(config, quant="fp8_block", parallel=ops, **arrays)
    assert jax.tree.map(lambda array: array.sharding.spec, sharded).up.projections[0].weight[1]
    assert_same_bytes(sharded.to_arrays(), whole.to_arrays())
    assert_same_bytes(sharded.to_arrays(F32), whole.to_arrays(F32))
    assert_same_weights(mla.make_weights(config, **sharded.to_arrays()), whole)


def test_sharded_weights_are_saved_whole(tmp_path):
    ops = parallel(2, 2, AxisType.Explicit)
    for layers in ((), (2,)):
        arrays = float_arrays(CONFIG, layers=layers)
        weights = mla.make_weights(CONFIG, quant="fp8", kv_scale=0.5, parallel=ops, **arrays)
        mla.save_layers(tmp_path, weights)
        assert_same_weights(
            ops.load_layers(tmp_path) if layers else mla.load_layer(tmp_path, 0), weights
        )


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="weights have 8 heads, expected a multiple of the 3"):
        mla.make_weights(CONFIG, parallel=parallel(1, 3), **float_arrays(CONFIG))
