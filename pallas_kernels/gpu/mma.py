"""Every wgmma is issued here, because the interpreter cannot see one that is not waited for.

The PTX rules for `wgmma.mma_async`, and how each is kept:

1. Stores to an operand need a proxy fence, and a barrier, before it is issued: `commit_smem`, by
   whoever stored. What TMA wrote needs only the mbarrier of its ring.
2. Its accumulator may not be touched until `wgmma.wait_group` covers it: reading an accumulator
   ref, or leaving `run_state`, waits for all groups.
3. Its operands may not be overwritten until then either. The `multiply` functions return with
   nothing in flight. `accumulate` leaves one group in flight, and so releases a slot one step late.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.compat import INTERPRETS_INITIAL_SUMS, pl, plgpu
from pallas_kernels.common.tile_math import acc_dtype
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.ring import Ring

Slot = TypeVar("Slot")

ROWS = WGMMA_ROWS
TILE, TRANSPOSED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def anew_at(step: Array, operand: Ref) -> Ref:
    """The same operand, at an address that seems to depend on a loop's step.

    The compiler would otherwise keep a descriptor for every 16 of its columns in registers, and
    spill others. Making one anew takes a single instruction of the uniform datapath.
    """
    zero = pl.multiple_of(step >> 30 << 3, 8)
    return operand.at[pl.ds(zero, operand.shape[0])]


def multiply(*pairs: tuple[Ref | Array, Ref]) -> list[Array]:
    """`left @ right` for each pair, all in flight together. `left` may be in registers."""

    def run(*accumulators: Ref) -> list[Array]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            _issue(accumulator, left, right)
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *(_accumulator(left, right) for left, right in pairs))


def multiply_as_made(
    pairs: Sequence[Callable[[], tuple[Ref | Array, Ref]]], columns: int
) -> list[Array]:
    """The same for 64 rows of floats. Each pair is made while the products before it run."""

    def run(*accumulators: Ref) -> list[Array]:
        for accumulator, make_pair in zip(accumulators, pairs, strict=True):
            _issue(accumulator, *make_pair())
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *[plgpu.ACC((ROWS, columns), jnp.float32)] * len(pairs))


def multiply_and_add(*pairs: tuple[Ref, Ref]) -> Array:
    """The sum of `left @ right` over the pairs. The caller has fenced any stores to them."""

    def run(accumulator: Ref) -> Array:
        for left, right in pairs:
            _issue(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(run, _accumulator(*pairs[0]))


def multiply_onto(acc: Array, left: Ref | Array, right: Ref, interpret: bool) -> Array:
    """`acc + left @ right`, in the registers of `acc`. The caller has fenced any stores."""
    if interpret and not INTERPRETS_INITIAL_SUMS:
        return acc + multiply((left, right))[0]
    return pl.run_state(lambda ref: _issue(ref, left, right))(plgpu.ACC.init(acc))


def accumulate(
    ring: Ring[Slot],
    pair: Callable[[Slot], tuple[Ref, Ref]],
    shape: tuple[int, int],
    dtype: np.dtype,
) -> Array:
    """The sum of `left @ right` over a ring's steps. `pair` finds those two in a step's slot."""
    steps = ring.feed.steps
    # A lone stage is never free while a product is in flight.
    assert ring.feed.stages > 1 or steps == 1

    def run(accumulator: Ref) -> Array:
        def add_step(slot: Slot, _: None) -> None:
            _issue(accumulator, *pair(slot))
            plgpu.wgmma_wait(1)

        ring.fold(add_step, None, is_late=True)
        return accumulator[...]

    sums = pl.run_scoped(run, plgpu.ACC(shape, jnp.dtype(acc_dtype(dtype))))
    ring.release(steps - 1)
    return sums


def _issue(accumulator: Ref, left: Ref | Array, right: Ref) -> None:
    plgpu.wgmma(accumulator, left, right)  # type: ignore[arg-type]


def _accumulator(left: Ref | Array, right: Ref) -> plgpu.WGMMAAccumulatorRef:
    return plgpu.ACC((left.shape[0], right.shape[1]), jnp.dtype(acc_dtype(left.dtype)))
