"""The settings of JAX that are meant for the caller's code, and not for ours."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """Within this, `jit` compiles, and dtypes and ranks promote. It is also a decorator.

    Without `jit` nothing is donated, and each write would copy the cache. Our arguments' dtypes
    and shapes are checked, so strict promotion has no mistake of the caller's to find.
    """
    with (
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
