"""`report`, for an H100."""

import json

from mla_jax.__main__ import main


def test_report(tmp_path, capsys):
    saved = tmp_path / "report.json"
    options = "--target h100 --quant float --ops matmul --tokens 8 --json"
    assert main(["report", *options.split(), str(saved)]) == 0
    (row,) = json.loads(saved.read_text())
    ((name, blocks),) = row["ours"]["blocks"].items()
    assert row["ours"]["launches"] == 1 <= row["plain"]["launches"]
    assert name.startswith("quant_matmul") and blocks >= 100
    assert f"blocks: {name} {blocks}" in capsys.readouterr().out
