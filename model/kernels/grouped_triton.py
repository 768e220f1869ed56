"""The Triton kernels of grouped_gpu.py. Only a GPU imports this.

All tensors are contiguous. A program finds its expert's rows in `ends` by itself, so the host never
reads the routing. Each output has one program, so sums have a fixed order.
Triton gives annotations a meaning of its own, so only the constants have them.
"""

import triton
import triton.language as tl


@triton.jit
def _load(matrix, stride, rows, row_stop, columns):
    mask = (rows < row_stop)[:, None] & (columns < stride)[None, :]
    return tl.load(matrix + rows[:, None] * stride + columns[None, :], mask, other=0)


@triton.jit
def _store(matrix, stride, rows, row_stop, columns, values):
    mask = (rows < row_stop)[:, None] & (columns < stride)[None, :]
    pointers = matrix + rows[:, None] * stride + columns[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def _weights(
    x, matrices, scales, levels, expert, height, width, first_row, first_column,
    KIND: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Returns a tile of an expert's matrix in the dtype of `x`, as `quantize.dense` decodes it."""
    above = expert.to(tl.int64) * height  # rows of the stack
    rows = first_row + tl.arange(0, HEIGHT)
    if KIND == "nf4":
        # A block of 64 values has 32 bytes and one scale. A tile is no wider than a block.
        blocks = width // 64
        pairs = first_column // WIDTH * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
        codes = _load(matrices + above * (blocks * 32), blocks * 32, rows, height, pairs)
        codes = codes.to(tl.int32)
        values = tl.interleave(tl.load(levels + (codes >> 4)), tl.load(levels + (codes & 15)))
        scale = tl.load(scales + (above + rows) * blocks + first_column // 64, rows < height, 0)
    else:
        columns = first_column + tl.arange(0, WIDTH)
        values = _load(matrices + above * width, width, rows, height, columns)
        if KIND is not None:
            scale = tl.load(scales + above + rows, rows < height, 0)
        if KIND == "fp8":
            # The bits move to their places in a float16, which then holds the value over 256.
            bits = (values.to(tl.int32) << 7) & 0b1011_1111_1000_0000
            values = bits.to(tl.int16).to(tl.float16, bitcast=True)
            scale = scale.to(tl.float32) * 256
    tile = values.to(x.dtype.element_ty)
    if KIND is not None:
        tile = tile * scale.to(x.dtype.element_ty)[:, None]
    return tile


@triton.jit
def _add_product(
    total, x, rows, row_stop, matrices, scales, levels, expert, first_column, width, depth,
    KIND: tl.constexpr, TRANSPOSED: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    for start in range(0, depth, STEP):
        left = _load(x, depth, rows, row_stop, start + tl.arange(0, STEP))
        if TRANSPOSED:
            right = _weights(
                x, matrices, scales, levels, expert, depth, width, start, first_column,
                KIND, STEP, COLUMNS,
            )  # fmt: skip
        else:
            stored = _weights(
                x, matrices, scales, levels, expert, width, depth, first_column, start,
                KIND, COLUMNS, STEP,
            )  # fmt: skip
            right = tl.trans(stored)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _expert_of(tile, ends, experts, ROWS: tl.constexpr):
    """Returns the owner of a tile of rows. Expert e's begin at tile (its first row) // ROWS + e."""
    expert = tile * 0
    for first in range(0, experts, 128):
        numbers = first + tl.arange(0, 128)
        stops = tl.load(ends + numbers, numbers < experts, 0) // ROWS + numbers + 1
        expert += tl.sum(((stops <= tile) & (numbers < experts)).to(tl.int32), 0)
    return expert


@triton.jit(do_not_specialize=["experts"])
def matmul(
    x, ends, matrices, scales, levels, low, factors, bias, out, experts, width, depth, rank,
    KIND: tl.constexpr, TRANSPOSED: tl.constexpr, ADDS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes a tile of x W^T + low B^T + bias. With ADDS, `out` already holds x W^T."""
    across = tl.cdiv(width, COLUMNS)
    down = tl.num_programs(0) // across
    # Programs that run together share a few tiles of rows and of columns, which stay in the cache.
    program = tl.program_id(0)
    tile, column_tile = tl.swizzle2d(program // across, program % across, down, across, 8)
    expert = _expert_of(tile, ends, experts, ROWS)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    stop = tl.load(ends + expert)
    first_row = start + (tile - start // ROWS - expert) * ROWS
    if first_row >= stop:
        return
    rows = first_row.to(tl.int64) + tl.arange(0, ROWS)
    first_column = column_tile * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if not ADDS:
        total = _add_product(
            total, x, rows, stop, matrices, scales, levels, expert, first_column, width, depth,
            KIND, TRANSPOSED, COLUMNS, STEP,
        )  # fmt: skip
    if low is not None:
        total = _add_product(
            total, low, rows, stop, factors, None, None, expert, first_column, width, rank,
            None, TRANSPOSED, COLUMNS, 16,
        )  # fmt: skip
    if ADDS:
        total += _load(out, width, rows, stop, columns).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + expert * width + columns, columns < width, 0).to(tl.float32)[
            None, :
        ]
    _store(out, width, rows, stop, columns, total)


@triton.jit
def outer(
    left, right, ends, out, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes a tile of left^T right over one expert's rows, which is zero if it has none."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    out_rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    stop = tl.load(ends + expert)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, stop - start, STEP):
        rows = start.to(tl.int64) + done + tl.arange(0, STEP)
        # Read as its transpose: after `tl.trans`, Triton would not read a wide tile ahead.
        in_left = (out_rows < height)[:, None] & (rows < stop)[None, :]
        left_tile = tl.load(left + out_rows[:, None] + rows[None, :] * height, in_left, other=0)
        right_tile = _load(right, width, rows, stop, columns)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
    _store(out + expert.to(tl.int64) * height * width, width, out_rows, height, columns, total)


@triton.jit(do_not_specialize=["count"])
def few_rows(
    x, codes, scales, levels, low, factors, out, count, width, depth, rank,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes a tile of x W^T + low B^T over one part of the depth. `out` has a matrix for each."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_column = tl.program_id(1) * COLUMNS
    part = tl.program_id(2)
    expert = part * 0
    length = tl.cdiv(depth, tl.num_programs(2) * STEP) * STEP
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(part * length, tl.minimum((part + 1) * length, depth), STEP):
        left = _load(x, depth, rows, count, start + tl.arange(0, STEP))
        stored = _weights(
            x, codes, scales, levels, expert, width, depth, first_column, start,
            KIND, COLUMNS, STEP,
        )  # fmt: skip
        total = tl.dot(left, tl.trans(stored), total, input_precision="ieee")
    if low is not None:  # noqa: SIM102 (the compiler decides this one, and the program the next)
        if part == 0:
            total = _add_product(
                total, low, rows, count, factors, None, None, expert, first_column, width, rank,
                None, False, COLUMNS, 16,
            )  # fmt: skip
    columns = first_column + tl.arange(0, COLUMNS)
    _store(out + part * count * width, width, rows, count, columns, total)


@triton.jit
def dequantize(
    codes, scales, levels, out, height, width, KIND: tl.constexpr, SIDE: tl.constexpr
):  # fmt: skip
    """Writes a tile of the matrix in the dtype of `out`."""
    first_column = tl.program_id(0) * SIDE
    first_row = tl.program_id(1) * SIDE
    tile = _weights(
        out, codes, scales, levels, first_row * 0, height, width, first_row, first_column,
        KIND, SIDE, SIDE,
    )  # fmt: skip
    rows = first_row.to(tl.int64) + tl.arange(0, SIDE)
    _store(out, width, rows, height, first_column + tl.arange(0, SIDE), tile)
