"""The metrics that score answers: the built-in ones, and the user's own functions."""

import copy
import inspect
import math
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from statistics import median_low
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from finetune.config.sections import require_known_metric
from finetune.errors import UserError, brief, need
from finetune.evaluation.answers import AnswerParser, Reference, as_json
from finetune.evaluation.eval_set import Question
from finetune.inference.function_images import OpenedImages, messages_with
from finetune.io.user_calls import FAILURES, TimedOut, start_call
from finetune.io.user_functions import function_digest, is_function, load_function, short_name
from finetune.significance import HEADINGS
from finetune.tokenizer.conversation import Conversation, Message
from finetune.tokenizer.parsing import REASONING_END, opens_reasoning

# An answer is right if it scores 1 on those of these that apply to it.
PASS_FAIL = ("exact_match", "valid_json", "tool_call_accuracy", "tool_name_accuracy")
_HUGE = 1e100  # a score whose square would still be finite
_SHORT_ANSWER = 200  # characters
_SHARE_OF_CALLS = 1 / 3
# Chinese, Japanese and Thai put no spaces between words, so there each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+"
)


@dataclass(frozen=True)
class Answer:
    written: str  # with its special tokens. Of an episode with tools, its last turn.
    tokens: list[int]
    turns: list[Message] | None = None  # of an episode with tools: its calls, results and answer
    is_of_an_episode: bool = False


@dataclass(frozen=True)
class TrainerState:
    """The parts of transformers' class that a reward may follow a schedule by."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def _ignore(*_: object, **__: object) -> None:
    pass


@dataclass(frozen=True)
class CallOptions:
    """How a user's function is called, beyond the answers and their records' columns."""

    role: str = "metric"  # as messages call it
    seconds: float = math.inf
    environments: list[Any] | None = None  # one for each answer
    columns: Collection[str] = ()  # of all the data. A record that lacks one has None for it.
    # TRL's further arguments. A metric gets only those that its signature names.
    hooks: Mapping[str, Any] = field(
        default_factory=lambda: {
            "trainer_state": TrainerState(),
            "log_metric": _ignore,
            "log_extra": _ignore,
        }
    )


@dataclass(frozen=True)
class MetricFunction:
    """A metric or a reward that the user wrote as a Python function."""

    name: str
    function: Callable[..., Any]

    def scores(
        self,
        reader: AnswerParser,
        questions: Sequence[Question],
        answers: Sequence[Answer],
        options: CallOptions,
    ) -> list[float | None]:
        """Returns a number or None for each completion, or raises a UserError with the record."""

        def error_at(question: Question, fault: str, remedy: str = "Fix the function") -> UserError:
            place = f"{question.item.path}, line {question.item.line}"
            return UserError(f"{place}: the {options.role} {self.name} {fault}. {remedy}.")

        named = inspect.signature(self.function).parameters
        arguments = _arguments(reader, questions, answers, options.columns, named)
        try:
            values = self._call(arguments, options, slice(None), options.seconds)
        except FAILURES as error:
            number, cause = self._first_failure(arguments, options, error)
            which = "" if number is not None else f" on the {len(answers):,} answer(s) from here on"
            question = questions[number or 0]
            if isinstance(cause, TimedOut):
                fault = f"did not return within {options.seconds:g} s{which}"
                raise error_at(question, fault, "Fix it, or raise objective.timeout") from None
            fault = f"raised {type(cause).__name__}{which}: {brief(cause)}"
            if isinstance(cause, TypeError) and "argument" in str(cause):
                signature = f"def {options.role}(prompts, completions, **columns)"
                fault += f". It is called as `{signature}`, with {brief(', '.join(arguments))}"
            elif _takes_text_for_messages(cause, arguments["completions"][number or 0]):
                remedy = (
                    "As in TRL, a completion is text where the record's prompt is. For a list of "
                    "messages, give each prompt as one, in the file or with data.map"
                )
                raise error_at(question, fault, remedy) from error
            raise error_at(question, fault) from error
        if hasattr(values, "tolist"):  # an array or a tensor
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(questions):
            is_list = isinstance(values, list | tuple)
            given = f"{len(values):,} score(s)" if is_list else brief(repr(values), 40)
            raise error_at(
                questions[0],
                f"returned {given} for the {len(questions):,} answer(s) from here on, "
                "and should return a list with a score for each",
            )
        scores = []
        for question, value in zip(questions, values, strict=True):
            if hasattr(value, "item") and not getattr(value, "ndim", 0):
                value = value.item()
            is_number = isinstance(value, Real) and value < _HUGE and not value <= -_HUGE
            if value is not None and not is_number:
                fault = f"returned {brief(repr(value), 40)}"
                raise error_at(question, f"{fault}, and should return a finite number or None")
            scores.append(None if value is None else float(value))
        return scores

    def _call(
        self, arguments: dict[str, list[Any]], options: CallOptions, part: slice, seconds: float
    ) -> Any:
        """Calls the function on a part of the answers, with the arguments that it takes."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        taken = {
            name: copy.deepcopy(values[part])  # it may change them
            for name, values in arguments.items()
            if takes_all or name in parameters
        }
        if options.environments and (takes_all or "environments" in parameters):
            taken["environments"] = options.environments[part]
        for name, hook in options.hooks.items():
            if name in parameters or (takes_all and options.role != "metric"):
                taken[name] = hook

        def call() -> Any:
            values = self.function(**taken)
            return list(values) if isinstance(values, Iterator) else values

        return start_call(call, seconds).result()

    def _first_failure(
        self, arguments: dict[str, list[Any]], options: CallOptions, error: BaseException
    ) -> tuple[int | None, BaseException]:
        """Calls the function on one answer at a time, to find one that it fails on in that way."""
        deadline = time.monotonic() + options.seconds
        for number in range(len(arguments["completions"])):
            if time.monotonic() > deadline:
                break
            try:
                self._call(arguments, options, slice(number, number + 1), options.seconds)
            except FAILURES as single_error:
                if _kind_of(single_error) == _kind_of(error):
                    return number, single_error
        return None, error


