"""Identities that refuse the transformations which an op cannot honour, in plain words."""

from typing import NoReturn

import jax

from pallas_kernels.common.types import PyTree


@jax.custom_jvp
def without_gradients(operands: PyTree) -> PyTree:
    """Rounding, and moving values as integers, would make a gradient silently wrong."""
    return operands


@without_gradients.defjvp
def _refuse_gradients(*_: PyTree) -> NoReturn:
    raise TypeError(
        "mla_jax's ops are for inference, and jax.grad and jax.jvp cannot pass through them: "
        "apply jax.lax.stop_gradient to their inputs"
    )


@jax.custom_batching.custom_vmap
def without_vmap(operands: PyTree) -> PyTree:
    return operands


@without_vmap.def_vmap
def _refuse_vmap(*_: PyTree) -> NoReturn:
    raise TypeError(
        "jax.vmap cannot map a kernel or a cache write: lay the batch along the token axis. "
        'Calls that write no cache can be mapped with implementation="xla"'
    )
