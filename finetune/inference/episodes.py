"""Samples episodes: answers that may pause for tool calls, and go on after the results.

Every rank decodes its share of the rows. Only rank 0 reads text and runs the user's code, so a tool
is called once, whatever the layout.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.data.items import Item
from finetune.data.records.prompts import asked_in
from finetune.errors import RolloutFailed, UserError
from finetune.inference.sampler import Sampler, length_problem
from finetune.inference.scheduler import Completion, Request, Row
from finetune.inference.tools import Toolbox, end_of_a_call, result_tokens
from finetune.io.user_calls import PendingCall, wait_for_any
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.tokenizer.parsing import parse_answer
from model.backbone import Backbone
from model.sample import Sample

_STEPS_PER_ROUND = 16  # after which the rows that have paused get their results
_CHARACTERS_PER_TOKEN = 64  # a longer text is known not to fit, and is not tokenized

T = TypeVar("T")


@dataclass(eq=False)
class Episode:
    item: Item
    asked: Conversation  # with any tools and first observation
    prompt: list[int]
    seed: int
    environment: Any = None
    # These have an entry for each token after the prompt. A tool's result was not sampled.
    tokens: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # each of the model's turns
    turns: list[Message] = field(default_factory=list)  # those and the results, if it has tools
    is_cut_off: bool = False  # by the limit on its tokens or its turns
    calls: int = 0
    failed_calls: int = 0

    def transcript(self, codec: Codec) -> str:
        """Returns its answer, with any calls and results as the model saw them."""
        return self.written[0] if all(self.is_sampled) else codec.decode_sampled(self.tokens)

    def sample(self, **values: float | list[float]) -> Sample:
        """Returns it with its sampled tokens as targets. `values` are for its `tokens`."""

        def after_the_prompt(answer: Any, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.zeros(len(self.prompt) + len(self.tokens), dtype)
            whole[len(self.prompt) :] = answer
            return whole

        return Sample(
            np.array(self.prompt + self.tokens, np.int64),
            after_the_prompt(self.is_sampled, bool),
            token_values={name: after_the_prompt(values[name], np.float32) for name in values},
        )


class _Resume(NamedTuple):
    tokens: list[int]
    max_tokens: int


_Orders = dict[int, _Resume | None]  # by the episode's number. None ends it.


def on_rank0(runtime: Runtime, produce: Callable[[], T]) -> T:
    """Does `runtime.from_rank0`, but every rank raises RolloutFailed for a UserError."""
    causes = []

    def guarded() -> tuple[Any, RolloutFailed | None]:
        try:
            return produce(), None
        except UserError as error:
            causes.append(error.__cause__)
            return None, error if isinstance(error, RolloutFailed) else RolloutFailed(str(error))

    result, failure = runtime.from_rank0(guarded)
    if failure:
        raise failure from next(iter(causes), None)
    return result


class EpisodeRunner:
    """Begins episodes, and decides what follows each of the model's turns. Rank 0 only."""

    def __init__(
        self, config: Config, codec: Codec, backbone: Backbone, toolbox: Toolbox | None
    ) -> None:
        self.objective = config.objective
        self.seq_len = config.seq_len
        self.codec = codec
        self.backbone = backbone
        self.toolbox = toolbox
        self.has_tools = bool(toolbox and toolbox.schemas)
        # The tokens that end a turn, beside the model's own stop tokens.
        self.ends_of_calls = (
            [end_of_a_call(codec, toolbox.schemas)] if toolbox and toolbox.schemas else []
        )
        self.episodes: list[Episode] = []
        self._running: set[int] = set()
        self._calling: dict[int, list[PendingCall]] = {}

    def begin(self, items: Sequence[Item], seeds: np.ndarray) -> None:
        """Begins an episode for each seed, of shape (items, answers), in place of any earlier."""
        each = [item for item in items for _ in range(seeds.shape[1])]
        environments = iter(self.toolbox.environments(each) if self.toolbox else ())
        self.episodes = []
        for item, item_seeds in zip(items, seeds.tolist(), strict=True):
            assert isinstance(item.content, Conversation)
            known: tuple[Conversation, list[int]] | None = None
            for seed in item_seeds:
                environment = next(environments, None)
                asked = asked_in(item.content)
                if self.toolbox:
                    asked = self.toolbox.opening(asked, item, environment)
                if known is None or known[0] != asked:
                    known = asked, self._prompt(asked, item)
                self.episodes.append(Episode(item, *known, seed, environment))
        self._running = set(range(len(self.episodes)))
        self._calling = {}

    def _prompt(self, asked: Conversation, item: Item) -> list[int]:
        place = f"{item.path}, line {item.line}"
        try:
            prompt = self.codec.prompt(asked)
        except RecordError as error:
            raise UserError(f"{place}: {error}.") from None
        if problem := length_problem(self.backbone, len(prompt)):
            raise UserError(f"{place}: the {problem}.")
        if len(prompt) > self.seq_len:
            raise UserError(
                f"{place}: with its tools and its observation, the prompt has {len(prompt):,} "
                f"tokens, and seq_len is {self.seq_len:,}. Raise seq_len."
            )
        return prompt

    def requests(self, ranks: int) -> list[list[tuple[list[int], Request]]]:
        """Returns each rank's requests, with their episodes' numbers. Neighbours stay together."""
        shares = []
        for share in np.array_split(np.arange(len(self.episodes)), ranks):
            requests = []
            for prompt, group in itertools.groupby(
                share.tolist(), lambda n: self.episodes[n].prompt
            ):
                numbers = list(group)
                seeds = [self.episodes[number].seed for number in numbers]
                request = Request(prompt, self.objective.max_tokens, seeds, pauses=self.has_tools)
                requests.append((numbers, request))
            shares.append(requests)
        return shares

    def orders(self, finished: dict[int, Completion]) -> tuple[_Orders, bool]:
        """Takes the turns that have finished. Returns what follows, and whether all is over."""
        orders: _Orders = {}
        for number in sorted(finished):
            self._running.remove(number)
            if calls := self._take_turn(self.episodes[number], finished[number]):
                self._calling[number] = calls
            else:
                orders[number] = None
        while True:
            for number, calls in list(self._calling.items()):
                if all(call.is_over for call in calls):
                    orders[number] = self._take_results(self.episodes[number], calls)
                    del self._calling[number]
                    if orders[number]:
                        self._running.add(number)
            if self._running or not self._calling:
                return orders, not self._running
            unfinished = [c for calls in self._calling.values() for c in calls if not c.is_over]
            if unfinished:
                wait_for_any(unfinished)

    def add_made_up_answer(self, episode: Episode, text: str) -> None:
        tokens = [*self.codec.continuation("\n", text), self.codec.stop_token]
        self._take_turn(episode, Completion(tokens, [0.0] * len(tokens), "stop", True))

    def _take_turn(self, episode: Episode, completion: Completion) -> list[PendingCall]:
        """Adds a turn of the model's to the episode, and starts its calls."""
        if not all(map(math.isfinite, completion.log_probs)):
            raise UserError(
                f"{episode.item.path}, line {episode.item.line}: the model's logits are not finite "
                "for this prompt. Use dtype: bfloat16 or float32, or lower optim.lr."
            )
        context = episode.prompt + episode.tokens if self.toolbox else []
        episode.tokens += completion.tokens
        episode.is_sampled += [True] * len(completion.tokens)
        episode.log_probs += completion.log_probs
        episode.is_cut_off = completion.finish_reason == "length"
        text = self.codec.decode_sampled(completion.content)
        episode.written.append(text)
        if not self.toolbox:
            return []
        known = [token for token in context if token < self.codec.size]
        message = parse_answer(self.codec, known, text, episode.asked.tools)
        episode.turns.append(message)
        if not message.calls or not self.has_tools or episode.is_cut_off:
            return []
        if len(episode.written) == self.objective.max_turns:
            episode.is_cut_off = True
            return []
        return [self.toolbox.start(call, episode.environment) for call in message.calls]

    def _take_results(self, episode: Episode, pending: list[PendingCall]) -> _Resume | None:
        """Adds the results to the episode, or ends it if they leave no room for an answer."""
        assert self.toolbox
        calls = episode.turns[-1].calls
        results, failures = zip(*map(self.toolbox.result, calls, pending), strict=True)
        episode.calls += len(results)
        episode.failed_calls += sum(failures)
        room = self.objective.max_tokens - len(episode.tokens)
        if positions := self.backbone.max_positions:
            room = min(room, positions - len(episode.prompt) - len(episode.tokens))
        tokens = None
        if sum(len(result.content) for result in results) < _CHARACTERS_PER_TOKEN * room:
            try:
                last = episode.tokens[-1]
                tokens = result_tokens(self.codec, episode.asked, calls, list(results), last)
            except RecordError:  # as for several calls, where the format takes only one
                episode.failed_calls += len(results) - sum(failures)
                return None
        if tokens is None or len(tokens) >= room:
            episode.is_cut_off = True
            return None
        episode.turns += results
        episode.tokens += tokens
        episode.is_sampled += [False] * len(tokens)
        episode.log_probs += [0.0] * len(tokens)
        return _Resume(tokens, room - len(tokens))


