"""Each interpreter's `test_ops.py` stands for the tests of other folders that take `backend`."""

import pytest

from tests.support import ROOT

OPS = ROOT / "tests/ops"
SHARED = {
    **{path.relative_to(OPS).as_posix(): path for path in sorted(OPS.rglob("test_*.py"))},
    "test_trained_layers.py": ROOT / "tests/integration/examples/test_trained_layers.py",
}


class SharedModules(pytest.File):
    def collect(self):
        for name, path in SHARED.items():
            nodeid = f"{self.nodeid}::{name}"
            yield BackendTests.from_parent(self, path=path, name=name, nodeid=nodeid)


class BackendTests(pytest.Module):
    def collect(self):
        return [test for test in super().collect() if "backend" in test.fixturenames]


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name == "test_ops.py":
        return SharedModules.from_parent(parent, path=module_path)
    return None
