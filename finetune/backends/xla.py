"""torch-xla: AWS Neuron's older stack, which PJRT_DEVICE=CPU emulates on a CPU."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from finetune.backends import neuron
from finetune.backends.runtime import GIB, TIMEOUT, Runtime
from finetune.errors import UserError

XLA = replace(neuron.NEURON, name="xla", axes=("tensor",), has_fsdp=False)

Groups = list[list[int]]  # of ranks


class XlaRuntime(Runtime):
    """The torch-xla runtime. Collectives are in the graph on Neuron, and use gloo on a CPU."""

    backend = XLA

    def start(self, store: dist.Store | None) -> torch.device:
        self.on_cpu = os.environ.get("PJRT_DEVICE") == "CPU"
        # neuron_parallel_compile sets this.
        self.traces_only = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")
        if not self.on_cpu:
            self._prepare_cores()
        elif neuron.installed_version("torch-xla") is None:
            raise UserError(
                "device: xla needs torch-xla. "
                "In a new virtual environment, run: pip install torch==2.9.0 torch-xla==2.9.0"
            )
        # Without this, torch-xla asks a cloud metadata server for a TPU.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        self.xla = import_module("torch_xla")
        self.xm = import_module("torch_xla.core.xla_model")
        if store is not None and not self.on_cpu:
            import_module("torch_xla.distributed.xla_backend")
            # This assigns the process its core. Its store would keep a restart's stale keys.
            next(dist.rendezvous("xla://", timeout=TIMEOUT))
            self.check_world()
            self.collectives = "xla"
        self.join(store)
        return self.xla.device()

    def _prepare_cores(self) -> None:
        neuron.require_packages("xla", "torch-neuronx", "torch-xla", "neuronx-cc", "libneuronxla")
        neuron.check_worker_count(neuron.instance_family(), self.world)
        os.environ.setdefault("PJRT_DEVICE", "NEURON")
        flags = os.environ.get("NEURON_CC_FLAGS", "")
        if not any(flag.startswith("--model-type") for flag in shlex.split(flags)):
            os.environ["NEURON_CC_FLAGS"] = f"{flags} --model-type transformer".strip()

    def check_world(self) -> None:
        seen = import_module("torch_xla.runtime").world_size()
        if seen != self.world:
            raise UserError(
                f"torchrun started {self.world} ranks, but XLA sees {seen}, so they would train "
                "apart. Check PJRT_DEVICE and NEURON_RT_VISIBLE_CORES."
            )

    def tensor_parallel_groups(self, size: int) -> tuple[Groups, Groups]:
        """Returns the tensor- and data-parallel groups, which follow the links between chips."""
        is_trn2 = neuron.instance_family() == "trn2"
        cores_per_rank = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2 if is_trn2 else 1))
        if is_trn2 and self.world >= 64 and size * cores_per_rank == 16:
            raise UserError(
                f"neuronx-distributed has no groups for parallel.tensor: {size} on a whole Trn2 "
                f"machine. Use {size // 2} or {size * 2}."
            )
        neuron.require_packages("xla", "neuronx-distributed")
        state = neuron.import_distributed("parallel_layers.parallel_state")
        if not state.model_parallel_is_initialized():
            state.initialize_model_parallel(
                tensor_model_parallel_size=size, lnc_size=cores_per_rank
            )
        tensor_groups = state.get_tensor_model_parallel_replica_groups()
        return tensor_groups, state.get_data_parallel_replica_groups()

    def own_group(self, groups: Groups) -> list[int]:
        return next(group for group in groups if self.rank in group)

    def sum_over_ranks(self, tensor: Tensor, groups: Groups | None = None) -> Tensor:
        if self.world == 1 or (groups and len(groups[0]) == 1):
            return tensor
        if self.on_cpu:
            return self._stack_on_host(tensor, groups).sum(0).to(self.device.torch_device)
        return self.xm.all_reduce("sum", tensor, groups=groups, pin_layout=False)

    def gather(self, tensor: Tensor, groups: Groups) -> Tensor:
        """Concatenates the tensors of this rank's group along the first axis. A collective."""
        if len(groups[0]) == 1:
            return tensor
        if self.on_cpu:
            return self._stack_on_host(tensor, groups).flatten(0, 1).to(self.device.torch_device)
        return self.xm.all_gather(tensor, 0, groups=groups, pin_layout=False)

    def _stack_on_host(self, tensor: Tensor, groups: Groups | None) -> Tensor:
        # Reading a pending value alone would compute its whole history a second time.
        if self.xla._XLAC._check_tensor_need_materialization([tensor])[0]:
            self.end_graph()
        parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(self.world)]
        dist.all_gather(parts, tensor.cpu(), self.host_group)
        if groups:
            parts = [parts[rank] for rank in self.own_group(groups)]
        return torch.stack(parts)

    def dtype(self, wanted: str) -> torch.dtype:
        if wanted == "auto" and self.on_cpu:
            return torch.float32
        return super().dtype(wanted)

    def seed(self, seed: int) -> None:
        self.xm.set_rng_state(seed % 2**31)

    def checkpointed(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        checkpoint = import_module("torch_xla.utils.checkpoint").checkpoint

        def run(*args: Any, **kwargs: Any) -> Tensor:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            # XLA's checkpoint takes no keywords, and gives no gradient to a tensor inside a tuple.
            (x, *rest), structure = tree_flatten((args, kwargs))

            def flat_forward(_: object, *leaves: Any) -> Tensor:
                block_args, block_kwargs = tree_unflatten(leaves, structure)
                return forward(*block_args, **block_kwargs)

            # It reaches the adapters only through an input that needs a gradient.
            if not x.requires_grad:
                x = x.detach().requires_grad_()
            block = getattr(forward, "__self__", forward)  # where it looks for the weights
            return checkpoint(MethodType(flat_forward, block), x, *rest)

        return run

    def end_graph(self) -> None:
        self.xla.sync()

    def memory(self) -> tuple[int, int]:
        if info := self._memory_info():
            return info["bytes_used"], info["peak_bytes_used"]
        return super().memory()

    def capacity(self) -> int:
        if self.on_cpu:
            return super().capacity()
        per_core = 16 * GIB if neuron.instance_family() == "trn1" else 24 * GIB
        return self._memory_info().get("bytes_limit") or per_core

    def _memory_info(self) -> dict[str, int]:
        if self.on_cpu:
            return {}
        try:
            return self.xm.get_memory_info(self.device.torch_device)
        except RuntimeError:  # not every PJRT plug-in keeps these figures
            return {}