def _kind_of(error: BaseException) -> tuple[Any, ...]:
    """Returns what two failures with one cause share: their type, and the line that raised."""
    if isinstance(error, TimedOut):
        return (TimedOut,)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return type(error), frame.f_code, line


def _takes_text_for_messages(error: BaseException, completion: Any) -> bool:
    symptoms = ("string indices must be integers", "'str' object has no attribute 'get'")
    return isinstance(completion, str) and str(error).startswith(symptoms)


def _arguments(
    reader: AnswerParser,
    questions: Sequence[Question],
    answers: Sequence[Answer],
    more_columns: Collection[str],
    named: Collection[str],
) -> dict[str, list[Any]]:
    """Returns the keyword arguments, each a list with an entry for every answer.

    A prompt and a completion are strings where the record's prompt was one, and else messages.
    With tools they are always messages. `named` has the function's parameters.
    """
    fields = [question.item.fields for question in questions]
    records = [record if isinstance(record, dict) else {} for record in fields]
    names = dict.fromkeys([*columns_of(records), *more_columns])
    columns: dict[str, list[Any]] = {
        name: [record.get(name) for record in records] for name in names
    }
    opened = OpenedImages()
    images = [opened.of(question.item, question.conversation) for question in questions]
    if any(images):
        columns["images"] = images
        if "image" in (*names, *named):
            columns["image"] = [next(iter(shown), None) for shown in images]
    elif reader.codec.image_processor:  # other records may have some
        blank: dict[str, list[Any]] = {"images": images, "image": [None] * len(images)}
        columns |= {name: blank[name] for name in blank if name in named and name not in names}
    prompts: list[Any] = []
    completions: list[Any] = []
    for question, answer, own in zip(questions, answers, images, strict=True):
        text = reader.with_reasoning(answer.written)
        if question.conversation.has_text_prompt and answer.turns is None:
            prompts.append("".join(question.conversation.messages[-1].texts))
            completions.append(text)
        else:
            prompts.append(messages_with(own, question.conversation))
            completions.append(
                [m.as_openai() for m in answer.turns or [Message("assistant", text)]]
            )
    tokens = [answer.tokens for answer in answers]
    references = [
        reader.plain(question.reference.written) if question.reference_tokens else None
        for question in questions
    ]
    reserved = {"prompts": prompts, "completions": completions, "completion_ids": tokens}
    return reserved | {"reference": references} | columns | reserved


def columns_of(records: Iterable[Any]) -> list[str]:
    names = (name for record in records if isinstance(record, dict) for name in record)
    return [name for name in dict.fromkeys(names) if isinstance(name, str)]


def words(text: str) -> list[str]:
    """Splits as rouge-score does, which however drops every letter outside ASCII."""
    return _WORD.findall(text.lower())


def _exact_match(answer: str, wanted: str) -> float:
    return (as_json(answer) or answer) == (as_json(wanted) or wanted)


def _exact_match_ignore_case(answer: str, wanted: str) -> float:
    return _exact_match(answer.casefold(), wanted.casefold())


def _f1(answer: str, wanted: str) -> float:
    ours, theirs = Counter(words(answer)), Counter(words(wanted))
    if not ours or not theirs:
        return answer == wanted
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


