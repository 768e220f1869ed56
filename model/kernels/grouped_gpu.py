"""Grouped matmuls on a GPU, with no loop over the experts and no wait for the device.

PyTorch's is one kernel only on some GPUs, in bfloat16, and on plain matrices. Triton does the rest.
A dense layer's quantised weight is decoded by the same code, when there is no gradient.
Each form of a kernel is checked against the host on a small problem, before its first use.
"""

import logging
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from model.device import Device, KernelTraits, is_out_of_memory
from model.kernels.grouped_product import (
    NF4_BLOCK,
    Decoding,
    Product,
    plain_matmul,
    plain_outer,
)
from model.kernels.matmul import matmul, matmul_with_update

Options = dict[str, Any]

_SMALLEST_DOT = 16  # that Triton takes
_FOR_LARGE_TILES = 99 * 1024  # bytes of shared memory
_CHECKED_ENDS = (37, 37, 38, 170)  # an idle expert, one with one row, and one with several tiles
# With more rows than these, it pays to dequantise a weight once, for PyTorch's matmul.
_FEW_ROWS = 512
_FEW_ROWS_WITHOUT_TENSOR_CORES = 32
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of the largest GPUs
_SHORTEST_PART = 512  # of a sum that programs share


def _has_large_tiles(traits: KernelTraits, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and (traits.shared_memory or 0) >= _FOR_LARGE_TILES


def _tiles(traits: KernelTraits, dtype: torch.dtype, height: int, width: int) -> Options:
    """Returns the tile for an output of about this size, within the GPU's shared memory."""
    is_large = _has_large_tiles(traits, dtype)
    largest = 128 if is_large else 64
    rows, columns = (
        min(max(1 << (size - 1).bit_length(), _SMALLEST_DOT), largest) for size in (height, width)
    )
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        # Without tensor cores, as on a T4, a longer step would overflow the registers.
        "STEP": 64 if is_large else _SMALLEST_DOT,
        "num_warps": 8 if rows * columns >= 128 * 64 else 4,
        "num_stages": 3 if is_large else 2,
    }


def _launch_matmul(product: Product, options: Options) -> Tensor:
    from model.kernels import grouped_triton

    x, ends, matrices, decoding, low, factors, bias, _ = product
    if options["ADDS"]:
        out = plain_matmul(product._replace(low=None, factors=None, bias=None))
    else:
        out = x.new_empty(len(x), product.width)
    scales, levels = (None, None) if decoding is None else (decoding.scales, decoding.levels)
    inputs = (x, ends, matrices, scales, levels, low, factors, bias)
    sizes = len(ends), product.width, x.shape[1], 0 if low is None else low.shape[1]
    # However the rows are routed, each expert adds at most one tile that is not full.
    tiles = len(x) // options["ROWS"] + len(ends)
    launch = grouped_triton.matmul[(tiles * math.ceil(product.width / options["COLUMNS"]),)]
    launch(*tree_map_only(Tensor, Tensor.contiguous, inputs), out, *sizes, **options)
    return out


def _launch_outer(left: Tensor, right: Tensor, ends: Tensor, options: Options) -> Tensor:
    from model.kernels import grouped_triton

    height, width = left.shape[1], right.shape[1]
    out = left.new_empty(len(ends), height, width)
    grid = math.ceil(width / options["COLUMNS"]), math.ceil(height / options["ROWS"]), len(ends)
    inputs = left.contiguous(), right.contiguous(), ends
    grouped_triton.outer[grid](*inputs, out, height, width, **options)
    return out


def _parts(rows: int, width: int, depth: int, tile: Options) -> int:
    """Returns how many programs share each sum, so that a small output still fills the GPU."""
    programs = math.ceil(rows / tile["ROWS"]) * math.ceil(width / tile["COLUMNS"])
    # The parts' float32 sums take at most an eighth of the memory of a 16-bit weight.
    shortest = max(_SHORTEST_PART, 16 * rows)
    parts = 1
    while programs * parts < _ENOUGH_PROGRAMS and 2 * parts * shortest <= depth:
        parts *= 2
    return parts


