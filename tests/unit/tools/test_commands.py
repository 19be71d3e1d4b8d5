import subprocess
import sys

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import selection
from mla_jax.__main__ import main
from mla_jax.tools.bench import cache_write
from tests.support import ROOT, SLOW

pytestmark = pytest.mark.usefixtures("small_models")


def test_bench_has_a_row_for_each_cache(monkeypatch, capsys):
    monkeypatch.setattr(cache_write, "CACHE_MIB", (1,))
    monkeypatch.setattr(cache_write, "LAYOUTS", {"split": cache_write.LAYOUTS["split"]})
    assert main(["bench", "cache"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1] for row in rows] == ["bfloat16", "float16", "float32", "float8_e4m3fn", "int8"]


@SLOW
def test_the_selection_table_has_a_row_for_each_kind_of_keys(monkeypatch, capsys):
    monkeypatch.setattr(selection, "CONTEXTS", (256,))
    assert benchmarks.main(["selection"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[:2] for row in rows] == [["bfloat16", "256"], ["float8_e4m3fn", "256"]]
    assert all(cell.isdecimal() for row in rows for cell in row[2:5])


def test_the_error_table_ranks_the_quantisers(capsys):
    assert main(["bench", "error"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    error = {(row[0], row[1]): float(row[-1].rstrip("%")) for row in rows}
    assert error["None", "normal"] < error["int8", "normal"] < error["fp8_block", "normal"]
    assert error["int8", "outliers"] > 2 * error["int8", "normal"]
    assert error["fp8", "outliers"] < 1.5 * error["fp8", "normal"]


@pytest.mark.parametrize(
    "arguments",
    [
        "bench --tokens 0",
        "bench --json no/such/file",
        "bench cache --tokens 1",
        "report",
        "check --only no_such",
    ],
)
def test_bad_options_are_refused_at_once(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("bench --plot times.png", "notebooks"),
        ("report --target v6e", "tpu"),
        ("report --target h100", "gpu-compiler"),
    ],
)
def test_a_missing_extra_is_installed_from_the_clone(monkeypatch, capsys, arguments, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"pip install -e '.[{extra}]' in your clone" in capsys.readouterr().err


def test_no_command_is_imported_until_it_runs():
    code = "import sys, mla_jax.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert [name for name in modules if name.startswith(("mla_jax.tools", "benchmarks"))] == []
