"""Answers and scores prompts as a run that samples its own answers did, but greedily."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from finetune.checkpoint.locating import Run
from finetune.config.parsing import config_of_run
from finetune.config.sections import ObjectiveConfig
from finetune.engine.engine import Engine
from finetune.errors import UserError, log
from finetune.evaluation.answers import AnswerParser
from finetune.evaluation.eval_set import EvalSet
from finetune.evaluation.metrics import Metric, TrainerState, columns_of
from finetune.evaluation.options import Options
from finetune.evaluation.rewards import REWARD, open_episodes
from finetune.evaluation.trained_rows import in_working_folder
from finetune.inference.episodes import run_episodes
from finetune.inference.generator import Context, stop_tokens
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel
from finetune.io.user_functions import from_folder, is_function, require_trusted

_EPISODES_AT_ONCE = 512  # each of which may have an environment of its own


def _from_folder(names: list[str], folder: Path | str, key: str) -> list[str]:
    return [from_folder(name, folder, key) if is_function(name) else name for name in names]


def objective_to_score_by(options: Options, run: Run | None) -> ObjectiveConfig | None:
    """Returns the run's objective with the flags applied, if it samples. No function is run."""
    objective = config_of_run(run.record).objective if run else ObjectiveConfig()
    if options.functions and objective.kind != "grpo":
        raise UserError(
            f"--objective.{next(iter(options.functions))} is for a run that trained with grpo. "
            "To score another by a function, give --metric."
        )
    if not run or not objective.generates:
        return None
    recorded = {
        "rewards": objective.rewards,
        "tools": objective.tools,
        "environment": [objective.environment] if objective.environment else [],
    }
    names = {}
    for key in recorded:
        folder = Path.cwd() if key in options.functions else run.record["working_folder"]
        listed = options.functions.get(key, recorded[key])
        names[key] = _from_folder(listed, folder, f"--objective.{key}")
    rewards = names["rewards"]
    is_grpo = objective.kind == "grpo"
    if options.metrics and is_grpo:
        # The run's functions stay listed, since they are why the records may have more columns.
        rewards = list(dict.fromkeys([*options.metrics, *filter(is_function, rewards)]))
    keeps_weights = len(rewards) == len(objective.rewards) and not options.metrics
    return replace(
        objective,
        rewards=rewards,
        reward_weights=objective.reward_weights if keeps_weights else [],
        tools=names["tools"],
        environment=next(iter(names["environment"]), None),
        answer_regex=options.answer_regex or objective.answer_regex if is_grpo else None,
        max_tokens=options.max_tokens or objective.max_tokens,
    )


def _require_trusted(objective: ObjectiveConfig, options: Options, run: Run) -> None:
    """Refuses a function that only the run's folder names."""
    given = {f"objective.{key}" for key in options.functions}
    if options.metrics:
        given.add("objective.rewards")
    lists = {"objective.rewards": objective.rewards, "objective.tools": objective.tools}
    with in_working_folder(run):
        for key, name in objective.functions:
            if key not in given:
                require_trusted(run.folder, name, key, lists.get(key, ()))


@dataclass
class Answered:
    """One model's answers to the questions, and their scores by metric."""

    texts: list[str] = field(default_factory=list)
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    cut_off: int = 0


class RunTask:
    """A run's tools, environment and rewards, for the questions of an eval set. Rank 0 only."""

    def __init__(
        self, options: Options, saved: SavedModel, eval_set: EvalSet, files: dict[str, ModuleType]
    ) -> None:
        """Runs the functions' files. `files` is as for `load_function`."""
        run, objective = saved.run, eval_set.sampling
        assert run and objective
        _require_trusted(objective, options, run)
        self.has_rewards = objective.kind == "grpo" and not options.metrics
        if options.metrics and objective.kind == "grpo":
            objective = replace(objective, rewards=list(dict.fromkeys(options.metrics)))
        self.objective = objective
        self.items = [question.item for question in eval_set.questions]
        self.metrics: list[Metric] = []  # to score beside the rewards
        self.state = TrainerState(run.step, run.record["data"]["steps"])
        codec, backbone = saved.codec, saved.base.backbone
        config = replace(
            config_of_run(run.record),
            objective=replace(objective, answer_regex=None),  # which only the rewards read
            seq_len=max(options.seq_len or Context.of_saved(saved).tokens, 2),
        )
        self.runner, self.rewards = open_episodes(config, objective, codec, backbone, files)
        stops = stop_tokens(saved.base.files, codec).union(self.runner.ends_of_calls)
        self.vocabulary = Vocabulary(stops, codec.size)
        self.rewards.columns = columns_of(item.fields for item in self.items)
        self.reader: AnswerParser = self.rewards.reader  # for `metrics`

    @property
    def settings(self) -> object:
        """All that two scores must share, beside their records, to be compared."""
        objective = self.objective
        return (
            objective.answer_regex,
            objective.max_tokens,
            objective.max_turns,
            self.rewards.digest,
        )

    @property
    def reward_settings(self) -> object:
        return [metric.name for metric in self.rewards.metrics], self.rewards.weights

    def try_functions(self) -> None:
        """Scores made-up answers to the first prompts, before any weights load."""
        self.begin(range(min(len(self.items), 2)), prompts=[])
        self.rewards.try_out(self.runner, self.state)
        self.add_scores(Answered())

    def begin(self, numbers: range, prompts: list[np.ndarray]) -> None:
        """Begins an episode for these questions. Any `prompts` take the place of their own."""
        items = [self.items[number] for number in numbers]
        self.runner.begin(items, np.zeros((len(items), 1), np.uint64))
        if prompts:
            for number, episode in zip(numbers, self.runner.episodes, strict=True):
                episode.prompt = prompts[number].tolist()

    def add_scores(self, answered: Answered) -> None:
        """Scores the episodes that have ended, while their environments are as they left them."""
        episodes, rewards = self.runner.episodes, self.rewards
        scores = {}
        if self.has_rewards:
            scored = rewards.score(episodes, self.state)
            scores[REWARD] = scored.total
            for name, values in scored.by_name.items():
                scores[f"own_{name}" if name == REWARD else name] = values
        questions = rewards.questions_of(episodes)
        answers = rewards.answers_of(episodes, questions)
        options = rewards.call_options(episodes)
        for metric in self.metrics:
            scores[metric.name] = metric.scores(self.reader, questions, answers, options)
        for name, values in scores.items():
            answered.scores[name] = np.concatenate([answered.scores.get(name, []), values])
        for episode in episodes:
            answered.texts.append(episode.transcript(self.reader.codec))
            answered.cut_off += episode.is_cut_off


def answer_task(engine: Engine, task: RunTask | None, prompts: list[np.ndarray]) -> Answered:
    """Answers every question of rank 0's `task`, and only there returns that. A collective."""
    runtime = engine.runtime

    def describe() -> tuple[int, Vocabulary]:
        assert task
        return len(task.items), task.vocabulary

    count, vocabulary = runtime.from_rank0(describe)
    sampler = Sampler(engine, Sampling(), vocabulary)
    answered = Answered()
    for start in range(0, count, _EPISODES_AT_ONCE):
        numbers = range(start, min(start + _EPISODES_AT_ONCE, count))
        runtime.from_rank0(partial(task.begin, numbers, prompts) if task else lambda: None)
        run_episodes(sampler, task.runner if task else None)
        runtime.from_rank0(partial(task.add_scores, answered) if task else lambda: None)
        if numbers.stop < count:
            log.info(f"  answered {numbers.stop:,} of {count:,}")
    return answered
