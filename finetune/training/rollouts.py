"""The step source of GRPO and on-policy distillation: each step samples its own answers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from finetune.checkpoint.history import Row
from finetune.data.dataset import Dataset
from finetune.data.items import Item, conversations_in
from finetune.data.packing import Pack, scramble
from finetune.data.record_steps import count_records
from finetune.engine.engine import Engine
from finetune.evaluation.metrics import TrainerState, columns_of
from finetune.evaluation.rewards import Rewards, Scored, open_episodes
from finetune.inference.episodes import EpisodeRunner, on_rank0, run_episodes
from finetune.inference.generator import Context
from finetune.inference.sampling import Sampling
from finetune.objectives.grpo import ADVANTAGE, SAMPLER_LOG_PROB, advantages_of
from finetune.objectives.objective import Objective, OnPolicy
from finetune.training.evaluator import Evaluator, sampler_for
from finetune.training.job import Job, RunFiles
from finetune.training.learning_signal import SignalCheck
from finetune.training.rollout_evaluator import RolloutEvaluator
from finetune.training.rollout_rows import figures_of, rows_of
from finetune.training.steps import Step, StepSource
from finetune.training.validation import HeldOut
from model.loss import Counts
from model.sample import Sample


@dataclass(frozen=True)
class _Batch:
    """What rank 0 makes of a step's episodes, for every rank."""

    samples: list[Sample]  # those that have a gradient
    places: list[str]  # of their records
    counts: Counts  # with the tokens of the others too
    figures: Row


