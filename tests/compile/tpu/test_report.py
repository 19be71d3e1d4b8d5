"""`report`, and its model of a kernel's time."""

import json

import numpy as np
import pytest

from mla_jax.__main__ import main
from mla_jax.tools.bench import report
from mla_jax.tools.catalog import BENCHMARKS
from mla_jax.tools.workers import in_child


@pytest.mark.parametrize(("chip", "name"), [("v5e", "v3"), ("v6e", "v3-16"), ("v6e", "v4")])
def test_decode_is_modelled_near_the_roofline(chip, name):
    found = in_child(report.measure, report.Row(chip, BENCHMARKS[name], 32))
    assert 1 <= found["moved_bytes"] / found["floor_bytes"] <= 1.05
    assert 1 <= found["modelled_seconds"] / found["roofline_seconds"] <= 1.15


def test_report(tmp_path, capsys):
    saved = tmp_path / "report.json"
    options = "--target v7x --quant fp8 --ops matmul --tokens 8 --json"
    assert main(["report", *options.split(), str(saved)]) == 0
    (row,) = json.loads(saved.read_text())
    assert row["ours"]["launches"] == 1 < row["plain"]["launches"]
    assert np.sum(row["ours"]["step_bundles"]) > 1000
    assert "modelled, at 2.2 GHz" in capsys.readouterr().out
