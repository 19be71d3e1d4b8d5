"""Turns a call into what is timed: one program that makes it for several layers in a row.

Each layer has its own copy of every argument, as in a model, so weights and keys come from memory
and not from a processor's cache. The clock is the host's, so gaps between launches count.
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


class JaxProgram:
    """The layers are unrolled, since a `scan` would make plain JAX copy its weights out of a stack.

    Making one compiles it, which may go on beside other compilations.
    """

    def __init__(self, call: Call, layers: int) -> None:
        self._call, self._layers = call, layers
        step = jax.jit(call.function)

        def program(caches: list[Any], others: list[Any]) -> list[Any]:
            results: list[Any] = []
            for cache, rest in zip(caches, others, strict=True):
                arguments = self._join(cache, rest)
                if results:
                    # Without this, XLA could overlap the layers or fuse them side by side.
                    arguments[0], results[-1] = lax.optimization_barrier(
                        (arguments[0], results[-1])
                    )
                results.append(step(*arguments))
            return results

        cache, rest = self._split()
        lowered = jax.jit(program, donate_argnums=0).lower([cache] * layers, [rest] * layers)
        self.executable = lowered.compile()

    def timer(self) -> timing.Timed:
        copy = Jax(jax.default_backend()).load
        caches, others = ([copy(part) for _ in range(self._layers)] for part in self._split())

        def run() -> list[Any]:
            results = self.executable(caches, others)
            if self._call.donate:
                caches[:] = [result[-1] for result in results]
            return results

        return timing.per_step(run, jax.block_until_ready, self._layers)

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
