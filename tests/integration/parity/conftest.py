import importlib.util
import os

import pytest

# make sets REQUIRE_EXTRAS where it installs the extra, so that these cannot be left out unnoticed.
if importlib.util.find_spec("transformers") is None and not os.environ.get("REQUIRE_EXTRAS"):
    collect_ignore_glob = ["*.py"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.extras)
