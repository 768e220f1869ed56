"""The metrics that score answers: the built-in ones, and the user's own functions."""

import asyncio
import copy
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from statistics import median_low
from types import SimpleNamespace
from typing import Any

import numpy as np

from finetune.errors import UserError, brief, nearest, need
from finetune.evaluation.answers import AnswerParser, Reference, as_json
from finetune.evaluation.eval_set import Question
from finetune.io.user_functions import function_digest, is_function, load_function, short_name
from finetune.significance import HEADINGS
from finetune.tokenizer.conversation import Conversation

_SIGNATURE = "def metric(prompts, completions, **columns)"
# An answer is right if it scores 1 on those of these that apply to it.
PASS_FAIL = ("exact_match", "valid_json", "tool_call_accuracy", "tool_name_accuracy")
_SHORT_ANSWER = 200  # characters
_SHARE_OF_CALLS = 1 / 3
# Chinese, Japanese and Thai put no spaces between words, so there each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+"
)


@dataclass(frozen=True)
class Answer:
    written: str  # with its special tokens
    tokens: list[int]


@dataclass(frozen=True)
class MetricFunction:
    """A metric that the user wrote as a Python function."""

    name: str
    function: Callable[..., Any]

    def scores(
        self, reader: AnswerParser, questions: Sequence[Question], answers: Sequence[Answer]
    ) -> list[float | None]:
        """Returns a number or None for each completion, or raises a UserError with the record."""
        arguments = _arguments(reader, questions, answers)
        try:
            values = self._call(arguments)
        except (Exception, SystemExit) as error:
            number, cause = self._first_failure(arguments, error)
            fault = f"raised {type(cause).__name__}: {brief(cause)}"
            if isinstance(cause, TypeError) and "argument" in str(cause):
                fault += f". It is called as `{_SIGNATURE}`, with {brief(', '.join(arguments))}"
            raise self._error(questions[number], fault) from error
        if hasattr(values, "tolist"):  # an array or a tensor
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(questions):
            is_list = isinstance(values, list | tuple)
            given = f"{len(values):,} score(s)" if is_list else brief(repr(values), 40)
            raise self._error(
                questions[0],
                f"returned {given} for the {len(questions):,} answer(s) from here on, "
                "and should return a list with a score for each",
            )
        return list(map(self._checked, questions, values))

    def _call(self, arguments: dict[str, list[Any]]) -> Any:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        taken = {name: arg for name, arg in arguments.items() if takes_all or name in parameters}
        values = self.function(**copy.deepcopy(taken))  # it may change them
        if inspect.iscoroutine(values):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a loop running
                return thread.submit(asyncio.run, values).result()
        return values

    def _first_failure(
        self, arguments: dict[str, list[Any]], error: BaseException
    ) -> tuple[int, BaseException]:
        """Calls the function on one answer at a time, to find the record that it fails on."""
        for number in range(len(arguments["completions"])):
            try:
                self._call({name: arg[number : number + 1] for name, arg in arguments.items()})
            except (Exception, SystemExit) as single_error:
                return number, single_error
        return 0, error

    def _checked(self, question: Question, value: Any) -> float | None:
        if value is None:
            return None
        if hasattr(value, "item") and not getattr(value, "ndim", 0):
            value = value.item()
        if not isinstance(value, int | float) or not math.isfinite(value):
            fault = f"returned {brief(repr(value), 40)}, and should return a finite number or None"
            raise self._error(question, fault)
        return float(value)

    def _error(self, question: Question, fault: str) -> UserError:
        place = f"{question.item.path}, line {question.item.line}"
        return UserError(f"{place}: the metric {self.name} {fault}. Fix the function.")


def _arguments(
    reader: AnswerParser, questions: Sequence[Question], answers: Sequence[Answer]
) -> dict[str, list[Any]]:
    """Returns the keyword arguments, each a list with an entry for every answer.

    A prompt and a completion are strings where the record's prompt was one, and else messages.
    """
    fields = [question.item.fields for question in questions]
    records = [record if isinstance(record, dict) else {} for record in fields]
    names = dict.fromkeys(name for record in records for name in record if isinstance(name, str))
    columns = {name: [record.get(name) for record in records] for name in names}
    prompts: list[Any] = []
    completions: list[Any] = []
    for question, answer in zip(questions, answers, strict=True):
        text = reader.with_reasoning(answer.written)
        if question.conversation.is_prompt_completion:
            prompts.append(question.last_message)
            completions.append(text)
        else:
            prompts.append([message.as_openai() for message in question.conversation.messages])
            completions.append([{"role": "assistant", "content": text}])
    tokens = [answer.tokens for answer in answers]
    references = [reader.plain(question.reference.written) for question in questions]
    reserved = {"prompts": prompts, "completions": completions, "completion_ids": tokens}
    return reserved | {"reference": references} | columns | reserved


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
BUILT_IN = (*_TEXT_METRICS, *PASS_FAIL[1:])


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
        is_wanted = as_json(reader.plain(reference.written)) is not None
        return as_json(reader.plain(written)) is not None if is_wanted else None
    return _TEXT_METRICS[name](*reader.texts(written, reference))


@dataclass(frozen=True)
class Metric:
    name: str
    # Gives a score for each answer, or None where it does not apply.
    function: Callable[[AnswerParser, Sequence[Question], Sequence[Answer]], Sequence[float | None]]
    digest: str = ""  # of the file of a user's function

    def scores(
        self, reader: AnswerParser, questions: Sequence[Question], answers: Sequence[Answer]
    ) -> np.ndarray:
        """Returns a score for each answer, with NaN where the metric does not apply."""
        return np.array(self.function(reader, questions, answers) if answers else [], np.float64)


def _built_in_scores(
    name: str, reader: AnswerParser, questions: Sequence[Question], answers: Sequence[Answer]
) -> list[float | None]:
    return [
        built_in_score(name, reader, answer.written, question.reference)
        for answer, question in zip(answers, questions, strict=True)
    ]


def open_metrics(names: Iterable[str], key: str) -> list[Metric]:
    """Returns the metrics, and runs the files of user functions. `key` is where they were given."""
    metrics: list[Metric] = []
    for name in dict.fromkeys(names):
        if is_function(name):
            unique_name = short_name(name)
            while unique_name in (*HEADINGS, *(metric.name for metric in metrics)):
                unique_name = f"own_{unique_name}"
            function = MetricFunction(unique_name, load_function(name, key))
            digest = name + function_digest(name, key)
            metrics.append(Metric(unique_name, function.scores, digest))
        elif name in BUILT_IN:
            if name in _TEXT_METRICS:
                _TEXT_METRICS[name]("a", "a")  # a missing package is reported before any generation
            metrics.append(Metric(name, partial(_built_in_scores, name)))
        else:
            raise UserError(
                f"{key}: {name} is no built-in metric. {nearest(name, BUILT_IN)} "
                "A function of your own is written as file.py:name."
            )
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
