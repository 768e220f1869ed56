"""GRPO with TRL's default loss: the mean over a step's sampled tokens of -advantage x log p.

Each batch of answers makes one update, so PPO's ratio is 1, and there is nothing to clip.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from finetune.batching.scheduler import BatchSchedule
from finetune.config.schema import Config
from finetune.objectives.objective import OnPolicy, RunContext
from finetune.parallel.mesh import local
from model.loss import Loss, Outputs

ADVANTAGE = "advantage"
SAMPLER_LOG_PROB = "sampler_log_prob"
_REFERENCE_LOG_PROB = "reference_log_prob"
_PLACE = "place"  # of a target in its micro-batch, before ranks slice and pad that
_LARGEST_CORRECTION = 3.0  # of a token's weight, as with TRL's token_truncate
_ADDED_TO_THE_SCALE = 1e-4
_ROUNDING = 1e-12  # of a weighted sum of rewards, as a share of its size


def advantages_of(rewards: np.ndarray, scale_rewards: str) -> np.ndarray:
    """Returns each answer's advantage, from rewards of shape (prompts, answers).

    An answer without a reward has NaN. It is left out of the statistics, and its advantage is 0.
    """
    scored = np.ma.masked_invalid(rewards)
    advantages = scored - scored.mean(1, keepdims=True)
    is_flat = abs(advantages).max(1) <= _ROUNDING * abs(scored).max(1)
    if scale_rewards != "none" and not is_flat.filled(True).all():
        axis = 1 if scale_rewards == "group" else None
        advantages /= scored.std(axis, ddof=1, keepdims=True) + _ADDED_TO_THE_SCALE
    return np.where(is_flat.filled(True)[:, None], 0.0, advantages.filled(0.0))


class Grpo(OnPolicy):
    name = "grpo"
    rate_divisor = (8, "a reward says less about an answer than its text does")
    metric_names = ("sampler_gap", "kl", "trained_share")
    target_values = (ADVANTAGE, SAMPLER_LOG_PROB)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.temperature = config.objective.temperature
        self.beta = config.objective.beta

    def loss(self, outputs: Outputs) -> Loss:
        values = outputs.batch.target_values
        is_real = outputs.batch.target_weight
        log_probs = self._log_probs(outputs)
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of log p
        # In 16 bits the sampler rounds differently, so its tokens are weighted to make up for it.
        gap = log_probs.detach() - values[SAMPLER_LOG_PROB]
        losses = -values[ADVANTAGE] * ratio * gap.exp().clamp(max=_LARGEST_CORRECTION)
        divergence = torch.zeros_like(losses)
        if self.beta:
            # A micro-batch of padding, such as one that only compiles, has no reference.
            log_ratio = (values.get(_REFERENCE_LOG_PROB, log_probs) - log_probs) * is_real
            divergence = (log_ratio.exp() - log_ratio - 1) * ratio  # Schulman's k3
            losses = losses + self.beta * divergence

        def total(by_target: Tensor) -> Tensor:
            return outputs.sum_by_sample(by_target).sum()

        metrics = {"sampler_gap": gap.abs(), "kl": divergence.detach(), "trained_share": is_real}
        return Loss(total(losses), {name: total(metrics[name]) for name in metrics})

    def _log_probs(self, outputs: Outputs) -> Tensor:
        return outputs.at_temperature(self.temperature).log_probs()

    def logged_metrics(self, metrics: dict[str, float]) -> dict[str, float | None]:
        """Takes the gap's mean over the tokens that were trained, since only those have one."""
        share = metrics["trained_share"]
        logged = {"sampler_gap": metrics["sampler_gap"] / share if share else None}
        return logged | ({"kl": metrics["kl"]} if self.beta else {})

    # The KL term's reference is the same engine, with its trained weights as they began.

    def infers(self, config: Config) -> bool:
        return bool(self.beta)  # an evaluation only samples

    def start(self, run: RunContext) -> dict[str, float]:
        self._engine = run.engine
        if self.beta:
            run.load_starting_point()
            trained = run.engine.trainable.values()
            self._other_weights = [local(each).detach().clone() for each in trained]
        return {}

    @torch.no_grad()
    def _swap_weights(self) -> None:
        self._engine.release_for_update()
        for number, parameter in enumerate(self._engine.trainable.values()):
            current = local(parameter).clone()
            local(parameter).copy_(self._other_weights[number])
            self._other_weights[number] = current

    def before_step(self, schedule: BatchSchedule) -> BatchSchedule:
        """Adds the reference's log-probability of each of this rank's targets."""
        if not self.beta:
            return schedule
        numbered = []
        for batch in schedule.batches:
            places = torch.arange(len(batch.target_index), dtype=torch.float32)
            numbered.append(replace(batch, target_values={_PLACE: places}))
        self._swap_weights()
        try:
            passes = self._engine.microbatch_inputs(replace(schedule, batches=numbered))
            results = [
                (inputs.batch, self._engine.infer(inputs, self._log_probs)) for inputs, _ in passes
            ]
        finally:
            self._swap_weights()

        # The host waits once, for all the micro-batches. Only the last pipeline stage has any.
        columns = [
            torch.stack([as_run.target_values[_PLACE], log_probs * as_run.target_weight])
            for as_run, log_probs in results
            if log_probs is not None
        ]
        references = [torch.zeros_like(batch.target_weight) for batch in schedule.batches]
        if columns:
            on_the_host = torch.cat(columns, 1).cpu().split([each.shape[1] for each in columns], 1)
            for reference, (places, values) in zip(references, on_the_host, strict=True):
                reference.index_add_(0, places.long(), values)
        batches = [
            replace(batch, target_values=batch.target_values | {_REFERENCE_LOG_PROB: reference})
            for batch, reference in zip(schedule.batches, references, strict=True)
        ]
        return replace(schedule, batches=batches)
