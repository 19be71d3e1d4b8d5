import re
import runpy

import pytest

from mla_jax.models.presets import PRESETS
from tests.support import ROOT, SMALL_V3

EXAMPLES = ROOT / "examples"


def test_continuous_batching_reuses_pages(monkeypatch, capsys):
    monkeypatch.setitem(PRESETS, "deepseek-v2-lite", SMALL_V3)
    monkeypatch.setattr("sys.argv", ["example"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(EXAMPLES / "continuous_batching.py"), run_name="__main__")
    printed = capsys.readouterr().out
    pages = re.findall(r"\d+", " ".join(re.findall(r"joins with pages (.*)", printed)))
    assert len(pages) > len(set(pages))
    assert printed.count("leaves") == 6
