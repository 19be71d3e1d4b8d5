"""For the tests that compile for TPUs."""

import functools
import re

CHIPS = "v5e", "v5p", "v6e", "v7x"


def largest_array(op):
    """Elements in the largest array that an op gives."""
    shapes = re.findall(r"\[([\d,]+)\]", op.result)
    return max(
        (functools.reduce(lambda n, d: n * int(d), s.split(","), 1) for s in shapes), default=1
    )
