"""What users install, and what runs on a machine with little else."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import mla_jax as mla
from tests.support import ROOT


def run_python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.fixture
def bare_machine(tmp_path):
    """An environment in which modules that raise stand in for our other dependencies."""
    for name in ("safetensors", "huggingface_hub", "tqdm", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_check_needs_only_jax_numpy_and_chex(bare_machine):
    command = [sys.executable, "-m", "mla_jax", "check", "--only", "quant_matmul bf16, 3 tokens"]
    printed = subprocess.check_output(command, cwd=ROOT, env=bare_machine)
    assert printed.endswith(b"1 passed, 0 failed\n")


def test_the_tests_for_a_device_need_nothing_more_but_pytest(bare_machine):
    (paths,) = re.findall(r"pytest --device -n 8 (.*)", (ROOT / "docs/testing.md").read_text())
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", *paths.split()]
    env = bare_machine | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.check_output(command, cwd=ROOT, env=env)
    assert b"test_a_mixed_batch[xla" in printed


def test_the_wheel_has_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = ["-m", "pip", "wheel", "--no-deps", "--quiet", "--wheel-dir", tmp_path, source]
    subprocess.run([sys.executable, *build], check=True)
    (wheel,) = tmp_path.glob(f"mla_jax-{mla.__version__}-*.whl")
    packages = [ROOT / "mla_jax", ROOT / "pallas_kernels"]
    wanted = [
        path for p in packages for pattern in ("*.py", "py.typed") for path in p.rglob(pattern)
    ]
    assert {path.relative_to(ROOT).as_posix() for path in wanted} <= {
        *zipfile.ZipFile(wheel).namelist()
    }
    code, env = (
        "import mla_jax.__main__ as m; print(m.__file__)",
        os.environ | {"PYTHONPATH": str(wheel)},
    )
    assert wheel.name in run_python(code, cwd=tmp_path, env=env)
