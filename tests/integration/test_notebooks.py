import json

import nbclient
import nbformat
import pytest

from tests.support import ROOT, SLOW

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# These take a trained model through minutes of steps.
MARKS = dict.fromkeys(("3_quantisation", "4_generating_text"), SLOW)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def count_plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_with_its_plots(path):
    notebook = json.loads(path.read_text())
    assert count_plots(notebook) > 0
    assert not any(
        o["output_type"] == "error" or o.get("name") == "stderr" for o in outputs(notebook)
    )


@pytest.mark.parametrize(
    "path", [pytest.param(p, id=p.stem, marks=MARKS.get(p.stem, ())) for p in NOTEBOOKS]
)
def test_it_runs(path):
    notebook = nbformat.read(path, as_version=4)
    committed = count_plots(notebook)
    nbclient.execute(notebook, cwd=path.parent)
    assert count_plots(notebook) == committed
