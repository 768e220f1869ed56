"""Evaluates a run that samples its own answers, on the answers that it gives to held-out prompts.

Every evaluation draws with the same seeds, so that two steps can be compared prompt by prompt.
"""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np

from finetune.config.schema import Config
from finetune.data.items import Item
from finetune.data.packing import scramble
from finetune.errors import UserError, log
from finetune.evaluation.metrics import TrainerState
from finetune.evaluation.rewards import REWARD, Rewards
from finetune.inference.episodes import EpisodeRunner, on_rank0, run_episodes
from finetune.inference.losses import Scores
from finetune.inference.sampler import Sampler
from finetune.objectives.objective import Objective
from finetune.planning.rollouts import answers_to_evaluate
from finetune.significance import LOSS, Measurement
from finetune.tokenizer.conversation import Conversation
from finetune.training.evaluator import Evaluator, Findings
from finetune.training.job import Job
from finetune.training.rollout_rows import figures_of, rows_of
from finetune.training.validation import Answers, HeldOut


def _answers_per_prompt(config: Config, prompts: int) -> int:
    return min(max(answers_to_evaluate(config) // prompts, 1), config.objective.group_size)


class RolloutEvaluator(Evaluator):
    """Only rank 0 has `held_out`, `items`, a `runner` and `rewards`."""

    def __init__(
        self,
        job: Job,
        sampler: Sampler,
        objective: Objective,
        held_out: HeldOut | None,
        items: list[Item],
        runner: EpisodeRunner | None,
        rewards: Rewards | None,
    ) -> None:
        super().__init__(job, sampler.engine, objective, held_out)
        self.config = job.data.config
        self.runtime = sampler.runtime
        self.sampler = sampler
        self.items = items
        self.runner = runner
        self.rewards = rewards
        self._has_items, self._has_rewards = self.runtime.from_rank0(
            lambda: (bool(items), bool(rewards and rewards.metrics))
        )
        self._findings = Findings({}, [])

    @staticmethod
    def choose_items(config: Config, held_out: HeldOut) -> list[Item]:
        """Returns the held-out prompts that each evaluation answers."""
        items = held_out.conversations() if held_out.data.evaluation else []
        chosen = items[: answers_to_evaluate(config)]
        answers = [
            item.content.messages[-1] for item in chosen if isinstance(item.content, Conversation)
        ]
        for metric in held_out.metrics if not config.no_eval else ():
            compares = not metric.function and metric.name != "valid_json"
            if not chosen or (compares and not any(answer.trained for answer in answers)):
                raise UserError(
                    f"metrics: {metric.name} needs held-out records"
                    f"{' with answers' if compares else ''}. Set data.eval_fraction or "
                    "data.eval_instruct_data, or remove it."
                )
        if chosen:
            log.info(
                f"Each evaluation samples {_answers_per_prompt(config, len(chosen))} answer(s) to "
                f"each of {len(chosen):,} held-out prompt(s)."
            )
        return chosen

    @property
    def has_work(self) -> bool:
        return self._has_items or bool(self.job.prompts)

    def scores(self, step: int) -> Scores | None:
        """Returns the loss on sampled answers. Under rewards, that is minus the mean reward."""
        if not self._has_items:
            return None
        self._answer(self.sampler, is_greedy=False)
        if self._has_rewards:
            loss = on_rank0(self.runtime, partial(self._score_rewards, step))
        else:
            sums = self._losses()
            loss = self.runtime.from_rank0(partial(self._note_losses, step, sums))
        if self.config.metrics:
            self._answer(self._greedy_sampler, is_greedy=True)
            on_rank0(self.runtime, partial(self._score_metrics, step))
        return None if loss is None else Scores(loss, {})

    def findings(self, step: int, scores: Scores, answers: Answers) -> Findings:
        return self._findings

    def _answer(self, sampler: Sampler, is_greedy: bool) -> None:
        def begin() -> None:
            assert self.runner
            each = 1 if is_greedy else _answers_per_prompt(self.config, len(self.items))
            seeds = scramble(np.arange(len(self.items) * each), self.config.seed, 0)
            self.runner.begin(self.items, seeds.reshape(-1, each))

        on_rank0(self.runtime, begin)
        run_episodes(sampler, self.runner)

    def _measured(
        self, step: int, figure: str, sums: np.ndarray, sizes: np.ndarray, digest: str = ""
    ) -> Measurement:
        """Adds up the episodes' values for each prompt. `digest` is that of what scored them."""
        assert self.held_out
        prompts = np.arange(len(sums)) * len(self.items) // len(sums)
        eval_set = self.held_out.digest + hashlib.sha256(digest.encode()).hexdigest()[:8]
        return replace(Measurement.of(figure, eval_set, prompts, sums, sizes), step=step)

    def _score_rewards(self, step: int) -> float | None:
        assert self.runner and self.rewards
        episodes = self.runner.episodes
        scored = self.rewards.score(episodes, TrainerState(step, self.job.steps))
        is_scored = ~np.isnan(scored.total)
        if not is_scored.any():
            log.warning(f"Step {step} is not evaluated: the rewards gave None for every answer.")
            return None
        sums = np.nan_to_num(scored.total)
        reward = self._measured(step, REWARD, sums, is_scored, self.rewards.digest)
        figures = scored.means() | figures_of(episodes)
        # With `metrics`, the first of those decides.
        findings = Findings.of([reward], "" if self.config.metrics else REWARD, [])
        self._findings = Findings(
            {f"eval_{name}": value for name, value in figures.items()} | findings.row,
            findings.measurements,
            rows_of(
                step, episodes, scored, range(len(episodes)), self.runner.codec, is_held_out=True
            ),
        )
        return -reward.value

    def _losses(self) -> np.ndarray:
        """Returns the objective's summed loss on each episode. A collective."""
        engine, objective = self.engine, self.objective
        samples = self.runtime.from_rank0(
            lambda: [episode.sample() for episode in self.runner.episodes] if self.runner else []
        )
        schedule = self.job.workload.evaluation_scheduler.schedule(
            samples, engine.sharding.data_rank
        )
        _, by_sample = engine.evaluate(schedule, objective, objective.extra_pass(schedule))
        engine.release()
        sums = np.zeros(len(samples))
        for numbers, losses in zip(schedule.local_samples, by_sample, strict=False):
            assert losses is not None
            sums[numbers] += losses[: len(numbers)].cpu().numpy()
        return np.sum(self.runtime.from_all_ranks(sums), axis=0)

    def _note_losses(self, step: int, sums: np.ndarray) -> float:
        assert self.runner and self.rewards
        episodes = self.runner.episodes
        sizes = np.array([sum(episode.is_sampled) for episode in episodes])
        loss = self._measured(step, LOSS, sums, sizes)
        self._findings = Findings(
            {f"eval_{name}": value for name, value in figures_of(episodes).items()},
            [loss],
            rows_of(
                step, episodes, None, range(len(episodes)), self.runner.codec, is_held_out=True
            ),
        )
        return loss.value

    def _score_metrics(self, step: int) -> None:
        """Adds the config's `metrics`, of greedy answers, to the findings."""
        assert self.held_out and self.runner and self.rewards
        episodes = self.runner.episodes
        questions = self.rewards.questions_of(episodes)
        answers = self.rewards.answers_of(episodes, questions)
        options = self.rewards.call_options(episodes)
        measurements = []
        for metric in self.held_out.metrics:
            scores = metric.scores(self.rewards.reader, questions, answers, options)
            if (is_scored := ~np.isnan(scores)).any():
                sums = np.nan_to_num(scores)
                measurements.append(
                    self._measured(step, metric.name, sums, is_scored, metric.digest)
                )
        more = Findings.of(measurements, self.held_out.metrics[0].name, self._findings.measurements)
        self._findings = Findings(
            self._findings.row | more.row, more.measurements, self._findings.rollouts
        )
