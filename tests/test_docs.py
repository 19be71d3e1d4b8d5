import re
from pathlib import Path

import pytest

from tests.engines.clients import needs, tpu_inference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def marks(code):
    packages = [name for name in ("flax", "tokamax", "tpu_inference") if f"from {name}" in code]
    return [pytest.mark.engines, *map(needs, packages)] if packages else []


SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=marks(code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs_and_checks_its_result(code):
    assert "assert " in code
    if "from tpu_inference" in code:
        tpu_inference("kernels")
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
