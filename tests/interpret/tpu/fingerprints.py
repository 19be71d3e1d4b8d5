"""What the TPU compiler would get from each of `CALLS`. This lowers them, and needs no compiler.

Run it as a script to record `accepted/`, with `PYTHONPATH` on a checkout whose `make test-tpu` has
passed. So it uses only the package's public names, and none of the tests' helpers.
"""

import base64
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as spec
from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters.mlir import make_ir_context
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import mla_jax as mla

LEDGER = Path(__file__).with_name("accepted") / f"jax-{jax.__version__}.json"
DEVICES = {
    "v5e": AbstractDevice("TPU v5 lite", 1, "tpu"),
    "v5p": AbstractDevice("TPU v5", 2, "tpu"),
    "v6e": AbstractDevice("TPU v6 lite", 1, "tpu"),
    "v7x": AbstractDevice("TPU7x", 1, "tpu"),
}
BF16, F32, FP8, INT8 = "bfloat16", "float32", "float8_e4m3fn", "int8"


@functools.cache
def read_ledger():
    return json.loads(LEDGER.read_text())


class Kernel(NamedTuple):
    name: str
    fingerprint: str  # of the module and its launch, without names, dead code or repeats
    operations: frozenset[str]  # each with its types, without their sizes


def trace_for(chip, function, *arguments):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=DEVICES[chip])):
        traced = jax.jit(function).trace(*arguments)
        return traced, traced.lower(lowering_platforms=("tpu",))


def operations_in(root):
    found = []
    root.operation.walk(lambda operation: found.append(operation) or ir.WalkResult.ADVANCE)
    return found


def kernels_of(lowered):
    module = lowered.compiler_ir()
    return [_read(call) for call in operations_in(module) if "kernel_name" in call.attributes]


def _read(call):
    name = call.attributes["kernel_name"].value
    launch = json.loads(call.attributes["backend_config"].value)
    options = launch["custom_call_config"]
    options.pop("debug_locations", None)
    with make_ir_context() as context, ir.Location.unknown():
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(options.pop("body")))
        passes = "builtin.module(mosaic-serde{serialize=false},canonicalize,cse)"
        PassManager.parse(passes).run(module.operation)
        text = re.sub(r'message = ".*?"', "", str(module).replace(name, ""))
        operations = frozenset(map(_without_sizes, operations_in(module)))
    aliases = [str(call.attributes[key]) for key in call.attributes if "aliases" in key]
    whole = json.dumps([text, launch, _types(call), aliases], sort_keys=True)
    return Kernel(name, hashlib.sha256(whole.encode()).hexdigest()[:16], operations)


def _types(operation):
    return [str(value.type) for value in (*operation.operands, *operation.results)]


def _without_sizes(operation):
    """Control flow, and the dropping of an axis, do not depend on the elements."""
    types = () if operation.name.startswith(("scf.", "tpu.memref_squeeze")) else _types(operation)
    plain = (re.sub(r"\d+x|#tpu\.memory_space|!tpu\.", "", kind) for kind in types)
    return " ".join([operation.name, *dict.fromkeys(plain)])


def _ints(*shape):
    return spec(shape, jnp.int32)


def _batch(sequences, pages):
    return _ints(sequences, pages), _ints(sequences), _ints(sequences + 1)


def _weights(config, quant, layers=None, **options):
    make = functools.partial(mla.random_weights, config=config, quant=quant, **options)
    shapes = jax.eval_shape(make, jax.random.key(0))
    if layers is None:
        return shapes
    return jax.tree.map(lambda array: spec((layers, *array.shape), array.dtype), shapes)


def _cache(config, layout="packed", dtype=BF16, pages=4096, **options):
    options |= dict(layout=layout, dtype=dtype, scale=0.1 if dtype in (FP8, INT8) else None)
    return jax.eval_shape(lambda: mla.init_cache(config, pages, **options))


def _qkv(config, quant, tokens, cache=(), dtype=BF16, weights=(), **options):
    op = mla.mla_prolog if config.model_type == "deepseek_v4" else mla.mla_preprocess
    x = spec((tokens, config.hidden_size), dtype)
    table = spec((tokens, config.qk_rope_head_dim), F32)
    written = () if cache is None else (_cache(config, **dict(cache)), _ints(tokens))
    weights = _weights(config, quant, **dict(weights))
    return functools.partial(op, **options), x, weights, table, table, *written


def _matmul(quant, tokens, outputs, inputs):
    quantize = functools.partial(mla.quantize, quant=quant)
    projection = jax.eval_shape(quantize, spec((outputs, inputs), BF16))
    return mla.quant_matmul, spec((tokens, inputs), BF16), projection


def _write(tokens, layer=None, **cache):
    rows = spec((tokens, 512), BF16), spec((tokens, 64), BF16), _ints(tokens)
    return functools.partial(mla.write_cache, layer=layer), _cache(V3, **cache), *rows


def _reshape_and_cache(row, shape, dtype):
    return mla.reshape_and_cache, spec((14, *row), dtype), None, spec(shape, dtype), None, _ints(14)


