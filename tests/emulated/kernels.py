"""A Triton kernel that Inductor generated, as its generated module launches it."""

import re
from dataclasses import dataclass, field

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.runtime.interpreter import InterpretedFunction

# The interpreter pays for each program, and hardly for its size.
LARGEST_BLOCK = 2**16


@dataclass
class Journal:
    """What has been generated and launched in this process."""

    runs_kernels: bool = True  # or they are only noted, and their outputs stay unwritten
    sources: list = field(default_factory=list)
    launches: list = field(default_factory=list)  # each kernel's name, and its tensors' bytes

    def note(self, name, *arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        self.launches.append((name, sum(x.nbytes for x in tensors)))


journal = Journal()


def with_its_settings(**settings):
    """In place of the autotuner, which would compile for a driver."""
    return lambda function: (function, settings)


def unwritten(size, stride, dtype):
    """A buffer. An element that no kernel writes spoils whatever reads it."""
    buffer = torch.empty_strided(size, stride, dtype=dtype)
    if journal.runs_kernels and dtype.is_floating_point:
        buffer.fill_(torch.nan)
    return buffer


def note_our_own_kernels():
    """Those that are written by hand, and launched without Inductor."""
    stock_run = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        if kernel.fn.__module__.startswith("model."):
            journal.note(kernel.fn.__name__, *arguments)
        if journal.runs_kernels:
            stock_run(kernel, *arguments, **options)

    InterpretedFunction.run = run


class Kernel:
    def __init__(self, name, source):
        self.name = name
        self.source = source
        self.loaded = None
        journal.sources.append(source)

    def load(self):
        source = re.sub(r"@triton_heuristics\.\w+\(", "@with_its_settings(", self.source)
        ours = (
            "from tests.emulated.interpreter import libdevice\n"
            "from tests.emulated.kernels import with_its_settings\n"
        )
        source = source.replace("triton_helpers.set_driver_to_gpu()", "")
        source = source.replace("@with_its_settings(", f"{ours}@with_its_settings(", 1)
        return getattr(PyCodeCache.load(source), self.name)

    def run(self, *arguments, stream=None):
        # A buffer that is both read and written is passed once.
        signature = re.search(rf"def {self.name}\((.*?)\):", self.source, re.S)[1].split(", ")
        pairs = zip(signature, arguments, strict=False)
        journal.note(self.name, *arguments, *(x for name, x in pairs if name.startswith("in_out")))
        if not journal.runs_kernels:
            return
        self.loaded = self.loaded or self.load()
        function, settings = self.loaded
        meta = settings["inductor_meta"]
        names = [name for name in function.arg_names if not name.endswith("BLOCK")]
        values = dict(zip(names + meta.get("extra_launcher_args", []), arguments, strict=True))
        blocks = self.block_sizes(function.arg_names, values)
        grid = GridExpr.from_meta(meta, blocks).eval_slow(values | blocks)
        operands = [values[name] for name in names]
        function[grid](*(x.detach() if torch.is_tensor(x) else x for x in operands), **blocks)

    def block_sizes(self, names, values):
        axes = [name.removesuffix("BLOCK").lower() for name in names if name.endswith("BLOCK")]
        largest = LARGEST_BLOCK if len(axes) == 1 and "r0_numel" not in values else 512
        blocks = {}
        for axis in axes:
            count = values[f"{axis}numel"]
            size = min(1 << (count - 1).bit_length(), largest)
            # Inductor drops a mask where each block size that it might choose divides the count.
            has_mask = f"{axis}mask = {axis}index < {axis}numel" in self.source
            while count % size and not has_mask:
                size //= 2
            blocks[f"{axis.upper()}BLOCK"] = size
        return blocks