def _launch_few_rows(
    x: Tensor,
    codes: Tensor,
    decoding: Decoding,
    low: Tensor | None,
    b: Tensor | None,
    options: Options,
) -> Tensor:
    from model.kernels import grouped_triton

    tile = dict(options)
    parts = tile.pop("parts")
    rows, width = len(x), len(codes)
    out = x.new_empty(parts * rows, width, dtype=x.dtype if parts == 1 else torch.float32)
    inputs = x, codes, decoding.scales, decoding.levels, low, b
    sizes = rows, width, x.shape[1], 0 if low is None else low.shape[1]
    grid = math.ceil(rows / tile["ROWS"]), math.ceil(width / tile["COLUMNS"]), parts
    launch = grouped_triton.few_rows[grid]
    launch(*tree_map_only(Tensor, Tensor.contiguous, inputs), out, *sizes, **tile)
    return out if parts == 1 else out.view(parts, rows, width).sum(0).to(x.dtype)


def _launch_dequantize(x: Tensor, codes: Tensor, decoding: Decoding, options: Options) -> Tensor:
    from model.kernels import grouped_triton

    out = x.new_empty(len(codes), x.shape[1])
    grid = math.ceil(x.shape[1] / options["SIDE"]), math.ceil(len(codes) / options["SIDE"])
    inputs = codes.contiguous(), decoding.scales.contiguous(), decoding.levels
    grouped_triton.dequantize[grid](*inputs, out, *out.shape, **options)
    return out


def _plain_dequantize(x: Tensor, codes: Tensor, decoding: Decoding) -> Tensor:
    return decoding.decode(codes, decoding.scales, x.dtype)


def _plain_few_rows(
    x: Tensor, codes: Tensor, decoding: Decoding, low: Tensor | None, b: Tensor | None
) -> Tensor:
    out = x @ _plain_dequantize(x, codes, decoding).T
    return out if low is None or b is None else out.addmm_(low, b.T)


def _smaller(size: int) -> int:
    """Returns a size for which Triton compiles the same code, and which has the same last block."""
    return min(size, 3 * NF4_BLOCK + size % NF4_BLOCK)


def _random_rows(like: Tensor, generator: torch.Generator) -> Tensor:
    shape = _CHECKED_ENDS[-1], _smaller(like.shape[1])
    return torch.randn(shape, generator=generator).to(like.dtype)


