"""The one place where a network is changed from outside: `parallelize`, and then its parts."""

from functools import partial
from operator import methodcaller
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from finetune.backends.runtime import Runtime
from finetune.parallel import fsdp
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Forward, Root, Stage, Views, Wrapping, viewing
from model.backbone import Network
from model.device import Device
from model.kernels.compiling import mark_dynamic
from model.parameters import ParameterInfo

# Each kind of block has a graph for evaluation, and for training with and without recomputation.
_MOST_GRAPHS = 128


def parallelize(
    stage: Stage,
    infos: dict[str, ParameterInfo],
    settings: Settings,
    runtime: Runtime,
    sharding: Sharding | None,
    blocks_are_independent: bool,
) -> Root:
    """Applies six steps, each of which wraps what those before it made. `infos` is by held name."""
    blocks = stage.network.blocks()
    recomputed = [block for layer, block in blocks.items() if layer < settings.recomputed_blocks]

    # 1. Tensor and expert parallelism. They split the parameters, which FSDP then shards further.
    views: Views = {}
    if sharding:
        views, wrappings = sharding.split(stage, infos)
        _wrap(wrappings)

    # 2. Compilation. Blocks share their compiled code.
    in_graph: list[nn.Module] = []
    if settings.compile:
        configure_compiler()
        compilable = stage.network.compilable()
        # A recomputed graph can't leave anything for a later block.
        if blocks_are_independent and _can_recompute_side_effects():
            in_graph = [block for block in recomputed if block in compilable]
        for module in compilable:
            forward = compiled(module.forward, module in in_graph, settings.fixed_length)
            _set_forward(module, forward)

    # 3. Casts and views. Layers see trained parameters in the dtype they need, and local shards.
    for replacements in (_casts(stage.network), views):
        if replacements:
            _wrap(viewing(stage, replacements, infos))

    # 4. Gradient checkpointing, where the graph doesn't do it. It repeats collectives too.
    for block in recomputed:
        if block not in in_graph:
            _set_forward(block, runtime.checkpointed(block.forward))
    for block in stage.network.tower_blocks() if recomputed else ():
        _set_forward(block, runtime.checkpointed(block.forward))

    # 5. Activation offloading. The inputs that checkpointing keeps may wait on the host.
    if settings.offload:
        offloader = Offloader(runtime.device)
        for block in recomputed:
            _set_forward(block, partial(offloader.run, block is recomputed[0], block.forward))

    # 6. FSDP. Its hooks lie outside all the rest, so a block is gathered once for both its runs.
    root = Root(stage)
    if sharding and sharding.fsdp_mesh:
        _wrap(fsdp.shard(root, sharding, settings))
    return root


def unwrap(stage: Stage) -> None:
    """Undoes `parallelize` on a single device, so that it can be called again."""
    for module in stage.modules():
        vars(module).pop("forward", None)


def _casts(network: Network) -> Views:
    fixed = network.fixed_dtypes()
    if set(fixed.values()) <= {torch.float32}:
        return {}
    casts: Views = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and name in fixed:
            casts[name] = methodcaller("to", fixed[name])
    return casts


def _wrap(wrappings: list[Wrapping]) -> None:
    for module, wrapper in wrappings:
        _set_forward(module, partial(wrapper, module.forward))


def _set_forward(module: nn.Module, forward: Forward) -> None:
    """Replaces a module's forward. Unlike a wrapping module, this keeps the parameters' names.

    It stays a method, because torch-xla's checkpoint finds the module's weights through that.
    """

    def method(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    module.forward = MethodType(method, module)


# Compilation


def configure_compiler() -> None:
    import torch._functorch.config  # slow to import, so only for a run that compiles

    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # Merging equal expressions would keep the forward pass's dequantised weights for backward.
    torch._functorch.config.cse = False
    # Fused projections hand results to each other inside a block, and leave nothing behind.
    if _can_recompute_side_effects():
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def _can_recompute_side_effects() -> bool:
    """Says whether a graph may recompute code that sets attributes. In torch 2.9 it may not."""
    return hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint")


def compile_blocks(network: Network) -> None:
    """Compiles the blocks of a network that is not trained, for any number of tokens."""
    configure_compiler()
    for module in network.compilable():
        _set_forward(module, compiled(module.forward, recomputes=False, fixed_length=False))


def _recomputed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _mark_tokens(arguments: Any) -> None:
    """Marks token axes as dynamic. The hidden states come first, and have the fewest tokens."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    tokens = tensors[0].shape[:-1].numel()
    for tensor in tensors:
        long_axes = [axis for axis, size in enumerate(tensor.shape) if size >= tokens]
        mark_dynamic(tensor, *long_axes[:1])


def compiled(forward: Forward, recomputes: bool, fixed_length: bool) -> Forward:
    """Compiles a forward. Recomputing in the graph skips what backward doesn't need."""
    dynamic = False if fixed_length else None
    plain = torch.compile(forward, dynamic=dynamic)
    in_training = plain
    if recomputes:
        in_training = partial(torch.compile(_recomputed, dynamic=dynamic), forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not fixed_length:
            _mark_tokens((args, kwargs))
        if torch.is_grad_enabled():
            return in_training(*args, **kwargs)
        return plain(*args, **kwargs)

    return run


# Activation offloading


class _Offloaded:
    """One tensor on its way to the host and back. Only the main stream allocates and frees."""

    def __init__(self, tensor: Tensor, offloader: "Offloader") -> None:
        self.offloader = offloader
        self.earlier = offloader.latest
        pinned = offloader.device.traits.pins_uploads
        self.on_host = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
        self.on_device: Tensor | None = tensor.detach()
        self.copied = offloader.copy(self.on_host, self.on_device)

    def free(self) -> None:
        self.offloader.wait_for(self.copied)
        self.on_device = None

    def fetch(self) -> Tensor:
        if self.on_device is None:
            self.on_device = torch.empty_like(
                self.on_host, device=self.offloader.device.torch_device
            )
            self.copied = self.offloader.copy(self.on_device, self.on_host)
        return self.on_device

    def take(self) -> Tensor:
        tensor = self.fetch()
        self.offloader.wait_for(self.copied)
        if self.earlier is not None:
            self.earlier.fetch()
        if self.offloader.latest is self:
            self.offloader.latest = None
        return tensor


class Offloader:
    """Keeps checkpointed blocks' inputs in host memory. Copies run on a side stream.

    An input leaves while its block runs forward, and returns while the next block runs backward.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.streams: Any = torch.get_device_module(device.torch_device)
        self.side = self.streams.Stream()
        self.latest: _Offloaded | None = None

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Queues a copy behind the main stream's work, and returns the event of its end."""
        self.side.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.side):
            target.copy_(source, non_blocking=True)
        return self.side.record_event()

    def wait_for(self, event: Any) -> None:
        self.streams.current_stream().wait_event(event)

    def run(self, is_first: bool, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """Runs a block forward. The stage's first block begins a new micro-batch."""
        hidden = args[0].data_ptr()
        if is_first:
            self._free_latest()
            self.latest = None

        def pack(tensor: Tensor) -> Tensor | _Offloaded:
            if tensor.data_ptr() != hidden:
                return tensor.detach()
            self._free_latest()
            self.latest = _Offloaded(tensor, self)
            return self.latest

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return forward(*args, **kwargs)

    def _free_latest(self) -> None:
        if self.latest is not None:
            self.latest.free()


def _unpack(kept: Tensor | _Offloaded) -> Tensor:
    return kept.take() if isinstance(kept, _Offloaded) else kept
