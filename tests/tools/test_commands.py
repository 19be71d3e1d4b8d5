import pytest

from mla_jax.__main__ import main
from mla_jax.tools.bench import cache_write, selection

pytestmark = pytest.mark.usefixtures("small_models")


def test_demo(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "RACE" not in printed
    assert printed.count("runs xla") == printed.count("runs tpu") == 2
    assert printed.count("the cache stayed in its buffer") == 8


def test_bench_has_a_row_for_each_cache(monkeypatch, capsys):
    monkeypatch.setattr(cache_write, "CACHE_MIB", (1,))
    monkeypatch.setattr(cache_write, "LAYOUTS", {"split": cache_write.LAYOUTS["split"]})
    assert main(["bench", "cache"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1] for row in rows] == ["bfloat16", "float16", "float32", "float8_e4m3fn", "int8"]


@pytest.mark.long
def test_the_selection_table_has_a_row_for_each_kind_of_keys(monkeypatch, capsys):
    monkeypatch.setattr(selection, "CONTEXTS", (256,))
    assert main(["bench", "selection"]) == 0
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
