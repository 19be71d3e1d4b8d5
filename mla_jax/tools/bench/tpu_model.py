"""Models a TPU kernel's time by running the scalar half of its compiled program.

Loops, branches and DMAs all follow from scalar registers, so the bundles that are counted are
those that the chip would issue. The model is that:

- each bundle takes one cycle;
- DMAs share one queue that runs at the full bandwidth of HBM, with no latency;
- a wait for a DMA stalls the program until the DMA ends.

The program's own bounds checks are run too, and every DMA must have been waited for.
"""

import collections
import dataclasses
import functools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mla_jax.tools.bench.bundles import Instruction, Listing, register
from mla_jax.tools.bench.hardware import Hardware

_GRANULE = 32  # bytes, in which DMAs count
_WORD = 2**32
_SPACING = 2**17  # bases are odd multiples of this, so that none is a scaled other


class Step(NamedTuple):
    """One trip round the kernel's outermost loop, which is a step of its pipeline."""

    bundles: int
    hbm_bytes: int  # of the DMAs that it starts


class Modelled(NamedTuple):
    seconds: float
    hbm_bytes: int
    bundles: int
    steps: list[Step]


def _signed(value: int) -> int:
    return (value + _WORD // 2) % _WORD - _WORD // 2


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "smov": lambda a: a,
    "sadd": operator.add,
    "scalar_lea": operator.add,
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: (a % _WORD) * (b % _WORD) // _WORD,
    "sdiv": lambda a, b: (a % _WORD) // (b % _WORD),
    "srem": lambda a, b: (a % _WORD) % (b % _WORD),
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "smin": lambda a, b: min(a % _WORD, b % _WORD),
    "sshll": lambda a, b: a << b,
    "sshra": lambda a, b: a >> b,
    "sshrl": lambda a, b: a % _WORD >> b,
    "scalar_select": lambda condition, a, b: a if condition else b,
    "pmov": bool,
    "pneg": operator.not_,
    "por": lambda a, b: bool(a or b),
    "pnand": lambda a, b: not (a and b),
}
# They leave the flow of control alone: phis are resolved to registers, and floats only scale.
_INERT = ("sphi", "int_to_ptr", "sfence", "vsyncmov", "vsyncpa", "vtos", "smul.f32", "sadd.f32")


@dataclasses.dataclass
class _Semaphore:
    value: int = 0
    pending: collections.deque[tuple[float, int]] = dataclasses.field(
        default_factory=collections.deque
    )


class _Machine:
    def __init__(self, hardware: Hardware, scalars: dict[int, np.ndarray]) -> None:
        self.hardware, self.scalars = hardware, scalars
        self.registers: dict[str, int] = collections.defaultdict(int)
        self.smem: dict[int, int] = collections.defaultdict(int)
        self.semaphores: dict[int, _Semaphore] = collections.defaultdict(_Semaphore)
        self.bases: dict[str, int] = {}
        self.divider: collections.deque[int] = collections.deque()
        self.cycle = self.queue_free = 0.0
        self.hbm_bytes = 0

    def value(self, operand: str) -> int:
        return _reader(operand)(self)

    def base(self, name: str) -> int:
        """Only SMEM and semaphores are ever read, so other addresses may overlap."""
        return self.bases.setdefault(name, (2 * len(self.bases) + 1) * _SPACING)

    def execute(self, instruction: Instruction) -> int | None:
        """Returns the result, if there is one."""
        opcode, operands = instruction.opcode, instruction.operands
        family, *variant = opcode.split(".")
        if opcode.startswith(_INERT):
            return None
        if family == "scmp":
            a, b = (
                self.value(o) % _WORD if variant[1] == "u32" else self.value(o) for o in operands
            )
            return getattr(operator, variant[0])(a, b)
        if family in _ARITHMETIC:
            return _signed(_ARITHMETIC[family](*map(self.value, operands)))
        if family == "inlined_call_operand":
            return self._operand(variant[0], int(re.findall(r"index: (\d+)", operands[0])[0]))
        if opcode == "spop.drf":
            return _signed(self.divider.popleft())
        if family == "spop" or opcode == "vpop.sfrf":
            return 0  # This is a semaphore's last value, which `model` checks itself.
        if family == "sld":
            return self.smem[self.value(operands[0])]
        if family == "sst":
            address, _, value = operands[0].rpartition(" ")
            self.smem[self.value(address)] = self.value(value)
        elif family == "sdivrem":
            self._divide(variant[0], *map(self.value, operands))
        elif opcode == "dma.done.wait":
            self._wait(*map(self.value, operands))
        elif family == "dma":
            self._start_dma(variant[0], *map(self.value, operands[:4]))
        elif family == "vsyncadd":
            self.semaphores[self.value(operands[0])].value += self.value(operands[1])
        elif family == "shalt":
            raise ValueError("the kernel halted on one of its own checks")
        else:
            raise NotImplementedError(f"the model does not know the instruction {opcode}")
        return None

    def _divide(self, results: str, dividend: int, divisor: int) -> None:
        """The results queue up for `spop.drf`, the quotient first."""
        quotient, remainder = divmod(dividend % _WORD, divisor % _WORD)
        kept = {"Div": [quotient], "Rem": [remainder], "DivAndRem": [quotient, remainder]}
        self.divider.extend(kept[results])

    def _operand(self, space: str, index: int) -> int:
        if space not in ("hbm", "vmem", "smem"):  # a lone value, in a register
            return int(self.scalars[index].flat[0]) if index in self.scalars else 0
        if space == "smem":
            self._copy_in(index, 0, self.base(f"operand{index}"), self.scalars[index].size)
        return self.base(f"operand{index}")

    def _copy_in(self, index: int, start: int, target: int, words: int) -> None:
        values = self.scalars[index].ravel()[start : start + words].tolist()
        self.smem.update(enumerate(values, target))

    def _start_dma(self, route: str, source: int, granules: int, target: int, flag: int) -> None:
        if route.endswith("to_smem"):
            words = _GRANULE // 4
            for index in self.scalars:
                # Some chips scale an address to granules only as a DMA takes it.
                for scale in (1, 16):
                    if 0 <= (offset := source - scale * self.base(f"operand{index}")) < _SPACING:
                        self._copy_in(index, offset * words, target, granules * words)
        size = granules * _GRANULE if "hbm" in route or route == "general" else 0
        self.hbm_bytes += size
        cycles = size / self.hardware.bandwidth * self.hardware.clock
        self.queue_free = max(self.queue_free, self.cycle) + cycles
        self.semaphores[flag].pending.append((self.queue_free, granules))

    def _wait(self, flag: int, granules: int) -> None:
        semaphore = self.semaphores[flag]
        while semaphore.value < granules:
            if not semaphore.pending:
                raise ValueError("the kernel waits for a DMA that it never started")
            done, arrived = semaphore.pending.popleft()
            self.cycle, semaphore.value = max(self.cycle, done), semaphore.value + arrived


