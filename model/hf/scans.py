"""Makes a model's convolutions and scans follow the forest.

Each of transformers' modeling modules has its own copy of these functions, which picks the tuned
kernel where one is installed. We put a wrapper in its place. It acts only on a call that carries
our keyword, so other users of the module see no change. Their tensors have a batch axis of one.
Under context parallelism, the wrapper trades tokens for heads or channels around the function.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from model.hf.stock import plain_form
from model.kernels.batched_scan import CHUNK, batched_scan, with_earlier_rows
from model.kernels.context import by_head, by_key_head, by_token, local_heads
from model.kernels.cpu import scans as cpu_scans
from model.kernels.recurrence import NAMED_SCANS, BlockScans, Segments
from model.ranks import RankGroup

KEYWORD = "shardtune_recurrence"
_FORGET = -30.0  # a log-decay that leaves nothing of a state, and keeps running sums precise
# The module that has a scan's tuned kernel, and the package that installs it.
_TUNED = {
    "causal_conv1d_fn": ("causal_conv1d", "causal-conv1d"),
    "torch_chunk_gated_delta_rule": ("fla", "flash-linear-attention"),
    "chunk_kimi_delta_attention": ("fla", "flash-linear-attention"),
    "mamba2_chunk_scan": ("mamba_ssm", "mamba-ssm"),
    "mamba_selective_scan": ("mamba_ssm", "mamba-ssm"),
}
_EARLIER_ROWS = "earlier rows"
NAMED_SCANS[_EARLIER_ROWS] = with_earlier_rows

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Restarts:
    """Runs one scan over a pack of static shape, and forgets its state at each sample."""

    positions: Tensor  # of all the pack's tokens
    ranks: RankGroup

    def in_block(self, slot: Tensor) -> "Restarts":
        return self

    def at_starts(self, like: Tensor) -> Tensor:
        """Returns a mask of each sample's first token, for a tensor of (tokens, ...)."""
        return (self.positions == 0).view(-1, *[1] * (like.ndim - 1))


class BlockWithScans(nn.Module):
    """A first base class for a block, which tells the block's scans from those of the others."""

    scan_slot: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs:
            kwargs[KEYWORD] = kwargs[KEYWORD].in_block(self.scan_slot)
        return super().forward(*args, **kwargs)


