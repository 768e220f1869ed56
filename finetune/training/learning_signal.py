"""Notices that a run's sampled answers can teach it nothing, and says what to change."""

from collections.abc import Sequence

import numpy as np

from finetune.checkpoint.history import Row
from finetune.config.schema import Config
from finetune.config.sections import TEXT_METRICS
from finetune.errors import NothingToLearn, brief, log
from finetune.evaluation.rewards import Scored
from finetune.inference.episodes import Episode

_STEPS_TO_WARN = 3
# A task on which one answer in fifty is right has this many flat groups of 8 once in 200 runs.
_STEPS_TO_STOP = 5
_GROUPS_TO_STOP = 32
_ANEW = "Once the run has saved a step, such a change needs a new run_dir."


class SignalCheck:
    """Counts the steps in a row whose groups were all flat, or whose answers were all cut off.

    Only a run that has never had a gradient is stopped. Later, flat groups may only mean that it
    has learned the easy prompts.
    """

    def __init__(self, config: Config, is_resumed: bool) -> None:
        self.config = config
        self.has_learned = is_resumed
        self.flat_steps = 0
        self.flat_groups = 0
        self.cut_off_steps = 0
        self._has_warned = False  # of these flat steps
        self._has_warned_of_length = False
        self._diagnosis = ""

    def add(self, episodes: Sequence[Episode], scored: Scored | None, figures: Row) -> None:
        objective = self.config.objective
        self.cut_off_steps = self.cut_off_steps + 1 if figures["cut_off_share"] == 1 else 0
        if scored and figures["flat_group_share"] == 1:
            self.flat_steps += 1
            self.flat_groups += len(episodes) // objective.group_size
            self._diagnosis = self._diagnose(episodes, scored)
        else:
            self.has_learned = True
            self._has_warned = False
            self.flat_steps = self.flat_groups = 0

        is_chance = self.has_learned and self.flat_groups < _GROUPS_TO_STOP
        if self.flat_steps >= _STEPS_TO_WARN and not is_chance and not self._has_warned:
            self._has_warned = True
            log.warning(f"{self._diagnosis} {_ANEW}")
        elif self.cut_off_steps == _STEPS_TO_WARN and not self._has_warned_of_length:
            self._has_warned_of_length = True
            log.warning(
                f"Every answer of the last {_STEPS_TO_WARN} steps was cut off, so the run learns "
                f"only from unfinished ones. {self._for_longer_answers()} {_ANEW}"
            )

    def stop_if_hopeless(self) -> None:
        is_sure = self.flat_steps >= _STEPS_TO_STOP and self.flat_groups >= _GROUPS_TO_STOP
        if is_sure and not self.has_learned:
            raise NothingToLearn(f"{self._diagnosis} {_ANEW}")

    def _for_longer_answers(self) -> str:
        objective = self.config.objective
        turns = f" or objective.max_turns ({objective.max_turns})" if objective.has_tools else ""
        return (
            f"Raise objective.max_tokens ({objective.max_tokens:,}){turns}, or ask for shorter "
            "answers. A model that thinks may need thousands of tokens."
        )

    def _diagnose(self, episodes: Sequence[Episode], scored: Scored) -> str:
        objective = self.config.objective
        rewards = np.unique(scored.total[~np.isnan(scored.total)])
        problem = (
            f"For {self.flat_steps} steps, all the answers to a prompt have had the same reward "
            f"(every group is flat), so there is nothing to learn from."
        )
        if not len(rewards):
            return (
                f"{problem} The rewards gave None for every answer. Check that they suit the data."
            )
        if len(rewards) == 1:
            problem += f" The last step's all had {rewards[0]:g}."
        problem += f" One answer was: {brief(episodes[0].written[-1], 120)!r}."
        if self.cut_off_steps:
            return f"{problem} Every one was cut off. {self._for_longer_answers()}"
        if_too_hard = ["add easier prompts", "start from a short supervised run with init_from"]
        if set(TEXT_METRICS) & set(objective.rewards) and not objective.answer_regex:
            if_too_hard.insert(
                0, "set objective.answer_regex to the part to compare, or last_number"
            )
        return (
            f"{problem} If the answers are all wrong, {', '.join(if_too_hard)}, or raise "
            "objective.group_size. If they are all right, give harder prompts. If they are all "
            "alike, raise objective.temperature."
        )
