"""The manual's pages, and their samples of Python."""

import re

import pytest

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def each_sample(*, with_engines):
    """Parametrises `code` over the samples that import an engine's package, or over the others."""
    samples = [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
        if bool(re.search("from (flax|tokamax|tpu_inference)", code)) == with_engines
    ]
    return pytest.mark.parametrize("code", samples)