def _small_outer(left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    ends = torch.tensor(_CHECKED_ENDS, dtype=torch.int32)
    return _random_rows(left, generator), _random_rows(right, generator), ends


def _small_product(product: Product) -> tuple[Product]:
    """Returns a random product of the same form on the host, with terms of about equal size."""
    generator = torch.Generator().manual_seed(0)
    experts = len(_CHECKED_ENDS)
    width = _smaller(product.width)

    def random_matrices(rows: Tensor, dtype: torch.dtype) -> Tensor:
        values = torch.randn(experts, width, rows.shape[1], generator=generator)
        return product.oriented(values / rows.shape[1] ** 0.5).contiguous().to(dtype)

    x = _random_rows(product.x, generator)
    decoding = product.decoding
    matrices = random_matrices(x, product.matrices.dtype)
    if decoding is not None:
        _, height, columns = matrices.shape
        is_nf4 = decoding.kind == "nf4"
        shape = experts, height, columns // 2 if is_nf4 else columns
        matrices = torch.randint(256, shape, generator=generator).to(matrices.dtype)
        shape = experts, height, columns // NF4_BLOCK if is_nf4 else 1
        scales = torch.rand(shape, generator=generator) + 0.5
        spread = decoding.decode(matrices[0], scales[0], torch.float32).std() * x.shape[1] ** 0.5
        decoding = decoding._replace(scales=(scales / spread).to(decoding.scales.dtype))
    low = factors = bias = None
    if product.low is not None and product.factors is not None:
        low = _random_rows(product.low, generator)
        factors = random_matrices(low, product.factors.dtype)
    if product.bias is not None:
        bias = torch.randn(experts, width, generator=generator).to(product.bias.dtype)
    ends = torch.tensor(_CHECKED_ENDS, dtype=torch.int32)
    return (Product(x, ends, matrices, decoding, low, factors, bias, product.transposed),)


def _small_few_rows(
    x: Tensor, codes: Tensor, decoding: Decoding, low: Tensor | None, b: Tensor | None
) -> tuple[Any, ...]:
    """Returns the first expert's part of a small product of the same form, for every row."""
    factors = None if b is None else b[None]
    (small,) = _small_product(Product(x, torch.empty(1), codes[None], decoding, low, factors))
    assert small.decoding is not None
    decoding = decoding._replace(scales=small.decoding.scales[0])
    b = None if small.factors is None else small.factors[0]
    return small.x, small.matrices[0], decoding, small.low, b


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


class GroupedKernels:
    """One GPU's kernels. After a failed check, it leaves everything to PyTorch."""

    def __init__(self, device: Device) -> None:
        self.device = device.torch_device
        self.traits = device.traits
        self.has_failed = False
        self.checked: set[Hashable] = set()

    def _suits_pytorch(self, *operands: Tensor) -> bool:
        return self.traits.pytorch_groups and all(each.dtype == torch.bfloat16 for each in operands)

    def matmul(self, product: Product) -> Tensor:
        adds = self._suits_pytorch(product.x, product.matrices)
        if adds and product.low is None and product.bias is None:
            return plain_matmul(product)
        kind = None if product.decoding is None else product.decoding.kind
        width = product.width
        if kind == "nf4" and product.transposed:
            width = NF4_BLOCK
        # Two heights are enough, as each is compiled and checked. Which one a step needs may depend
        # on the routing, so the first use of either readies both.
        form = {"KIND": kind, "TRANSPOSED": product.transposed, "ADDS": adds}
        options, other = (
            _tiles(self.traits, product.x.dtype, rows, width) | form for rows in (128, 1)
        )
        if len(product.x) <= _SMALLEST_DOT * len(product.ends):
            options, other = other, options
        small = partial(_small_product, product)
        return self._run(_launch_matmul, plain_matmul, (product,), small, options, other)

    def outer(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        if self._suits_pytorch(left, right):
            return plain_outer(left, right, ends)
        options = _tiles(self.traits, left.dtype, left.shape[1], right.shape[1])
        small = partial(_small_outer, left, right)
        return self._run(_launch_outer, plain_outer, (left, right, ends), small, options)

    def quantized_matmul(
        self, x: Tensor, codes: Tensor, decoding: Decoding, low: Tensor | None, b: Tensor | None
    ) -> Tensor:
        """Returns x W^T + low B^T for one matrix. With few rows, W is never written to memory.

        After one call with these shapes it neither waits nor uploads, so a graph can capture it.
        """
        operands = x, codes, decoding, low, b
        small = partial(_small_few_rows, *operands)
        is_large = _has_large_tiles(self.traits, x.dtype)
        if 0 < len(x) <= (_FEW_ROWS if is_large else _FEW_ROWS_WITHOUT_TENSOR_CORES):
            options = _tiles(self.traits, x.dtype, len(x), NF4_BLOCK)
            parts = _parts(len(x), len(codes), x.shape[1], options)
            options |= {"KIND": decoding.kind, "parts": parts}
            return self._run(_launch_few_rows, _plain_few_rows, operands, small, options)
        options = {"KIND": decoding.kind, "SIDE": NF4_BLOCK, "num_warps": 4, "num_stages": 1}
        matrix = self._run(
            _launch_dequantize, _plain_dequantize, operands[:3], lambda: small()[:3], options
        )
        if low is None or b is None:
            return matmul(x, matrix)
        return matmul_with_update(x, matrix, low, b)

    def _run(
        self,
        launch: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        operands: tuple[Any, ...],
        small: Callable[[], tuple[Any, ...]],
        options: Options,
        *alternatives: Options,
    ) -> Tensor:
        """Launches the kernel with `options`. At first use, it checks the `alternatives` too."""
        leaves = tree_leaves(operands)
        widths = [(x.dtype, x.shape[1:]) if isinstance(x, Tensor) else x is None for x in leaves]
        for each in (options, *alternatives):
            form = (launch, *each.values(), *widths)
            if form in self.checked or self.has_failed:
                break
            self.check(partial(launch, options=each), plain, small())
            self.checked.add(form)
        return plain(*operands) if self.has_failed else launch(*operands, options)

    def check(
        self, launch: Callable[..., Tensor], plain: Callable[..., Tensor], small: tuple[Any, ...]
    ) -> None:
        """Runs a small problem on the GPU and on the host, and warns if the kernel fails."""
        want = plain(*tree_map_only(Tensor, _wide, small))
        try:
            got = launch(*tree_map_only(Tensor, lambda x: x.to(self.device), small)).cpu()
            tolerance = max(2 * torch.finfo(got.dtype).eps, 1e-4)
            if not (got - want).abs().max() <= tolerance * want.abs().max():
                raise ArithmeticError("its results differ from PyTorch's")
        except Exception as error:  # Triton may be missing, and its compiler raises many kinds
            if is_out_of_memory(error):
                raise
            self.has_failed = True
            cause = " ".join(str(error).split())[-200:] or type(error).__name__
            logging.getLogger("shardtune").warning(
                f"The Triton kernels for experts and quantised weights can't be used ({cause}). "
                "Using PyTorch's, which are slower. "
                "Check that this torch's own Triton and a C compiler are installed."
            )
