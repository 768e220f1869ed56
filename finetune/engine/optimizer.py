"""AdamW on this rank's shards, with clipping and loss scaling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.sections import OptimConfig
from finetune.engine.engine import Engine
from finetune.parallel.mesh import local
from model.parameters import Role

EPSILON = 1e-8
FIRST_LOSS_SCALE = 2.0**14
_GROWTH_INTERVAL = 200  # finite steps in a row, after which the loss scale doubles
_COUNTERS = ("updates", "loss_scale", "good_steps")


class Rates(NamedTuple):
    """The optimizer's settings that the schedule changes from step to step."""

    lr: float
    embedding_lr: float
    beta1: float


class Optimizer:
    """AdamW that makes every decision on the device, so that a step never waits for a value."""

    def __init__(self, engine: Engine, config: OptimConfig, max_norm: float) -> None:
        self.engine = engine
        self.parameters = engine.trainable
        self.device = engine.runtime.device
        self.fused = engine.runtime.backend.fused_optimizer
        self.config = config
        self.epsilon = config.epsilon or EPSILON
        self.max_norm = max_norm
        self.scales_loss = engine.blueprint.dtype == torch.float16
        self.moments = {
            moment: {name: torch.zeros_like(weight) for name, weight in self.parameters.items()}
            for moment in ("exp_avg", "exp_avg_sq")
        }
        norm_weights = [engine.norm_weight(name) for name in self.parameters]
        self.norm_weights = self.device.upload(torch.tensor(norm_weights))
        self.load_counters({})

    def counters(self) -> dict[str, float]:
        return dict(zip(_COUNTERS, self._counters.tolist(), strict=True))

    def load_counters(self, saved: dict[str, float]) -> None:
        loss_scale = saved.get("loss_scale", FIRST_LOSS_SCALE) if self.scales_loss else 1.0
        counters = [saved.get("updates", 0.0), loss_scale, saved.get("good_steps", 0.0)]
        self._counters = self.device.upload(torch.tensor(counters))

    @property
    def loss_scale(self) -> Tensor:
        return self._counters[_COUNTERS.index("loss_scale")]

    def _grads(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    @torch.no_grad()
    def squared_norm(self) -> Tensor:
        """Returns this rank's share of the unscaled gradient's squared norm."""
        grads = list(self._grads().values())
        if self.fused:
            squares = torch.stack(torch._foreach_norm(grads)).square()
        else:
            squares = torch.stack([grad.square().sum() for grad in grads])
        return (squares * self.norm_weights).sum() / self.loss_scale.square()

    @torch.no_grad()
    def step(self, norm: Tensor, finite: Tensor, rates: Rates) -> None:
        """Clips to the global `norm`, updates if `finite`, and clears the gradients."""
        updates, loss_scale, good_steps = self._counters.unbind()
        clipping = ((norm + 1e-6) / self.max_norm).clamp_min(1)
        divisor = loss_scale * clipping
        if self.fused:
            self._fused_update(updates, divisor, finite, rates)
        else:
            self._plain_update(updates, divisor, finite, rates)
        self.engine.clear_gradients()

        updates = torch.where(finite, updates + 1, updates)
        good_steps = torch.where(finite, good_steps + 1, torch.zeros_like(good_steps))
        if self.scales_loss:
            grows = good_steps >= _GROWTH_INTERVAL
            loss_scale = torch.where(grows, loss_scale * 2, loss_scale)
            loss_scale = torch.where(finite, loss_scale, loss_scale / 2)
            good_steps = torch.where(grows, torch.zeros_like(good_steps), good_steps)
        self._counters = torch.stack([updates, loss_scale, good_steps])

    def _is_embedding(self, name: str) -> bool:
        return self.engine.fusion.infos[name].role in (Role.EMBEDDING, Role.ROWS)

    def _decay(self, name: str) -> float:
        if self._is_embedding(name) and self.config.embedding_weight_decay is not None:
            return self.config.embedding_weight_decay
        is_matrix = self.parameters[name].ndim > 1  # and not a norm or a bias
        return self.config.weight_decay if is_matrix else 0.0

    def _fused_update(self, updates: Tensor, divisor: Tensor, finite: Tensor, rates: Rates) -> None:
        grads = self._grads()
        groups: dict[tuple[float, float], list[str]] = {}
        for name in grads:
            lr = rates.embedding_lr if self._is_embedding(name) else rates.lr
            groups.setdefault((lr, self._decay(name)), []).append(name)
        for (lr, decay), names in groups.items():
            adamw(
                params=[local(self.parameters[name]) for name in names],
                grads=[grads[name] for name in names],
                exp_avgs=[local(self.moments["exp_avg"][name]) for name in names],
                exp_avg_sqs=[local(self.moments["exp_avg_sq"][name]) for name in names],
                max_exp_avg_sqs=[],
                state_steps=list(updates.repeat(len(names))),
                fused=True,
                grad_scale=divisor,
                found_inf=(~finite).float(),
                amsgrad=False,
                maximize=False,
                beta1=rates.beta1,
                beta2=self.config.beta2,
                lr=lr,
                weight_decay=decay,
                eps=self.epsilon,
            )

    def _plain_update(self, updates: Tensor, divisor: Tensor, finite: Tensor, rates: Rates) -> None:
        """Updates on a lazy device. Rates go in as tensors, or each step would be a new graph."""
        numbers = self.device.upload(torch.tensor([*rates, 1 - rates.beta1]))
        lr, embedding_lr, step_beta1, one_minus_beta1 = numbers.unbind()
        beta2 = self.config.beta2
        bias_correction1 = 1 - step_beta1 ** (updates + 1)
        bias_correction2 = 1 - ((updates + 1) * math.log(beta2)).exp()
        for name, scaled_grad in self._grads().items():
            weight = local(self.parameters[name])
            exp_avg = local(self.moments["exp_avg"][name])
            exp_avg_sq = local(self.moments["exp_avg_sq"][name])
            grad = scaled_grad / divisor
            new_exp_avg = step_beta1 * exp_avg + one_minus_beta1 * grad
            new_exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad.square()
            denominator = (new_exp_avg_sq / bias_correction2).sqrt() + self.epsilon
            change = new_exp_avg / bias_correction1 / denominator
            step_lr = embedding_lr if self._is_embedding(name) else lr
            new_weight = weight - step_lr * (change + self._decay(name) * weight)
            weight.copy_(torch.where(finite, new_weight, weight))
            exp_avg.copy_(torch.where(finite, new_exp_avg, exp_avg))
            exp_avg_sq.copy_(torch.where(finite, new_exp_avg_sq, exp_avg_sq))
