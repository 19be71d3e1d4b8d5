"""Every wgmma is issued here, because the interpreter cannot see one that is not waited for.

The PTX rules for `wgmma.mma_async`, and how each is kept:

1. Stores to an operand need a proxy fence, and a barrier, before it is issued: `commit_smem` in
   `multiply` and `multiply_onto`. What TMA wrote needs only the mbarrier that `stream` waits for.
2. Its accumulator may not be touched until `wgmma.wait_group` covers it: reading an accumulator
   ref, or leaving `run_state`, waits for all groups.
3. Its operands may not be overwritten until then either. Those two functions return with nothing
   in flight. `accumulate` leaves one group in flight, and so refills a slot one step late.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.compat import INTERPRETS_INITIAL_SUMS
from pallas_kernels.gpu.memory import Copy, stream
from pallas_kernels.tile_math import sum_dtype


def transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


def multiply(*pairs: tuple[Any, Any]) -> list[Array]:
    """`left @ right` for each pair of refs, all in flight together."""

    def run(*accumulators: Any) -> list[Array]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, left, right)
        return [accumulator[...] for accumulator in accumulators]

    plgpu.commit_smem()
    return pl.run_scoped(run, *(_accumulator(left, right) for left, right in pairs))


def multiply_onto(sums: Array, left: Any, right: Any, interpret: bool) -> Array:
    """`sums + left @ right`, in the registers of `sums`."""
    if interpret and not INTERPRETS_INITIAL_SUMS:
        return sums + multiply((left, right))[0]
    plgpu.commit_smem()
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(sums))


def accumulate(
    steps: int, copies: Callable[[Array, Array], Sequence[Copy]], left: Any, right: Any
) -> Array:
    """The sum over steps of `left[slot] @ right[slot].T`, for rings that `copies` fill."""
    assert left.shape[0] > 1 or steps == 1  # a lone slot is never free while a product is in flight

    def run(accumulator: Any) -> Array:
        def consume(_: Array, slot: Array, __: None) -> None:
            plgpu.wgmma(accumulator, left.at[slot], transposed(right.at[slot]))
            plgpu.wgmma_wait(1)

        stream(steps, left.shape[0], copies, consume, lag=1)
        return accumulator[...]

    return pl.run_scoped(run, _accumulator(left.at[0], transposed(right.at[0])))


def _accumulator(left: Any, right: Any) -> Any:
    return plgpu.ACC((left.shape[0], right.shape[1]), jnp.dtype(sum_dtype(left.dtype)))
