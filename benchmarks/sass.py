"""Reads the loops of a Hopper kernel from its SASS."""

import re
from typing import NamedTuple

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)
# An instruction's upper 64 bits stand on a line of their own.
_UPPER_WORD = re.compile(r"^\s+/\* (0x[0-9a-f]{16}) \*/", re.MULTILINE)
_BRANCH = re.compile(r"^@.*\bBRA\b.*\((\.L_x_\d+)\)")
_PRODUCT = re.compile(r"GMMA\.64x(\d+)x")
_LOAD = re.compile(r"\bLDG\.")


class Loop(NamedTuple):
    """One turn of an innermost loop, as one warp issues it."""

    instructions: int
    tensor_cycles: int  # A wgmma with N columns keeps the tensor cores busy for N / 2 cycles.
    stall_cycles: int  # the pauses that ptxas asks for after each instruction: a warp's least time
    barriers: int  # where warps wait for each other. Waiting for an mbarrier is not one.
    fences: int
    stores: bool  # whether results leave in each turn, which they do not in a main loop

    @property
    def instructions_a_cycle(self) -> float:
        return self.instructions / self.tensor_cycles


def parse(sass: str) -> tuple[list[str], dict[str, int]]:
    """From the output of `nvdisasm`: the instructions, and the one that each label marks."""
    code: list[str] = []
    labels = {}
    for label, text in _LINE.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            code.append(text)
    return code, labels


def product_loops(sass: str) -> list[Loop]:
    return _innermost_loops(sass, _PRODUCT)


def load_loops(sass: str) -> list[Loop]:
    """Those of a kernel without products, which load from global memory."""
    return _innermost_loops(sass, _LOAD)


def _innermost_loops(sass: str, having: re.Pattern[str]) -> list[Loop]:
    code, labels = parse(sass)
    stalls = [int(word, 16) >> 41 & 15 for word in _UPPER_WORD.findall(sass)]
    branches = [(_BRANCH.search(text), end) for end, text in enumerate(code)]
    spans = [(labels[m[1]], end) for m, end in branches if m and labels[m[1]] <= end]
    spans = [(start, end) for start, end in spans if having.search(" ".join(code[start:end]))]
    return [
        _summarise(code[start : end + 1], sum(stalls[start : end + 1]))
        for start, end in spans
        if not any(start <= a and b < end for a, b in spans)
    ]


def _summarise(body: list[str], stall_cycles: int) -> Loop:
    text = "\n".join(body)
    return Loop(
        instructions=len(body),
        tensor_cycles=sum(int(columns) // 2 for columns in _PRODUCT.findall(text)),
        stall_cycles=stall_cycles,
        barriers=len(re.findall(r"\bBAR\.", text)),
        fences=len(re.findall(r"\bMEMBAR\.", text)),
        stores="UTMASTG" in text,
    )
