"""The Triton kernels of fused_gate.py. Only a GPU imports this.

`base` is (tokens, 2 x width): the gate's half, and then the other. `low` is (tokens, rank), and `b`
is (2 x width, rank). All are contiguous. Triton gives annotations a meaning of its own, so only
the constants have them.
"""

import triton
import triton.language as tl


@triton.jit
def _load(matrix, stride, rows, columns, mask):
    return tl.load(matrix + rows[:, None] * stride + columns[None, :], mask, other=0.0)


@triton.jit
def _store(matrix, stride, rows, columns, mask, values):
    pointers = matrix + rows[:, None] * stride + columns[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def _sigmoid(gate, IS_GELU: tl.constexpr):
    """Returns sigmoid(u) and the slope of u, where the activation is x * sigmoid(u(x))."""
    if IS_GELU:
        u = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
        slope = 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        u = gate
        slope = tl.full(gate.shape, 1.0, tl.float32)
    return 1 / (1 + tl.exp(-u)), slope


@triton.jit
def forward(
    base, low, b, out, tokens, width, rank,
    IS_GELU: tl.constexpr, TILE: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ranks = tl.arange(0, RANKS)
    in_tile = (rows < tokens)[:, None] & (columns < width)[None, :]
    in_b = (columns < width)[:, None] & (ranks < rank)[None, :]
    low_tile = _load(low, rank, rows, ranks, (rows < tokens)[:, None] & (ranks < rank)[None, :])
    gate = tl.dot(low_tile, tl.trans(_load(b, rank, columns, ranks, in_b)))
    up = tl.dot(low_tile, tl.trans(_load(b, rank, width + columns, ranks, in_b)))
    gate += _load(base, 2 * width, rows, columns, in_tile).to(tl.float32)
    up += _load(base, 2 * width, rows, width + columns, in_tile).to(tl.float32)
    sigmoid, _ = _sigmoid(gate, IS_GELU)
    _store(out, width, rows, columns, in_tile, gate * sigmoid * up)


@triton.jit
def backward(
    base, low, b, grad, grad_base, grad_low_parts, tokens, width, rank,
    IS_GELU: tl.constexpr, TILE: tl.constexpr, RANKS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Takes TILES tiles of a program's rows, and writes their part of the gradient of `low`."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    part = tl.program_id(1)
    ranks = tl.arange(0, RANKS)
    in_low = (rows < tokens)[:, None] & (ranks < rank)[None, :]
    low_tile = _load(low, rank, rows, ranks, in_low)
    grad_low = tl.zeros((TILE, RANKS), tl.float32)
    for tile in range(TILES):
        columns = (part * TILES + tile) * TILE + tl.arange(0, TILE)
        in_tile = (rows < tokens)[:, None] & (columns < width)[None, :]
        in_b = (columns < width)[:, None] & (ranks < rank)[None, :]
        gate_b = _load(b, rank, columns, ranks, in_b)
        up_b = _load(b, rank, width + columns, ranks, in_b)
        gate = tl.dot(low_tile, tl.trans(gate_b))
        up = tl.dot(low_tile, tl.trans(up_b))
        gate += _load(base, 2 * width, rows, columns, in_tile).to(tl.float32)
        up += _load(base, 2 * width, rows, width + columns, in_tile).to(tl.float32)
        grad_tile = _load(grad, width, rows, columns, in_tile).to(tl.float32)

        sigmoid, slope = _sigmoid(gate, IS_GELU)
        grad_gate = grad_tile * up * sigmoid * (1 + gate * (1 - sigmoid) * slope)
        grad_up = grad_tile * gate * sigmoid
        _store(grad_base, 2 * width, rows, columns, in_tile, grad_gate)
        _store(grad_base, 2 * width, rows, width + columns, in_tile, grad_up)
        grad_low += tl.dot(grad_gate.to(gate_b.dtype), gate_b)
        grad_low += tl.dot(grad_up.to(up_b.dtype), up_b)
    _store(grad_low_parts, rank, part.to(tl.int64) * tokens + rows, ranks, in_low, grad_low)