class Follower:
    """Runs one of a modeling module's functions over the forest."""

    def __init__(self, module: ModuleType, name: str, function: Function) -> None:
        self.function = function
        # transformers' wrapper chooses the tuned kernel, and the plain form lies inside it.
        self.may_be_tuned = has_tuned_kernel(name) and function is not plain_form(function)
        self.name = f"{module.__name__}.{name}"

    def follow(self, scans: BlockScans | Restarts, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def scan(self, segments: Segments, incoming: Tensor | None, *inputs: Any) -> Any:
        """Is the scan that `follow` runs by this follower's name."""
        raise NotImplementedError

    def is_tuned_for(self, x: Tensor) -> bool:
        return self.may_be_tuned and not x.is_cpu


class _Convolution(Follower):
    def follow(  # type: ignore[override]
        self,
        scans: BlockScans | Restarts,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        """Convolves (1, channels, tokens)."""
        ranks = scans.ranks
        x = by_head(x.squeeze(0).T, ranks)
        bias = None if bias is None else local_heads(bias, ranks)
        out = self._convolve(scans, x, local_heads(weight, ranks), bias, activation, dilation)
        return by_token(out, ranks).T[None]

    def _convolve(
        self,
        scans: BlockScans | Restarts,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        dilation: int,
    ) -> Tensor:
        """Takes and returns (tokens, channels)."""
        reach = (weight.shape[-1] - 1) * dilation
        backs = range(reach, -1, -dilation)  # how far each tap looks back
        if isinstance(scans, Restarts):
            positions = scans.positions[:, None]
            taps = [F.pad(x, (0, 0, back, 0))[: len(x)] * (positions >= back) for back in backs]
            return _activated(_weighted_sum(taps, weight), bias, activation).to(x.dtype)
        if dilation == 1 and cpu_scans.takes_convolution(x, weight, bias, activation):
            return scans.run(cpu_scans.convolution, x, weight, bias, bool(activation))

        segments_begun = scans.recurrence.segments_begun
        own_rows = torch.arange(x.shape[0], device=x.device) + reach * segments_begun
        if not torch.compiler.is_compiling():
            rows = scans.run(with_earlier_rows, reach, x)
            options = {} if dilation == 1 else {"dilation": dilation}
            out = self.function(rows.T[None], weight, bias, activation=activation, **options)
            return out.squeeze(0).T.index_select(0, own_rows)
        # The compiler makes one kernel of all that follows the operator.
        rows = scans.run_opaque(_EARLIER_ROWS, reach, x, added_rows=reach)
        taps = [rows[reach - back : rows.shape[0] - back] for back in backs]
        sums = _weighted_sum(taps, weight).index_select(0, own_rows - reach)
        return _activated(sums, bias, activation).to(x.dtype)


def _weighted_sum(taps: list[Tensor], weight: Tensor) -> Tensor:
    total = taps[0] * weight[:, 0].float()
    for number in range(1, len(taps)):
        total = total + taps[number] * weight[:, number].float()
    return total


def _activated(sums: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if bias is not None:
        sums = sums + bias
    if activation in ("silu", "swish"):  # ACT2FN makes a module, which the compiler can't trace
        return F.silu(sums)
    return ACT2FN[activation](sums) if activation else sums


class _DeltaRule(Follower):
    def follow(  # type: ignore[override]
        self,
        scans: BlockScans | Restarts,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Runs the gated delta rule. `g` is the log of the state's decay."""
        ranks = scans.ranks
        q, k = (by_key_head(x.squeeze(0), ranks) for x in (q, k))
        v, g, beta = (by_head(x.squeeze(0), ranks) for x in (v, g, beta))
        normalizes = bool(options.get("use_qk_l2norm_in_kernel"))
        if isinstance(scans, Restarts):
            g = torch.where(scans.at_starts(g), _FORGET, g)
            out, _ = self.function(q[None], k[None], v[None], g=g[None], beta=beta[None], **options)
            out = out.squeeze(0)
        elif scans.recurrence.is_decoding:
            out = scans.step_delta_rule(normalizes, q, k, v, g, beta)
        elif cpu_scans.takes_delta_rule(q, k, v, g, beta):
            out = scans.run(cpu_scans.delta_rule, normalizes, q, k, v, g, beta)
        else:
            out = scans.run_opaque(self.name, int(normalizes), v, q, k, g, beta)
        return by_token(out, ranks)[None], None

    def scan(self, segments: Segments, incoming: Tensor | None, *inputs: Any) -> Any:
        normalizes, *columns = inputs

        def kernel(
            batch: list[Tensor], first: Tensor | None, wants_last: bool, flat: dict[str, Any]
        ) -> tuple[Tensor, Tensor | None]:
            v, q, k, g, beta = batch
            # The plain form would pad a short batch to a whole chunk.
            layout = flat or {"chunk_size": min(v.shape[1], CHUNK)}
            return self.function(
                q,
                k,
                v,
                g=g,
                beta=beta,
                initial_state=first,
                output_final_state=wants_last,
                use_qk_l2norm_in_kernel=bool(normalizes),
                **layout,
            )

        return batched_scan(segments, incoming, kernel, columns, self.is_tuned_for(columns[0]))


class _Mamba2(Follower):
    def follow(  # type: ignore[override]
        self,
        scans: BlockScans | Restarts,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        **options: Any,
    ) -> Tensor:
        """Runs Mamba 2's scan. At each token the state decays by exp(dt a), and takes in dt x."""
        dt = dt + options["dt_bias"].to(dt.dtype)
        if options["dt_softplus"]:
            dt = F.softplus(dt)
        dt = dt.clamp(*options["dt_limit"]).float()
        chunk = options["chunk_size"]
        ranks = scans.ranks
        values, dt = (by_head(each.squeeze(0), ranks) for each in (x, dt))
        b, c = (by_key_head(each.squeeze(0), ranks) for each in (b, c))
        a = local_heads(a, ranks)
        if isinstance(scans, Restarts):
            # A long step forgets the state, and a smaller input makes up for its length.
            long_dt = torch.where(scans.at_starts(dt), _FORGET / a, dt)
            share = torch.where(scans.at_starts(dt), dt * a / _FORGET, 1.0)
            values = (values * share[..., None]).to(x.dtype)
            out = self.function(values[None], long_dt[None], a, b[None], c[None], chunk_size=chunk)
            out = out.squeeze(0)
        else:
            out = scans.run_opaque(self.name, chunk, values, dt, b, c, a)
        return by_token(out, ranks)[None] + options["D"][:, None] * x

    def scan(self, segments: Segments, incoming: Tensor | None, *inputs: Any) -> Any:
        chunk, *columns, a = inputs

        def kernel(
            batch: list[Tensor], first: Tensor | None, wants_last: bool, _: dict[str, Any]
        ) -> tuple[Tensor, Tensor | None]:
            x, dt, b, c = batch
            size = chunk if self.is_tuned_for(x) else min(x.shape[1], chunk)
            return self.function(
                x, dt, a, b, c, chunk_size=size, initial_states=first, return_final_states=True
            )

        return batched_scan(segments, incoming, kernel, columns, is_flat=False)


_FOLLOWERS: dict[str, type[Follower]] = {
    "causal_conv1d_fn": _Convolution,
    "torch_chunk_gated_delta_rule": _DeltaRule,
    "chunk_kimi_delta_attention": _DeltaRule,
    "mamba2_chunk_scan": _Mamba2,
}


@functools.cache
def has_tuned_kernel(name: str) -> bool:
    module, _ = _TUNED[name]
    return find_spec(module) is not None


def wrap(module: ModuleType, name: str, function: Function) -> None:
    """Makes `function`, able to follow the forest, the module's function of this name."""
    follower = _FOLLOWERS[name](module, name, function)
    NAMED_SCANS[follower.name] = follower.scan

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scans = kwargs.pop(KEYWORD, None)
        if scans is None:
            return function(*args, **kwargs)
        return follower.follow(scans, *args, **kwargs)

    vars(wrapper)[KEYWORD] = True
    setattr(module, name, wrapper)


def _modeling_modules(model: nn.Module) -> set[ModuleType]:
    return {sys.modules[type(module).__module__] for module in model.modules()}


def functions_of(model: nn.Module) -> list[tuple[ModuleType, str]]:
    """Returns the module and the name of each function that we can make follow the forest."""
    modules = _modeling_modules(model)
    return [(module, name) for module in modules for name in _FOLLOWERS if name in vars(module)]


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
