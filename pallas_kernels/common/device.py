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
# The SMs of each Hopper, for one that is only named. The first pattern that matches holds.
_HOPPER_SMS = {r"\bH[18]00 PCIe": 114, r"\b(G?H200|H100|H800)": 132, r"\bH20": 78}
_HOPPER_SHARED_BYTES = 227 * 1024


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


def tpu_device(kind: str) -> Device:
    if kind not in _TPUS:
        raise Unsupported(f"the kernels are for TPU v5e, v5p, v6e and v7x, not {kind}")
    chip = pltpu.get_tpu_info_for_chip(_TPUS[kind], 1)
    # The compiler keeps some VMEM for itself.
    vmem_bytes = chip.vmem_capacity_bytes * 15 // 16
    return Device("tpu", kind, chip.num_cores, vmem_bytes, chip.smem_capacity_bytes)


def gpu_device(kind: str, sms: int | None = None) -> Device:
    """`sms` is the GPU's own count, which a MIG slice has fewer of than its name says."""
    if jax.__version_info__ < OLDEST_FOR_GPU:
        needed = ".".join(map(str, OLDEST_FOR_GPU))
        raise Unsupported(f"the GPU kernels need JAX {needed} or newer, not {jax.__version__}")
    for pattern, listed_sms in _HOPPER_SMS.items():
        if re.search(pattern, kind):
            # An abstract device that is written by hand often has one core, for want of a count.
            cores = listed_sms if sms is None or sms <= 1 else sms
            return Device("gpu", kind, cores, _HOPPER_SHARED_BYTES)
    raise Unsupported(f"the GPU kernels are for Hopper (H100, H200), not {kind}")


def interpreter(platform: str) -> Device:
    """The interpreters stand in for a TPU v6e and an H100."""
    device = tpu_device("TPU v6e") if platform == "tpu" else gpu_device("NVIDIA H100")
    return dataclasses.replace(device, interpret=True)
