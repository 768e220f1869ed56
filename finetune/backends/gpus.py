"""The GPUs that are known by name.

Peaks are dense, with float32 accumulation, as in NVIDIA's data sheets and architecture papers.
Memory is what PyTorch can use, which is less than the size that a GPU is sold by.
"""

import re
from typing import NamedTuple

from finetune.errors import UserError, brief

_PCIE_4 = 32  # GB/s


class Gpu(NamedTuple):
    name: str
    gib: float
    capability: tuple[int, int]
    # In TFLOP/s:
    peak_16_bit: float
    peak_fp8: float | None
    peak_float32: float  # without tensor cores
    bandwidth: float  # GB/s from its own memory
    link: float  # GB/s from its neighbours, over NVLink where it always has that, or else PCIe


GPUS = (
    Gpu("T4", 14.5, (7, 5), 65, None, 8.1, 320, 16),
    Gpu("L4", 22, (8, 9), 121, 242, 30.3, 300, 32),
    Gpu("A10", 22, (8, 6), 125, None, 31.2, 600, 32),
    Gpu("A10G", 22, (8, 6), 70, None, 35, 600, 32),
    Gpu("A40", 44.3, (8, 6), 150, None, 37.4, 696, 32),
    Gpu("L40S", 44.3, (8, 9), 362, 733, 91.6, 864, 32),
    Gpu("A100", 79.1, (8, 0), 312, None, 19.5, 2039, 300),
    Gpu("A100 40GB", 39.3, (8, 0), 312, None, 19.5, 1555, 300),
    Gpu("H100", 79.1, (9, 0), 989, 1979, 67, 3350, 450),
    Gpu("H100 PCIe", 79.1, (9, 0), 756, 1513, 51, 2000, 64),
    Gpu("H100 NVL", 93, (9, 0), 835, 1671, 60, 3900, 64),
    Gpu("H200", 139.7, (9, 0), 989, 1979, 67, 4800, 450),
    Gpu("H200 NVL", 139.7, (9, 0), 835, 1671, 60, 4800, 64),
    Gpu("GH200", 94.5, (9, 0), 989, 1979, 67, 4000, 50),
    Gpu("B200", 178.3, (10, 0), 2250, 4500, 75, 8000, 900),
    Gpu("GB200", 184, (10, 0), 2500, 5000, 80, 8000, 900),
    Gpu("RTX A6000", 47.4, (8, 6), 155, None, 38.7, 768, 32),
    Gpu("RTX 3090", 23.5, (8, 6), 71, None, 35.6, 936, 32),
    Gpu("RTX 4090", 23.5, (8, 9), 165, 330, 82.6, 1008, 32),
    Gpu("RTX 5090", 31.3, (12, 0), 210, 419, 105, 1792, 64),
)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def recognised(device_name: str) -> Gpu | None:
    """Returns the GPU that CUDA gives this name, if it is known."""
    words = set(_words(device_name))
    is_slice = any(re.fullmatch(r"\d+[qc]", word) for word in words)  # a vGPU, such as A10-4Q
    if is_slice or words & {"laptop", "mig"}:  # these are much smaller than their namesakes
        return None
    matches = [gpu for gpu in GPUS if words.issuperset(_words(gpu.name))]
    found = max(matches, key=lambda gpu: len(gpu.name), default=None)
    if found and "pcie" in words and "PCIe" not in found.name:
        return found._replace(link=min(found.link, _PCIE_4))
    return found


def named(name: str) -> Gpu:
    """Returns the GPU for `--gpu`, which ignores case, spaces and hyphens."""

    def squeezed(text: str) -> str:
        return "".join(_words(text)).removeprefix("rtx")

    for gpu in GPUS:
        if isinstance(name, str) and squeezed(name) == squeezed(gpu.name):
            return gpu
    known = ", ".join("-".join(_words(gpu.name)) for gpu in GPUS)
    raise UserError(
        f"--gpu: {brief(name, 40)} is not known. Choose from {known}. "
        "For another GPU, give --memory alone."
    )
