"""Counts the second device's launches, waits and bytes, and lets a function count as one launch."""

import ctypes
import inspect
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.device.backend import NAME, alias_on, library

_ROOT = Path(__file__).parents[2]
_NOT_CALLERS = str(Path(torch.__file__).parent), __file__, str(_ROOT / "tests/device/kernels.py")
_waits = []


@dataclass(frozen=True)
class Wait:
    cause: str
    line: str  # the innermost one outside PyTorch, as path:number
    functions: tuple[str, ...]  # those on the stack, by qualified name

    def __repr__(self):
        return f"{self.line} ({self.cause})"


@dataclass
class Counts:
    launches: int = 0
    waits: list[Wait] = field(default_factory=list)
    live_bytes: int = 0  # that the block allocated and did not free, less what it freed of others
    peak_bytes: int = 0  # above what was live as it began


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _record_wait(cause):
    # With its own frame, the list would be in a cycle, and keep every caller's tensors alive.
    caller = inspect.currentframe().f_back
    frames = [frame for frame, _ in traceback.walk_stack(caller)] if caller else []
    line = "a backward pass of PyTorch's"  # whose thread has no Python frames
    for frame in frames:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_CALLERS):
            line = f"{path.removeprefix(f'{_ROOT}/')}:{frame.f_lineno}"
            break
    _waits.append(Wait(cause.decode(), line, tuple(frame.f_code.co_qualname for frame in frames)))


@cache
def counter(name):
    """Returns `launches`, `live_bytes` or `peak_bytes` of the process, as a `.value`."""
    return ctypes.c_int64.in_dll(library(), name)


@contextmanager
def counting():
    """Yields the `Counts` of the block, which are filled in as it ends. Blocks may nest."""
    callback = ctypes.c_void_p.in_dll(library(), "record_wait")
    callback.value = ctypes.cast(_record_wait, ctypes.c_void_p).value
    launches, live, peak = map(counter, ("launches", "live_bytes", "peak_bytes"))
    first_launch, first_wait = launches.value, len(_waits)
    live_before, peak_before = live.value, peak.value
    peak.value = live_before
    counts = Counts()
    try:
        yield counts
    finally:
        counts.launches = launches.value - first_launch
        counts.waits = _waits[first_wait:]
        counts.live_bytes = live.value - live_before
        counts.peak_bytes = peak.value - live_before
        peak.value = max(peak.value, peak_before)


@contextmanager
def uncounted():
    """Leaves the block's launches and temporaries out, as a stand-in's own preparation needs."""
    launches, peak = counter("launches"), counter("peak_bytes")
    before = launches.value, peak.value
    yield
    launches.value, peak.value = before


def one_launch(function, on_host=()):
    """Returns `function` as a kernel: one launch forward, one backward, and no wait.

    The function gets host aliases of its tensors, so it may loop, read values and write in place.
    It must get every tensor as an argument, and these must be on the device, except for the
    keyword arguments named in `on_host`. Only its inputs and results count as memory.
    """

    @wraps(function)
    def kernel(*args, **kwargs):
        host_kwargs = {name: kwargs.pop(name) for name in on_host if name in kwargs}
        leaves, structure = tree_flatten((args, kwargs))
        results_structure = None

        def run(*leaves):
            nonlocal results_structure
            args, kwargs = tree_unflatten(leaves, structure)
            results, results_structure = tree_flatten(function(*args, **kwargs, **host_kwargs))
            return results

        for x in filter(torch.is_tensor, leaves):
            if x.device.type != NAME:
                raise ValueError(f"The kernel {function.__name__} got a tensor on {x.device}.")
        results = _Launch.apply(run, *leaves)
        return tree_unflatten(results, results_structure)

    return kernel


def _aliases_on(device, values):
    return [alias_on(x, device) if torch.is_tensor(x) else x for x in values]


class _Launch(torch.autograd.Function):
    """Keeps only its inputs, and runs the function again for their gradients."""

    @staticmethod
    def forward(ctx, run, *inputs):
        counter("launches").value += 1
        ctx.run = run
        ctx.constants = [None if torch.is_tensor(x) else x for x in inputs]
        ctx.save_for_backward(*[x if torch.is_tensor(x) else None for x in inputs])
        ctx.set_materialize_grads(False)
        return tuple(_aliases_on(NAME, run(*_aliases_on("cpu", inputs))))

    @staticmethod
    def backward(ctx, *grads):
        counter("launches").value += 1
        saved = zip(_aliases_on("cpu", ctx.saved_tensors), ctx.constants, strict=True)
        inputs = [constant if x is None else x for x, constant in saved]
        needed = ctx.needs_input_grad[1:]
        sources = [x.requires_grad_() for x, needs in zip(inputs, needed, strict=True) if needs]
        with torch.enable_grad():
            results = ctx.run(*inputs)
        pairs = zip(results, _aliases_on("cpu", grads), strict=True)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        outputs, grads = zip(*used, strict=True)
        found = _aliases_on(NAME, torch.autograd.grad(outputs, sources, grads, allow_unused=True))
        return None, *[found.pop(0) if needs else None for needs in needed]
