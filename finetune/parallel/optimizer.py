"""AdamW on this rank's shards, with clipping, loss scaling and the learning-rate schedules."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.schema import OptimConfig
from finetune.parallel.engine import Engine, local
from model.batch import upload

BETA2, EPSILON = 0.95, 1e-8
FIRST_LOSS_SCALE, _GROWTH_INTERVAL = 2.0**14, 200


def _between(start: float, stop: float, progress: float) -> float:
    return stop + (start - stop) * (1 + math.cos(math.pi * progress)) / 2


def schedule(config: OptimConfig, step: int, steps: int) -> tuple[float, float]:
    """The learning rate and beta1 of a step, counted from 1."""
    done, lr = step - 1, config.lr
    if config.schedule == "onecycle":  # PyTorch's OneCycleLR, without its divisions by zero
        peak = config.pct_start * steps - 1 if steps > 1 else 0
        if done <= peak:
            progress = done / peak if peak else 1
            return _between(lr / 25, lr, progress), _between(0.95, 0.85, progress)
        progress = (done - peak) / (steps - 1 - peak)
        return _between(lr, lr / 250_000, progress), _between(0.85, 0.95, progress)
    warm_up = min(math.ceil(config.pct_start * steps), steps - 1)
    if done < warm_up:
        return lr * step / (warm_up + 1), 0.9
    progress = (done - warm_up) / (steps - warm_up)
    return {"cosine": _between(lr, 0, progress), "linear": lr * (1 - progress), "constant": lr}[
        config.schedule
    ], 0.9


class Optimizer:
    """Every decision is made on the device, so a step never waits for a value."""

    def __init__(self, engine: Engine, weight_decay: float, max_norm: float) -> None:
        self.parameters, self.device = engine.trainable, engine.runtime.device
        self.weight_decay, self.max_norm, self.fused = (
            weight_decay,
            max_norm,
            engine.runtime.fused_optimizer,
        )
        self.moments = {
            kind: {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
            for kind in ("exp_avg", "exp_avg_sq")
        }
        self._state: list[Mapping[str, Tensor]] = [self.parameters, *self.moments.values()]
        self.norm_weights = upload(
            torch.tensor([engine.norm_weight(name) for name in self.parameters]), self.device
        )
        self.scales_loss = engine.blueprint.dtype == torch.float16
        self.load_counters({})

    def counters(self) -> dict[str, float]:
        return dict(
            zip(("updates", "loss_scale", "good_steps"), self._counters.tolist(), strict=True)
        )

    def load_counters(self, saved: dict[str, float]) -> None:
        scale = saved.get("loss_scale", FIRST_LOSS_SCALE) if self.scales_loss else 1.0
        self._counters = upload(
            torch.tensor([saved.get("updates", 0.0), scale, saved.get("good_steps", 0.0)]),
            self.device,
        )

    @property
    def loss_scale(self) -> Tensor:
        return self._counters[1]

    def _grads(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    @torch.no_grad()
    def squared_norm(self) -> Tensor:
        """This rank's share of the unscaled gradient's squared norm."""
        grads = list(self._grads().values())
        if self.fused:
            squares = torch.stack(torch._foreach_norm(grads)).square()
        else:
            squares = torch.stack([grad.square().sum() for grad in grads])
        return (squares * self.norm_weights).sum() / self.loss_scale.square()

    @torch.no_grad()
    def step(self, norm: Tensor, finite: Tensor, lr: float, beta1: float) -> None:
        """Changes no weight or moment unless `finite`."""
        updates, scale, good_steps = self._counters.unbind()
        divisor = scale * ((norm + 1e-6) / self.max_norm).clamp_min(1)
        (self._fused_update if self.fused else self._plain_update)(
            updates, divisor, finite, lr, beta1
        )
        good_steps = (good_steps + 1) * finite
        if self.scales_loss:
            grow = good_steps >= _GROWTH_INTERVAL
            scale, good_steps = (
                torch.where(finite, scale * (1 + grow), scale / 2),
                good_steps * ~grow,
            )
        self._counters = torch.stack([updates + finite, scale, good_steps])
        for parameter in self.parameters.values():
            parameter.grad = None

    def _decay(self, name: str) -> float:
        return (
            self.weight_decay if self.parameters[name].ndim > 1 else 0.0
        )  # none for norms and biases

    def _fused_update(
        self, updates: Tensor, divisor: Tensor, finite: Tensor, lr: float, beta1: float
    ) -> None:
        grads = self._grads()
        for decay in {self._decay(name) for name in grads}:
            names = [name for name in grads if self._decay(name) == decay]
            weights, first, second = (
                [local(group[name]) for name in names] for group in self._state
            )
            adamw(
                weights, [grads[name] for name in names], first, second, [], list(updates.repeat(len(names))),
                fused=True, grad_scale=divisor, found_inf=(~finite).float(), amsgrad=False, maximize=False,
                beta1=beta1, beta2=BETA2, lr=lr, weight_decay=decay, eps=EPSILON,
            )  # fmt: skip

    def _plain_update(
        self, updates: Tensor, divisor: Tensor, finite: Tensor, lr: float, beta1: float
    ) -> None:
        """For compilers: numbers that change each step go in as tensors, or each step would be a new graph."""
        rate, keep, take = upload(torch.tensor([lr, beta1, 1 - beta1]), self.device).unbind()
        first_bias, second_bias = (
            1 - keep ** (updates + 1),
            1 - ((updates + 1) * math.log(BETA2)).exp(),
        )
        for name, grad in self._grads().items():
            weight, first, second = (local(group[name]) for group in self._state)
            grad = grad / divisor
            new_first, new_second = (
                keep * first + take * grad,
                BETA2 * second + (1 - BETA2) * grad.square(),
            )
            change = new_first / first_bias / ((new_second / second_bias).sqrt() + EPSILON)
            new_weight = weight - rate * (change + self._decay(name) * weight)
            for old, new in ((weight, new_weight), (first, new_first), (second, new_second)):
                old.copy_(torch.where(finite, new, old))
