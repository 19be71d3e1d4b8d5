"""`quant_matmul` on a mesh."""

from jax import P

from mla_jax.ops.quant_matmul.op import quant_matmul
from mla_jax.quant.sharding import split_projection, split_x
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, mesh_method
from mla_jax.runtime.types import Scale, Tensor
from pallas_kernels.common.operands import Projection


def rule(axes: MeshAxes, x: Tensor, projection: Projection, x_scale: Scale | None) -> Sharding:
    """`x` is `[tokens, in]`. The output channels are split along `heads`."""
    checks.instance("projection", projection, Projection, "quantize")
    checks.array("x", x, tokens=None, fan_in=None)
    arguments = [*split_x(axes, x, x_scale), split_projection(axes, projection)]
    return Sharding(arguments, result_specs=P(axes.data, axes.heads))


on_mesh = mesh_method(quant_matmul, rule)
