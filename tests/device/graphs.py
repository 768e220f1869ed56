"""Stands in for CUDA graphs, and refuses what they forbid or would silently get wrong.

A replay runs the captured function again, so it does not see a Python value that a real graph
would have frozen.
"""

import weakref
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from finetune.engine.replica import Replica
from model.device import Device
from model.kernels.cached_step import CachedStep
from tests.device.backend import alias_on
from tests.device.counts import counting, uncounted


class StaleGraph(BaseException):
    """No fallback may catch this, since a GPU would raise nothing."""


def _run_strictly(run):
    """Returns the result, and the weights and the caches' tensors that it ran on."""
    caches = []
    weights = []
    stock_logits = Replica.logits
    stock_running = CachedStep.running

    def running(step):
        caches.append(step.cache)
        return stock_running(step)

    def logits(replica, inputs):
        weights.extend(replica.stage.parameters())
        for module in replica.stage.modules():
            weights.extend(filter(torch.is_tensor, getattr(module, "fixed_update", None) or ()))
        return stock_logits(replica, inputs)

    def upload(device, tensor):
        raise StaleGraph("A graph would copy from host memory that has since been reused.")

    with (
        mock.patch.object(CachedStep, "running", running),
        mock.patch.object(Replica, "logits", logits),
        mock.patch.object(Device, "upload", upload),
        counting() as counts,
    ):
        result = run()
    if counts.waits:
        raise RuntimeError(f"called a synchronizing operation, at {counts.waits[0]}")
    pools = [pool for cache in caches for pool in (cache.pages, cache.states)]
    return result, weights + [tensor for pool in pools for tensor in pool.tensors.values()]


def capture(run, is_warm):
    if not is_warm:
        run()
    result, tensors = _run_strictly(run)
    captured = list(map(weakref.ref, tensors))
    for tensor in tree_leaves(result):  # a capture computes nothing
        alias_on(tensor, "cpu").fill_(torch.nan)

    def replay():
        new, tensors = _run_strictly(run)
        if [id(reference()) for reference in captured] != list(map(id, tensors)):
            raise StaleGraph("The cache or a weight has moved since the graph was captured.")
        with uncounted():
            for old, values in zip(tree_leaves(result), tree_leaves(new), strict=True):
                old.copy_(values)
        return result

    return replay
