"""Scores episodes by a run's rewards: built-in metrics, functions, and the environment's own."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import ModuleType
from typing import Any

import numpy as np

from finetune.config.schema import Config
from finetune.config.sections import ObjectiveConfig
from finetune.errors import UserError
from finetune.evaluation.answers import AnswerParser, compile_answer_regex
from finetune.evaluation.eval_set import Question, question_of_a_prompt
from finetune.evaluation.metrics import (
    Answer,
    CallOptions,
    Metric,
    MetricFunction,
    TrainerState,
    open_metrics,
)
from finetune.inference.episodes import Episode, EpisodeRunner
from finetune.inference.tools import CALL_SECONDS, Toolbox
from finetune.io.user_functions import code_digest, function_digest
from finetune.tokenizer.codec import Codec
from model.backbone import Backbone

REWARD = "reward"  # the name of the weighted sum, as a figure
_SECONDS_PER_ANSWER = 2.0  # that a reward may take beyond CALL_SECONDS, unless objective.timeout
_TRIAL_ANSWER = "Let me think. The answer is 42."


@dataclass(frozen=True)
class Scored:
    """The rewards of some episodes. NaN stands for a function's None."""

    total: np.ndarray  # (episodes,): the weighted sum of those that gave a number
    by_name: dict[str, np.ndarray]
    logged: dict[str, list[float]] = field(default_factory=dict)  # by TRL's log_metric
    extras: dict[str, list[Any]] = field(default_factory=dict)  # by log_extra, for each episode

    def means(self) -> dict[str, float | None]:
        """Returns each figure's mean, under its key in a row."""
        figures = {REWARD: self.total}
        figures |= {f"rewards/{name}": values for name, values in self.by_name.items()}
        figures |= {f"logged/{name}": np.array(values) for name, values in self.logged.items()}
        means: dict[str, float | None] = {}
        for key, values in figures.items():
            numbers = values[np.isfinite(values)]
            means[key] = fmean(numbers) if len(numbers) else None
        return means


class Rewards:
    def __init__(
        self, objective: ObjectiveConfig, runner: EpisodeRunner, files: dict[str, ModuleType]
    ) -> None:
        self.backbone = runner.backbone
        self.timeout = objective.timeout
        self.columns: list[str] = []  # of all the records, for a call on some that lack one
        codes = [code_digest(name, key) for key, name in objective.functions]
        # It changes with a function's code, since the rewards before and after can't be compared.
        self.digest = hashlib.sha256(repr(codes).encode()).hexdigest()[:8]
        regex = compile_answer_regex(objective.answer_regex, "objective.answer_regex")
        self.reader = AnswerParser(runner.codec, regex)
        self.metrics = open_metrics(objective.rewards, "objective.rewards", files)
        self.weights = list(objective.reward_weights or [1.0] * len(self.metrics))
        for kind in runner.toolbox.kinds_with_a_reward if runner.toolbox else ():
            self.metrics.append(self._of_the_environment(objective, kind))
            self.weights.append(1.0)
        if objective.environment and not self.metrics:
            raise UserError(
                "objective.environment has no method get_reward, and objective.rewards is not "
                "set. Add one of them."
            )

    def _of_the_environment(self, objective: ObjectiveConfig, kind: Any) -> Metric:
        """Returns the reward that environments of that class give, and that is None for others."""

        async def await_all(rewards: list[Any]) -> list[Any]:
            return [await each if inspect.isawaitable(each) else each for each in rewards]

        def get_rewards(environments: list[Any]) -> Any:
            rewards = [each.get_reward() if type(each) is kind else None for each in environments]
            return await_all(rewards) if any(map(inspect.isawaitable, rewards)) else rewards

        assert objective.environment
        name = kind.__name__
        while name in (metric.name for metric in self.metrics):
            name = f"own_{name}"
        digest = name + function_digest(objective.environment, "objective.environment")
        return Metric(name, MetricFunction(f"{name}.get_reward", get_rewards), digest)

    def questions_of(self, episodes: Sequence[Episode]) -> list[Question]:
        """Returns what each episode was asked, with its record's own answer if it has one."""
        of_records: dict[int, Question] = {}
        questions = []
        for episode in episodes:
            item = episode.item
            if id(item) not in of_records:
                codec = self.reader.codec
                of_records[id(item)] = question_of_a_prompt(item.record, item, codec, self.backbone)
            questions.append(replace(of_records[id(item)], conversation=episode.asked))
        return questions

    def answers_of(self, episodes: Sequence[Episode], questions: list[Question]) -> list[Answer]:
        """Returns the answers. A reference that is a call is compared with the first turn."""
        return [
            Answer(
                episode.written[0 if question.reference.called else -1],
                episode.tokens,
                episode.turns or None,
                is_of_an_episode=True,
            )
            for episode, question in zip(episodes, questions, strict=True)
        ]

    def call_options(self, episodes: Sequence[Episode]) -> CallOptions:
        environments = [episode.environment for episode in episodes]
        return CallOptions(
            seconds=self.timeout or CALL_SECONDS + _SECONDS_PER_ANSWER * len(episodes),
            environments=None if environments[0] is None else environments,
            columns=self.columns,
        )

    def try_out(self, runner: EpisodeRunner, state: TrainerState) -> None:
        """Gives the runner's episodes a made-up answer, and calls each reward on them."""
        for episode in runner.episodes:
            runner.add_made_up_answer(episode, _TRIAL_ANSWER)
        try:
            if self.metrics:
                self.score(runner.episodes, state)
        except UserError as error:
            error.args = (f"{error}\nThis was a trial, with the answer {_TRIAL_ANSWER!r}",)
            raise

    def score(self, episodes: Sequence[Episode], state: TrainerState) -> Scored:
        """Calls each reward once, on all the episodes."""
        logged: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}

        def log_metric(name: str, value: float) -> None:
            logged.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: list[Any]) -> None:
            extras[str(column)] = list(values)

        hooks = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        options = replace(self.call_options(episodes), role=REWARD, hooks=hooks)
        questions = self.questions_of(episodes)
        answers = self.answers_of(episodes, questions)
        by_name = {
            metric.name: metric.scores(self.reader, questions, answers, options)
            for metric in self.metrics
        }
        scores = np.stack(list(by_name.values()), 1)
        total = np.where(np.isnan(scores).all(1), np.nan, np.nan_to_num(scores) @ self.weights)
        extras = {name: values for name, values in extras.items() if len(values) == len(episodes)}
        return Scored(total, by_name, logged, extras)


def open_episodes(
    config: Config,
    objective: ObjectiveConfig,
    codec: Codec,
    backbone: Backbone,
    files: dict[str, ModuleType],
) -> tuple[EpisodeRunner, Rewards]:
    """Runs the files of `objective`'s functions, and returns what runs and scores its episodes.

    `files` is as for `load_function`.
    """
    toolbox = Toolbox(objective, files) if objective.has_tools else None
    runner = EpisodeRunner(config, codec, backbone, toolbox)
    return runner, Rewards(objective, runner, files)
