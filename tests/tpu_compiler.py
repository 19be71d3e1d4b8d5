"""Compiles for TPUs that are not here, and reads the result."""

import functools
import importlib.util
import os
import re
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout

from tests.shapes import spec

CHIPS = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "v7x": "tpu7x:2x2x1"}

needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None and not os.environ.get("CI"),
    reason="libtpu, the TPU compiler, is only for Linux on x86-64",
)

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?[})\]]) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_MOVES_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list
    is_kernel: bool


@functools.cache
def devices(chip):
    return topologies.get_topology_desc(CHIPS.get(chip, chip), "tpu").devices


def on_chip(chip, tree):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(chip)[:1], ("chip",)), jax.P())
    return jax.tree.map(lambda a: spec(a.shape, a.dtype, sharding=sharding), tree)


def compile_for(chip, function, *arguments, donate=(), pin_q=False):
    """`pin_q` keeps results of three axes row-major, as a kernel that read them would."""
    arguments = on_chip(chip, arguments)
    sharding = jax.tree.leaves(arguments)[0].sharding

    def pinned(result):
        return Format(Layout((0, 1, 2)), sharding) if result.ndim == 3 else sharding

    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        formats = jax.tree.map(pinned, jax.eval_shape(function, *arguments)) if pin_q else sharding
        jitted = jax.jit(function, donate_argnums=donate, out_shardings=formats)
        return jitted.lower(*arguments).compile()


def instructions(executable):
    """Of the entry computation and of its loops' bodies."""
    text = executable.as_text()
    starts = ["ENTRY", *(f"{body} " for body in re.findall(r"body=(%[\w.-]+)", text))]
    blocks = [text[text.index(f"\n{start}") :].split("\n}")[0] for start in starts]
    lines = "\n".join(blocks).splitlines()
    return [
        Instruction(
            *match.groups()[:3], re.findall(r"%([^\s,]+)", match[4]), "tpu_custom_call" in line
        )
        for line in lines
        if (match := _INSTRUCTION.match(line))
    ]


def kernels(executable):
    return [op for op in instructions(executable) if op.is_kernel]


def other_ops(executable):
    """An asynchronous copy counts once, as its start."""
    return [
        op
        for op in instructions(executable)
        if not (op.is_kernel or op.opcode in _MOVES_NOTHING or op.opcode.endswith("-done"))
    ]


def largest_array(op):
    """Elements in the largest array that an op gives."""
    shapes = re.findall(r"\[([\d,]+)\]", op.result)
    return max(
        (functools.reduce(lambda n, d: n * int(d), s.split(","), 1) for s in shapes), default=1
    )
