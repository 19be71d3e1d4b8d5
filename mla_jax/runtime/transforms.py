"""Identities that refuse the transformations which an op cannot honour, in plain words."""

from typing import NoReturn, TypeVar

import jax

Tree = TypeVar("Tree")


@jax.custom_jvp
def without_gradients(operands: Tree) -> Tree:
    """Rounding, and moving values as integers, would make a gradient silently wrong."""
    return operands


@without_gradients.defjvp
def _refuse_gradients(*_: object) -> NoReturn:
    raise TypeError(
        "mla_jax's ops are for inference, and jax.grad and jax.jvp cannot pass through them: "
        "differentiate mla_jax.plain_attention, or apply jax.lax.stop_gradient to their inputs"
    )


@jax.custom_jvp
def without_gradients_of_codes(projection: Tree) -> Tree:
    """JAX would round a gradient to the codes' 8 bits."""
    return projection


@without_gradients_of_codes.defjvp
def _refuse_gradients_of_codes(*_: object) -> NoReturn:
    raise TypeError(
        "weights in 8 bits have no gradient, expected floats: differentiate those from "
        "make_weights(weights.config, **weights.to_arrays(jnp.float32))"
    )


@jax.custom_batching.custom_vmap
def without_vmap(operands: Tree) -> Tree:
    return operands


@without_vmap.def_vmap
def _refuse_vmap(*_: object) -> NoReturn:
    raise TypeError(
        "jax.vmap cannot map a kernel or a cache write: lay the batch along the token axis. "
        'Calls that write no cache can be mapped with implementation="xla"'
    )
