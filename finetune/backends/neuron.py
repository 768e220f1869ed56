"""AWS Neuron: detects which of its two stacks is installed, and runs the native one."""

import os
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist

from finetune.backends.runtime import Backend, Runtime
from finetune.errors import UserError, brief
from finetune.io.files import cache_root
from model.kernels.attention import DenseAttention

NEURON = Backend(
    name="neuron",
    attention=DenseAttention,
    static_shapes=True,
    fused_optimizer=False,
    quantizes=False,
    has_float16=False,
)

_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
INSTALL = {
    "neuron": (
        "pip install torch==2.14.0 --index-url https://download.pytorch.org/whl/cpu && "
        f'pip install "torch-neuronx==2.14.*" "neuronx-cc==2.*" "nki>=0.6" {_INDEX}'
    ),
    "xla": (
        'pip install "torch-neuronx==2.9.0.2.12.*" "neuronx-cc==2.23.*" '
        f'"libneuronxla==2.2.15515.*" "neuronx-distributed==0.17.*" {_INDEX}'
    ),
}
# Below these versions, a package of this name is the empty one on PyPI.
_FIRST_REAL = {
    "torch-neuronx": (1, 1),
    "neuronx-cc": (2, 0),
    "libneuronxla": (2, 0),
    "neuronx-distributed": (0, 2),
}
_FIRST_NATIVE = (2, 10)
# The collectives allow these world sizes, or a multiple of the last.
_WORKERS = {"trn1": (1, 2, 8, 32), "trn2": (1, 4, 16, 64)}
_TRACER_MODULE = "transformers.utils.fx"
_INSTANCE_FILE = Path("/sys/devices/virtual/dmi/id/product_name")


def installed_version(package: str) -> tuple[int, ...] | None:
    try:
        release = metadata.version(package).split("+")[0]
    except metadata.PackageNotFoundError:
        return None
    return tuple(int(part) for part in release.split(".")[:2])


def installed_stack() -> str | None:
    version = installed_version("torch-neuronx")
    if version is None or version < _FIRST_REAL["torch-neuronx"]:
        return None
    return "neuron" if version >= _FIRST_NATIVE else "xla"


def has_cores() -> bool:
    return any(Path("/dev").glob("neuron[0-9]*"))


def instance_family() -> str:
    name = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "")
    if not name and _INSTANCE_FILE.exists():
        name = _INSTANCE_FILE.read_text()
    return name[:4].lower()


def detect() -> str | None:
    """Returns the stack that suits this machine's Neuron cores, even if it is not installed."""
    if not has_cores():
        return None
    if stack := installed_stack():
        return stack
    return "xla" if instance_family() == "trn1" else "neuron"


def _install_problem(stack: str, packages: tuple[str, ...]) -> str | None:
    installed = installed_stack()
    if installed not in (None, stack):
        return f"torch-neuronx here is the one for device: {installed}"
    if installed == "neuron" and installed_version("torch-xla"):
        return (
            "torch-xla is installed beside the native torch-neuronx, and the two stacks don't mix"
        )
    for package in packages:
        version = installed_version(package)
        if version is None:
            return f"{package} is not installed"
        if version < _FIRST_REAL.get(package, ()):
            return f"{package} here is the placeholder from PyPI"
    return None


def require_packages(stack: str, *packages: str) -> None:
    if problem := _install_problem(stack, packages):
        python = " of Python 3.12 or later" if stack == "neuron" else ""
        raise UserError(
            f"device: {stack} can't start: {problem}. "
            f"In a new virtual environment{python}, run: {INSTALL[stack]}"
        )


def import_distributed(module: str) -> ModuleType:
    """Imports a module of neuronx-distributed.

    Its pipeline tracer, which we never use, subclasses one that transformers 5 has dropped. A
    placeholder replaces that while the package is imported.
    """
    lacks_tracer = not util.find_spec(_TRACER_MODULE)
    if lacks_tracer:
        placeholder = ModuleType(_TRACER_MODULE)
        placeholder.__dict__["HFTracer"] = type("HFTracer", (), {})
        sys.modules[_TRACER_MODULE] = placeholder
    try:
        return import_module(f"neuronx_distributed.{module}")
    except ImportError as error:
        raise UserError(
            f"parallel.tensor on device: xla needs neuronx-distributed, which fails to import "
            f"({brief(error)}). Remove parallel.tensor: the weights are sharded without it."
        ) from error
    finally:
        if lacks_tracer:
            del sys.modules[_TRACER_MODULE]


def check_worker_count(family: str, world: int) -> None:
    if family not in _WORKERS:
        return
    *small, per_machine = _WORKERS[family]
    if world not in small and world % per_machine:
        raise UserError(
            f"{world} workers can't communicate on {family}. Start {', '.join(map(str, small))} "
            f"or a multiple of {per_machine} (torchrun --nproc-per-node)."
        )


class NeuronRuntime(Runtime):
    backend = NEURON
    collectives = "neuron"

    def start(self, store: dist.Store | None) -> torch.device:
        require_packages("neuron", "torch-neuronx", "neuronx-cc")
        if instance_family() == "trn1":
            raise UserError(
                "device: neuron needs Trn2 or Trn3. "
                f"On Trn1, set device: xla and run: {INSTALL['xla']}"
            )
        os.environ.setdefault("TORCH_NEURONX_NEFF_CACHE_DIR", str(cache_root() / "neuron"))
        self.library = import_module("torch_neuronx")
        # This assigns the process its core, so it comes before any use of the device.
        self.join(store)
        return torch.device("neuron")

    def memory(self) -> tuple[int, int]:
        return self.library.memory_allocated(), self.library.max_memory_allocated()

    def capacity(self) -> int:
        return self.library.get_device_properties(self.library.current_device()).total_memory
