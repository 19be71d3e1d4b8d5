"""Plants each fault in a copy of the project, and expects a test to fail. `make faults` runs it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults.planted import FAULTS, GPU
from tests.support import ROOT

# pytest cuts its summary to the terminal's width.
WIDE = os.environ | {"COLUMNS": "500"}


def first_failure(fault, python):
    """The summary of the test that notices the fault, or None if all pass."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        source = Path(copy, fault.path)
        source.write_text(source.read_text().replace(fault.right, fault.wrong))
        # The copy comes first on the path of `python -m`, ahead of the installed package.
        command = [python, "-m", "pytest", "-q", "-x", fault.folder, "-k", fault.tests]
        done = subprocess.run(command, cwd=copy, env=WIDE, capture_output=True, text=True)
    if done.returncode == pytest.ExitCode.OK:
        return None
    # A wrong value counts, as does a read that the interpreter finds out of bounds. Any other error
    # says that the fault no longer fits the source.
    failure = re.search(r"^FAILED (.*?) - (AssertionError|assert )", done.stdout, re.M)
    if re.search(r"^E +IndexError: Out-of-bounds read", done.stdout, re.M):
        failure = re.search(r"^FAILED (.*?) - ", done.stdout, re.M)
    if failure is None:
        raise RuntimeError(f"{fault.name}: no assertion failed\n{done.stdout}{done.stderr}")
    return failure[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-python", default=sys.executable, help="one with JAX 0.12 or newer")
    parser.add_argument("--only", default="", help="the faults whose names have this text")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if options.only in fault.name]
    if not faults:
        parser.error(f"--only is {options.only!r}, which no fault's name has")

    def run(fault):
        python = Path(options.gpu_python).absolute() if fault.folder == GPU else sys.executable
        test = first_failure(fault, python)
        print(f"caught: {fault.name}, by {test}" if test else f"MISSED: {fault.name}", flush=True)
        return test is not None

    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        caught = sum(pool.map(run, faults))
    print(f"{caught} of {len(faults)} faults caught")
    return 0 if caught == len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())
