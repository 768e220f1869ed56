"""The device and the versions, or why the device can't be used."""

import platform
import sys
from importlib.metadata import distributions

import torch

from benchmarks.common import report
from finetune import command
from finetune.backends.detection import gpu_count, start_runtime
from finetune.backends.runtime import GIB

_PACKAGES = ("shardtune", "triton", "transformers", "peft", "torchao")


def main() -> None:
    runtime = start_runtime(sys.argv[1])
    name = runtime.backend.name
    if runtime.device.torch_device.type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        name = f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
    installed = {package.name: package.version for package in distributions()}
    report(
        device=f"{name}, {runtime.capacity() / GIB:.1f} GiB",
        cards=gpu_count(),
        python=platform.python_version(),
        torch=torch.__version__,
        cuda=torch.version.cuda,
        **{package: installed.get(package) for package in _PACKAGES},
    )


if __name__ == "__main__":
    command.run(main)
