"""The shape of the code, as docs/architecture.md draws it."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import mla_jax as mla
from mla_jax.tools.catalog import all_checks
from tests.support import ROOT

SOURCES = [*ROOT.glob("mla_jax/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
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


def our_imports(paths=SOURCES):
    """Pairs of a module and one of ours that it imports, in a function's body too."""
    for path in paths:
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


def test_no_import_runs_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for module, imported in our_imports():
        graph.add(module, imported)
    assert len(list(graph.static_order())) > 200  # A circle raises, with its modules.


def files_that_match(pattern, paths):
    return {
        path.relative_to(ROOT).as_posix() for path in paths if re.search(pattern, path.read_text())
    }


def test_private_names_and_the_path_of_pallas_lie_in_one_module():
    private = r"\b(jax|pl|pltpu|plgpu|mgpu)\._(?!_)|jaxlib\.[a-z]"
    pattern = private + r"|jax(\.experimental)?(\.| import )(pallas|mosaic)"
    paths = [*SOURCES, *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert files_that_match(pattern, paths) == {"pallas_kernels/common/compat.py"}


def test_a_kernel_s_branches_have_names():
    assert files_that_match(r"def _\(|pl\.when\(.*\)\(lambda", SOURCES) == set()


def test_the_examples_use_public_names_alone():
    paths = list(ROOT.glob("examples/**/*.py"))
    assert {imported for _, imported in our_imports(paths)} == {"mla_jax"}
    used = {name for path in paths for name in re.findall(r"\bmla\.(\w+)", path.read_text())}
    assert "attention_layer" in used and used <= {*mla.__all__}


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