def _attention(heads, tokens, sequences, keys, q_dtype=BF16, **cache):
    cache = _cache(V3, **cache)
    q = [spec((tokens, heads, width), q_dtype) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=0.1)
    return op, *q, cache, *_batch(sequences, keys // cache.page_size)


def _layer(config, quant, tokens, layers=None):
    x, weights = spec((tokens, config.hidden_size), BF16), _weights(config, quant, layers)
    op = functools.partial(mla.attention_layer, layer=None if layers is None else 1)
    return op, x, weights, _cache(config, num_layers=layers), *_batch(32 if layers else 8, 64)


V3, V4 = mla.preset("deepseek-v3"), mla.preset("deepseek-v4")
V3_16, LITE = mla.preset("deepseek-v3", num_attention_heads=16), mla.preset("deepseek-v2-lite")
DENSE_GLM = mla.preset("glm-5", model_type="glm4_moe_lite", index_topk=None)
NORMED = {"input_norm": True}
HAND_OVER = dict(head_major=True, return_q_latent=True, kv_dtype=FP8, kv_scale=0.1)
# Each repeats a test of `test_compiled_front.py`, `_writes.py` or `_attention.py`, with its chip.
CALLS = {
    "v5e preprocess int8, decode": lambda: _qkv(V3, "int8", 1),
    "v5p preprocess bf16": lambda: _qkv(V3_16, None, 8),
    "v6e preprocess fp8_block, prefill": lambda: _qkv(V3, "fp8_block", 4096),
    "v7x preprocess fp8": lambda: _qkv(V3, "fp8", 1),
    "v7x preprocess int8, prefill": lambda: _qkv(V3_16, "int8", 4096),
    "v5e preprocess static int8": lambda: _qkv(LITE, "int8_static", 5, weights=NORMED),
    "v5p preprocess float32": lambda: _qkv(V3, None, 8, {"dtype": F32}, F32),
    "v6e preprocess, fp8 rows": lambda: _qkv(V3, "int8", 32, {"dtype": FP8}),
    "v7x preprocess, split": lambda: _qkv(V3, "int8", 32, {"layout": "split", "dtype": INT8}),
    "v5e preprocess, no cache": lambda: _qkv(V3, "int8", 512, None, **HAND_OVER),
    "v5e prolog bf16, prefill": lambda: _qkv(V4, None, 4096),
    "v5p prolog fp8, prefill": lambda: _qkv(V4, "fp8", 4096),
    "v6e prolog int8": lambda: _qkv(V4, "int8", 32),
    "v5e matmul bf16": lambda: _matmul(None, 1, 7168, 16384),
    "v5p matmul int8": lambda: _matmul("int8", 4096, 2112, 7168),
    "v6e matmul fp8": lambda: _matmul("fp8", 1, 7168, 16384),
    "v7x matmul fp8_block": lambda: _matmul("fp8_block", 1, 7168, 16384),
    "v7x write packed": lambda: _write(1),
    "v7x write packed fp8": lambda: _write(300, dtype=FP8, pages=30_001),
    "v7x write transposed": lambda: _write(1, layout="transposed"),
    "v7x write nz": lambda: _write(300, layout="nz", dtype=INT8, pages=30_001),
    "v6e write stacked": lambda: _write(8, layer=1, pages=1024, num_layers=8),
    "v5e reshape_and_cache": lambda: _reshape_and_cache((8, 128), (4096, 16, 8, 128), BF16),
    "v5e attention, decode": lambda: _attention(128, 128, 128, 32_768),
    "v5p attention, prefill": lambda: _attention(16, 4096, 1, 131_072),
    "v5p attention float32": lambda: _attention(128, 9, 1, 128, F32, dtype=F32),
    "v7x attention fp8": lambda: _attention(16, 32, 8, 4096, dtype=FP8),
    "v7x attention, split": lambda: _attention(16, 32, 8, 4096, layout="split", dtype=INT8),
    "v5e layer V2-Lite": lambda: _layer(LITE, None, 1),
    "v5p layer GLM-5, dense": lambda: _layer(DENSE_GLM, "fp8_block", 512),
    "v7x layer GLM-4.7-Flash": lambda: _layer(mla.preset("glm-4.7-flash"), "fp8", 40),
    "v7x layer MiniCPM3": lambda: _layer(mla.preset("minicpm3"), "int8", 300),
    "v6e layer V3, stacked": lambda: _layer(V3, "int8", 32, layers=8),
}


def kernels_of_call(name):
    """With the automatic choice."""
    _, lowered = trace_for(name.split()[0], *CALLS[name]())
    return kernels_of(lowered)


def fingerprints(kernels):
    return sorted(f"{kernel.name} {kernel.fingerprint}" for kernel in kernels)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    found = {name: kernels_of_call(name) for name in CALLS}
    operations = {op for kernels in found.values() for k in kernels for op in k.operations}
    calls = {name: fingerprints(kernels) for name, kernels in found.items()}
    ledger = {"version": 1, "calls": calls, "operations": sorted(operations)}
    LEDGER.write_text(json.dumps(ledger, indent=1) + "\n")
