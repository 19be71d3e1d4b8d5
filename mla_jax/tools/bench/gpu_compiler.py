"""Compiles for a GPU that need not be here, down to SASS. Needs the `gpu-compiler` extra.

Call it through `in_child`: a kernel that the process has compiled before is not dumped again.
"""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend import core

from pallas_kernels.common.compat import load_mosaic_gpu

# Each has the name, the compute capability and the SMs. The rest is an H100's, which XLA asks for.
_GPUS = {
    "h100": ("NVIDIA H100 80GB HBM3", 9, 0, 132),
    "b200": ("NVIDIA B200", 10, 0, 148),
    "b300": ("NVIDIA B300", 10, 3, 148),
}
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "%s"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: %d minor: %d feature_extension: ACCELERATED_FEATURES }
  core_count: %d fpus_per_core: 128 clock_rate_ghz: 1.755
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85899345920 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
}
"""
# CUB's sort asks the device how much scratch it needs. This lets XLA use its own sort instead.
_SORT_WITHOUT_DEVICE = {"xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_WITH_FALLBACK"}
# XLA lists a copy of an empty array, such as a window-only layer's entries, and then skips it.
_EMPTY_COPY = r"= \w+\[(?:\d+,)*0(?:,\d+)*\]\S* copy\("


class Kernel(NamedTuple):
    name: str
    architecture: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_ops: list[str]  # IGMMA, QGMMA or HGMMA; on Blackwell UTCIMMA, UTCQMMA or UTCHMMA
    ptx: str
    sass: str


class Program(NamedTuple):
    launches: int  # XLA's own kernels and copies included
    temporary_bytes: int
    aliased_bytes: int
    kernels: list[Kernel]  # those written in Pallas


def device(gpu: str = "h100") -> jax.Device:
    config = _DESCRIPTION % _GPUS[gpu]
    return topologies.get_topology_desc(
        gpu, "cuda", target_config=config, topology="1x1x1"
    ).devices[0]


def compile_for_gpu(
    function: Callable[..., object],
    *arguments: object,
    donate: tuple[int, ...] = (),
    gpu: str = "h100",
) -> Program:
    """`arguments` are pytrees of arrays or shapes."""
    import nvidia.cu13

    load_mosaic_gpu()  # It sets variables, which the patch below would undo.
    tools, target = Path(nvidia.cu13.__path__[0]) / "bin", device(gpu)
    mesh = jax.sharding.Mesh([target], ("gpu",))
    sharding = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    with tempfile.TemporaryDirectory() as folder:
        path = f"{tools}{os.pathsep}{os.environ['PATH']}"  # Mosaic takes the first ptxas it finds
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, PATH=path):
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(target):
                lowered = jax.jit(function, donate_argnums=donate).lower(*shapes)
            executable = lowered.compile({"xla_dump_to": folder} | _SORT_WITHOUT_DEVICE)
        dump, memory = Path(folder), executable.memory_analysis()
        assert memory is not None
        thunks = next(dump.glob("*thunk_sequence.txt")).read_text()
        hlo = next(dump.glob("*after_optimizations.txt")).read_text()
        modules = sorted(dump.glob("*.ptx"))  # XLA's own are named "module..."
        return Program(
            launches=len(thunks.strip().splitlines()) - len(re.findall(_EMPTY_COPY, hlo)),
            temporary_bytes=memory.temp_size_in_bytes,
            aliased_bytes=memory.alias_size_in_bytes,
            kernels=[
                _inspect(path, tools) for path in modules if not path.name.startswith("module")
            ],
        )


def _inspect(path: Path, tools: Path) -> Kernel:
    stem, ptx = path.with_suffix(""), path.read_text()
    resources = next(path.parent.glob(f"{stem.name.rpartition('_')[0]}_*.resources.txt"))
    architecture = _find(r"\.target (\w+)", ptx)

    def run(tool: str, *options: str) -> str:
        done = subprocess.run([tools / tool, *options], capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    log = run(
        "ptxas", "--verbose", f"--gpu-name={architecture}", "-o", f"{stem}.cubin", f"{stem}.ptx"
    )
    sass = run("nvdisasm", "--print-code", "--print-instruction-encoding", f"{stem}.cubin")
    return Kernel(
        name=_find(r"\.entry (\w+)", ptx),
        architecture=architecture,
        shared_bytes=int(_find(r"smem_scratch_bytes=(\d+)", resources.read_text())),
        registers=int(_find(r"Used (\d+) registers", log)),
        spilled_bytes=int(_find(r"(\d+) bytes spill stores", log)),
        tensor_ops=sorted({*re.findall(r"\b[IQH]GMMA|\bUTC[IQH]MMA", sass)}),
        ptx=ptx,
        sass=sass,
    )


def _find(pattern: str, text: str) -> str:
    return re.findall(pattern, text)[0]


def trace(function: Callable[..., object], *arguments: object) -> core.Jaxpr:
    """The program as it is planned for an H100."""
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device()], ("gpu",)).abstract_mesh):
        return jax.make_jaxpr(function)(*arguments).jaxpr


def count_blocks(jaxpr: core.Jaxpr) -> Iterator[tuple[str, int]]:
    """The name of each Pallas launch, and its blocks."""
    for equation in jaxpr.eqns:
        if "meshes" in equation.params:
            mesh = equation.params["meshes"][0]
            yield equation.params["name"], math.prod((*mesh.grid, *mesh.cluster))
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from count_blocks(inner)
