"""Turns a call into what is timed: one program that makes it for several layers in a row.

Each layer has its own weights and cache, as in a model, so they come from memory and not from L2.
The clock is the host's, so gaps between launches count.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from mla_jax.runtime import timing

Tree = TypeVar("Tree")

# Several times the 50 MB of an H100's L2, and a server CPU's L3.
COLD_BYTES = 256 * 2**20
_MOST_LAYERS = 32
# One for each layer. Only that of a call that donates is looked into, for its cache.
_Results = list[Sequence[object]]


class Call(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()  # the cache, which is then the last result


def copy_arrays(tree: Tree) -> Tree:
    return jax.device_put(tree, may_alias=False)


def count_layers(floor_bytes: int) -> int:
    return min(math.ceil(COLD_BYTES / floor_bytes), _MOST_LAYERS)


def _count_passes() -> int:
    """A call costs the host more than a decode step takes a device. A loop pays that once."""
    return 1 if jax.default_backend() == "cpu" else 16


class JaxProgram:
    """The layers are unrolled, since a `scan` would make plain JAX copy its weights out of a stack.

    Making one compiles it, which may go on beside other compilations. Where a cache is too large
    for each layer to have its own, the layers take turns with `num_caches` of them.
    """

    def __init__(self, call: Call, layers: int, num_caches: int | None = None) -> None:
        self._call, self._layers, self._num_caches = call, layers, num_caches or layers
        self._passes = _count_passes()
        self._step = jax.jit(call.function)
        cache, rest = self._split()
        program = jax.jit(self._program, donate_argnums=0)
        self.executable = program.lower([cache] * self._num_caches, [rest] * layers).compile()

    def _program(self, caches: list[object], others: list[list[object]]) -> _Results:
        def one_pass(x: object, caches: list[object]) -> tuple[object, _Results]:
            results, caches = [], list(caches)
            for layer, (_, *rest) in enumerate(others):
                turn = layer % len(caches)
                # Like a hidden state, x waits for each layer, and all else waits for x. Otherwise
                # XLA could overlap the layers, or hoist some of their work out of the loop.
                arguments = lax.optimization_barrier([x, *rest])
                result = self._step(*self._join(caches[turn], arguments))
                x, result = lax.optimization_barrier((arguments[0], result))
                results.append(result)
                if self._call.donate:
                    caches[turn] = result[-1]
            return x, self._with_caches(results, caches)

        x = others[0][0]
        if self._passes == 1:
            return one_pass(x, caches)[1]
        _, shapes = jax.eval_shape(one_pass, x, caches)
        results = self._with_caches(jax.tree.map(_empty_like, shapes), caches)

        def body(_: jax.Array, carry: tuple[object, _Results]) -> tuple[object, _Results]:
            return one_pass(carry[0], self._caches_of(carry[1]))

        return lax.fori_loop(0, self._passes, body, (x, results))[1]

    def _caches_of(self, results: _Results) -> list[object]:
        return [result[-1] if self._call.donate else None for result in results[: self._num_caches]]

    def _with_caches(self, results: _Results, caches: list[object]) -> _Results:
        """The first layers' results end with the caches, and any others' with None."""
        if not self._call.donate:
            return results
        return [(*rest, cache) for (*rest, _), cache in itertools.zip_longest(results, caches)]

    def timer(self) -> timing.Timed:
        """Runs on copies of the call's arguments."""
        cache, rest = self._split()
        caches = [copy_arrays(cache) for _ in range(self._num_caches)]
        return self.timer_on(caches, [copy_arrays(rest) for _ in range(self._layers)])

    def timer_on(self, caches: list[object], others: list[list[object]]) -> timing.Timed:
        """Each run puts the caches' successors into `caches`, so programs can share that list."""

        def run() -> _Results:
            results = self.executable(caches, others)
            caches[:] = self._caches_of(results)
            return results

        return timing.per_step(run, jax.block_until_ready, self._layers * self._passes)

    def _split(self) -> tuple[object, list[object]]:
        """The donated cache, or None, and the other arguments."""
        rest = list(self._call.arguments)
        return rest.pop(self._call.donate[0]) if self._call.donate else None, rest

    def _join(self, cache: object, rest: Sequence[object]) -> list[object]:
        arguments = list(rest)
        if self._call.donate:
            arguments.insert(self._call.donate[0], cache)
        return arguments


def _empty_like(like: jax.ShapeDtypeStruct) -> jax.Array:
    """A loop's carry must keep its type, and explicit mesh axes are a part of that."""
    return lax.empty(like.shape, like.dtype, out_sharding=like.sharding)
