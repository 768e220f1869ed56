"""Calls the compiled C++ kernels, once a runtime has loaded them."""

import ctypes
import math
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from model.kernels.attention import add_sinks, sinks_gradient

SOURCES = Path(__file__).parent
_MIN_ROWS = 16  # with fewer, packing the weight costs more than the matmul
# With more rows than these, it pays to pack the weight, or first to dequantise it.
_FEW_ROWS = 128
_FEW_LONG_ROWS = 48
_FEW_ROWS_FOR_CODES = 512
_LONG_ROW = 2048
# The formats of few_rows.cpp in its order, as the kind of quantisation and the stored dtype.
_FORMATS = [
    (None, torch.float32),
    (None, torch.bfloat16),
    ("int8", torch.int8),
    ("fp8", torch.int8),
    ("nf4", torch.uint8),
]
WIDEST_VECTOR = 16
NO_WINDOW = 2**30
_MOST_PARTS = 16  # each has a copy of the keys' gradients
_SIZES = "queries", "keys", "heads", "key_heads", "width", "window"
_TENSORS = "start", "end", "positions", "q", "k", "v", "out", "log_sums"

loaded: ctypes.CDLL | None = None


def use(path: Path | None) -> None:
    global loaded
    loaded = None if path is None else ctypes.CDLL(str(path))


def can_read(tensor: Tensor) -> bool:
    """Returns whether C++ can read the tensor. A subclass may have no memory of its own."""
    if torch.compiler.is_compiling() or loaded is None:
        return False
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.numel() > 0


def can_take(*tensors: Tensor) -> bool:
    return all(can_read(tensor) and tensor.dtype == torch.float32 for tensor in tensors)


def call(name: str, *arguments: object) -> None:
    """Calls a kernel. Tensors go as pointers to their first element, and numbers in 64 bits."""
    converted: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            converted.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, int):
            converted.append(ctypes.c_int64(argument))
        elif isinstance(argument, float):
            converted.append(ctypes.c_double(argument))
        else:
            converted.append(argument)
    getattr(loaded, name)(torch.get_num_threads(), *converted)


def can_multiply(x: Tensor, weight: Tensor) -> bool:
    if not can_take(x) or not can_read(weight):
        return False
    return weight.dtype in (torch.float32, torch.bfloat16) and len(x) >= _MIN_ROWS


