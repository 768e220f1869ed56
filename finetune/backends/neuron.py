"""The runtimes for AWS Neuron: the native stack, and torch-xla."""

import os
import shlex
from collections.abc import Callable
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.backends.runtime import TIMEOUT, Runtime
from finetune.errors import UserError
from finetune.files import cache_root

_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
INSTALL = {
    "neuron": "pip install torch==2.14.0 --index-url https://download.pytorch.org/whl/cpu && "
    f'pip install "torch-neuronx==2.14.*" "neuronx-cc==2.*" "nki>=0.6" {_INDEX}',
    "xla": 'pip install "torch-neuronx==2.9.0.2.12.*" "neuronx-cc==2.23.*" "libneuronxla==2.2.15515.*" '
    f'"neuronx-distributed==0.17.*" {_INDEX}',
}
_XLA_ON_CPU = "pip install torch==2.9.0 torch-xla==2.9.0"
# Below these versions, a package of this name is the empty one on PyPI.
_FIRST_REAL = {
    "torch-neuronx": (1, 1),
    "neuronx-cc": (2, 0),
    "libneuronxla": (2, 0),
    "neuronx-distributed": (0, 2),
}
_FIRST_NATIVE = (2, 10)
# The counts that the collectives allow: these, or a multiple of the last.
_WORKERS = {"trn1": (1, 2, 8, 32), "trn2": (1, 4, 16, 64)}
_INSTANCE_FILE = Path("/sys/devices/virtual/dmi/id/product_name")


def _version(package: str) -> tuple[int, ...] | None:
    try:
        return tuple(int(part) for part in metadata.version(package).split("+")[0].split(".")[:2])
    except metadata.PackageNotFoundError:
        return None


def installed_stack() -> str | None:
    version = _version("torch-neuronx")
    if version is None or version < _FIRST_REAL["torch-neuronx"]:
        return None
    return "neuron" if version >= _FIRST_NATIVE else "xla"


def has_cores() -> bool:
    return any(Path("/dev").glob("neuron[0-9]*"))


def detect() -> str | None:
    """The stack for this machine's cores. If it is missing, starting it says how to install it."""
    if not has_cores():
        return None
    return installed_stack() or ("xla" if instance_family() == "trn1" else "neuron")


def instance_family() -> str:
    name = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE")
    return (name or (_INSTANCE_FILE.read_text() if _INSTANCE_FILE.exists() else ""))[:4].lower()


def require_packages(stack: str, *packages: str) -> None:
    problem = None
    if installed_stack() not in (None, stack):
        problem = f"torch-neuronx here is the one for device: {installed_stack()}"
    elif stack == "neuron" and installed_stack() and _version("torch-xla"):
        problem = (
            "torch-xla is installed beside the native torch-neuronx, and the two stacks don't mix"
        )
    for package in packages:
        version = _version(package)
        if version is None:
            problem = problem or f"{package} is not installed"
        elif version < _FIRST_REAL.get(package, ()):
            problem = problem or f"{package} here is the placeholder from PyPI"
    if problem:
        raise UserError(
            f"device: {stack} can't start: {problem}. In a new virtual environment, run: {INSTALL[stack]}"
        )


def check_worker_count(family: str, world: int) -> None:
    counts = _WORKERS.get(family)
    if counts and world not in counts and world % counts[-1]:
        raise UserError(
            f"{world} workers can't communicate on {family}. Start {', '.join(map(str, counts[:-1]))} "
            f"or a multiple of {counts[-1]} (torchrun --nproc-per-node)."
        )


class NeuronRuntime(Runtime):
    name = backend = "neuron"
    static_shapes = True
    fused_optimizer = False

    def start(self, store: dist.Store | None) -> torch.device:
        require_packages("neuron", "torch-neuronx", "neuronx-cc")
        if instance_family() == "trn1":
            raise UserError(
                f"device: neuron needs Trn2 or Trn3. On Trn1, set device: xla and run: {INSTALL['xla']}"
            )
        os.environ.setdefault("TORCH_NEURONX_NEFF_CACHE_DIR", str(cache_root() / "neuron"))
        self.library = import_module("torch_neuronx")
        self.join(
            store
        )  # this assigns the process its core, so it comes before any use of the device
        return torch.device("neuron")

    def fast_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def memory(self) -> tuple[int, int]:
        return self.library.memory_allocated(), self.library.max_memory_allocated()

    def capacity(self) -> int:
        return self.library.get_device_properties(self.library.current_device()).total_memory


