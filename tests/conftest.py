import os
import re

import jax
import pytest

from mla_jax.bench.child import NO_DEVICES
from pallas_kernels.compat import OLDEST_FOR_GPU

# Set before JAX starts a backend, or libtpu loads.
os.environ.update(
    NO_DEVICES,
    # Most of a test's time is LLVM's, on CPU programs that then run for milliseconds.
    XLA_FLAGS="--xla_backend_optimization_level=0",
)
jax.config.update("jax_platforms", "cpu")
# Each device brings a thread. The interpreter deadlocks if its mesh occupies them all.
jax.config.update("jax_num_cpu_devices", 10)

# Reasons for a refusal.
GPU_LIMITS = "float32 product", "output width, (1|130), ", "attention reads the layouts"

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def no_races(capsys):
    """The interpreter reports a race by printing it."""
    yield
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert "RACE DETECTED" not in printed, printed


@pytest.fixture(autouse=True, scope="module")
def forget_executables():
    """Keeps a worker's memory, and its count of mapped regions, from growing all run."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["xla", "tpu", *["gpu"] * (jax.__version_info__ >= OLDEST_FOR_GPU)])
def backend(request):
    """The keywords that name each implementation."""
    return {"implementation": request.param, "interpret": request.param != "xla"}


def pytest_itemcollected(item):
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    if backend == "tpu":
        item.add_marker(pytest.mark.tpu_interpreter)
    if backend == "gpu" and item.get_closest_marker("slow_on_gpu"):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A shared case that lies outside the GPU's column of the support matrix is skipped there."""
    try:
        return (yield)
    except ValueError as error:
        if re.match(f'implementation="gpu" cannot run: .*({"|".join(GPU_LIMITS)})', str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture
def compiles():
    """A list that gains an entry at each compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
