"""Makes a model's convolutions and scans follow the forest, and checks their tuned forms.

Each of transformers' modeling modules has its own copy of these functions, which picks the tuned
kernel where one is installed. We put a wrapper in its place. It acts only on a call that carries
our keyword, so other users of the module see no change.

The proof runs on the host, where only the plain forms do. A tree also sends gradients through a
scan's first and last states, which few other programs ask of those kernels.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from model.batch import forest
from model.kernels.recurrence import ForestRecurrence, Recurrence
from model.sample import Sample

KEYWORD = "shardtune_recurrence"
_FORGET = -30.0  # a log-decay that leaves nothing of a state, and keeps running sums precise
_DELTA_CHUNK = 64
# The module that has a scan's tuned kernel, and the package that installs it.
_TUNED = {
    "causal_conv1d_fn": ("causal_conv1d", "causal-conv1d"),
    "torch_chunk_gated_delta_rule": ("fla", "flash-linear-attention"),
    "chunk_kimi_delta_attention": ("fla", "flash-linear-attention"),
    "mamba2_chunk_scan": ("mamba_ssm", "mamba-ssm"),
    "mamba_selective_scan": ("mamba_ssm", "mamba-ssm"),
}
_TOLERANCE = 5e-2  # of a norm: the kernels round to 16 bits, or to TF32
_HEADS = 4
_WIDTH = 64

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Restarts:
    """For static shapes: one scan over a whole pack, which forgets its state at each sample."""

    positions: Tensor

    def at_starts(self, like: Tensor) -> Tensor:
        return (self.positions == 0).view(1, -1, *[1] * (like.ndim - 2))


def _chunk_for(scan: str, length: int, usual: int) -> dict[str, int]:
    """Returns a smaller chunk size for a short segment, which a plain scan would pad."""
    if length >= usual or has_tuned_kernel(scan):
        return {}
    return {"chunk_size": length}


def _convolution(
    function: Function,
    recurrence: Recurrence | Restarts,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    """Convolves (1, channels, tokens). The state is the inputs that the kernel can still reach."""
    dilation = options.get("dilation", 1)
    reach = (weight.shape[-1] - 1) * dilation
    if isinstance(recurrence, Restarts):
        out = torch.zeros_like(x, dtype=torch.float32)
        for tap, back in enumerate(range(reach, -1, -dilation)):
            earlier = F.pad(x, (back, 0))[..., : x.shape[-1]] * (recurrence.positions >= back)
            out = out + earlier * weight[:, tap, None].float()
        if bias is not None:
            out = out + bias[:, None]
        if activation:
            out = ACT2FN[activation](out)
        return out.to(x.dtype)

    def step(earlier: Tensor | None, segment: Tensor) -> tuple[Tensor, Tensor]:
        seen = segment if earlier is None else torch.cat([earlier, segment], 1)
        out = function(seen.mT, weight, bias, activation=activation, **options).mT
        return out[:, -segment.shape[1] :], seen[:, -reach:]

    return recurrence.follow(step, x.mT).mT


def _delta_rule(
    function: Function,
    recurrence: Recurrence | Restarts,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Runs the gated delta rule over the forest. `g` is the log of the state's decay."""
    if isinstance(recurrence, Restarts):
        g = torch.where(recurrence.at_starts(g), _FORGET, g)
        return function(query, key, value, g=g, beta=beta, **options)

    def step(state: Tensor | None, *segment: Tensor) -> tuple[Tensor, Tensor]:
        *qkv, segment_g, segment_beta = segment
        carried = {"initial_state": state, "output_final_state": True}
        chunk = _chunk_for("torch_chunk_gated_delta_rule", segment_g.shape[1], _DELTA_CHUNK)
        return function(*qkv, g=segment_g, beta=segment_beta, **options | carried | chunk)

    return recurrence.follow(step, query, key, value, g, beta), None


def _mamba2(
    function: Function,
    recurrence: Recurrence | Restarts,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **options: Any,
) -> Tensor:
    """Runs Mamba 2's scan. At each token the state decays by exp(dt a), and takes in dt x."""
    if isinstance(recurrence, Restarts):
        dt = dt + options.pop("dt_bias").to(dt.dtype)
        if options.pop("dt_softplus"):
            dt = F.softplus(dt)
        dt = dt.clamp(*options.pop("dt_limit")).float()
        skip = options.pop("D")
        # A long step forgets the state, and a smaller input makes up for its length.
        long_dt = torch.where(recurrence.at_starts(dt), _FORGET / a, dt)
        share = torch.where(recurrence.at_starts(dt), dt * a / _FORGET, 1.0)
        out = function((x * share[..., None]).to(x.dtype), long_dt, a, b, c, **options)
        return out + skip[:, None] * x

    def step(state: Tensor | None, *segment: Tensor) -> tuple[Tensor, Tensor]:
        segment_x, segment_dt, segment_b, segment_c = segment
        carried = {"initial_states": state, "return_final_states": True}
        chunk = _chunk_for("mamba2_chunk_scan", segment_x.shape[1], options["chunk_size"])
        return function(segment_x, segment_dt, a, segment_b, segment_c, **options | carried | chunk)

    return recurrence.follow(step, x, dt, b, c)


