"""Stands in for model/kernels/decoding_triton.py. Each kernel counts as a launch.

Like the real ones, they read only the tables on the device. All keys are one split of level 0.
"""

from collections import defaultdict

import numpy as np
import torch

from model.kernels.cache import PAGE
from model.kernels.cached_step import plain_delta_step
from tests.device.counts import one_launch


def _divide_work(tiles, work, counts, *_, **__):
    counts.zero_()


def _attend_splits(q, keys, values, tiles, pages, positions, work, counts, *rest, **options):
    partials, log_sums, window, _, scale, softcap = rest
    tiles, pages, positions = tiles.numpy(), pages.numpy(), positions.numpy()
    visible = np.zeros((len(q), len(keys)), bool)
    for first, count, first_page, key_count, first_position, _ in tiles[tiles[:, 1] > 0].tolist():
        at = np.arange(key_count)
        distance = positions[first : first + count, None] - first_position - at
        slots = pages[first_page + at // PAGE] * PAGE + at % PAGE
        visible[first : first + count, slots] = (distance >= 0) & (distance < window)
    visible = torch.from_numpy(visible)
    used = visible.any(0)
    k, v = (x[used].float().repeat_interleave(options["GROUP"], 1) for x in (keys, values))
    scores = torch.einsum("thw,khw->thk", q.float(), k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible[:, None, used], -torch.inf)
    partials[:, 0, 0] = torch.einsum("thk,khw->thw", scores.softmax(-1), v)
    log_sums[:, 0, 0] = scores.logsumexp(-1)
    counts[:, 0] = visible.any(1)


def _merge_splits(counts, partials, log_sums, sinks, out, *_, **__):
    share = 1 if sinks is None else torch.sigmoid(log_sums[:, 0, 0] - sinks)[..., None]
    out.copy_(torch.where(counts[:, :1, None] > 0, partials[:, 0, 0] * share, 0))


def _delta_step(*tensors, **options):
    *inputs, out = tensors
    out.copy_(plain_delta_step(*inputs, options["NORMALIZES"]))


def _kernel(function):
    """A Triton kernel is indexed by its grid, and knows nothing of autograd."""
    launch = torch.no_grad()(one_launch(function))
    return defaultdict(lambda: launch)


divide_work = _kernel(_divide_work)
attend_splits = _kernel(_attend_splits)
merge_splits = _kernel(_merge_splits)
delta_step = _kernel(_delta_step)