class XlaRuntime(Runtime):
    """On Neuron cores, collectives are part of the graph. With PJRT_DEVICE=CPU, gloo carries them."""

    name = "xla"
    static_shapes = True
    fused_optimizer = False

    def start(self, store: dist.Store | None) -> torch.device:
        self.on_cpu = os.environ.get("PJRT_DEVICE") == "CPU"
        self.results_are_real = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") in ("", "0")
        if not self.on_cpu:
            require_packages("xla", "torch-neuronx", "torch-xla", "neuronx-cc", "libneuronxla")
            check_worker_count(instance_family(), self.world)
            os.environ.setdefault("PJRT_DEVICE", "NEURON")
            flags = os.environ.get("NEURON_CC_FLAGS", "")
            if not any(flag.startswith("--model-type") for flag in shlex.split(flags)):
                os.environ["NEURON_CC_FLAGS"] = f"{flags} --model-type transformer".strip()
        elif _version("torch-xla") is None:
            raise UserError(
                f"device: xla needs torch-xla. In a new virtual environment, run: {_XLA_ON_CPU}"
            )
        os.environ.setdefault(
            "TPU_SKIP_MDS_QUERY", "1"
        )  # or torch-xla asks a cloud metadata server for a TPU
        self.xla, self.xm = import_module("torch_xla"), import_module("torch_xla.core.xla_model")
        if store is not None and not self.on_cpu:
            import_module("torch_xla.distributed.xla_backend")
            # This assigns the process its core. The store that it offers would keep a restart's stale keys.
            next(dist.rendezvous("xla://", timeout=TIMEOUT))
            self.check_world()
            self.backend = "xla"
        self.join(store)
        return self.xla.device()

    @property
    def cores_per_rank(self) -> int:
        return int(
            os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2 if instance_family() == "trn2" else 1)
        )

    def check_world(self) -> None:
        seen = import_module("torch_xla.runtime").world_size()
        if seen != self.world:
            raise UserError(
                f"torchrun started {self.world} ranks, but XLA sees {seen}, so they would train apart. "
                "Check PJRT_DEVICE and NEURON_RT_VISIBLE_CORES."
            )

    def fast_dtype(self) -> torch.dtype:
        return torch.float32 if self.on_cpu else torch.bfloat16

    def sum(self, tensor: Tensor, groups: list[list[int]] | None = None) -> Tensor:
        if self.world == 1 or (groups and len(groups[0]) == 1):
            return tensor
        if self.on_cpu:
            return self._through_host(tensor, groups).sum(0).to(self.device)
        return self.xm.all_reduce("sum", tensor, groups=groups, pin_layout=False)

    def gather(self, tensor: Tensor, groups: list[list[int]]) -> Tensor:
        """The tensors of this rank's group, joined along the first axis."""
        if len(groups[0]) == 1:
            return tensor
        if self.on_cpu:
            return self._through_host(tensor, groups).flatten(0, 1).to(self.device)
        return self.xm.all_gather(tensor, 0, groups=groups, pin_layout=False)

    def _through_host(self, tensor: Tensor, groups: list[list[int]] | None) -> Tensor:
        if self.xla._XLAC._check_tensor_need_materialization([tensor])[0]:
            self.end_graph()  # reading a pending value alone would compute its whole history a second time
        parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(self.world)]
        dist.all_gather(parts, tensor.cpu(), self.host_group)
        return torch.stack(
            [
                parts[rank]
                for g in groups or [list(range(self.world))]
                if self.rank in g
                for rank in g
            ]
        )

    def seed(self, seed: int) -> None:
        self.xm.set_rng_state(seed % 2**31)

    def recomputed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        checkpoint = import_module("torch_xla.utils.checkpoint").checkpoint

        def run(x: Tensor, *rest: Any) -> Tensor:
            if not torch.is_grad_enabled():
                return forward(x, *rest)
            # XLA's recompute reaches the adapters only through an input that needs a gradient.
            return checkpoint(forward, x if x.requires_grad else x.detach().requires_grad_(), *rest)

        return run

    def end_graph(self) -> None:
        self.xla.sync()

    def memory(self) -> tuple[int, int]:
        info = self._memory_info()
        return (info["bytes_used"], info["peak_bytes_used"]) if info else super().memory()

    def capacity(self) -> int:
        per_core = (16 if instance_family() == "trn1" else 24) * 2**30
        return (
            super().capacity()
            if self.on_cpu
            else self._memory_info().get("bytes_limit") or per_core
        )

    def _memory_info(self) -> dict[str, int]:
        try:
            return {} if self.on_cpu else self.xm.get_memory_info(self.device)
        except RuntimeError:  # not every PJRT plug-in keeps these figures
            return {}
