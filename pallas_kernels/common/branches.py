"""A kernel's branch that is a single call. Any other is a named function under `pl.when`."""

import functools
from collections.abc import Callable
from typing import TypeVarTuple

from jax import Array

from pallas_kernels.common.compat import pl

Ts = TypeVarTuple("Ts")


def run_if(holds: Array | bool, branch: Callable[[*Ts], None], *arguments: *Ts) -> None:
    """As in `lax.cond`, the arguments are worked out ahead of the branch."""
    pl.when(holds)(functools.partial(branch, *arguments))