def run_episodes(sampler: Sampler, runner: EpisodeRunner | None) -> None:
    """Runs the episodes that rank 0's `runner` has begun to their ends. A collective."""
    runtime = sampler.runtime
    ranks = 1 if sampler.has_same_rows else runtime.world
    shares = runtime.from_rank0(lambda: runner.requests(ranks) if runner else [])
    sampler.prepare_images(request for share in shares for _, request in share)
    share = shares[runtime.rank % ranks]
    in_rounds = any(request.pauses for _, request in shares[0])
    steps = max(_STEPS_PER_ROUND // sampler.steps_per_read, 1)

    def orders_for(reports: list[dict[int, Completion]]) -> tuple[_Orders, bool]:
        assert runner
        return runner.orders({number: turn for each in reports for number, turn in each.items()})

    with sampler.opened():
        rows: dict[int, Row] = {}
        groups = sampler.add([request for _, request in share])
        for (numbers, _), group in zip(share, groups, strict=True):
            rows.update(zip(numbers, group, strict=True))
        number_of = {row: number for number, row in rows.items()}
        is_over = False
        while not is_over:
            finished: dict[int, Completion] = {}
            for _ in range(steps) if in_rounds else itertools.count():
                if not sampler.is_busy():
                    break
                finished |= {number_of[row]: row.completion for row in sampler.advance()}
            reports = runtime.from_all_ranks(finished)[:ranks]
            orders, is_over = on_rank0(runtime, partial(orders_for, reports))
            for number in sorted(orders.keys() & rows.keys()):
                if order := orders[number]:
                    sampler.resume(rows[number], *order)
                else:
                    sampler.release(rows[number])
