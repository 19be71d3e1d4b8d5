"""The plugin that gives a test its `backend`, and the markers that depend on it."""

import re

import jax
import pytest


def pytest_generate_tests(metafunc):
    """A test's folder chooses its backend."""
    if "backend" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("device"):
        names = ["xla", jax.default_backend()]
    else:
        folder = re.match("tests/interpret/(tpu|gpu)/", metafunc.definition.nodeid)
        names = [folder[1] if folder else "xla"]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """The keywords that name an implementation."""
    interpret = request.param != "xla" and not request.config.getoption("device")
    return {"implementation": request.param, "interpret": interpret}


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # `-m` reads the markers in this hook too.
def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        config.hook.pytest_deselected(items=[item for item in items if not backend_of(item)])
        items[:] = filter(backend_of, items)
        return
    for item in items:
        if any(backend_of(item) in marker.args for marker in item.iter_markers("slow_on")):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A case marked `refused_on` a backend passes there only if it is refused for that reason."""
    name = backend_of(item)
    reasons = dict(marker.args for marker in item.iter_markers("refused_on"))
    if name not in reasons:
        return (yield)
    with pytest.raises(ValueError, match=f'implementation="{name}" cannot run: .*{reasons[name]}'):
        yield
