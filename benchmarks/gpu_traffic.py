"""What each GPU launch of a program asks of L2, counted by running the scalar half of its kernel.

All warpgroups of a launch run together, as the lanes of NumPy arrays. An integer that a kernel
loads counts as 0, so this is no use for a kernel that its data steers, such as attention.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.tree_util import PyTreeDef

from pallas_kernels.common.compat import pl

T = TypeVar("T")


@dataclasses.dataclass
class Traffic:
    name: str
    blocks: int
    # Bytes from L2 to the SMs. A multicast counts once, and what L1 may serve counts too.
    weight_bytes: int = 0
    other_bytes: int = 0
    zero_fill_bytes: int = 0  # what TMA writes for the part of a box that lies outside its array
    # The most loads that one block waits for with no product under way since it asked, after its
    # first product. A producer warpgroup asks for nothing late, so it has none.
    exposed_loads: int = 0


@dataclasses.dataclass(eq=False)
class _Memory:
    """An array in global memory, or with `is_global` false, a buffer or barrier of a block."""

    is_global: bool = True
    is_weight: bool = False


# A scalar is an array with a lane for each warpgroup. A vector is not followed, and is None.
Value: TypeAlias = np.ndarray | _Memory | None
Atom: TypeAlias = core.Var | core.Literal


class _Indexer(Protocol):
    """One `ref.at[...]`."""

    @property
    def indices(self) -> Sequence[pl.Slice | np.ndarray | int]: ...


def _known(value: Value, kind: type[T]) -> T:
    assert isinstance(value, kind), f"the kernel is steered by {value}, which is not followed"
    return value


def _shape_of(var: Atom) -> jax.ShapeDtypeStruct:
    """Of an array, or of the array behind a ref."""
    shape, dtype = (getattr(var.aval, name) for name in ("shape", "dtype"))
    return jax.ShapeDtypeStruct(shape, dtype)


def count_traffic(jaxpr: core.Jaxpr, are_weights: Sequence[bool]) -> list[Traffic]:
    """`are_weights` has a flag for each of the program's flat arguments."""
    launches: list[Traffic] = []
    _follow(jaxpr, [_Memory(is_weight=flag) for flag in are_weights], launches)
    return launches


