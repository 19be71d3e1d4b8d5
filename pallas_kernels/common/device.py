"""The device that a kernel is tiled and built for."""

import dataclasses
import re

import jax

from pallas_kernels.common.compat import OLDEST_FOR_GPU, pltpu

# By JAX's `device_kind`. Older chips have no int8 matmul, and too little VMEM.
_TPUS = {
    "TPU v5 lite": pltpu.ChipVersion.TPU_V5E,
    "TPU v5e": pltpu.ChipVersion.TPU_V5E,
    "TPU v5": pltpu.ChipVersion.TPU_V5P,
    "TPU v5p": pltpu.ChipVersion.TPU_V5P,
    "TPU v6 lite": pltpu.ChipVersion.TPU_V6E,
    "TPU v6e": pltpu.ChipVersion.TPU_V6E,
    "TPU7x": pltpu.ChipVersion.TPU_7X,
}
HOPPER, B200, B300 = (9, 0), (10, 0), (10, 3)  # compute capabilities
# Those and the SMs, for a GPU that is only named. The first pattern that matches holds.
_GPUS = {
    r"\bH[18]00 PCIe": (HOPPER, 114),
    r"\b(G?H200|H100|H800)": (HOPPER, 132),
    r"\bH20": (HOPPER, 78),
    r"\bG?B[12]00": (B200, 148),
    r"\bG?B300": (B300, 148),
}
_GPU_SHARED_BYTES = 227 * 1024


class Unsupported(Exception):
    """Raised by planning, for what a kernel cannot take. The message says why."""


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    cores: int  # a GPU's SMs; the TPU kernels use one core
    on_chip_bytes: int  # the VMEM that a kernel may use, or the shared memory of a block
    scalar_bytes: int = 0  # a TPU's SMEM
    interpret: bool = False
    capability: tuple[int, ...] = ()  # a GPU's

    @property
    def is_blackwell(self) -> bool:
        return self.capability in (B200, B300)


def tpu_device(kind: str) -> Device:
    if kind not in _TPUS:
        raise Unsupported(f"the kernels are for TPU v5e, v5p, v6e and v7x, not {kind}")
    chip = pltpu.get_tpu_info_for_chip(_TPUS[kind], 1)
    # The compiler keeps some VMEM for itself.
    vmem_bytes = chip.vmem_capacity_bytes * 15 // 16
    return Device("tpu", kind, chip.num_cores, vmem_bytes, chip.smem_capacity_bytes)


def gpu_device(kind: str, sms: int | None = None, capability: tuple[int, ...] = ()) -> Device:
    """What the GPU itself tells counts first. Names mislead, and a MIG slice has fewer SMs."""
    if jax.__version_info__ < OLDEST_FOR_GPU:
        needed = ".".join(map(str, OLDEST_FOR_GPU))
        raise Unsupported(f"the GPU kernels need JAX {needed} or newer, not {jax.__version__}")
    named = (own for pattern, own in _GPUS.items() if re.search(pattern, kind))
    listed_capability, listed_sms = next(named, ((), 1))
    capability = capability or listed_capability
    if capability not in (HOPPER, B200, B300):
        raise Unsupported(
            f"the GPU kernels are for Hopper and Blackwell, of compute capability 9.0, 10.0 or "
            f"10.3, not {kind}"
        )
    # An abstract device that is written by hand often has one core, for want of a count.
    cores = listed_sms if sms is None or sms <= 1 else sms
    return Device("gpu", kind, cores, _GPU_SHARED_BYTES, capability=capability)


def interpreter(platform: str) -> Device:
    """The interpreters stand in for a TPU v6e and an H100."""
    device = tpu_device("TPU v6e") if platform == "tpu" else gpu_device("NVIDIA H100")
    return dataclasses.replace(device, interpret=True)
