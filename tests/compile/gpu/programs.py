"""Compiles for a GPU, and holds every kernel to the limits that they all share."""

import functools
import re

import jax
import jax.numpy as jnp

import mla_jax as mla
from mla_jax.tools.bench.gpu_compiler import compile_for_gpu
from mla_jax.tools.workers import in_child
from tests.compile.gpu.ptx import (
    assert_cluster_exchange_is_fenced,
    assert_memory_is_touched_after_the_wait,
    assert_shared_reads_end_before_writes,
    assert_tcgen05_is_waited_for,
    assert_vector_loads_may_be_aligned,
    assert_wgmma_is_waited_for,
)
from tests.jax_internals import tensor_map_boxes

ARCHITECTURES = {"h100": "sm_90a", "b200": "sm_100a", "b300": "sm_103a"}
# The others are HGMMA.
TENSOR_OPS = {"int8": "IGMMA", "int8_static": "IGMMA", "fp8": "QGMMA", "fp8_block_w8a8": "QGMMA"}


def compile_with_boxes(op, *arguments, donate=(), gpu="h100"):
    """The driver makes TMA's tensor maps, and aborts on a bad box. No compiler sees it."""
    with tensor_map_boxes() as boxes:
        program = compile_for_gpu(op, *arguments, donate=donate, gpu=gpu)
    return program, boxes


def compile_(op, *arguments, donate=(), gpu="h100"):
    program, boxes = in_child(compile_with_boxes, op, *arguments, donate=donate, gpu=gpu)
    assert all(max(box) <= 256 for box in boxes), boxes
    for kernel in program.kernels:
        assert (kernel.architecture, kernel.spilled_bytes) == (ARCHITECTURES[gpu], 0), kernel.name
        assert kernel.shared_bytes <= 227 * 1024
        # Three warpgroups must start with all of an SM's registers, or `setmaxnreg` waits forever.
        assert "setmaxnreg" not in kernel.ptx or kernel.registers == 168
        assert_wgmma_is_waited_for(kernel.ptx)
        assert_tcgen05_is_waited_for(kernel.ptx)
        assert_shared_reads_end_before_writes(kernel.ptx)
        assert_vector_loads_may_be_aligned(kernel.ptx)
        assert_memory_is_touched_after_the_wait(kernel.sass)
        if re.search(r"_c[2-8]", kernel.name):
            assert_cluster_exchange_is_fenced(kernel.ptx)
    return program


def on_gpu(op):
    """Automatic choice leaves some cases to XLA, whose kernels must compile all the same."""
    return functools.partial(op, implementation="gpu")


def tensor_ops(program, name):
    (kernel,) = (kernel for kernel in program.kernels if name in kernel.name)
    return set(kernel.tensor_ops)


def names(program):
    return {re.sub(r"(_[htn]\d+)*_mosaic.*", "", kernel.name) for kernel in program.kernels}


def two_layers(x, weights, cache, *batch):
    def step(carry, layer):
        result = mla.attention_layer(carry[0], weights, carry[1], *batch, layer=layer)
        return (result.out, result.cache), None

    return jax.lax.scan(step, (x, cache), jnp.arange(2))[0]