def _bind(jaxpr: core.Jaxpr, arguments: Sequence[Value]) -> dict[core.Var, Value]:
    """Constants come first. Those that no argument stands for are neither weights nor followed."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    unknown = [None] * (len(variables) - len(arguments))
    return dict(zip(variables, [*unknown, *arguments], strict=True))


def _follow(
    jaxpr: core.Jaxpr, arguments: Sequence[Value], launches: list[Traffic]
) -> list[_Memory]:
    """Outside kernels, this only tracks which arrays come from the weights alone."""
    env = _bind(jaxpr, arguments)

    def read(var: Atom) -> _Memory:
        value = None if isinstance(var, core.Literal) else env[var]
        return value if isinstance(value, _Memory) else _Memory()

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        inner = list(core.jaxprs_in_params(equation.params))
        if "meshes" in equation.params:
            launches.append(_Launch(equation).run(inner[0], inputs))
            results = [_Memory() for _ in equation.outvars]
        elif equation.primitive.name in ("jit", "custom_vmap_call", "custom_jvp_call"):
            results = _follow(inner[0], inputs, launches)
        else:
            is_weight = bool(inputs) and all(memory.is_weight for memory in inputs)
            results = [_Memory(is_weight=is_weight) for _ in equation.outvars]
        env.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


class _Launch:
    def __init__(self, equation: core.JaxprEqn) -> None:
        name, mesh = equation.params["name"], equation.params["meshes"][0]
        self.sizes = dict(mesh.shape)
        places = np.indices(tuple(self.sizes.values()), np.int32).reshape(len(self.sizes), -1)
        self.places, self.lanes = dict(zip(self.sizes, places, strict=True)), places.shape[1]
        self.traffic = Traffic(name, blocks=math.prod((*mesh.grid, *mesh.cluster)))
        self.products, self.exposed = np.zeros((2, self.lanes), int)
        # For each barrier, how many products a lane had issued when it last copied onto it.
        self.asked: dict[tuple[Value, int], np.ndarray] = {}

    def run(self, kernel: core.Jaxpr, inputs: Sequence[Value]) -> Traffic:
        outputs = [_Memory() for _ in kernel.invars[len(inputs) :]]
        self._evaluate(kernel, [*inputs, *outputs], np.ones(self.lanes, bool))
        self.traffic.exposed_loads = int(self.exposed.max())
        return self.traffic

    def _evaluate(
        self, jaxpr: core.Jaxpr, arguments: Sequence[Value], live: np.ndarray
    ) -> list[Value]:
        env = _bind(jaxpr, arguments)

        def read(var: Atom) -> Value:
            if isinstance(var, core.Literal):
                return np.full(self.lanes, var.val, _shape_of(var).dtype)
            return env[var]

        for equation in jaxpr.eqns:
            results = self._step(equation, list(map(read, equation.invars)), live)
            env.update(
                zip(equation.outvars, results or map(self._unknown, equation.outvars), strict=False)
            )
        return list(map(read, jaxpr.outvars))

    def _unknown(self, var: Atom) -> Value:
        like = _shape_of(var)
        is_followed = like.shape == () and like.dtype.kind in "bi"
        return np.zeros(self.lanes, like.dtype) if is_followed else None

    def _step(
        self, equation: core.JaxprEqn, inputs: list[Value], live: np.ndarray
    ) -> list[Value] | None:
        """Returns the results, or None if they are not known."""
        name, params = equation.primitive.name, equation.params
        inner = list(core.jaxprs_in_params(params))
        match name:
            case "axis_index":
                return [self.places[params["axis_name"]]]
            case "run_scoped":
                buffers = [_Memory(is_global=False) for _ in inner[0].invars]
                return self._evaluate(inner[0], [*inputs, *buffers], live)
            case "cond":
                return self._branch(inner, inputs, live)
            case "while":
                return self._while(equation, inputs, live)
            case "scan":
                consts = len(inputs) - len(equation.outvars)
                for _ in range(params["length"]):
                    inputs[consts:] = self._evaluate(inner[0], inputs, live)
                return inputs[consts:]
            case "jit" | "mpmd_map":
                return self._evaluate(inner[0], inputs, live)
            case "copy_gmem_to_smem":
                self._copy(equation, inputs, live)
            case "barrier_wait":
                barrier = self._barrier(inputs[0], params["transforms_treedef"], inputs[1:], live)
                is_idle = self.asked.get(barrier, -1) == self.products
                self.exposed += live & is_idle & (self.products > 0)
            case "wgmma_ref":
                self.products += live
            case "load" | "get" if isinstance(inputs[0], _Memory) and inputs[0].is_global:
                value = _shape_of(equation.outvars[0])
                self._add(inputs[0], live.sum() * value.size * value.dtype.itemsize)
                self.exposed += live & (self.products > 0)
            case _ if _is_scalar_arithmetic(equation, inputs):
                return [np.asarray(equation.primitive.bind(*inputs, **params))]
        return None

    def _branch(
        self, branches: list[core.Jaxpr], inputs: list[Value], live: np.ndarray
    ) -> list[Value]:
        results: list[Value] = []
        for index, branch in enumerate(branches):
            if (taken := live & (inputs[0] == index)).any():
                own = self._evaluate(branch, inputs[1:], taken)
                results = _merge(taken, own, results or own)
        return results

    def _while(self, equation: core.JaxprEqn, inputs: list[Value], live: np.ndarray) -> list[Value]:
        params = equation.params
        first_const = params["cond_nconsts"]
        first_carry = first_const + params["body_nconsts"]
        test, body = (getattr(j, "jaxpr", j) for j in (params["cond_jaxpr"], params["body_jaxpr"]))
        carry = inputs[first_carry:]
        while True:
            (goes_on,) = self._evaluate(test, inputs[:first_const] + carry, live)
            if not (live := live & _known(goes_on, np.ndarray)).any():
                return carry
            stepped = self._evaluate(body, inputs[first_const:first_carry] + carry, live)
            carry = _merge(live, stepped, carry)

    def _copy(self, equation: core.JaxprEqn, inputs: list[Value], live: np.ndarray) -> None:
        (source, _, barrier), leaves, params = inputs[:3], inputs[3:], equation.params
        of_source = params["src_transforms_treedef"]
        indexers = of_source.unflatten(leaves[: of_source.num_leaves])
        leaves = leaves[of_source.num_leaves + params["dst_transforms_treedef"].num_leaves :]
        if params["has_user_predicate"]:
            live = live & _known(leaves.pop(), np.ndarray)
        array = _shape_of(equation.invars[0])
        box, inside = _count_elements(array.shape, indexers)
        sharers = math.prod(self.sizes[axis] for axis in params["collective_axes"] or ())
        moved = int((live * inside).sum()) * array.dtype.itemsize
        self._add(_known(source, _Memory), moved // sharers)
        self.traffic.zero_fill_bytes += int(live.sum()) * box * array.dtype.itemsize - moved
        key = self._barrier(barrier, params["barrier_transforms_treedef"], leaves, live)
        self.asked[key] = np.where(live, self.products, self.asked.get(key, -1))

    def _barrier(
        self, barriers: Value, tree: PyTreeDef, leaves: list[Value], live: np.ndarray
    ) -> tuple[Value, int]:
        """Blocks that copy for themselves are all at the same stage, so the first lane tells it."""
        indexers = tree.unflatten(leaves)
        index = indexers[0].indices[0] if indexers else 0
        return barriers, int(np.broadcast_to(index, live.shape)[live.argmax()])

    def _add(self, source: _Memory, count: int) -> None:
        if source.is_weight:
            self.traffic.weight_bytes += int(count)
        else:
            self.traffic.other_bytes += int(count)


def _is_scalar_arithmetic(equation: core.JaxprEqn, inputs: list[Value]) -> bool:
    is_scalar = len(equation.outvars) == 1 and _shape_of(equation.outvars[0]).shape == ()
    return is_scalar and bool(inputs) and all(isinstance(value, np.ndarray) for value in inputs)


def _merge(mask: np.ndarray, new: list[Value], old: list[Value]) -> list[Value]:
    pairs = zip(new, old, strict=True)
    return [
        np.where(mask, a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a
        for a, b in pairs
    ]


def _count_elements(shape: tuple[int, ...], indexers: Sequence[_Indexer]) -> tuple[int, np.ndarray]:
    """Of the box that `ref.at[...]` picks, and for each lane, of its part inside the array."""
    starts = [np.zeros((), np.int64)] * len(shape)
    sizes, open_axes = list(shape), list(range(len(shape)))
    for indexer in indexers:
        for axis, index in zip(list(open_axes), indexer.indices, strict=True):
            if isinstance(index, pl.Slice):
                starts[axis], sizes[axis] = starts[axis] + index.start, int(index.size)
            else:
                starts[axis], sizes[axis] = starts[axis] + index, 1
                open_axes.remove(axis)
    inside = np.ones((), np.int64)
    for start, size, limit in zip(starts, sizes, shape, strict=True):
        inside = inside * np.clip(limit - start, 0, size)
    return math.prod(sizes), inside