class RolloutSteps(StepSource):
    """Only rank 0 has the prompts, the tools and the rewards. Every rank samples and trains."""

    name = "rollouts"
    _runner: EpisodeRunner | None = None
    _rewards: Rewards | None = None

    def prepare(self, data: Dataset, files: RunFiles, packs_per_step: int) -> None:
        """Reads the prompts that the run will use, and tries the user's functions on a few."""
        config = self._config = data.config
        objective = config.objective
        context = Context.of(files.base, config.seq_len)
        if objective.max_tokens != type(objective).max_tokens:
            context.require_room_for(objective.max_tokens, "objective.max_tokens")
        self._runner, self._rewards = open_episodes(
            config, objective, files.codec, files.base.backbone, files.modules
        )
        self._read_prompts(data, packs_per_step)
        self._held_out_items = RolloutEvaluator.choose_items(config, files.held_out)
        items = [*self._items.values(), *self._held_out_items]
        self._rewards.columns = columns_of(item.fields for item in items)
        if toolbox := self._runner.toolbox:
            for item in items:
                toolbox.choice_of(item)
        self._try_functions(next(data.step_packs(packs_per_step)), data.steps(packs_per_step))

    def _read_prompts(self, data: Dataset, packs_per_step: int) -> None:
        """Keeps the records of the run's steps, so that a later edit to a file changes nothing."""
        is_used = {id(part.source): np.zeros(len(part.cache.index), bool) for part in data.train}
        for packs in data.step_packs(packs_per_step):
            for pack in packs:
                is_used[id(pack.source)][pack.rows] = True
        self._data = data
        self._items: dict[tuple[int, int], Item] = {}
        for part in data.train:
            used = replace(part, rows=np.flatnonzero(is_used[id(part.source)]))
            self._items |= {
                (id(part.source), item.record): item for item, _ in conversations_in(used)
            }

    def _items_of(self, packs: list[Pack]) -> list[Item]:
        return [
            self._items[id(pack.source), record]
            for pack in packs
            for record in pack.column("record").tolist()
        ]

    def _try_functions(self, packs: list[Pack], steps: int) -> None:
        """Resets the environment and calls each reward, on made-up answers to some prompts."""
        runner, rewards = self._runner, self._rewards
        assert runner and rewards
        items = self._items_of(packs)[:2]
        if runner.toolbox:  # the data's own check of lengths knows nothing of the tools
            known = [*self._items.values(), *self._held_out_items]
            items.append(max(known, key=lambda item: len(str(item.content))))
        runner.begin(items, np.zeros((len(items), self._config.objective.group_size), np.uint64))
        rewards.try_out(runner, TrainerState(max_steps=steps))

    def evaluator(
        self, job: Job, engine: Engine, objective: Objective, held_out: HeldOut | None
    ) -> Evaluator:
        assert isinstance(objective, OnPolicy)
        more = engine.runtime.from_rank0(lambda: self._runner.ends_of_calls if self._runner else [])
        vocabulary = replace(job.vocabulary, stop_tokens={*job.vocabulary.stop_tokens, *more})
        drawn = replace(vocabulary, size=None) if objective.draws_padding else vocabulary
        sampling = Sampling(temperature=job.data.config.objective.temperature)
        self._sampler = sampler_for(job, engine, sampling, drawn)
        return RolloutEvaluator(
            replace(job, vocabulary=vocabulary),
            self._sampler,
            objective,
            held_out,
            self._held_out_items if held_out else [],
            self._runner,
            self._rewards,
        )

    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        runtime = engine.runtime
        check = SignalCheck(job.data.config, is_resumed=done > 0)
        records = sum(map(count_records, job.data.train))
        seen = 0
        # Rank 0's own data has the sources that its records are kept under.
        data = self._data if runtime.rank == 0 else job.data
        for number, packs in enumerate(data.step_packs(job.packs_per_step), 1):
            state = TrainerState(global_step=number - 1, max_steps=job.steps, epoch=seen / records)
            seen += sum(len(pack.rows) for pack in packs)
            if number <= done:
                continue
            started = time.perf_counter()
            on_rank0(runtime, partial(self._begin, number, packs, check))
            run_episodes(self._sampler, self._runner)
            seconds = time.perf_counter() - started
            self._rollouts: list[Row] = []
            batch = on_rank0(runtime, partial(self._batch, number, state, check))
            yield Step(
                number,
                job.workload.scheduler.schedule(batch.samples, engine.sharding.data_rank),
                batch.counts,
                seen / records,
                partial(_places, batch.places),
                batch.figures | {"sample_seconds": seconds},
                self._rollouts,
                batch.counts.targets - Counts.of(batch.samples).targets,
            )

    def _begin(self, number: int, packs: list[Pack], check: SignalCheck) -> None:
        """Begins the step's episodes. Their seeds depend on the step, and not on the ranks."""
        assert self._runner
        check.stop_if_hopeless()
        items = self._items_of(packs)
        size = self._config.objective.group_size
        seeds = scramble(np.arange(len(items) * size), self._config.seed, number)
        self._runner.begin(items, seeds.reshape(-1, size))

    def _batch(self, number: int, state: TrainerState, check: SignalCheck) -> _Batch:
        assert self._runner and self._rewards
        objective = self._config.objective
        episodes = self._runner.episodes
        figures = figures_of(episodes)
        scored: Scored | None = None
        shown = range(objective.group_size)
        if not self._rewards.metrics:  # as in distillation
            trained = [(episode, episode.sample()) for episode in episodes]
        else:
            started = time.perf_counter()
            scored = self._rewards.score(episodes, state)
            by_group = scored.total.reshape(-1, objective.group_size)
            advantages = advantages_of(by_group, objective.scale_rewards)
            figures = scored.means() | figures
            figures["flat_group_share"] = 1 - float(advantages.any(1).mean())
            figures["reward_seconds"] = time.perf_counter() - started
            # A KL term has a gradient on every answer.
            trained = [
                (each, each.sample(**{ADVANTAGE: advantage, SAMPLER_LOG_PROB: each.log_probs}))
                for each, advantage in zip(episodes, advantages.ravel().tolist(), strict=True)
                if advantage or objective.beta
            ]
            widest = int(np.ptp(advantages_of(by_group, "none"), axis=1).argmax())
            shown = range(widest * objective.group_size, (widest + 1) * objective.group_size)
        check.add(episodes, scored, figures)
        self._rollouts = rows_of(
            number, episodes, scored, shown, self._runner.codec, is_held_out=False
        )
        return _Batch(
            [sample for _, sample in trained],
            [f"{episode.item.path}, line {episode.item.line}" for episode, _ in trained],
            Counts(
                samples=len(trained),
                tokens=sum(len(episode.prompt) + len(episode.tokens) for episode in episodes),
                targets=sum(sum(episode.is_sampled) for episode in episodes),
                groups=0,
            ),
            figures,
        )


def _places(places: list[str], numbers: Sequence[int]) -> list[str]:
    return [places[number] for number in numbers]
