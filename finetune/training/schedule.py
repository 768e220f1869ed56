"""The learning-rate schedules."""

import math
from dataclasses import replace

from finetune.config.sections import OptimConfig
from finetune.engine.optimizer import Rates

_BETA1 = 0.9
# OneCycle's, which are PyTorch's defaults.
_BETA1_AT_THE_ENDS = 0.95
_BETA1_AT_THE_PEAK = 0.85
_PEAK_OVER_FIRST = 25
_PEAK_OVER_LAST = 250_000


def rates_at(config: OptimConfig, step: int, steps: int) -> Rates:
    lr, beta1 = schedule(config, step, steps)
    embedding_lr = lr
    if config.embedding_lr is not None:
        embedding_lr, _ = schedule(replace(config, lr=config.embedding_lr), step, steps)
    return Rates(lr, embedding_lr, beta1)


def schedule(config: OptimConfig, step: int, steps: int) -> tuple[float, float]:
    """Returns the learning rate and beta1 of a step, which is counted from 1."""
    if config.schedule == "onecycle":
        lr, beta1 = _one_cycle(config, step, steps)
    else:
        lr, beta1 = _warm_up_and_decay(config, step, steps), _BETA1
    return lr, beta1 if config.beta1 is None else config.beta1


def _warm_up_and_decay(config: OptimConfig, step: int, steps: int) -> float:
    done = step - 1
    if config.warmup_steps is None:
        warm_up = min(math.ceil(config.pct_start * steps), steps - 1)
        if done < warm_up:
            return config.lr * step / (warm_up + 1)
    else:  # as in transformers, whose first step has no rate, and whose warm-up may outlast the run
        warm_up = int(config.warmup_steps) or math.ceil(config.warmup_steps * steps)
        if done < warm_up:
            return config.lr * done / warm_up
    progress = (done - warm_up) / (steps - warm_up)
    floor = config.lr * config.min_lr_ratio
    if config.schedule == "cosine":
        return _cosine(config.lr, floor, progress)
    if config.schedule == "linear":
        return floor + (config.lr - floor) * (1 - progress)
    return config.lr


def _one_cycle(config: OptimConfig, step: int, steps: int) -> tuple[float, float]:
    """Returns the rate and beta1 of PyTorch's OneCycleLR, without its divisions by zero."""
    done = step - 1
    peak = config.pct_start * steps - 1 if steps > 1 else 0
    if done <= peak:
        progress = done / peak if peak else 1
        lr = _cosine(config.lr / _PEAK_OVER_FIRST, config.lr, progress)
        return lr, _cosine(_BETA1_AT_THE_ENDS, _BETA1_AT_THE_PEAK, progress)
    end = steps - 1
    if step == steps == 2:
        end = steps  # the cycle ends at almost no rate, which would waste half of such a run
    progress = (done - peak) / (end - peak)
    lr = _cosine(config.lr, config.lr / _PEAK_OVER_LAST, progress)
    return lr, _cosine(_BETA1_AT_THE_PEAK, _BETA1_AT_THE_ENDS, progress)


def _cosine(start: float, stop: float, progress: float) -> float:
    return stop + (start - stop) * (1 + math.cos(math.pi * progress)) / 2
