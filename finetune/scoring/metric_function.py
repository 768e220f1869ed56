"""Calls a user's metric as TRL calls a reward function, and checks what it returns."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from finetune.errors import UserError, brief
from finetune.scoring.questions import Question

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
        if question.conversation.is_pair:
            prompts.append(question.asked)
            answers.append(completion)
        else:
            prompts.append([message.as_openai() for message in question.conversation.messages])
            answers.append([{"role": "assistant", "content": completion}])
    ours = {"prompts": prompts, "completions": answers, "completion_ids": tokens}
    return ours | {"reference": references} | columns | ours
