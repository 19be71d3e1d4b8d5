"""For the tests that compile for TPUs."""

import functools
import importlib.util
import os
import re

import pytest

CHIPS = "v5e", "v5p", "v6e", "v7x"

needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None and not os.environ.get("CI"),
    reason="libtpu, the TPU compiler, is only for Linux on x86-64",
)


def largest_array(op):
    """Elements in the largest array that an op gives."""
    shapes = re.findall(r"\[([\d,]+)\]", op.result)
    return max(
        (functools.reduce(lambda n, d: n * int(d), s.split(","), 1) for s in shapes), default=1
    )
