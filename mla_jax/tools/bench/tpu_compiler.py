"""Compiles for TPUs that need not be here, and reads the result. Needs libtpu."""

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.stages import Compiled

from mla_jax.tools.bench.hardware import HARDWARE
from pallas_kernels.common.compat import for_installed_libtpu

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?[})\]]) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_MOVES_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    is_kernel: bool


class Summary(NamedTuple):
    launches: int
    temporary_bytes: int
    seconds: float  # to trace and compile
    listing: str = ""  # the bundles of its one Pallas kernel
    vmem_bytes: int = 0


@functools.cache
def devices(chip: str) -> list[jax.Device]:
    """`chip` is a name in `HARDWARE`, or a topology such as `"v6e:2x4"`."""
    topology = HARDWARE[chip].topology if chip in HARDWARE else chip
    return topologies.get_topology_desc(topology, "tpu").devices


def compile_jitted(jitted: jax.stages.Wrapped, *shapes: object) -> Compiled:
    """Lowers and compiles for the installed libtpu. `shapes` lie on chips from `devices`."""
    with for_installed_libtpu():
        lowered = jitted.lower(*shapes)
    return lowered.compile()


def compile_for(
    chip: str,
    function: Callable[..., object],
    *arguments: object,
    donate: tuple[int, ...] = (),
    pin_q: bool = False,
) -> Compiled:
    """`pin_q` keeps results of three axes row-major, as a kernel that read them would."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(chip)[:1], ("chip",)), jax.P())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )

    def pinned(result: jax.ShapeDtypeStruct) -> Format | jax.NamedSharding:
        return Format(Layout((0, 1, 2)), sharding) if result.ndim == 3 else sharding

    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        formats = jax.tree.map(pinned, jax.eval_shape(function, *shapes)) if pin_q else sharding
        jitted = jax.jit(function, donate_argnums=donate, out_shardings=formats)
        return compile_jitted(jitted, *shapes)


def summarise(
    chip: str,
    function: Callable[..., object],
    *arguments: object,
    donate: tuple[int, ...] = (),
    dump: bool = False,
) -> Summary:
    """With `dump`, libtpu must not have loaded yet."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true" if dump else ""
        with mock.patch.dict(os.environ, LIBTPU_INIT_ARGS=flags):
            devices(chip)
        start = time.perf_counter()
        executable = compile_for(chip, function, *arguments, donate=donate, pin_q=True)
        memory = executable.memory_analysis()
        assert memory is not None
        summary = Summary(
            len(kernels(executable)) + len(other_ops(executable)),
            memory.temp_size_in_bytes,
            time.perf_counter() - start,
        )
        if not dump:
            return summary
        (kernel,) = kernels(executable)
        allocated = read_dump(Path(folder), kernel.name, "post-ra")
        sizes = re.findall(r"space=vmem, size = (0x\w+)", allocated)
        return summary._replace(
            listing=read_dump(Path(folder), kernel.name, "final_bundles"),
            vmem_bytes=sum(int(size, 0) for size in sizes),
        )


def read_dump(folder: Path, kernel: str, stage: str) -> str:
    """The kernel as libtpu dumped it after one stage of the compiler."""
    # The stage's number follows the kernel's name in libtpu 0.0.53, and precedes it in 0.0.55.
    pattern = re.compile(rf"-{re.escape(kernel)}(-\d+)?-{stage}\.txt$")
    for path in folder.iterdir():
        if pattern.search(path.name):
            return path.read_text()
    raise FileNotFoundError(
        f"libtpu dumped no {stage} of {kernel}: either it was loaded before the dump was asked "
        "for, or this release names its files in a way that we do not know"
    )


def instructions(executable: Compiled) -> list[Instruction]:
    """Of the entry computation and of its loops' bodies."""
    text = executable.as_text()
    assert text is not None
    starts = ["ENTRY", *(f"{body} " for body in re.findall(r"body=(%[\w.-]+)", text))]
    blocks = [text[text.index(f"\n{start}") :].split("\n}")[0] for start in starts]
    return [
        Instruction(
            match[1],
            match[2],
            match[3],
            re.findall(r"%([^\s,]+)", match[4]),
            "tpu_custom_call" in line,
        )
        for line in "\n".join(blocks).splitlines()
        if (match := _INSTRUCTION.match(line))
    ]


def kernels(executable: Compiled) -> list[Instruction]:
    return [op for op in instructions(executable) if op.is_kernel]


def other_ops(executable: Compiled) -> list[Instruction]:
    """An asynchronous copy counts once, as its start."""
    return [
        op
        for op in instructions(executable)
        if not (op.is_kernel or op.opcode in _MOVES_NOTHING or op.opcode.endswith("-done"))
    ]
