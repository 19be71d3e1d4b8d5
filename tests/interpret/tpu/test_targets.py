"""Programs that are traced on a TPU's host."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import mla_jax as mla
from tests.interpret.hosts import KERNEL_CALLS, OnAHost, abstract_mesh, lower_on
from tests.support import BF16


def test_operands_that_are_split_over_an_explicit_axis_of_size_one_run_on_xla():
    def project(x, *_):
        return mla.quant_matmul(x, mla.quantize(jnp.ones((128, 7168), BF16), None))

    mesh = abstract_mesh("tpu", (1, 4), AxisType.Explicit)
    model = jax.shard_map(project, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"model"})
    assert KERNEL_CALLS["tpu"] in lower_on(mesh, "tpu", model).as_text()
    lowered = lower_on(mesh, "tpu", model, P("data"))
    assert KERNEL_CALLS["tpu"] not in lowered.as_text()


class TestOnAHost(OnAHost):
    @pytest.fixture
    def platform(self):
        return "tpu"
