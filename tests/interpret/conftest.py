"""Each interpreter's `test_ops.py` stands for the tests of other folders that take `backend`."""

import pytest

from tests.support import ROOT

TESTS = ROOT / "tests"
PATTERNS = "ops/**/test_*.py", "families/test_*.py", "mesh/test_*.py", "**/test_trained_layers.py"


class SharedModules(pytest.File):
    def collect(self):
        for path in (path for pattern in PATTERNS for path in sorted(TESTS.glob(pattern))):
            name = path.relative_to(TESTS).as_posix()
            nodeid = f"{self.nodeid}::{name}"
            yield BackendTests.from_parent(self, path=path, name=name, nodeid=nodeid)


class BackendTests(pytest.Module):
    def collect(self):
        return [test for test in super().collect() if "backend" in test.fixturenames]


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name == "test_ops.py":
        return SharedModules.from_parent(parent, path=module_path)
    return None
