"""A prefill and some decode steps at production sizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.cli.compare import QUANTIZED_LIMIT, front_op, run_front

_PROMPT_TOKENS = 40
_DECODE_STEPS = 3
_PAGE_SIZE = 128
_PAGE_TABLE = np.array([5, 2])
# The prompt ends a page and decoding starts the next.
_FIRST_POSITION = _PAGE_SIZE - _PROMPT_TOKENS


def run() -> bool:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print("Errors are relative L2, against the NumPy reference, of the worst of q and the cache.")
    passed = [
        show(
            f"{name}, random int8", mla.random_weights(jax.random.key(0), mla.preset(name), "int8")
        )
        for name in ("deepseek-v3", "deepseek-v4")
    ]
    print("\nAll steps match the reference." if all(passed) else "\nSome steps FAILED.")
    return all(passed)


def show(title: str, weights: mla.Weights) -> bool:
    print(f"\n{title}: {front_op(weights).__name__}, {weights!r}")
    passed = _serve(weights, layout=None)
    if jax.default_backend() == "cpu":
        print("  There is no accelerator, so the TPU kernel runs in its interpreter:")
        passed &= _serve(weights, layout="packed", implementation="tpu", interpret=True)
    return passed


def _serve(weights: mla.Weights, layout: str | None, **backend: Any) -> bool:
    config, op = weights.config, front_op(weights)
    cache = mla.init_cache(config, 8, _PAGE_SIZE, layout=layout)
    print(f"  {cache!r}")
    steps = [("prefill", np.arange(_FIRST_POSITION, _PAGE_SIZE))]
    steps += [("decode", np.array([_PAGE_SIZE + step])) for step in range(_DECODE_STEPS)]
    passed = True
    for step, (name, positions) in enumerate(steps):
        shape = len(positions), config.hidden_size
        x = jax.random.normal(jax.random.key(step + 1), shape, jnp.bfloat16)
        slots = _PAGE_TABLE[positions // _PAGE_SIZE] * _PAGE_SIZE + positions % _PAGE_SIZE
        if step == 0:
            tables = mla.rope_tables(config, positions)
            print(f"  runs {mla.explain(op, x, weights, *tables, cache, slots, **backend)}")
        address = cache.arrays[0].unsafe_buffer_pointer()
        cache, error = run_front(x, weights, positions, cache, slots, **backend)
        stayed = cache.arrays[0].unsafe_buffer_pointer() == address
        place = "the cache stayed in its buffer" if stayed else "the cache MOVED"
        if backend.get("interpret"):
            stayed, place = True, "in simulated memory"
        print(f"    {name:8}{len(x):3} tokens   error {error:.1e}   {place}", flush=True)
        passed &= stayed and error <= QUANTIZED_LIMIT
    return passed
