"""`report`, for an H100."""

import json

from mla_jax.__main__ import main


def test_report(tmp_path, capsys):
    saved = tmp_path / "report.json"
    options = "--target h100 --ops matmul --tokens 8 --json"
    assert main(["report", *options.split(), str(saved)]) == 0
    (row,) = json.loads(saved.read_text())
    _, (name, blocks) = row["ours"]["blocks"].items()  # The first launch quantises x.
    assert row["ours"]["launches"] == 2 < row["plain"]["launches"]
    assert name.startswith("quant_matmul") and blocks >= 100
    assert f"{name} {blocks}" in capsys.readouterr().out
