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
from finetune.evaluation.answers import Reader, Reference, as_json
from finetune.evaluation.eval_set import Question
from finetune.io.user_functions import function_digest, is_function, load_function, short_name
from finetune.significance import HEADINGS
from finetune.tokenizer.conversation import Conversation

_SIGNATURE = "def metric(prompts, completions, **columns)"


class MetricFunction:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function

    def scores(
        self,
        questions: Sequence[Question],
        completions: list[str],
        tokens: list[list[int]],
        references: list[str],
    ) -> list[float | None]:
        """Returns a number or None for each completion, or raises a UserError with the record."""
        arguments = _arguments(questions, completions, tokens, references)
        try:
            values = self._call(arguments)
        except (Exception, SystemExit) as error:
            number, cause = self._first_failure(arguments, error)
            fault = f"raised {type(cause).__name__}: {brief(cause)}"
            if isinstance(cause, TypeError) and "argument" in str(cause):
                fault += f". It is called as `{_SIGNATURE}`, with {brief(', '.join(arguments))}"
            raise self._refusal(questions[number], fault) from error
        if hasattr(values, "tolist"):  # an array or a tensor
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(questions):
            is_list = isinstance(values, list | tuple)
            given = f"{len(values):,} score(s)" if is_list else brief(repr(values), 40)
            raise self._refusal(
                questions[0],
                f"returned {given} for the {len(questions):,} answer(s) from here on, "
                "and should return a list with a score for each",
            )
        return list(map(self._checked, questions, values))

    def _call(self, arguments: dict[str, list[Any]]) -> Any:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
        taken = {name: own for name, own in arguments.items() if takes_all or name in parameters}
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
                self._call({name: own[number : number + 1] for name, own in arguments.items()})
            except (Exception, SystemExit) as own_error:
                return number, own_error
        return 0, error

    def _checked(self, question: Question, value: Any) -> float | None:
        if value is None:
            return None
        if hasattr(value, "item") and not getattr(value, "ndim", 0):
            value = value.item()
        if not isinstance(value, int | float) or not math.isfinite(value):
            fault = f"returned {brief(repr(value), 40)}, and should return a finite number or None"
            raise self._refusal(question, fault)
        return float(value)

    def _refusal(self, question: Question, fault: str) -> UserError:
        place = f"{question.item.path}, line {question.item.line}"
        return UserError(f"{place}: the metric {self.name} {fault}. Mend the function.")


def _arguments(
    questions: Sequence[Question],
    completions: list[str],
    tokens: list[list[int]],
    references: list[str],
) -> dict[str, list[Any]]:
    """Returns the keyword arguments, each a list with an entry for every answer.

    A prompt and a completion are strings where the record's prompt was one, and else messages.
    """
    records = [own.item.fields if isinstance(own.item.fields, dict) else {} for own in questions]
    names = dict.fromkeys(name for record in records for name in record if isinstance(name, str))
    columns = {name: [record.get(name) for record in records] for name in names}
    prompts: list[Any] = []
    answers: list[Any] = []
    for question, completion in zip(questions, completions, strict=True):
        if question.conversation.is_prompt_completion:
            prompts.append(question.asked)
            answers.append(completion)
        else:
            prompts.append([message.as_openai() for message in question.conversation.messages])
            answers.append([{"role": "assistant", "content": completion}])
    ours = {"prompts": prompts, "completions": answers, "completion_ids": tokens}
    return ours | {"reference": references} | columns | ours


# An answer is right if it has full marks in those of these that apply to it.
ALWAYS = ("exact_match", "valid_json", "tool_call_accuracy", "tool_name_accuracy")
_SHORT_ANSWER = 200  # characters
_SHARE_OF_CALLS = 1 / 3
# Chinese, Japanese and Thai put no spaces between words, so there each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+"
)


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


_OF_TEXTS = {
    "exact_match": _exact_match,
    "exact_match_ignore_case": _exact_match_ignore_case,
    "f1": _f1,
    "rouge_l": _rouge_l,
    "chrf": _chrf,
}
BUILT_IN = (*_OF_TEXTS, *ALWAYS[1:])


def built_in_score(name: str, reader: Reader, written: str, reference: Reference) -> float | None:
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
    return _OF_TEXTS[name](*reader.texts(written, reference))


@dataclass(frozen=True)
class Answer:
    written: str  # with its special tokens
    tokens: list[int]


@dataclass(frozen=True)
class Metric:
    name: str
    # Gives a score for each answer, or None where it does not apply.
    function: Callable[[Reader, Sequence[Question], Sequence[Answer]], Sequence[float | None]]
    digest: str = ""  # of the file of a user's function

    def scores(
        self, reader: Reader, questions: Sequence[Question], answers: Sequence[Answer]
    ) -> np.ndarray:
        """Returns a score for each answer, with NaN where the metric does not apply."""
        return np.array(self.function(reader, questions, answers) if answers else [], np.float64)


def _built_in_scores(
    name: str, reader: Reader, questions: Sequence[Question], answers: Sequence[Answer]
) -> list[float | None]:
    pairs = zip(answers, questions, strict=True)
    return [built_in_score(name, reader, own.written, asked.reference) for own, asked in pairs]


def _function_scores(
    function: MetricFunction,
    reader: Reader,
    questions: Sequence[Question],
    answers: Sequence[Answer],
) -> list[float | None]:
    texts = [reader.with_reasoning(answer.written) for answer in answers]
    references = [reader.plain(question.reference.written) for question in questions]
    return function.scores(questions, texts, [answer.tokens for answer in answers], references)


def open_metrics(names: Iterable[str], key: str) -> list[Metric]:
    """Runs the files of the functions among `names`. `key` is where the user gave them."""
    metrics: list[Metric] = []
    for name in dict.fromkeys(names):
        if is_function(name):
            own_name = short_name(name)
            while own_name in (*HEADINGS, *(metric.name for metric in metrics)):
                own_name = f"own_{own_name}"
            function = MetricFunction(own_name, load_function(name, key))
            digest = name + function_digest(name, key)
            metrics.append(Metric(own_name, partial(_function_scores, function), digest))
        elif name in BUILT_IN:
            if name in _OF_TEXTS:
                _OF_TEXTS[name]("a", "a")  # a missing package is told before the work
            metrics.append(Metric(name, partial(_built_in_scores, name)))
        else:
            raise UserError(
                f"{key}: {name} is no built-in metric. {nearest(name, BUILT_IN)} "
                "A function of your own is written as file.py:name."
            )
    return metrics


def applies(metric: Metric, reader: Reader, question: Question) -> bool:
    """Says whether the metric can score an answer to the question. A user's always may."""
    if metric.digest:
        return True
    return built_in_score(metric.name, reader, "", question.reference) is not None


def usual_metric(conversations: Iterable[Conversation]) -> str | None:
    """Returns the task's score, or None for answers that could rightly be worded otherwise."""
    answers = [message for own in conversations for message in own.messages if message.trained]
    if not answers:
        return None
    if sum(bool(answer.calls) for answer in answers) >= _SHARE_OF_CALLS * len(answers):
        return "tool_call_accuracy"
    lengths = [0 if as_json(answer.content) else len(answer.content) for answer in answers]
    return "exact_match" if median_low(lengths) <= _SHORT_ANSWER else None