FOLLOWERS: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}


@functools.cache
def has_tuned_kernel(name: str) -> bool:
    module, _ = _TUNED[name]
    return find_spec(module) is not None


def wrap(module: ModuleType, name: str, function: Function) -> None:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recurrence = kwargs.pop(KEYWORD, None)
        if recurrence is None:
            return function(*args, **kwargs)
        return FOLLOWERS[name](function, recurrence, *args, **kwargs)

    vars(wrapper)[KEYWORD] = True
    setattr(module, name, wrapper)


def _modeling_modules(model: nn.Module) -> set[ModuleType]:
    return {sys.modules[type(module).__module__] for module in model.modules()}


def functions_of(model: nn.Module) -> list[tuple[ModuleType, str]]:
    """Returns the module and the name of each function that we can make follow the forest."""
    modules = _modeling_modules(model)
    return [(module, name) for module in modules for name in FOLLOWERS if name in vars(module)]


def follow_the_forest(model: nn.Module) -> bool:
    """Wraps the model's scans, and returns whether it has any, and so needs the keyword."""
    functions = functions_of(model)
    for module, name in functions:
        function = getattr(module, name)
        if KEYWORD not in vars(function):
            wrap(module, name, function)
    return bool(functions)


def tuned_packages(model: nn.Module) -> dict[str, str]:
    """Returns the packages of its scans' tuned kernels. A plain convolution is fast enough."""
    names = {name for module in _modeling_modules(model) for name in vars(module)}
    names.discard("causal_conv1d_fn")
    return dict(tuned for name, tuned in _TUNED.items() if name in names)


def _arguments(name: str, tokens: int, random: Any) -> tuple[list[Tensor], dict[str, Any]]:
    by_head = (1, tokens, _HEADS)
    if name == "causal_conv1d_fn":
        return [random(1, tokens, _WIDTH).mT, random(_WIDTH, 4)], {"activation": "silu"}
    if name == "mamba2_chunk_scan":
        x = random(*by_head, _WIDTH)
        b = random(1, tokens, 1, _WIDTH)
        c = random(1, tokens, 1, _WIDTH)
        a = -0.05 * random(_HEADS).float().exp()
        return [x, random(*by_head), a, b, c], {"chunk_size": 64, "dt_softplus": True}
    decays = (*by_head, _WIDTH) if name == "chunk_kimi_delta_attention" else by_head
    q, k, v = (random(*by_head, _WIDTH) for _ in range(3))
    g = -0.05 * random(*decays).float().exp()
    return [q, k, v, g, random(*by_head).sigmoid()], {"use_qk_l2norm_in_kernel": True}


def _on_a_tree(name: str, function: Any, place: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Runs a scan on a small random tree, and returns the output and the gradients."""
    samples = [np.r_[0:70, 100:120], np.r_[0:70, 200:280]]
    batch = forest([Sample(ids, ids >= 0) for ids in samples], share=True)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(place, dtype)

    inputs, options = _arguments(name, len(batch), random)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    recurrence = ForestRecurrence(batch.end, batch.positions)
    out = FOLLOWERS[name](function, recurrence, *inputs, **options)
    out = (out[0] if isinstance(out, tuple) else out).float()
    gradients = torch.autograd.grad(out, inputs, random(*out.shape).float())
    return [out.detach(), *(gradient.float() for gradient in gradients)]


@torch.enable_grad()
def _problem(name: str, tuned: Any, place: torch.device, dtype: torch.dtype) -> str | None:
    try:
        got = _on_a_tree(name, tuned, place, dtype)
    except Exception as failure:  # whatever a kernel raises of this device or these inputs
        return f"{type(failure).__name__}: {failure}"
    want = _on_a_tree(name, inspect.unwrap(tuned), place, dtype)
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(got, want, strict=True)]
    error = torch.stack(errors).max().item()
    return None if error <= _TOLERANCE else f"the relative error is {error:.2g}"


def drop_wrong_scans(model: nn.Module, place: torch.device, dtype: torch.dtype) -> list[str]:
    """Replaces each tuned kernel that fails by its plain form, and returns what was wrong."""
    problems = []
    for module, name in functions_of(model):
        tuned = getattr(module, name).__wrapped__
        if has_tuned_kernel(name) and (problem := _problem(name, tuned, place, dtype)):
            wrap(module, name, inspect.unwrap(tuned))
            problems.append(f"{name}: {problem}")
    return problems
