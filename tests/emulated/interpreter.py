"""Teaches Triton's interpreter what the generated kernels need: bfloat16, FP8 and libdevice.

It holds the narrow types as their bits, and would do integer arithmetic on those.
"""

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# For each narrow type: PyTorch's type, and that of its bits.
NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


def widened(handle):
    if handle.dtype.scalar.name not in NARROW:
        return handle
    kind, _ = NARROW[handle.dtype.scalar.name]
    values = torch.from_numpy(np.array(handle.data)).view(kind).float()
    return TensorHandle(values.numpy(), tl.float32)


def rounded(values, dtype):
    kind, bits = NARROW[dtype.name]
    narrow = torch.from_numpy(np.array(values, dtype=np.float32)).to(kind)
    return TensorHandle(narrow.view(bits).numpy(), dtype)


def hurry():
    """It would patch the language again at every call, and reduce one element at a time."""
    stock_patch = interpreter._patch_lang
    patched = {}  # during this launch, by the module of the function that asked

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = stock_patch(function)
        return patched[function.__module__]

    stock_launch = interpreter.GridExecutor.__call__

    def launch(executor, *arguments, **options):
        patched.clear()
        return stock_launch(executor, *arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch
    triton_helpers.max2 = lambda values, axis: tl.max(values, axis)
    triton_helpers.min2 = lambda values, axis: tl.min(values, axis)


def install():
    hurry()
    stock_cast = InterpreterBuilder.cast_impl
    stock_dot = InterpreterBuilder.create_dot
    stock_binary = InterpreterBuilder.binary_op

    def cast(builder, source, target, *_):
        if target.scalar.name in NARROW:
            return rounded(widened(source).data, target.scalar)
        return stock_cast(builder, widened(source), target)

    def in_float32(handle):
        """NumPy's matmul is a hundred times slower in float16."""
        return TensorHandle(widened(handle).data.astype(np.float32), tl.float32)

    def dot(builder, left, right, *rest):
        return stock_dot(builder, in_float32(left), in_float32(right), *rest)

    def binary(builder, left, right, operation):
        result = stock_binary(builder, widened(left), widened(right), operation)
        if left.dtype.scalar.name in NARROW and result.data.dtype != bool:
            return rounded(result.data, left.dtype.scalar)
        return result

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.get_bf16 = lambda _, value: rounded([value], tl.bfloat16)


class Libdevice:
    """Each of its functions that Inductor calls has a namesake in PyTorch."""

    def __getattr__(self, name):
        def call(*operands):
            tensors = [torch.from_numpy(np.array(x.handle.data)) for x in operands]
            result = getattr(torch, name)(*tensors).numpy()
            dtype = tl.int1 if result.dtype == bool else operands[0].dtype.scalar
            shape = list(result.shape) if operands[0].type.is_block() else None
            kind = tl.block_type(dtype, shape) if shape else dtype
            return tl.tensor(TensorHandle(result, dtype), kind)

        return call


libdevice = Libdevice()
