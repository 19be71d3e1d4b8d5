"""Memory operations in which every thread has an address of its own, which Pallas lacks.

Each is a few instructions for every register of a value. The interpreter cannot run those, and is
given the same operation on whole arrays. Indices must be in bounds wherever they are used.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common import compat
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import (
    Fragmented,
    Layout,
    Value,
    arith,
    ir,
    llvm,
    pl,
    plgpu,
    vector,
)
from pallas_kernels.common.compat import mgpu_utils as utils
from pallas_kernels.common.tile_math import bits_dtype, to_bits, to_words
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import iota, operand, store

WARP = 32
_REF = plgpu.RefType()
_INPUT = plgpu.RefType(write=False) if compat.DECLARES_READ_ONLY_REFS else _REF


def by_thread(size: int) -> Layout:
    """Thread t holds the elements t, t + 128, and so on."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """The operations, for values that all have one layout."""

    layout: Layout
    interpret: bool

    def take(self, ref: Ref, index: Sequence[Array], dtype: DTypeLike | None = None) -> Array:
        """`ref[*index]`, from global memory. With a `dtype`, the last axis is read as that."""
        kind = jnp.dtype(dtype or ref.dtype)
        if self.interpret:
            return _viewed(ref[...], kind).at[*index].get(mode="fill", wrap_negative_indices=False)
        strides = _byte_strides(ref, kind)
        result = plgpu.ShapeDtypeStruct(index[0].shape, kind, self.layout)

        @plgpu.inline_mgpu(arg_types=(_INPUT, *[self.layout] * len(index)), return_type=result)
        def take(_: object, source: Value, *arrays: Fragmented) -> Fragmented:
            values = [
                llvm.load(utils.dtype_to_ir_type(kind), _global_address(source, at, strides, 0))
                for at in zip(*map(_elements, arrays), strict=True)
            ]
            return _from_elements(values, arrays[0], utils.is_signed(kind))

        return take(ref, *index)

    def take_columns(self, ref: Ref, rows: Array, start: int, dtype: np.dtype) -> Array:
        """Each of `rows`, which has the result's shape, from its byte `start` on, as `dtype`.

        Rows are counted through all axes but the last. A register holds a run of columns, which is
        one load.
        """
        columns = iota(rows.shape, 1, self.layout)
        if self.interpret:
            table = _viewed(ref[...].reshape(-1, ref.shape[-1]), dtype)
            at = table.at[rows, start // dtype.itemsize + columns]
            return at.get(mode="fill", wrap_negative_indices=False)
        strides = _byte_strides(ref, dtype)[-2:]
        result = plgpu.ShapeDtypeStruct(rows.shape, dtype, self.layout)

        @plgpu.inline_mgpu(arg_types=(_INPUT, self.layout, self.layout), return_type=result)
        def take_runs(_: object, source: Value, *arrays: Fragmented) -> Fragmented:
            rows, columns = arrays
            length = _register_length(rows)
            alignment = math.gcd(length * dtype.itemsize, start, strides[0])
            # LLVM has no fp8, so values come as integers.
            bits = ir.VectorType.get((length,), ir.IntegerType.get_signless(8 * dtype.itemsize))
            kind = ir.VectorType.get((length,), utils.dtype_to_ir_type(dtype))
            registers = []
            for at in zip(_first_elements(rows), _first_elements(columns), strict=True):
                address = _global_address(source, at, strides, start)
                registers.append(utils.bitcast(llvm.load(bits, address, alignment=alignment), kind))
            return compat.with_registers(rows, registers, utils.is_signed(dtype))

        return take_runs(ref, rows, columns)

    def start_copy(self, ref: Ref, rows: Array, start: int, target: Ref, swizzle: int) -> None:
        """`take_columns` into an `operand`, past the registers.

        A thread holds 16 bytes of each tile of the layout, which is one swizzle wide.
        """
        if self.interpret:
            store(target, self.take_columns(ref, rows, start, target.dtype))
            return
        row, column = (iota(rows.shape, axis, self.layout) for axis in (0, 1))
        offsets = _swizzled(row, column * target.dtype.itemsize, target, swizzle)
        tiled = plgpu.RefType(operand(target.shape, target.dtype, swizzle).transforms)
        strides = _byte_strides(ref, target.dtype)
        assert start % 16 == strides[0] % 16 == 0, "cp.async needs its runs aligned"

        @plgpu.inline_mgpu(arg_types=(_INPUT, tiled, *[self.layout] * 3))
        def copy(_: object, source: Value, buffer: Value, *arrays: Fragmented) -> None:
            rows, columns, offsets = arrays
            first = _shared_address(buffer, _first_elements(offsets)[0])
            # Registers lie whole tiles apart. Unless it is told so, the compiler keeps an address
            # for each of them, and spills.
            down, across = rows.registers.shape[:2]
            size = math.prod(target.shape) * target.dtype.itemsize
            indices = zip(_first_elements(rows), _first_elements(columns), strict=True)
            for (i, j), index in zip(np.ndindex(down, across), indices, strict=True):
                to = f"[$0+{i * size // down + j * 8 * swizzle}]"
                at = _global_address(source, index, strides, start)
                ptx.run(f"cp.async.cg.shared.global {to}, [$1], 16;", "r,l", first, at)

        copy(ref, target, rows, column, offsets)

    def await_copies(self) -> None:
        """Those that this thread started have arrived. The others' need a barrier too."""
        ptx.emit("cp.async.wait_all;", self.interpret)

    def put(self, ref: Ref, index: Array, values: Array, where: Array) -> None:
        """`ref[index] = values`, to a vector in global memory, whose bytes take any dtype."""
        size = values.dtype.itemsize
        if self.interpret:
            stored = _viewed(ref[...], jnp.dtype(bits_dtype(values.dtype)))
            at = jnp.where(where, index, len(stored))
            written = stored.at[at].set(to_bits(values), mode="drop")
            # A device would write over other memory, so that must not pass here unseen.
            is_outside = (where & ((index < 0) | (index >= len(stored)))).any()
            written = jnp.where(is_outside, jnp.iinfo(written.dtype).min, written)
            ref[...] = lax.bitcast_convert_type(written, ref.dtype).reshape(ref.shape)
            return

        @plgpu.inline_mgpu(arg_types=(_REF, *[self.layout] * 3))
        def put(_: object, target: Value, *arrays: Fragmented) -> None:
            for at, word, flag in zip(*map(_elements, arrays), strict=True):
                address = _global_address(target, [at], [size], 0)
                ptx.run(f"@$2 st.global.b{8 * size} [$0], $1;", "l,r,b", address, word, flag)

        put(ref, index, to_words(values), where)

    def put_among_others(self, ref: Ref, index: Array, values: Array, where: Array) -> None:
        """The same for vectors, where other blocks write to `ref` too.

        The interpreter takes an element at a time, so that its search for races sees only those.
        """
        assert ref.dtype == values.dtype
        if not self.interpret:
            self.put(ref, index, values, where)
            return

        @pl.loop(0, len(values))
        def _for_each(i: Array) -> None:
            run_if(where[i], store, ref.at[pl.ds(index[i], 1)], values[i][None])

    def put_shared(self, ref: Ref, index: Array, words: Array) -> None:
        """`ref[index] = words`, to all of a buffer in shared memory, as a vector of int32."""
        if self.interpret:
            stored = _viewed(ref[...].reshape(-1), words.dtype).at[index].set(words)
            ref[...] = lax.bitcast_convert_type(stored, ref.dtype).reshape(ref.shape)
            return

        @plgpu.inline_mgpu(arg_types=(_REF, self.layout, self.layout))
        def put(_: object, target: Value, *arrays: Fragmented) -> None:
            for offset, word in zip(*map(_elements, arrays), strict=True):
                ptx.run("st.shared.b32 [$0], $1;", "r,r", _shared_address(target, offset), word)

        put(ref, index * 4, words)

    def count(self, ref: Ref, index: Array) -> None:
        """`ref[index] += 1`, atomically, in an int32 vector in shared memory."""
        if self.interpret:
            ref[...] = ref[...].at[index].add(1)
            return

        @plgpu.inline_mgpu(arg_types=(_REF, self.layout))
        def count(_: object, counts: Value, offsets: Fragmented) -> None:
            for offset in _elements(offsets):
                ptx.run("red.shared.add.u32 [$0], 1;", "r", _shared_address(counts, offset))

        count(ref, index * 4)

    def rank_in_warp(self, flags: Array, start: Array) -> tuple[Array, Array]:
        """For a `by_thread` vector: `start` plus the set flags that its warp has ahead of each.

        `start` has a value for each thread, the same across a warp. Also returns its successor.
        """
        if self.interpret:
            by_warp = flags.astype(jnp.int32).reshape(-1, THREADS // WARP, WARP).swapaxes(0, 1)
            ends = by_warp.reshape(len(by_warp), -1).cumsum(axis=1).reshape(by_warp.shape)
            ranks = (ends - by_warp).swapaxes(0, 1).reshape(-1, THREADS) + start[None]
            return ranks.reshape(-1), start + jnp.repeat(by_warp.sum(axis=(1, 2)), WARP)
        ranked = plgpu.ShapeDtypeStruct(flags.shape, jnp.dtype(jnp.int32), self.layout)
        results = ranked, plgpu.ShapeDtypeStruct(start.shape, ranked.dtype, by_thread(THREADS))

        @plgpu.inline_mgpu(arg_types=(self.layout, by_thread(THREADS)), return_type=results)
        def rank(_: object, flags: Fragmented, start: Fragmented) -> tuple[Fragmented, Fragmented]:
            (total,), ranks = _elements(start), []
            lanes_ahead = ptx.result_of("mov.u32 $0, %lanemask_lt;", "=r")
            for flag in _elements(flags):
                votes = ptx.result_of("vote.sync.ballot.b32 $0, $1, 0xffffffff;", "=r,b", flag)
                ahead = llvm.intr_ctpop(arith.andi(votes, lanes_ahead))
                ranks.append(arith.addi(total, ahead))
                total = arith.addi(total, llvm.intr_ctpop(votes))
            return _from_elements(ranks, flags, True), _from_elements([total], start, True)

        return rank(flags, start)


def _swizzled(row: Array, byte: Array, buffer: Ref, swizzle: int) -> Array:
    """Where that byte of a row lies in an `operand`, which is tiles of 8 rows by one swizzle."""
    tiles_across = buffer.shape[1] * buffer.dtype.itemsize // swizzle
    tile = (row >> 3) * tiles_across + lax.div(byte, swizzle)
    within = (row & 7) * swizzle + (byte & swizzle - 1)
    # Each line of 128 bytes swaps its runs of 16, by the low bits of its number.
    return tile * 8 * swizzle + (within ^ (within >> 7 << 4))


def _viewed(array: Array, dtype: np.dtype) -> Array:
    if dtype.itemsize > array.dtype.itemsize:
        array = array.reshape(*array.shape[:-1], -1, dtype.itemsize // array.dtype.itemsize)
    return lax.bitcast_convert_type(array, dtype)


def _byte_strides(ref: Ref, dtype: np.dtype) -> list[int]:
    """Of a contiguous ref, whose last axis is read as `dtype`."""
    sizes = [math.prod(ref.shape[axis:]) for axis in range(1, len(ref.shape))]
    return [*(size * ref.dtype.itemsize for size in sizes), dtype.itemsize]


def _register_length(array: Fragmented) -> int:
    return ir.VectorType(array.registers.flat[0].type).shape[0]


def _elements(array: Fragmented) -> list[Value]:
    """All that the thread holds, register by register."""
    places = range(_register_length(array))
    return [vector.extract(register, [], [i]) for register in array.registers.flat for i in places]


def _first_elements(array: Fragmented) -> list[Value]:
    """Of each of the thread's registers. The compiler drops the work on the other elements."""
    return [vector.extract(register, [], [0]) for register in array.registers.flat]


def _from_elements(values: Sequence[Value], like: Fragmented, is_signed: bool | None) -> Fragmented:
    length = _register_length(like)
    kind = ir.VectorType.get((length,), values[0].type)
    runs = (values[at : at + length] for at in range(0, len(values), length))
    return compat.with_registers(like, [vector.from_elements(kind, run) for run in runs], is_signed)


def _global_address(
    ref: Value, index: Sequence[Value], strides: Sequence[int], start: int
) -> Value:
    """It is summed in 64 bits, since a cache may have more bytes than 32 can count."""
    i8, i64 = ir.IntegerType.get_signless(8), ir.IntegerType.get_signless(64)
    address = llvm.addrspacecast(llvm.PointerType.get(1), utils.memref_ptr(ref))
    for at, stride in zip(index, strides, strict=True):
        offset = arith.muli(arith.extui(i64, at), utils.c(stride, i64))
        address = utils.getelementptr(address, [offset], i8)
    return utils.getelementptr(address, [start], i8)


def _shared_address(ref: Value, offset: Value) -> Value:
    return arith.addi(llvm.ptrtoint(offset.type, utils.memref_ptr(ref)), offset)
