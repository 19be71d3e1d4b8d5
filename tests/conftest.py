import gc
import os
import shutil

import jax
import pytest

from mla_jax.models.presets import PRESETS
from mla_jax.runtime import programs
from mla_jax.tools.workers import NO_DEVICES
from pallas_kernels.common.device import HOPPER, interpreter

pytest.register_assert_rewrite(
    "tests.support",
    "tests.batches",
    "tests.v4",
    "tests.compile.gpu.programs",
    "tests.compile.gpu.ptx",
    "tests.interpret.hosts",
)
pytest_plugins = ["tests.backends", "tests.tuning"]

# Most of a test's time is LLVM's, on CPU programs that then run for milliseconds.
QUICK_COMPILES = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
    QUICK_COMPILES.append("--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="store_true",
        help="run the tests that take a backend, and no others, on this machine's TPU or GPU",
    )


def pytest_configure(config):
    """This comes before JAX starts a backend, or libtpu loads."""
    if config.getoption("device"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
        if jax.default_backend() == "cpu":
            raise pytest.UsageError("--device was given, but JAX finds no TPU or GPU")
        return
    os.environ.pop("TQDM_DISABLE", None)  # A test reads the loader's progress.
    os.environ.update(NO_DEVICES, XLA_FLAGS=" ".join(QUICK_COMPILES))
    # Each worker has one core, where the spinning threads of PyTorch and BLAS only get in the way.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    jax.config.update("jax_platforms", "cpu")
    # Each device brings a thread. The interpreter deadlocks if its mesh occupies them all.
    jax.config.update("jax_num_cpu_devices", 10)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of the imports too."""
    gc.freeze()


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


@pytest.fixture
def small_models(monkeypatch):
    """The commands then run in seconds."""
    # pytest must first know to rewrite the asserts of this module.
    from tests.support import SMALL_V3, SMALL_V32, changed
    from tests.v4 import v4_config

    monkeypatch.setitem(PRESETS, "deepseek-v3", SMALL_V3)
    monkeypatch.setitem(PRESETS, "deepseek-v4", v4_config(0, o_groups=1))
    monkeypatch.setitem(PRESETS, "deepseek-v4-compressed", v4_config(4, o_groups=1))
    monkeypatch.setitem(PRESETS, "deepseek-v3.2", SMALL_V32)
    monkeypatch.setitem(PRESETS, "glm-5", changed(SMALL_V32, indexer_rope_interleave=True))
    monkeypatch.setattr(programs, "_MOST_LAYERS", 2)


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """The folder of a trained model, as the example rewrites it. This downloads 0.3 GB, once."""
    import smollm2_to_mla

    folder = tmp_path_factory.mktemp("smollm2")
    smollm2_to_mla.convert(folder)
    yield str(folder)
    shutil.rmtree(folder)


@pytest.fixture
def retrace():
    """A patch reaches only the programs that are traced afresh."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def in_threads(retrace, monkeypatch):
    """Each warpgroup has a thread, so the race detector sees them all."""
    monkeypatch.setattr("pallas_kernels.gpu.launch.REPLAY_THREADS", False)


@pytest.fixture
def in_threads_on_two_sms(in_threads, monkeypatch):
    """A block then has several tasks."""
    monkeypatch.setattr("pallas_kernels.common.device._GPUS", {"H100": (HOPPER, 2)})


@pytest.fixture
def blocks_in_reverse(retrace, monkeypatch):
    """The interpreter runs blocks in order, so a later one may mend a stray write of another."""
    forwards = jax.lax.axis_index

    def axis_index(name):
        return jax.lax.axis_size(name) - 1 - forwards(name) if name == "block" else forwards(name)

    monkeypatch.setattr(jax.lax, "axis_index", axis_index)


@pytest.fixture
def on_a_tpu(retrace, monkeypatch):
    """Calls are planned as on a v6e. Its kernels are then interpreted, and XLA runs on the CPU."""
    from tests.support import targeting

    monkeypatch.setattr("mla_jax.runtime.stages.tpu_device", lambda kind: interpreter("tpu"))
    with targeting("TPU v6 lite"):
        yield
