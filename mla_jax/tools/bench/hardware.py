"""Peak figures for one core of each chip."""

from typing import NamedTuple


class Hardware(NamedTuple):
    bandwidth: float  # of HBM, in bytes a second
    peak: dict[str, float]  # operations a second; a type that is not listed runs as bfloat16
    clock: float = 0.0  # assumed, from the peak rate and the size of the matrix units
    delay_slots: int = 4  # bundles that still issue after a branch
    topology: str = ""


HARDWARE = {
    "v5e": Hardware(820e9, {"bfloat16": 197e12, "int8": 394e12}, 1.5e9, topology="v5e:2x2"),
    "v5p": Hardware(1230e9, {"bfloat16": 230e12, "int8": 459e12}, 1.75e9, topology="v5p:2x2x1"),
    "v6e": Hardware(
        1640e9,
        {"bfloat16": 920e12, "int8": 1840e12, "float8_e4m3fn": 920e12},
        1.75e9,
        topology="v6e:2x2",
    ),
    "v7x": Hardware(
        3700e9, {"bfloat16": 1155e12, "float8_e4m3fn": 2300e12}, 2.2e9, 6, topology="tpu7x:2x2x1"
    ),
    "h100": Hardware(3350e9, {"bfloat16": 989e12, "int8": 1979e12, "float8_e4m3fn": 1979e12}),
}
