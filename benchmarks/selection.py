"""Times the parts of V3.2's selection in a decode, at two contexts and beside tokamax's indexer."""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
from jax import Array, lax

import mla_jax as mla
from benchmarks.sparse import selection_workload
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.runtime import programs, timing
from mla_jax.runtime.programs import Call
from mla_jax.runtime.types import BF16, FP8
from mla_jax.tools.bench.workloads import Setup

CONTEXTS = 12_800, 128_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_main)


def _main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    platform = jax.default_backend()
    sequences = 8 if platform == "cpu" else 64
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(f"Selecting keys for {sequences} decodes of DeepSeek-V3.2: timed, in microseconds")
    columns = "scores", "top_k", "both", "tokamax"
    print(f"{'keys':15}{'context':>8}" + "".join(f"{name:>12}" for name in columns))
    for dtype in (BF16, FP8):
        for context in CONTEXTS:
            times = _time(Setup(platform, cache_dtype=dtype, context=context), sequences)
            cells = (
                f"{times[n].median * 1e6:12.0f}" if n in times else f"{'-':>12}" for n in columns
            )
            print(f"{dtype!s:15}{context:8}{''.join(cells)}", flush=True)
    return True


def _time(setup: Setup, sequences: int) -> dict[str, timing.Spread]:
    workload = selection_workload(setup, sequences)
    both, arguments = workload.ours, workload.ours.arguments
    k, scores = jax.eval_shape(both.function, *arguments).shape[1], run_scores(*arguments)
    calls = {
        "scores": Call(run_scores, arguments),
        "top_k": Call(
            lambda scores, lengths: mla.top_k(scores, k, lengths), (scores, arguments[4])
        ),
        "both": both,
    }
    # It takes only fp8 keys.
    if setup.cache_dtype == FP8 and importlib.util.find_spec("tokamax") is not None:
        calls["tokamax"] = tokamax_call(*arguments, k=k)
    layers = programs.count_layers(workload.floor_bytes)
    return timing.interleaved(
        {name: programs.JaxProgram(call, layers).timer() for name, call in calls.items()}
    )


def tokamax_call(
    q: Array,
    head_weights: Array,
    keys: mla.Cache,
    page_table: Array,
    kv_lens: Array,
    cu_q_lens: Array,
    *,
    k: int,
) -> Call:
    """The same decode. Its row is 128 codes, the scale's exponent, and padding to 256 bytes."""
    import tokamax

    codes, scales = keys.arrays
    exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)
    codes = lax.bitcast_convert_type(codes, jnp.uint8).reshape(*scales.shape, -1)
    rows = jnp.pad(jnp.concatenate([codes, exponents[..., None]], 2), [(0, 0), (0, 0), (0, 127)])
    pages, all_decodes = (
        rows.reshape(len(rows), -1, 4, rows.shape[2]),
        jnp.full(3, len(q), jnp.int32),
    )
    return Call(
        functools.partial(tokamax.ops.lightning_indexer, k=k),
        (q, head_weights, pages, kv_lens, page_table.reshape(-1), cu_q_lens, all_decodes),
    )
