"""The shape of the code, as docs/architecture.md draws it."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache.row_formats import ROW_FORMATS, Field, RowFormat
from mla_jax.quant.schemes import SCHEMES, QuantScheme
from mla_jax.tools.catalog import all_checks
from tests import reference
from tests.batches import assert_attends, describe, queries
from tests.support import (
    BF16,
    FP8,
    INT8,
    SMALL_V3,
    assert_matches_reference,
    assert_same_bytes,
    inputs,
    normal,
    small_weights,
)

ROOT = Path(__file__).parent.parent
# A module may import from its own package, and from those of earlier levels.
LEVELS = [
    ["pallas_kernels.common"],
    ["pallas_kernels.tpu", "pallas_kernels.gpu"],
    ["pallas_kernels.quant_matmul"],
    ["pallas_kernels.qkv", "pallas_kernels.paged_attention"],
    ["pallas_kernels.*"],
    ["mla_jax.runtime"],
    ["mla_jax.quant"],
    ["mla_jax.models"],
    ["mla_jax.cache", "mla_jax.checkpoint"],
    ["mla_jax.ops"],
    ["mla_jax.layers", "mla_jax.ascend", "mla_jax.calibration"],
    ["mla_jax.parallel", "mla_jax.export", "mla_jax.tuning"],
    ["mla_jax"],
    ["mla_jax.tools"],
    ["mla_jax.__main__"],
]
LEVEL_OF = {package: level for level, packages in enumerate(LEVELS) for package in packages}
OPS = [
    name
    for name in mla.__all__
    if inspect.isfunction(op := getattr(mla, name))
    and "implementation" in inspect.signature(op).parameters
]


def package_of(module):
    """An op's cases lie in its folder, but belong to the tools."""
    return "mla_jax.tools" if module.endswith("cases") else ".".join(module.split(".")[:2])


def level_of(package):
    return LEVEL_OF.get(package) if package in LEVEL_OF else LEVEL_OF[f"{package.split('.')[0]}.*"]


def our_imports():
    for path in (*ROOT.glob("mla_jax/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    target = ROOT / node.module.replace(".", "/") / alias.name
                    is_module = target.is_dir() or target.with_suffix(".py").exists()
                    names.append(f"{node.module}.{alias.name}" if is_module else node.module)
            yield from ((module, n) for n in names if n.startswith(("mla_jax", "pallas_kernels")))


def test_imports_point_one_way():
    pairs = [
        (package_of(module), package_of(imported), module) for module, imported in our_imports()
    ]
    assert len(pairs) > 500
    assert [
        (module, theirs)
        for own, theirs, module in pairs
        if own != theirs and level_of(theirs) >= level_of(own)
    ] == []


def test_a_reference_shares_no_arithmetic():
    of_references = {
        imported for module, imported in our_imports() if module.endswith(".reference")
    }
    arithmetic = (".xla", ".op", ".tile_math", ".row_codecs", ".softmax", ".masks")
    assert of_references and not [name for name in of_references if name.endswith(arithmetic)]


@pytest.mark.parametrize("name", OPS)
def test_an_op_has_a_folder_a_method_and_cases(name):
    folder = Path(inspect.getfile(getattr(mla, name))).parent
    assert folder.name == name
    assert {"op.py", "reference.py", "sharding.py"} <= {path.name for path in folder.iterdir()}
    method = inspect.signature(getattr(mla.Parallel, name)).parameters
    assert list(method.values())[1:] == list(
        inspect.signature(getattr(mla, name)).parameters.values()
    )
    assert any(name in case.name for case in all_checks())


def test_a_kind_of_quantisation_is_one_record(monkeypatch, backend):
    monkeypatch.setitem(SCHEMES, "int8_weights_only", QuantScheme(codes=INT8))
    weights = small_weights(quant="int8_weights_only")
    assert (weights.down.kv_down.weight.dtype, weights.down.kv_down.quantizer) == (INT8, None)
    x, cos, sin = inputs(SMALL_V3, 3)
    assert_matches_reference(x, weights, cos, sin, backend)


def test_a_row_format_is_one_record(monkeypatch, backend):
    monkeypatch.setitem(
        ROW_FORMATS, "fp8_latent", RowFormat(Field(FP8, is_scaled=True), Field(BF16))
    )
    pages, batch = describe([(2, 9)], 128)
    cache = mla.init_cache(SMALL_V3, pages, dtype="fp8_latent", scale=2**-5)
    assert [array.dtype for array in cache.arrays] == [FP8, BF16]
    rows, slots = (normal(9, 128), normal(9, 32)), batch[0][0, 0] * 128 + np.arange(9)
    want = reference.write_cache(cache, *rows, slots)
    cache = mla.write_cache(cache, *rows, slots, **backend)
    assert_same_bytes(cache, want)
    assert_same_bytes(mla.read_cache(cache, slots)[1].astype(BF16), rows[1])
    assert_attends(queries(SMALL_V3, 2), cache, batch, backend)
