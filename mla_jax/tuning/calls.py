"""A caller's call, in the forms that tuning runs. None of them donates the caller's arrays."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.page_ends import for_repeating
from mla_jax.runtime.mesh import MeshAxes, count_shards
from mla_jax.runtime.programs import Call, JaxProgram, copy_arrays, count_layers
from mla_jax.runtime.timing import Timed
from mla_jax.runtime.trials import Trial, active_trial
from mla_jax.runtime.types import SomeTiling
from mla_jax.runtime.winners import Key

Tree = TypeVar("Tree")
Arguments = dict[str, object]  # by name


class Outcome(NamedTuple):
    """An op's result, taken apart."""

    results: list[Array]
    caches: dict[str, Array | Cache]  # the successors of those that it wrote


class GivenCall:
    """Its arrays are the arguments of every program, since XLA would work ahead on constants."""

    def __init__(self, op: Callable[..., object], arguments: Mapping[str, object]) -> None:
        parallel = getattr(op, "__self__", None)
        # A stage on a mesh sees one of this many shares of the tokens.
        self.shares = 1 if parallel is None else count_shards(parallel, parallel.data)
        self._op = op
        self._options: Arguments = {}
        caches, others = {}, {}
        for name, value in arguments.items():
            if isinstance(value, list | tuple | range) and len(value) > 0:
                value = np.asarray(value)
            if not any(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(value)):
                self._options[name] = value
            elif "cache" in name:  # Every op names them so.
                caches[name] = _on_device(value, parallel)
            else:
                others[name] = _on_device(value, parallel)
        # In a timed program, each layer waits for the first array as it would for a hidden state.
        first = next(iter(others))
        self.x, self.others = {first: others.pop(first)}, others
        with active_trial(Trial({})):
            outcome = jax.eval_shape(self.step, self.x, others, {}, caches)
        self.written = {name: caches.pop(name) for name in outcome.caches}
        self.read = caches

    def step(self, x: Arguments, others: Arguments, read: Arguments, written: Arguments) -> Outcome:
        result = self._op(**x, **others, **read, **written, **self._options)
        parts, successors = jax.tree.leaves(result, lambda node: isinstance(node, Cache)), {}
        # A successor has its cache's form. An op returns them in order, after any queries.
        for name in reversed(inspect.signature(self._op).parameters):
            if name in written:
                alike = [i for i, part in enumerate(parts) if _form(part) == _form(written[name])]
                if alike:
                    successors[name] = parts.pop(alike[-1])
        return Outcome(parts, successors)

    def stages(self, tilings: Mapping[Key, SomeTiling | None]) -> set[Key]:
        """Those that run with these tilings. A kernel may do the next stage's work too."""
        with active_trial(trial := Trial(tilings)):
            jax.eval_shape(self.step, self.x, self.others, self.read, self.written)
        return set(trial.sites)

    def run(self, trial: Trial) -> Outcome:
        """Runs once, on a copy of the caches that it writes."""
        arguments = self.x, self.others, self.read, copy_arrays(self.written)
        with active_trial(trial):
            step = jax.jit(self.step, donate_argnums=3).lower(*arguments).compile()
        return jax.block_until_ready(step(*arguments))


class Layers:
    """Copies of a call's arrays, enough to outgrow the L2 cache. All contenders share them."""

    def __init__(self, call: GivenCall, outcome: Outcome, *, interpret: bool) -> None:
        """Takes over the caches of `outcome`, which lie as the op leaves them."""
        self._call = call
        step_bytes = _device_bytes(call.x, call.others, outcome.results)
        layers = 1 if interpret else count_layers(step_bytes)
        # A call touches little of a large cache, so that must not count against the weights.
        num_caches = min(layers, count_layers(max(_device_bytes(call.read, call.written), 1)))
        self._caches: list[object] = _copies(outcome.caches, num_caches)
        read = _copies(call.read, num_caches)
        self._others: list[list[object]] = [
            [call.x, others, read[layer % num_caches]]
            for layer, others in enumerate(_copies(call.others, layers))
        ]

    def compile(self, trial: Trial) -> JaxProgram:
        def step(x: Arguments, others: Arguments, read: Arguments, written: Arguments) -> Outcome:
            own = {n: for_repeating(c) if isinstance(c, Cache) else c for n, c in written.items()}
            return self._call.step(x, others, read, own)

        call = Call(step, (*self._others[0], self._caches[0]), donate=(3,))
        with active_trial(trial):
            return JaxProgram(call, len(self._others), len(self._caches))

    def timer(self, program: JaxProgram) -> Timed:
        return program.timer_on(self._caches, self._others)


def _on_device(value: Tree, parallel: MeshAxes | None) -> Tree:
    """One program cannot mix a mesh's arrays with those of other devices."""
    if parallel is None:
        return jax.device_put(value)
    whole = jax.NamedSharding(parallel.mesh, jax.P())

    def on_mesh(leaf: Array | np.ndarray) -> Array:
        if isinstance(leaf, Array) and getattr(leaf.sharding, "mesh", None) == whole.mesh:
            return leaf
        return jax.device_put(leaf, whole)

    return jax.tree.map(on_mesh, value)


def _form(tree: object) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _device_bytes(*trees: object) -> int:
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(trees))


def _copies(tree: Tree, count: int) -> list[Tree]:
    return [tree, *(copy_arrays(tree) for _ in range(count - 1))]
