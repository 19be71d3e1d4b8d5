"""What users install, and the names that they may rely on."""

import dataclasses
import inspect
import re

import jax
import pytest

import mla_jax as mla
from mla_jax import ascend
from tests.shapes import V3, cache_shapes, weight_shapes
from tests.support import ROOT

PINNED = ROOT / "tests/unit/public_api.txt"  # Run this module to write it again.
RECORDS = (
    mla.Cache,
    mla.PreprocessResult,
    mla.PrologResult,
    mla.AttentionResult,
    mla.IndexerResult,
    mla.LayerResult,
    mla.PlainResult,
    mla.Choice,
)


def public_api():
    def signature(function):
        bare = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
        parameters = (p.replace(annotation=p.empty) for p in bare.parameters.values())
        return str(bare.replace(parameters=parameters))

    for module in (mla, ascend):
        for name in module.__all__:
            value = getattr(module, name)
            is_opaque = value in RECORDS or value in (
                mla.Projection,
                mla.Weights,
            )  # made by functions, never directly
            yield f"{module.__name__}.{name}{'' if is_opaque else signature(value)}"
    for kind in (mla.Parallel, mla.Cache, mla.Config, mla.CheckpointReader):
        for name, member in vars(kind).items():
            if name[0] != "_" and isinstance(member, property):
                yield f"{kind.__name__}.{name}"
            elif name[0] != "_" and inspect.isfunction(member):
                yield f"{kind.__name__}.{name}{signature(member)}"
    yield f"Weights.to_arrays{signature(mla.Weights.to_arrays)}"
    for record in RECORDS:
        yield from (f"{record.__name__}.{field.name}" for field in dataclasses.fields(record))


def test_the_public_api_is_as_pinned():
    """A line of the file may grow optional arguments. Any other change to one breaks programs."""
    assert list(public_api()) == PINNED.read_text().splitlines()


def described(function):
    """The names in its docstring's `Args` or backticks, and in those of the functions it cites."""
    text = inspect.getdoc(function)
    names = {*re.findall(r"^  \**(\w+):", text, re.M), *re.findall(r"`\**(\w+)`", text)}
    cited = re.search(r"The arguments are those of (.*?`)\.", " ".join(text.split()))
    own = ascend if "ascend" in function.__module__ else mla
    for package, name in re.findall(r"`(mla_jax\.)?(\w+)`", cited[1] if cited else ""):
        names |= described(getattr(mla if package else own, name))
    return names


@pytest.mark.parametrize("module", [mla, ascend], ids=lambda module: module.__name__)
def test_docstrings_describe_every_argument(module):
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    # `explain` and `autotune` hand these on to the op.
    passed_on = {"args", "kwargs"}
    missing = {
        function.__name__: {*inspect.signature(function).parameters}
        - described(function)
        - passed_on
        for function in functions
    }
    assert {name: lacking for name, lacking in missing.items() if lacking} == {}


@pytest.mark.parametrize("module", [mla, ascend], ids=lambda module: module.__name__)
def test_docstrings_say_what_is_returned_and_raised(module):
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    assert [
        f"{function.__name__} lacks {section}"
        for function in functions
        for section in ("Returns:", "Raises:")
        if section not in inspect.getdoc(function)
    ] == []


def test_no_message_or_page_names_a_package_that_is_not_ours():
    """`mla-jax` on PyPI is a stranger's. Ours is installed from a clone."""
    patterns = "*.md", "docs/*.md", "notebooks/*.ipynb", "[bemp]*/**/*.py"
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert len(paths) > 200
    assert [
        path
        for path in paths
        if re.search(r"install\W+(-\w )*\W*(?<![/.])mla.jax", path.read_text())
    ] == []


def test_summaries_have_shapes_dtypes_and_bytes():
    assert "128 heads of 192" in repr(V3) and "1,152 bytes" in repr(V3)
    assert repr(cache_shapes(V3)) == "Cache('packed', bfloat16[4096, 64, 2, 640], 671.1 MB)"
    lines = [line.split(None, 1) for line in repr(weight_shapes(V3, "int8")).splitlines()]
    assert " ".join(dict(lines)["q_down"].split()) == "int8[1536, 7168] 11.0 MB"
    specs = jax.tree.map(lambda _: jax.P(), weight_shapes(V3, "int8"))
    assert repr(specs).startswith("Weights(deepseek_v3")


def test_a_cache_that_cannot_fit_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match=r"num_pages is 16000000, which takes 2,359.3 GB"):
        mla.init_cache(V3, 16_000_000)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