@functools.cache
def _reader(operand: str) -> Callable[[_Machine], int]:
    """For a sum of registers, allocations and constants: `[smem:[#allocation3 + %s7_s1]]`."""
    terms = re.findall(r"([-!]?) ?(%|#|\$?)(\w+)", operand.replace("smem:", ""))

    def read(machine: _Machine) -> int:
        total = 0
        for sign, kind, name in terms:
            if kind == "%":
                value = machine.registers[register(name)]
            else:
                value = machine.base(name) if kind == "#" else int(name, 0)
            total += -value if sign == "-" else not value if sign == "!" else value
        return _signed(total)

    return read


def model(listing: Listing, hardware: Hardware, scalars: dict[int, np.ndarray]) -> Modelled:
    """`scalars` has the values of the integer operands that the kernel reads, by their index."""
    machine, at, issued = _Machine(hardware, scalars), 0, 0
    jump: tuple[int, int] | None = None  # when, and where to
    trips: dict[tuple[int, int], list[Step]] = collections.defaultdict(list)
    while at < len(listing.bundles):
        results = []
        for instruction in listing.bundles[at]:
            if (
                instruction.guard
                and bool(machine.registers[instruction.guard]) != instruction.runs_if
            ):
                continue
            if instruction.opcode == "sbr.rel":
                region = int(instruction.operands[0].rpartition("region")[2])
                target = listing.region_starts[region]
                slots = listing.delay_slots(at, hardware.delay_slots)
                jump = issued + slots, target
                machine.cycle += hardware.delay_slots - slots  # The chip stalls for the rest.
                if target <= at:
                    trips[at - target, at].append(Step(issued, machine.hbm_bytes))
            elif (result := machine.execute(instruction)) is not None:
                results.append((instruction.result, result))
        machine.registers.update(results)  # a bundle reads all its operands first
        at, jump = (jump[1], None) if jump is not None and jump[0] == issued else (at + 1, jump)
        issued, machine.cycle = issued + 1, machine.cycle + 1
    if any(semaphore.pending or semaphore.value for semaphore in machine.semaphores.values()):
        raise ValueError("the kernel ended without waiting for all of its DMAs")
    totals = [Step(0, 0), *trips[max(trips, default=(0, 0))], Step(issued, machine.hbm_bytes)]
    steps = [Step(*step) for step in np.diff(totals, axis=0).tolist()]
    return Modelled(machine.cycle / hardware.clock, machine.hbm_bytes, issued, steps)
