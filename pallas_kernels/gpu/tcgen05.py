"""Every product on Blackwell is issued here. It is the counterpart of `mma.py`.

Sums lie in tensor memory, and operands in shared memory. The PTX rules, and how each is kept:

1. Stores to an operand need a proxy fence, and a barrier, before it is issued: `commit_smem`.
2. Neither its operands nor its sums may be touched until its commit has arrived at a barrier. Each
   product is waited for as soon as it is issued. The rings' copies go on meanwhile.
3. All warps must have loaded the sums before the next product overwrites them: `wait_load_tmem`.
4. A warp that misses a phase of that barrier waits forever. So the warps meet after each product.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.operands import MX_BLOCK
from pallas_kernels.common.tile_math import F32, acc_dtype, scale_values
from pallas_kernels.common.types import Ref, as_ref
from pallas_kernels.gpu.indexed import WARP, Indexed, by_thread
from pallas_kernels.gpu.limits import TCGEN05_ROWS
from pallas_kernels.gpu.memory import iota, load, operand, smem, store
from pallas_kernels.gpu.mma import transposed
from pallas_kernels.gpu.ring import Operands, Ring

Slot = TypeVar("Slot")

ROWS = TCGEN05_ROWS
TILE, TRANSPOSED = plgpu.Layout.TCGEN05, plgpu.Layout.TCGEN05_TRANSPOSED
_E8M0 = jnp.float8_e8m0fnu
_WORD = 4  # A row's microscales lie this many to a word.


class _Sums(NamedTuple):
    acc: Ref
    done: Ref

    @classmethod
    def allocate(cls, columns: int, dtype: np.dtype) -> "_Sums":
        acc = plgpu.TMEM((ROWS, columns), acc_dtype(dtype))
        return cls(as_ref(acc), as_ref(plgpu.Barrier(orders_tensor_core=True)))

    def add(
        self,
        left: Ref,
        right: Ref,
        keeps: Array | bool,
        scales: Sequence[Ref | None] = (None, None),
    ) -> None:
        """Unless it `keeps` them, the product replaces the sums."""
        a_scale, b_scale = scales
        plgpu.tcgen05_mma(
            self.acc, left, right, self.done, a_scale=a_scale, b_scale=b_scale, accumulate=keeps
        )
        plgpu.barrier_wait(self.done)
        plgpu.commit_smem()

    def read(self) -> Array:
        sums = plgpu.async_load_tmem(self.acc, layout=TILE)
        plgpu.wait_load_tmem()
        return sums


def multiply(*pairs: tuple[Ref | Array, Ref]) -> list[Array]:
    """`left @ right` for each pair. The caller has fenced any stores to them."""

    def product(left: Ref | Array, right: Ref) -> Array:
        def run(sums: _Sums) -> Array:
            sums.add(as_ref(left), right, keeps=False)
            return sums.read()

        return pl.run_scoped(run, _Sums.allocate(right.shape[1], right.dtype))

    return [product(*pair) for pair in pairs]


def multiply_as_made(
    pairs: Sequence[Callable[[], tuple[Ref | Array, Ref]]], columns: int
) -> list[Array]:
    return [multiply(make_pair())[0] for make_pair in pairs]


def accumulate(
    ring: Ring[Slot],
    pair: Callable[[Slot], tuple[Ref, Ref]],
    shape: tuple[int, int],
    dtype: np.dtype,
) -> Array:
    """The sum of `left @ right` over a ring's steps. `pair` finds those two in a step's slot."""

    def run(sums: _Sums) -> Array:
        def add_step(slot: Slot, step: Array) -> Array:
            sums.add(*pair(slot), keeps=step > 0)
            return step + 1

        ring.fold(add_step, jnp.int32(0))
        return sums.read()

    return pl.run_scoped(run, _Sums.allocate(shape[1], dtype))


def accumulate_microscaled(ring: Ring[Operands], interpret: bool) -> Array:
    """The same for MXFP8, whose scales the tensor cores apply. Both come as `[blocks, 128]`."""
    columns, depth = ring.feed.slot.weights.shape
    blocks = depth // MX_BLOCK

    def run(sums: _Sums, tiled: list[Ref], scales: list[Ref]) -> Array:
        def add_step(slot: Operands, step: Array) -> Array:
            assert slot.input_scales is not None and slot.weight_scales is not None
            for source, target in zip((slot.input_scales, slot.weight_scales), tiled, strict=True):
                _tile_scales(source, target, interpret)
            plgpu.commit_smem()
            if interpret:
                _add_widened(sums, slot, tiled, keeps=step > 0)
                return step + 1
            for source, target in zip(tiled, scales, strict=True):
                plgpu.async_copy_scales_to_tmem(source, target)
            sums.add(slot.values, transposed(slot.weights), step > 0, scales)
            return step + 1

        ring.fold(add_step, jnp.int32(0))
        return sums.read()

    tiled = smem((1, blocks // _WORD, WARP, _WORD * ROWS // WARP), _E8M0)
    scales = plgpu.TMEM((ROWS, blocks), _E8M0, layout=plgpu.TMEMLayout.SCALES_LAYOUT)
    sums = _Sums.allocate(columns, ring.feed.slot.weights.dtype)
    return pl.run_scoped(run, sums, [tiled] * 2, [] if interpret else [scales] * 2)


def _tile_scales(source: Ref, target: Ref, interpret: bool) -> None:
    """Row r's word goes to line r % 32 of a tile, as its word r // 32."""
    threads, tiles = Indexed(by_thread(ROWS), interpret), target.shape[1]
    row = iota((ROWS,), 0, threads.layout)
    place = lax.rem(row, WARP) * (ROWS // WARP) + lax.div(row, WARP)
    bytes_ = [
        load(source.at[block], threads.layout).astype(jnp.int32) for block in range(tiles * _WORD)
    ]
    plgpu.commit_smem()
    for tile in range(tiles):
        first, second, third, fourth = bytes_[tile * _WORD : (tile + 1) * _WORD]
        threads.put_shared(
            target, tile * ROWS + place, first | second << 8 | third << 16 | fourth << 24
        )


def _add_widened(sums: _Sums, slot: Operands, tiled: list[Ref], keeps: Array) -> None:
    """The interpreter has no product with scales. This reads their tiles as the PTX has them."""

    def widened(codes: Ref, scales: Ref) -> Array:
        bytes_ = lax.bitcast_convert_type(scales[0], jnp.uint8)
        lines = bytes_.reshape(-1, WARP, ROWS // WARP, _WORD)
        by_row = scale_values(lines.transpose(2, 1, 0, 3).reshape(ROWS, -1))[: codes.shape[0]]
        return (codes[...].astype(F32) * jnp.repeat(by_row, MX_BLOCK, axis=1)).astype(jnp.bfloat16)

    def run(left: Ref, right: Ref) -> None:
        store(left, widened(slot.values, tiled[0]))
        store(right, widened(slot.weights, tiled[1]))
        plgpu.commit_smem()
        sums.add(left, transposed(right), keeps)

    pl.run_scoped(run, *(operand(ref.shape, jnp.bfloat16) for ref in (slot.values, slot.weights)))
