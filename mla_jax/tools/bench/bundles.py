"""Reads the TPU compiler's listing of a kernel's scheduled VLIW bundles."""

import dataclasses
import re
from typing import NamedTuple

_ADDRESS = re.compile(r"^ *(?:0x[0-9a-f]+|0) (?:[A-Z]{2}| {2}):[ >]*(?=\{)", re.M)
_COMMENT = re.compile(r"/\*.*?\*/", re.S)
# Only a comment says which results a division leaves, so it is moved into the opcode.
_DIVISION = re.compile(r"sdivrem\.u32([^;}/]*)/\* k(Div|Rem|DivAndRem) \*/")
_INSTRUCTION = re.compile(r"\s*%(\w+) = ([\w.]+)(.*)", re.S)
_GUARD = re.compile(r"\((!?)%(p\w+)(?:, %\w+)?\),?")
_ATTRIBUTE = re.compile(r"\[(?:thread|resolvable):\S+|(?<=\d) \[#allocation\d+\]")


class Instruction(NamedTuple):
    result: str
    opcode: str
    guard: str | None  # a predicate register
    runs_if: bool  # what the guard must hold
    operands: list[str]


@dataclasses.dataclass
class Listing:
    bundles: list[list[Instruction]]  # without their vector instructions
    region_starts: dict[int, int]
    region_ends: set[int]
    vector_spills: int  # stores to spill slots, in the whole program

    def delay_slots(self, branch: int, most: int) -> int:
        """The bundles after a branch that still issue. They end a region; v7x may have fewer."""
        if branch + most in self.region_ends:
            return most
        for slots in range(1, most):
            if branch + slots in self.region_starts.values():
                break
            if branch + slots in self.region_ends:
                return slots
        return 0


def parse(text: str) -> Listing:
    listing = Listing(
        [], {}, set(), len(re.findall(r"= vst\S* \[vmem:\[#allocation\d+_spill", text))
    )
    for index, bundle in enumerate(_ADDRESS.split(text)[1:]):
        for region in re.findall(r"Start(?:/End empty)? region (\d+)", bundle):
            listing.region_starts[int(region)] = index
        if "End region" in bundle:
            listing.region_ends.add(index)
        code = _COMMENT.sub("", _DIVISION.sub(r"sdivrem.\2\1", bundle))
        found = map(_INSTRUCTION.match, code[1 : code.rindex("}")].split(";;"))
        listing.bundles.append([_instruction(m) for m in found if m and _is_scalar(m[1], m[2])])
    return listing


def _is_scalar(result: str, opcode: str) -> bool:
    return opcode[0] != "v" or opcode == "vsyncadd" or result[0] in "sp"


def _instruction(match: re.Match[str]) -> Instruction:
    result, opcode, rest = match.groups()
    guard, rest = _GUARD.search(rest), _ATTRIBUTE.sub("", _GUARD.sub("", rest))
    operands = (
        [rest] if opcode.startswith("inlined") else [part.strip() for part in rest.split(",")]
    )
    if guard is None:
        return Instruction(register(result), opcode, None, True, operands)
    return Instruction(register(result), opcode, register(guard[2]), not guard[1], operands)


def register(name: str) -> str:
    """The machine's register behind a value: `s3` for `s1024_s3`."""
    physical = name.rpartition("_")[2]
    return name[0] + physical.lstrip("sp") if "_" in name else name
