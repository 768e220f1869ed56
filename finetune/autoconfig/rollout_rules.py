"""The rules for runs that sample their own answers. docs/settings.md describes them."""

import math
from dataclasses import replace
from itertools import islice

from finetune.autoconfig.draft import Draft
from finetune.backends.runtime import Backend
from finetune.config.schema import Config
from finetune.config.sections import ObjectiveConfig
from finetune.data.items import read_items
from finetune.data.last_number import LAST_NUMBER, is_a_number
from finetune.data.problems import Causes
from finetune.data.records.prompts import with_bare_answer
from finetune.data.sources.source import Source
from finetune.errors import log
from finetune.inference.generator import Context
from finetune.tokenizer import probes
from finetune.tokenizer.codec import Codec, text_of
from finetune.tokenizer.conversation import Conversation
from finetune.tokenizer.parsing import written_answer
from finetune.weights.base import BaseModel

_PROMPTS_IN_A_STEP = (4, 64)
_MOST_ANSWERS_IN_A_STEP = 512
_REWARDED_OVER_TAUGHT = 4  # answers in a step: a teacher says something about every token
_FEWEST_STEPS = 30
_MOST_EPOCHS = 10
_ROOM_FOR_TOOLS = 2048  # tokens, of their definitions and an environment's first observation
_RECORDS_READ = 200  # of each source
_TOKENS_TO_THINK = 4096
_TIMES_THE_RECORD = 3


def room_for_tools(config: Config) -> int:
    return _ROOM_FOR_TOOLS if config.objective.has_tools else 0


def step_size_for(config: Config, backend: Backend, devices: int) -> tuple[int, str]:
    """Returns records_per_step: the prompts whose answers the devices can decode at once."""
    objective = config.objective
    on_a_device = min(backend.full_speed.rows, backend.rollouts.step_tokens // objective.max_tokens)
    answers = min(on_a_device * devices, _MOST_ANSWERS_IN_A_STEP)
    if objective.on_policy:
        answers //= _REWARDED_OVER_TAUGHT
    fewest, most = _PROMPTS_IN_A_STEP
    size = objective.group_size
    prompts = max(min(answers // size, most), fewest, math.ceil(devices / size))
    return prompts, f"prompts, so that {prompts * size:,} answers are sampled together"


def steps_for(config: Config, backend: Backend, prompts: int) -> tuple[int, str]:
    """Returns max_steps, for data with so many prompts."""
    most = _MOST_EPOCHS * prompts // (config.records_per_step or 1)
    steps = max(min(backend.rollouts.steps, most), _FEWEST_STEPS)
    return steps, "enough to see whether it learns. Raise it to train on"


def choose_answers(
    draft: Draft, sources: list[Source], codec: Codec | None, base: BaseModel
) -> None:
    """Chooses how long an answer may be, and which part of it a built-in reward compares."""
    objective = draft.config.objective
    if not objective.generates:
        return
    chats = [
        item.content
        for source in sources
        for item in islice(read_items(source, Causes()), _RECORDS_READ)
        if isinstance(item.content, Conversation)
    ]
    has_answers = bool(chats) and all(chat.messages[-1].trained for chat in chats)
    if codec and chats:
        tokens, reason = _max_tokens_for(draft.config, chats, has_answers, codec)
        context = Context.of(base, seq_len=0).tokens
        if tokens > context // 2:
            tokens, reason = context // 2, "half of the model's context"
        draft.choose("objective.max_tokens", tokens, reason)

    compares = {"exact_match", "exact_match_ignore_case"} & set(objective.rewards)
    if compares and not draft.is_given("objective.answer_regex") and _are_numbers(sources):
        reason = "the answers are numbers, so the value of an answer's last one counts"
        draft.choose("objective.answer_regex", LAST_NUMBER, reason)


def _are_numbers(sources: list[Source]) -> bool:
    """Says whether every record's answer is a number. It warns if only most are."""
    numbers = 0
    others = 0
    first_other = ""
    for item in (item for source in sources for item in read_items(source, Causes())):
        assert isinstance(item.content, Conversation)
        if is_a_number(with_bare_answer(item.content).messages[-1].content):
            numbers += 1
        else:
            others += 1
            first_other = first_other or f"{item.path}, line {item.line}"
    if 0 < others < numbers:
        log.warning(
            f"{others:,} of the answers are no numbers, first in {first_other}, so a whole answer "
            f"must match. To compare only last numbers, add --objective.answer_regex {LAST_NUMBER}."
        )
    return not others


def _max_tokens_for(
    config: Config, chats: list[Conversation], has_answers: bool, codec: Codec
) -> tuple[int, str]:
    usual = ObjectiveConfig.max_tokens
    if written_answer(codec, probes.REASONED, chats[0].template_kwargs):
        return _TOKENS_TO_THINK, "the model may think before it answers"
    if config.objective.has_tools or not has_answers:
        return usual, "longer answers are cut off"
    # A longer question takes more working. Time spent on longer rambling teaches nothing.
    longest = max(len(codec.text(text_of(replace(chat, tools=[])))) for chat in chats)
    answer = max(len(codec.text(chat.messages[-1].content)) for chat in chats)
    if any(chat.images for chat in chats):  # which may hold the whole problem
        longest = usual
    tokens = max(min(_TIMES_THE_RECORD * longest, usual), 2 * answer)
    return 16 * math.ceil(tokens / 16), "room to work out the longest of the records' answers"
