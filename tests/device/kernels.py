"""Stand-ins for the kernels that a GPU runs by default, and that can't run on the second device."""

import sys
from functools import cache
from types import SimpleNamespace

import torch

from model.kernels import cuda_attention, fused_gate  # noqa: F401 (it defines operators)
from model.layers.gate import activate
from tests.device import decoding_triton, grouped_triton
from tests.device.backend import NAME, alias_on, library
from tests.device.counts import counter, one_launch, uncounted
from tests.emulated.gpus import GPUS

current = SimpleNamespace(gpu=GPUS["A100"])  # that of the latest runtime


@cache
def install():
    """Adds the device and the stand-ins to this process, and makes compiled code run eagerly."""
    operators = library().operators
    operators.impl("_grouped_mm", _grouped_mm, "PrivateUse1")
    torch.library.register_kernel("shardtune::fused_gate", NAME, one_launch(_gate))
    torch.library.register_kernel("shardtune::fused_gate_backward", NAME, one_launch(_gate_grads))
    sys.modules["model.kernels.grouped_triton"] = grouped_triton
    sys.modules["model.kernels.decoding_triton"] = decoding_triton
    cuda_attention.flex_attention = _flex_attention
    torch.compiler.set_stance("force_eager")


@torch.no_grad()
def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """Outside its fast path, CUDA downloads the offsets and multiplies one group at a time."""
    is_fast = current.gpu.major in (9, 10) and a.dtype == b.dtype == torch.bfloat16
    if offs is not None and not is_fast:
        groups = len(offs.cpu())
        counter("launches").value += groups - 1
    return one_launch(torch._grouped_mm)(a, b, offs, bias, out_dtype)


def _gate(base, low, b, activation):
    gate, up = (base.float() + low.float() @ b.float().T).chunk(2, 1)
    return (activate(gate, activation) * up).to(base.dtype)


def _gate_grads(base, low, b, grad, activation):
    _, backward = torch.func.vjp(lambda base, low: _gate(base, low, b, activation), base, low)
    return backward(grad)


def _flex_attention(q, k, v, score_mod, block_mask, scale, return_aux=None, **_):
    if torch.compiler.is_compiling():
        out, lse = _attention(q, k, v, score_mod, scale, _visible(block_mask))
    else:
        with uncounted():
            visible = alias_on(_visible(block_mask), "cpu").clone()
        kernel = one_launch(_attention, on_host=["visible"])
        out, lse = kernel(q, k, v, score_mod, scale, visible=visible)
    return (out, SimpleNamespace(lse=lse)) if return_aux else out


def _visible(mask):
    """Returns the (queries, keys) mask. As in the kernel, the lists of blocks come first."""
    place = mask.kv_indices.device
    query = torch.arange(mask.seq_lengths[0], device=place)[:, None]
    key = torch.arange(mask.seq_lengths[1], device=place)

    def is_listed(counts, indices):
        blocks = torch.arange(indices.shape[-1], device=place)
        is_used = blocks < counts[0, 0, :, None]
        listed = ((indices[0, 0, :, :, None] == blocks) & is_used[..., None]).any(1)
        return listed[query // cuda_attention.BLOCK, key // cuda_attention.BLOCK]

    in_part = is_listed(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, query, key)
    return in_part | is_listed(mask.full_kv_num_blocks, mask.full_kv_indices)


def _attention(q, k, v, score_mod, scale, visible):
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    if score_mod:
        scores = score_mod(scores)
    scores = scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)
