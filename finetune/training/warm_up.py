"""Compiles every graph before the first step, so that no rank stalls the others in mid-run."""

import numpy as np
import torch

from finetune.parallel.engine import Engine
from finetune.parallel.passes import Passes, Trunk
from model.batch import forest
from model.objective import Objective


def warm_up(engine: Engine, objective: Objective, evaluates: bool) -> None:
    """Runs passes of padding, and changes nothing.

    One graph should serve both lengths. A part that it doesn't serve is compiled for any length
    when it meets the second.
    """
    settings = engine.settings
    if not settings.has_compiled_kernels:
        return
    lengths = {engine.padded_length(settings.pack_size), engine.padded_length(1)}
    count = settings.microbatches if engine.layout.pipeline > 1 else 1
    scale = engine.runtime.device.upload(torch.ones(1))[0]
    for length in sorted(lengths, reverse=True):
        passes = Passes([forest([]).padded(length)] * count)
        if settings.keeps_trunks and length == min(lengths):
            chain = np.zeros(length + 2, dtype=np.int64)
            branch = forest([(chain, chain == 0)]).behind(1)
            passes = Passes([*passes.batches, branch], {0: Trunk(tokens=1, last_branch=1)})
        engine.train(passes, objective, scale)
        engine.clear_gradients()
        if evaluates:
            engine.evaluate(passes, objective)
            engine.release()