def _array(numbers: list[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _operands(*matrices: Tensor) -> Any:
    """Describes each matrix, or the first of each stack of them, as an `Operand`."""
    fields = []
    for matrix in matrices:
        assert matrix.dtype in (torch.float32, torch.bfloat16)
        fields += [matrix.data_ptr(), *matrix.stride()[-2:], matrix.dtype == torch.bfloat16]
    return _array(fields)


def sum_of_matmuls(*terms: tuple[Tensor, Tensor], out: Tensor | None = None) -> Tensor:
    """Returns the sum of x @ weight.T over the terms. `out` may be some columns of a matrix."""
    rows, columns = len(terms[0][0]), len(terms[0][1])
    for x, weight in terms:
        assert x.shape == (rows, weight.shape[1]) and len(weight) == columns
    if out is None:
        out = terms[0][0].new_empty(rows, columns)
    assert out.shape == (rows, columns) and out.stride(1) == 1
    depths = _array([x.shape[1] for x, _ in terms])
    sizes = out.stride(0), rows, columns, len(terms)
    call("sum_of_matmuls", out, *sizes, _operands(*chain(*terms)), depths)
    return out


def takes_few_rows(
    x: Tensor, values: Tensor, scales: Tensor | None, kind: str | None, experts: int = 1
) -> bool:
    """Returns whether `few_rows_matmul` can multiply by this weight, and is the quickest way."""
    if not can_take(x) or not can_read(values) or (kind, values.dtype) not in _FORMATS:
        return False
    if scales is not None and not (can_read(scales) and scales.dtype == torch.bfloat16):
        return False
    rows, depth = x.shape
    if depth % WIDEST_VECTOR or not values.is_contiguous():
        return False
    assert loaded is not None
    if values.dtype == torch.bfloat16 and loaded.has_tiles():
        return rows < _MIN_ROWS * experts
    most = _FEW_ROWS if depth <= _LONG_ROW else _FEW_LONG_ROWS
    return rows <= max(most if kind is None else _FEW_ROWS_FOR_CODES, _MIN_ROWS * experts)


def few_rows_matmul(
    x: Tensor,
    values: Tensor,
    scales: Tensor | None,
    kind: str | None,
    levels: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    bias: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """Returns x W^T + x A^T B^T + bias, and decodes W as it reads. `levels` are NF4's.

    With `ends`, each expert's rows take its part of W, and of `a`, `b` and `bias`.
    """
    rows, depth = x.shape
    experts = 1 if ends is None else ends.shape[0]
    columns = values.shape[0] // experts
    assert values.shape[1] * (2 if kind == "nf4" else 1) == depth
    rank = 0
    if a is not None and b is not None:
        rank = b.shape[-1]
        assert a.dtype == b.dtype == torch.float32
        assert a.numel() == experts * rank * depth and b.numel() == experts * columns * rank
        a, b = a.contiguous(), b.contiguous()
    if bias is not None:
        bias = bias.float().view(experts, columns).contiguous()
    if ends is not None:
        assert ends[-1] == rows
        ends = ends.long()
    if scales is not None:
        assert scales.shape[0] == values.shape[0]
        scales = scales.contiguous()
    out = x.new_empty(rows, columns)
    sizes = rows, depth, columns, rank, experts, ends
    weight = _FORMATS.index((kind, values.dtype)), values, scales, levels
    call("few_rows_matmul", out, x.contiguous(), *sizes, *weight, a, b, bias)
    return out


def grouped_matmuls(
    terms: list[tuple[Tensor, Tensor]], ends: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Returns the same sum where weights are (experts, out, in), plus an (experts, out) bias."""
    rows, columns = len(terms[0][0]), terms[0][1].shape[1]
    assert len(terms) <= 2 and ends[-1] == rows
    for x, weights in terms:
        assert len(x) == rows and weights.shape == (len(ends), columns, x.shape[1])
    if bias is not None:
        bias = bias.float().view(len(ends), columns).contiguous()
    out = terms[0][0].new_empty(rows, columns)
    depths = _array([x.shape[1] for x, _ in terms])
    strides = _array([weights.stride(0) for _, weights in terms])
    sizes = len(ends), ends.long(), columns, len(terms)
    call("grouped_matmuls", out, *sizes, _operands(*chain(*terms)), depths, strides, bias)
    return out


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns left^T right over each expert's rows: (rows, m) and (rows, n) -> (experts, m, n)."""
    assert len(left) == len(right) == ends[-1]
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    call("grouped_outer", out, *out.shape, ends.long(), _operands(left.T, right.T))
    return out


def sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns x[rows].sum(1), where `rows` and their `weights` are (tokens, top_k)."""
    out = x.new_empty(len(rows), x.shape[1])
    weights = torch.ones(rows.shape) if weights is None else weights.contiguous()
    call("sum_rows", *rows.shape, x.shape[1], x.contiguous(), rows.contiguous(), weights, out)
    return out


class CpuCombine(torch.autograd.Function):
    """Computes `sum_rows`, where `rows` names each row of `x` once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        assert rows.shape == weights.shape and rows.numel() == len(x)
        ctx.save_for_backward(x, rows, weights)
        return sum_rows(x, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        x, rows, weights = (each.contiguous() for each in ctx.saved_tensors)
        grads = torch.empty_like(x), torch.empty_like(weights)
        inputs = x, rows, weights, grad.contiguous()
        call("sum_rows_backward", *rows.shape, x.shape[1], *inputs, *grads)
        return grads[0], None, grads[1]


def takes_clamped_gate(pairs: Tensor) -> bool:
    return can_take(pairs) and pairs.shape[1] % (2 * WIDEST_VECTOR) == 0


class CpuClampedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, alpha: float, limit: float) -> Tensor:
        pairs = pairs.contiguous()
        out = pairs.new_empty(len(pairs), pairs.shape[1] // 2)
        ctx.settings = out.numel(), float(alpha), float(limit)
        ctx.save_for_backward(pairs)
        call("clamped_gate_forward", *ctx.settings, pairs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (pairs,) = ctx.saved_tensors
        grad_pairs = torch.empty_like(pairs)
        call("clamped_gate_backward", *ctx.settings, pairs, grad.contiguous(), grad_pairs)
        return grad_pairs, None, None


def takes_gate(halves: Tensor, activation: str) -> bool:
    is_known = activation in ("silu", "gelu_tanh")
    return can_take(halves) and is_known and halves.shape[1] % (2 * WIDEST_VECTOR) == 0


class CpuGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halves: Tensor, activation: str) -> Tensor:
        halves = halves.contiguous()
        out = halves.new_empty(len(halves), halves.shape[1] // 2)
        ctx.settings = *out.shape, activation == "gelu_tanh"
        ctx.save_for_backward(halves)
        call("gate_forward", *ctx.settings, halves, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (halves,) = ctx.saved_tensors
        grad_halves = torch.empty_like(halves)
        call("gate_backward", *ctx.settings, halves, grad.contiguous(), grad_halves)
        return grad_halves, None


def takes_norm(x: Tensor, gain: Tensor) -> bool:
    return can_take(x, gain) and not gain.requires_grad and gain.shape == x.shape[-1:]


class CpuRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        gain = gain.contiguous()
        out = torch.empty_like(x)
        inverse_rms = x.new_empty(x.shape[:-1].numel())
        sizes = len(inverse_rms), len(gain)
        call("norm_forward", *sizes, float(eps), x, gain, out, inverse_rms)
        ctx.save_for_backward(x, gain, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        sizes = len(inverse_rms), len(gain)
        call("norm_backward", *sizes, x, gain, inverse_rms, grad.contiguous(), grad_x)
        return grad_x, None, None


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor, direction: float) -> Tensor:
    tokens, heads, width = x.shape
    assert cos.shape == signed_sin.shape == (tokens, 1, width)
    if x.stride()[1:] != (width, 1):
        x = x.contiguous()
    out = x.new_empty(x.shape)
    angles = cos.contiguous(), signed_sin.contiguous()
    call("rotate", tokens, heads, width, x.stride(0), direction, x, *angles, out)
    return out


class CpuRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _rotated(x, cos, signed_sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _rotated(grad, cos, signed_sin, -1.0), None, None


class _Problem(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _SIZES),
        *((name, ctypes.c_void_p) for name in _TENSORS),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
    ]


def _problem(tensors: list[Tensor], window: int | None, scale: float, softcap: float | None) -> Any:
    _, end, _, q, k, v, *_ = tensors
    assert k.shape == v.shape == (len(end), k.shape[1], q.shape[2])
    sizes = len(q), len(k), q.shape[1], k.shape[1], q.shape[2]
    window = min(window or NO_WINDOW, NO_WINDOW)
    pointers = [tensor.data_ptr() for tensor in tensors]
    return ctypes.pointer(_Problem(*sizes, window, *pointers, scale, softcap or 0))


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [tensor.float().contiguous() for tensor in tensors]


class CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        forest: list[Tensor],  # the start, the end and the position of each key
        settings: tuple[int | None, float, float | None],  # the window, the scale, the soft cap
    ) -> Tensor:
        ctx.forest = [column.contiguous() for column in forest]
        ctx.settings = settings
        out = torch.empty(q.shape)
        log_sums = torch.empty(q.shape[:2])
        tensors = [*ctx.forest, *_wide(q, k, v), out, log_sums]
        call("attention_forward", _problem(tensors, *settings))
        if sinks is not None:
            log_sums = add_sinks(out, log_sums, sinks)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, log_sums, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, sinks = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, k.shape[1]), _MOST_PARTS)
        grad_q = torch.empty(q.shape)
        grad_k, grad_v = torch.zeros(2, parts, *k.shape)
        tensors = [*ctx.forest, *_wide(q, k, v, out, log_sums)]
        problem = _problem(tensors, *ctx.settings)
        call("attention_backward", problem, parts, *_wide(grad), grad_q, grad_k, grad_v)
        grad_sinks = sinks_gradient(grad, out, log_sums, sinks)
        grads = grad_q.to(q.dtype), grad_k.sum(0).to(k.dtype), grad_v.sum(0).to(v.dtype)
        return *grads, grad_sinks, None, None
