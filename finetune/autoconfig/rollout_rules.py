"""The rules for runs that sample their own answers. docs/settings.md gives their sources."""

import math
import re
from itertools import islice

from finetune.autoconfig.draft import Draft
from finetune.backends.runtime import Backend
from finetune.config.schema import Config
from finetune.data.items import read_items
from finetune.data.problems import Causes
from finetune.data.sources.source import Source
from finetune.tokenizer.conversation import Conversation, reasoning_and_answer

_PROMPTS_IN_A_STEP = (4, 64)
_MOST_ANSWERS_IN_A_STEP = 512
_STEPS = 60
_ROOM_FOR_TOOLS = 2048  # tokens, of their definitions and an environment's first observation
_NUMBER = r"(?<![\w.])-?\d+(?:[.,]\d+)*"
_ENDS_IN_A_NUMBER = re.compile(rf"(?s)(?:.*#### *)?{_NUMBER}")  # as GSM8K's solutions do
_ANSWERS_READ = 200


def room_for_tools(config: Config) -> int:
    return _ROOM_FOR_TOOLS if config.objective.has_tools else 0


def step_size_for(config: Config, backend: Backend, devices: int) -> tuple[int, str]:
    """Returns records_per_step: the prompts whose answers the devices can decode at once."""
    fewest, most = _PROMPTS_IN_A_STEP
    answers = min(backend.full_speed.rows * devices, _MOST_ANSWERS_IN_A_STEP)
    size = config.objective.group_size
    prompts = max(min(answers // max(size, 8), most), fewest, math.ceil(devices / size))
    return prompts, f"prompts, so that {prompts * size:,} answers are sampled together"


def steps_for(config: Config, backend: Backend) -> tuple[int, str]:
    return _STEPS, "enough to see whether it learns. Raise it to train on"


def choose_answer_regex(draft: Draft, sources: list[Source]) -> None:
    """Compares only an answer's last number, where every record's own answer is one."""
    if not {"exact_match", "exact_match_ignore_case"} & set(draft.config.objective.rewards):
        return
    answers = [
        reasoning_and_answer(item.content.messages[-1].content)[1].strip()
        for source in sources
        for item in islice(read_items(source, Causes()), _ANSWERS_READ)
        if isinstance(item.content, Conversation)
    ]
    if answers and all(map(_ENDS_IN_A_NUMBER.fullmatch, answers)):
        reason = "the answers are numbers, so an answer's last number counts"
        draft.choose("objective.answer_regex", _NUMBER, reason)