@cache
def _rouge_scorer() -> Any:
    module = need("rouge_score.rouge_scorer", "The metric rouge_l", "metrics")
    return module.RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))


def _rouge_l(answer: str, wanted: str) -> float:
    return _rouge_scorer().score(wanted, answer)["rougeL"].fmeasure


def _chrf(answer: str, wanted: str) -> float:
    sacrebleu = need("sacrebleu", "The metric chrf", "metrics")
    return sacrebleu.sentence_chrf(answer, [wanted]).score / 100


_TEXT_METRICS = {
    "exact_match": _exact_match,
    "exact_match_ignore_case": _exact_match_ignore_case,
    "f1": _f1,
    "rouge_l": _rouge_l,
    "chrf": _chrf,
}


def built_in_score(
    name: str, reader: AnswerParser, written: str, reference: Reference
) -> float | None:
    """Returns a score from 0 to 1, or None where the metric does not apply to the reference."""
    if name in ("tool_call_accuracy", "tool_name_accuracy"):
        if not reference.called:
            return None
        same_calls, same_names = reader.same_calls(written, reference)
        return same_calls if name == "tool_call_accuracy" else same_names
    if reference.called:
        return None
    if name == "valid_json":
        is_wanted = not reference.written or as_json(reader.plain(reference.written)) is not None
        return as_json(reader.plain(written)) is not None if is_wanted else None
    if not reference.written:  # the record is only a prompt
        return None
    return _TEXT_METRICS[name](*reader.texts(written, reference))


def _finished(reader: AnswerParser, question: Question, answer: Answer) -> str:
    """Returns the answer's text, or none if it never leaves the reasoning that its prompt began."""
    if REASONING_END.search(answer.written) or not opens_reasoning(reader.codec, question.prompt):
        return answer.written
    # A supervised model may have been taught to answer without closing the tag.
    is_taught_so = not answer.is_of_an_episode and not REASONING_END.search(
        question.reference.written
    )
    return answer.written if is_taught_so else ""


@dataclass(frozen=True)
class Metric:
    name: str
    function: MetricFunction | None = None  # or it is built in
    digest: str = ""  # of the file of a user's function

    def scores(
        self,
        reader: AnswerParser,
        questions: Sequence[Question],
        answers: Sequence[Answer],
        options: CallOptions | None = None,
    ) -> np.ndarray:
        """Returns a score for each answer, with NaN where the metric does not apply."""
        if self.function and answers:
            scores = self.function.scores(reader, questions, answers, options or CallOptions())
        else:
            scores = [
                built_in_score(
                    self.name, reader, _finished(reader, question, answer), question.reference
                )
                for answer, question in zip(answers, questions, strict=True)
            ]
        return np.array(scores, np.float64)


def open_metrics(
    names: Iterable[str],
    key: str,
    files: dict[str, ModuleType] | None = None,
    taken: Collection[str] = (),
) -> list[Metric]:
    """Returns the metrics, and runs the files of user functions. `key` is where they were given.

    `files` is as for `load_function`. A function is renamed if its name is one of `taken`.
    """
    metrics: list[Metric] = []
    files = {} if files is None else files
    for name in dict.fromkeys(names):
        require_known_metric(name, key)
        if is_function(name):
            unique_name = short_name(name)
            while unique_name in (*HEADINGS, *taken, *(metric.name for metric in metrics)):
                unique_name = f"own_{unique_name}"
            function = MetricFunction(unique_name, load_function(name, key, files))
            metrics.append(Metric(unique_name, function, name + function_digest(name, key)))
        else:
            if name in _TEXT_METRICS:
                _TEXT_METRICS[name]("a", "a")  # a missing package is reported before any generation
            metrics.append(Metric(name))
    return metrics


def applies(metric: Metric, reader: AnswerParser, question: Question) -> bool:
    """Returns whether the metric can score an answer to the question. A user's always may."""
    if metric.digest:
        return True
    return built_in_score(metric.name, reader, "", question.reference) is not None


def default_metric(conversations: Iterable[Conversation]) -> str | None:
    """Returns the task's metric, or None for answers that could rightly be worded otherwise."""
    answers = [message for chat in conversations for message in chat.messages if message.trained]
    if not answers:
        return None
    if sum(bool(answer.calls) for answer in answers) >= _SHARE_OF_CALLS * len(answers):
        return "tool_call_accuracy"
    lengths = [0 if as_json(answer.content) else len(answer.content) for answer in answers]
    return "exact_match" if median_low(lengths) <= _SHORT_ANSWER else None
