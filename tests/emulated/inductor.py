"""Makes Inductor generate a GPU's code for tensors that are on the host.

Dynamo and autograd see host tensors. Each graph is relabelled as the GPU's just before it is
lowered, and the module that comes out is edited to allocate on the host again.
"""

import re

import torch
import torch._inductor.compile_fx
import torch._inductor.scheduler
import torch.nn.attention.flex_attention as flex
import torch.utils._triton
from torch._dynamo import device_interface
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_map_only

from tests.emulated import interpreter
from tests.emulated.gpus import GPUS
from tests.emulated.kernels import Kernel, journal, note_our_own_kernels

GPU = torch.device("cuda", 0)
# From the code that launches kernels on a GPU, to the same on the host.
EDITS = {
    r"from torch\._C import _cuda_getCurrentRawStream as (\w+)": r"\1 = lambda index: None",
    r"with torch\.cuda\._DeviceGuard\(0\):": "if True:",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"empty_strided_cuda = .*": "from tests.emulated.kernels import unwritten",
    r"empty_strided_cuda\(": "unwritten(",
    r"device=device\(type='cuda', index=0\)": "device=device('cpu')",
}


def on_the_card(fake):
    """Another fake tensor on the same storage, so that views stay views."""
    with unset_fake_temporarily():
        meta = torch.empty(0, dtype=fake.dtype, device="meta")
        meta.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
    return FakeTensor(fake.fake_mode, meta, GPU)


def relabel(graph):
    def moved(argument):
        return GPU if isinstance(argument, torch.device) else argument

    for module in graph.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            node.args = map_aggregate(node.args, moved)
            node.kwargs = map_aggregate(node.kwargs, moved)
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(FakeTensor, on_the_card, node.meta["val"])
        module.recompile()


def redirect_inductor():
    lower = torch._inductor.compile_fx.fx_codegen_and_compile
    load = GraphLowering._compile_to_module_lines

    def lower_for_the_card(graph, inputs, *args, **kwargs):
        relabel(graph)
        return lower(graph, tree_map_only(FakeTensor, on_the_card, list(inputs)), *args, **kwargs)

    def load_on_the_host(lowering, wrapper):
        for pattern, replacement in EDITS.items():
            wrapper.value = re.sub(pattern, replacement, wrapper.value)
        return load(lowering, wrapper)

    torch._inductor.compile_fx.fx_codegen_and_compile = lower_for_the_card
    GraphLowering._compile_to_module_lines = load_on_the_host
    AsyncCompile.triton = lambda _, name, source, device_str=None: Kernel(name, source)
    torch._inductor.scheduler.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "EMULATED"
    # A cached graph would be another GPU's, or the host's.
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    # The method would ask for a CUDA device guard, which a CPU build lacks.
    FakeTensor.copy_ = lambda self, source, non_blocking=False: torch.ops.aten.copy_(self, source)


def let_flex_attention_train():
    """For host tensors it refuses gradients, and leaves out the log-sums that they need."""
    stock_options = flex._apply_kernel_options

    def options(*args, **kwargs):
        return stock_options(*args, **kwargs) | {"OUTPUT_LOGSUMEXP": True}

    flex._validate_device = lambda *tensors: None
    flex._apply_kernel_options = options


class Emulation:
    """One for a process, and for good."""

    def __init__(self):
        self.gpu = GPUS["H100"]
        interpreter.install()
        note_our_own_kernels()
        redirect_inductor()
        let_flex_attention_train()
        torch.cuda.get_device_properties = lambda device=None: self.gpu
        torch.cuda.get_device_capability = lambda device=None: self.gpu.capability
        torch.cuda.is_bf16_supported = lambda including_emulation=True: self.gpu.major >= 8
        cuda = device_interface.CudaInterface
        cuda.get_device_properties = staticmethod(torch.cuda.get_device_properties)
        cuda.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)

    def use(self, gpu, runs_kernels=True):
        """Forgets every graph and every launch."""
        self.gpu = GPUS[gpu]
        device_interface.caching_worker_device_properties["cuda"] = [self.gpu]
        device_interface.caching_worker_current_devices["cuda"] = 0
        DeviceProperties.create.cache_clear()
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        journal.runs_kernels = runs_kernels
        journal.sources.clear()
        journal.launches.clear()
