"""A prefill and some decode steps at production sizes."""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.models.config import scales_q
from mla_jax.quant.schemes import SCHEMES
from mla_jax.tools.compare import as_rows, draw_without_ties, qkv_op, qkv_reference, worst_errors
from mla_jax.tuning import limits

_PROMPT_TOKENS = 40
_DECODE_STEPS = 3
_PAGE_SIZE = 128
_PAGE_TABLE = np.array([5, 2])
# The prompt ends a page and decoding starts the next.
_FIRST_POSITION = _PAGE_SIZE - _PROMPT_TOKENS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_main)
    add = parser.add_argument
    add("--checkpoint", metavar="PATH", help="a folder or hub id; by default, random weights")
    add("--layer", type=int, help="of the checkpoint (default: its first MLA layer)")
    add("--quant", choices=[*SCHEMES, "float"], help="default: the checkpoint's own, or int8")


def _main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    if options.checkpoint is None:
        if options.layer is not None:
            parser.error("--layer needs --checkpoint")
        return _show_all(_random_layers(options.quant or "int8"))
    try:
        weights = _load(options.checkpoint, options.layer, options.quant)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return _show_all({options.checkpoint: weights})


def _random_layers(quant: str) -> dict[str, mla.Weights]:
    key, kind = jax.random.key(0), None if quant == "float" else quant
    return {
        f"{name}, random {quant}": mla.random_weights(key, mla.preset(name), kind)
        for name in ("deepseek-v3", "deepseek-v4")
    }


def _load(checkpoint: str, layer: int | None, quant: str | None) -> mla.Weights:
    if layer is None:
        layer = next(iter(mla.CheckpointReader(checkpoint).mla_layers), 0)
    jnp.zeros(1).block_until_ready()  # so that JAX's own start-up is not counted
    memory, start = peak_memory(), time.perf_counter()
    weights = jax.block_until_ready(mla.load_layer(checkpoint, layer, quant=quant))
    print(
        f"Loaded layer {layer} in {time.perf_counter() - start:.1f} s. "
        f"Peak host memory grew by {(peak_memory() - memory) / 1e6:.0f} MB."
    )
    return weights


def peak_memory() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _show_all(layers: dict[str, mla.Weights]) -> bool:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print("Errors are relative L2, against the NumPy reference, of the worst of q and the cache.")
    passed = [_show(title, weights) for title, weights in layers.items()]
    print("\nAll steps match the reference." if all(passed) else "\nSome steps FAILED.")
    return all(passed)


def _show(title: str, weights: mla.Weights) -> bool:
    print(f"\n{title}: {qkv_op(weights).__name__}\n{weights!r}")
    passed = _serve(weights, layout=None)
    if jax.default_backend() == "cpu":
        print("  There is no accelerator, so the TPU kernel runs in its interpreter:")
        try:
            passed &= _serve(weights, layout="packed", implementation="tpu", interpret=True)
        except ValueError as refusal:  # such as float16 weights
            print(f"  {refusal}")
    return passed


def _serve(
    weights: mla.Weights,
    layout: str | None,
    implementation: str | None = None,
    interpret: bool = False,
) -> bool:
    config, op = weights.config, qkv_op(weights)
    cache = mla.init_cache(config, 8, _PAGE_SIZE, layout=layout)
    print(f"  {cache!r}")
    steps = [("prefill", np.arange(_FIRST_POSITION, _PAGE_SIZE))]
    steps += [("decode", np.array([_PAGE_SIZE + step])) for step in range(_DECODE_STEPS)]
    passed = True
    for step, (name, positions) in enumerate(steps):
        x = draw_without_ties(weights, len(positions), seed=step)
        slots = _PAGE_TABLE[positions // _PAGE_SIZE] * _PAGE_SIZE + positions % _PAGE_SIZE
        cos, sin = mla.rope_tables(config, positions)
        arguments = x, weights, cos, sin, cache, slots
        options: dict[str, object] = {"implementation": implementation, "interpret": interpret}
        if scales_q(config):
            options["positions"] = positions
        if step == 0:
            choice = mla.explain(op, *arguments, **options)
            print(f"  runs {choice.implementation}: {choice.reason}")
        address = cache.arrays[0].block_until_ready().unsafe_buffer_pointer()
        # Reading a copy leaves the cache free to be donated: NumPy may hold on to what it views.
        before = jax.tree.map(jnp.copy, cache)
        fields, want = qkv_reference(x, weights, cos, sin, before, slots, positions)
        got = op(*arguments, **options)
        assert got.cache is not None
        cache, pairs = got.cache, [(getattr(got, f), values) for f, values in fields.items()]
        for own, wanted in zip(cache.arrays, want.arrays, strict=True):
            pairs.append((as_rows(np.asarray(jnp.copy(own))), as_rows(np.asarray(wanted))))
        errors = worst_errors(pairs)
        stayed = cache.arrays[0].unsafe_buffer_pointer() == address
        place = "the cache stayed in its buffer" if stayed else "the cache MOVED"
        if interpret:
            stayed, place = True, "in simulated memory"
        print(f"    {name:8}{len(x):3} tokens   error {errors.overall:.1e}   {place}", flush=True)
        passed &= stayed and limits.FP8_CODES.allows(errors)
    return passed
