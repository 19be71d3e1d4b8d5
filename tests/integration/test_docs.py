import re
from pathlib import Path

import pytest

from tests.integration.engines.clients import needs, tpu_inference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def marks(page, code):
    packages = [name for name in ("flax", "tokamax", "tpu_inference") if f"from {name}" in code]
    if packages:
        return [pytest.mark.engines, *map(needs, packages)]
    return [] if page.name == "README.md" else [pytest.mark.long]


SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=marks(page, code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs_and_checks_its_result(code):
    assert "assert " in code
    if "from tpu_inference" in code:
        tpu_inference("kernels")
    exec(code, {})


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text())
    assert [link for link in links if is_broken(*link)] == []
