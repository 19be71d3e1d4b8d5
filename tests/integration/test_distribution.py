"""What users install, and what runs on a machine with little else."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import mla_jax as mla
from tests.support import ROOT

PACKAGES = "mla_jax", "pallas_kernels"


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


def test_the_sdist_has_the_whole_project_and_its_wheel_only_the_packages(tmp_path):
    source = tmp_path / "source"
    litter = shutil.ignore_patterns(".git", ".venv*", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(ROOT, source, ignore=litter)
    folders = ".ci", "benchmarks", "docs", "examples", "notebooks", "tests", *PACKAGES
    files = {
        path.relative_to(source).as_posix()
        for path in (*source.glob("*.md"), *(p for f in folders for p in (source / f).rglob("*")))
        if path.is_file()
    }
    # This builds the wheel from the sdist.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True)

    with tarfile.open(tmp_path / f"mla_jax-{mla.__version__}.tar.gz") as sdist:
        assert {"Makefile", *files} - {name.partition("/")[2] for name in sdist.getnames()} == set()
    (wheel,) = tmp_path.glob(f"mla_jax-{mla.__version__}-*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert shipped == {name for name in files if name.startswith(PACKAGES)}

    command = [sys.executable, "-c", "import mla_jax.__main__ as m; print(m.__file__)"]
    env = os.environ | {"PYTHONPATH": str(wheel)}
    assert wheel.name in subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
