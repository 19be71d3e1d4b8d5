import os
import re

# libtpu reads these once, as it loads. With them it compiles for any chip, and asks no server.
os.environ.update(
    JAX_PLATFORMS="cpu",
    # Each device brings a thread. The interpreter deadlocks if its mesh occupies them all.
    JAX_NUM_CPU_DEVICES="8",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    # Most of a test's time is LLVM's, on CPU programs that then run for milliseconds.
    XLA_FLAGS="--xla_backend_optimization_level=0",
)

import jax
import pytest

from pallas_kernels.compat import OLDEST_FOR_GPU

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A shared case that lies outside the GPU's column of the support matrix is skipped there."""
    try:
        return (yield)
    except ValueError as error:
        if re.match(f'implementation="gpu" cannot run: .*({"|".join(GPU_LIMITS)})', str(error)):
            pytest.skip(str(error))
        raise
