"""Turns a call into what is timed: one program that makes it for several layers in a row.

Each layer has its own weights and cache, as in a model, so they come from memory and not from L2.
The clock is the host's, so gaps between launches count.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from mla_jax.bench import timing
from mla_jax.bench.libraries import Jax, Torch
from mla_jax.bench.workloads import Call

# Several times the 50 MB of an H100's L2, and a server CPU's L3.
COLD_BYTES = 256 * 2**20
_MOST_LAYERS = 32


def count_layers(floor_bytes: int) -> int:
    return min(math.ceil(COLD_BYTES / floor_bytes), _MOST_LAYERS)


def _count_passes() -> int:
    """A call costs the host more than a decode step takes a device. A loop pays that once."""
    return 1 if jax.default_backend() == "cpu" else 16


class JaxProgram:
    """The layers are unrolled, since a `scan` would make plain JAX copy its weights out of a stack.

    Making one compiles it, which may go on beside other compilations.
    """

    def __init__(self, call: Call, layers: int) -> None:
        self._call, self._layers = call, layers
        self._passes = _count_passes()
        self._step = jax.jit(call.function)
        cache, rest = self._split()
        lowered = jax.jit(self._program, donate_argnums=0).lower([cache] * layers, [rest] * layers)
        self.executable = lowered.compile()

    def _program(self, caches: list[Any], others: list[list[Any]]) -> list[Any]:
        def one_pass(x: Any, caches: list[Any]) -> tuple[Any, list[Any]]:
            results = []
            for cache, (_, *rest) in zip(caches, others, strict=True):
                # Like a hidden state, x waits for each layer, and all else waits for x. Otherwise
                # XLA could overlap the layers, or hoist some of their work out of the loop.
                arguments = lax.optimization_barrier([x, *rest])
                result = self._step(*self._join(cache, arguments))
                x, result = lax.optimization_barrier((arguments[0], result))
                results.append(result)
            return x, results

        x = others[0][0]
        if self._passes == 1:
            return one_pass(x, caches)[1]
        _, shapes = jax.eval_shape(one_pass, x, caches)
        results = jax.tree.map(lambda like: lax.empty(like.shape, like.dtype), shapes)
        if self._call.donate:
            results = [(*rest, cache) for (*rest, _), cache in zip(results, caches, strict=True)]

        def body(_: Any, carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return one_pass(carry[0], self._caches_of(carry[1]))

        return lax.fori_loop(0, self._passes, body, (x, results))[1]

    def _caches_of(self, results: list[Any]) -> list[Any]:
        return [result[-1] if self._call.donate else None for result in results]

    def timer(self) -> timing.Timed:
        copy = Jax(jax.default_backend()).load
        caches, others = ([copy(part) for _ in range(self._layers)] for part in self._split())

        def run() -> list[Any]:
            results = self.executable(caches, others)
            caches[:] = self._caches_of(results)
            return results

        return timing.per_step(run, jax.block_until_ready, self._layers * self._passes)

    def _split(self) -> tuple[Any, list[Any]]:
        """The donated cache, or None, and the other arguments."""
        rest = list(self._call.arguments)
        return rest.pop(self._call.donate[0]) if self._call.donate else None, rest

    def _join(self, cache: Any, rest: Sequence[Any]) -> list[Any]:
        arguments = list(rest)
        if self._call.donate:
            arguments.insert(self._call.donate[0], cache)
        return arguments


def torch_timer(call: Call, layers: int, ops: Torch) -> timing.Timed:
    """On a GPU the program is a CUDA graph, which takes Python out of it."""
    torch, copies = ops.xp, [ops.load(call.arguments) for _ in range(layers)]

    def run() -> list[Any]:
        with torch.inference_mode():
            return [call.function(ops, *arguments) for arguments in copies]

    if ops.device == "cpu":
        return timing.per_step(run, lambda _: None, layers)
    run()  # Libraries must have set themselves up before a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    # A graph holds only addresses, so this function keeps the tensors alive.
    return timing.per_step(
        lambda: (graph.replay(), copies, results), lambda _: torch.cuda.synchronize(), layers
    )
