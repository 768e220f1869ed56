"""The sampler. Token ids go in, and ids, log-probabilities and a finish reason come out.

    with sampler.opened():
        ((row,),) = sampler.add([Request(prompt, max_tokens=64, pauses=True)])
        while sampler.is_busy():
            for row in sampler.advance():
                ...  # read row.completion, and then call sampler.resume or sampler.release

`answer_all` does this for many prompts, over all ranks.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.engine.engine import Engine
from finetune.errors import UserError
from finetune.inference.decode_step import DecodeStep, LocalStep, ShardedStep, rows_that_sample
from finetune.inference.sampler_memory import (
    CACHE_SHARE,
    Budget,
    Division,
    bytes_of_a_slot,
    divided,
)
from finetune.inference.sampling import Sampling, choose
from finetune.inference.scheduler import Completion, Limits, Request, Row, RowScheduler
from finetune.parallel.mesh import gathered_bytes
from model.backbone import Backbone
from model.kernels.cache import TreeCache
from model.sample import image_ids

_STEPS_PER_ROUND = 32  # after which the ranks exchange their answers, and take more prompts
_QUEUED_BATCHES = 4  # a rank is given so many times its rows


@dataclass(frozen=True)
class Vocabulary:
    stop_tokens: Collection[int]
    size: int | None = None  # the head's further rows only pad it, and are never drawn
    token_bytes: Sequence[bytes] = ()  # which only stop texts need


def length_problem(backbone: Backbone, tokens: int) -> str | None:
    if not backbone.max_positions or tokens <= backbone.max_positions:
        return None
    return (
        f"prompt has {tokens:,} tokens, and the model has positions for "
        f"{backbone.max_positions:,}. Shorten it"
    )


def _weight_bytes(engine: Engine) -> int:
    return sum(info.nbytes for info in engine.blueprint.parameters.values())


def _has_same_rows(engine: Engine) -> bool:
    return engine.layout.data < engine.layout.world or engine.settings.static_shapes


def _budget_beside_the_weights(engine: Engine) -> float:
    runtime = engine.runtime
    held = _weight_bytes(engine) / runtime.world
    if engine.settings.keep_gathered:
        held += gathered_bytes(engine.blueprint, engine.layout)
    return CACHE_SHARE * (runtime.capacity() - runtime.backend.memory.libraries - held)


class Sampler:
    """Generates with an engine's own weights. Making one is a collective.

    Data ranks each run their own rows. If they gather the weights, they need no collective while
    they do. Otherwise, as under the expert axis, they take their steps together. With a tensor,
    pipeline or context axis, or static shapes, every rank must be given the same rows, and
    `has_same_rows` is true.
    """

    def __init__(
        self,
        engine: Engine,
        sampling: Sampling,
        vocabulary: Vocabulary,
        *,
        budget: float | None = None,
        gathers: bool = False,
        may_compile: bool = True,
        shares_prefixes: bool = True,
    ) -> None:
        """`budget` is the bytes for the cache and a step's temporaries on each rank.

        `gathers` gathers the weights while the sampler is open, even if the engine does not. The
        engine itself must not run meanwhile. Experts that ranks divide are never gathered.
        """
        self.engine = engine
        self.runtime = engine.runtime
        self.sampling = sampling
        self.vocabulary = vocabulary
        budget = _budget_beside_the_weights(engine) if budget is None else budget
        self.budget = min(self.runtime.from_all_ranks(budget))
        self.backbone = engine.blueprint.backbone
        self.shares_prefixes = shares_prefixes and self.backbone.keeps_trunks
        self._stop_texts = [text.encode(errors="surrogateescape") for text in sampling.stop]
        assert vocabulary.token_bytes or not self._stop_texts

        self.has_same_rows = _has_same_rows(engine)
        pick = partial(choose, sampling=sampling, vocab_size=vocabulary.size)
        self.step: DecodeStep
        self.steps_per_read = 1
        gathers = gathers and engine.layout.expert == 1
        if (gathers or engine.settings.holds_all_weights) and not self.has_same_rows:
            self.step = LocalStep(engine, pick, may_compile)
            if self.backbone.cached_length == math.inf:
                self.steps_per_read = self.runtime.backend.steps_per_read
        else:
            self.step = ShardedStep(engine, pick, self.has_same_rows)
        self._in_lockstep = isinstance(self.step, ShardedStep) and not self.has_same_rows
        self._unread: list[tuple[list[Row], Tensor]] = []
        self._finished: list[Row] = []
        self._division: Division | None = None  # once it has been opened
        # A graph that is captured without a warm-up can't upload these again.
        self._decoding_segments: dict[int, Any] = {}
        self._pool_sizes = (0, 0)  # when it was last closed

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the weights as they are now, and holds a cache until it ends. A collective."""
        assert not hasattr(self, "scheduler"), "it is open already"
        with self.step.opened():
            cache = TreeCache(self.runtime.device)
            cache.decoding_segments = self._decoding_segments
            if self.backbone.cached_length:
                self.step.probe(cache, self.shares_prefixes)
            limits = self._limits(cache)
            if isinstance(self.step, LocalStep):
                self.step.most_rows, self.step.most_tokens = limits.rows, limits.tokens
            # A pool that grows needs new graphs, so each starts at the size that it last reached.
            cache.pages.grow(self._pool_sizes[0])
            cache.states.grow(self._pool_sizes[1])
            self.scheduler = RowScheduler(cache, limits, self.shares_prefixes)
            try:
                yield
            finally:
                self._pool_sizes = cache.pages.size, cache.states.size
                self.scheduler.close()
                del self.scheduler
                self._unread.clear()
                self._finished.clear()

    def _limits(self, cache: TreeCache) -> Limits:
        """Limits the cache's pools to their shares of the budget, and returns a step's limits."""
        if self._division is None:
            page_bytes, state_bytes = (  # pipeline stages may differ
                self.runtime.max_over_ranks(bytes_of_a_slot(pool.slot_bytes))
                for pool in (cache.pages, cache.states)
            )
            self._division = divided(
                self.budget,
                self.engine.blueprint,
                self.sampling,
                self.runtime.backend.full_speed,
                self.engine.sharding.token_ranks,
                page_bytes,
                state_bytes,
                max(cache.states.slot_bytes, default=0),
            )
        division, backbone = self._division, self.backbone
        cache.pages.limit, cache.states.limit = division.pages, division.states
        runs_ahead = self.steps_per_read > 1
        return Limits(
            division.rows, division.tokens, backbone.cached_length, backbone.has_scans, runs_ahead
        )

    # One rank's rows

    def prepare_images(self, requests: Iterable[Request]) -> None:
        """Readies the images of all ranks' requests, before any is added. A collective."""
        self.engine.images.prepare(image for each in requests for image in image_ids(each.prompt))

    def add(self, requests: Sequence[Request]) -> list[list[Row]]:
        """Queues the requests, and returns each one's rows. Those added together share the most."""
        for request in requests:
            assert len(request.prompt) and request.max_tokens > 0
            if problem := length_problem(self.backbone, len(request.prompt)):
                raise UserError(f"A {problem}.")
        groups = self.scheduler.add(requests)
        for request, rows in zip(requests, groups, strict=True):
            for row in rows:
                row.limit = self._limit(row, request.max_tokens)
        return groups

    def _limit(self, row: Row, max_tokens: int) -> int:
        positions = self.backbone.max_positions
        return min(max_tokens, positions - row.end + 1) if positions else max_tokens

    def resume(self, row: Row, tokens: Sequence[int], max_tokens: int) -> None:
        """Appends tokens, such as a tool's result, to a paused row, and begins a new completion."""
        assert row.users and row.completion.finish_reason, "only a paused row can be resumed"
        row.tokens += tokens
        row.completion = Completion()
        row.text = b""
        row.limit = self._limit(row, max_tokens)
        if row.limit > 0:
            self.scheduler.waiting.appendleft(row)
        else:
            row.completion.finish_reason = "length"
            self._finished.append(row)

    def release(self, row: Row) -> None:
        """Frees a paused row."""
        self.scheduler.release(row)

    def _on_any_rank(self, holds: bool) -> bool:
        """Returns whether it holds on any of the ranks that must take their steps together."""
        return bool(self.runtime.max_over_ranks(holds)) if self._in_lockstep else holds

    def is_busy(self) -> bool:
        """Returns whether to call `advance` again. With sharded weights, it is a collective."""
        scheduler = self.scheduler
        rows = scheduler.running or scheduler.waiting or self._unread or self._finished
        return self._on_any_rank(bool(rows))

    def advance(self) -> list[Row]:
        """Runs steps until their tokens are read, and returns the rows that have finished.

        With sharded weights it is a collective, and runs exactly one step.
        """
        while len(self._unread) < self.steps_per_read and self._queue_step():
            pass
        if self._in_lockstep and not self._unread:
            self.step.run_uncached([0], seed=0)  # other ranks need this one's shards
        self._read()
        finished, self._finished = self._finished, []
        return finished

    def _queue_step(self) -> bool:
        """Queues a step on the device, and returns whether there was one to run."""
        chosen = self.scheduler.next_step()
        if isinstance(chosen, Row):
            rows = [chosen]
            tokens = [token for node in chosen.path for token in node.tokens]
            results = self.step.run_uncached(tokens, chosen.seed)
        elif chosen:
            rows = rows_that_sample(chosen)
            results = self.step.run(self.scheduler.cache, chosen)
        else:
            return False
        self._unread.append((rows, results))
        for row in rows:
            row.unread += 1
            if len(row.completion.tokens) + row.unread == row.limit:
                self._take_out(row)
        return True

    def _take_out(self, row: Row) -> None:
        if row.pauses:
            self.scheduler.pause(row)
        else:
            self.scheduler.release(row)

    def _read(self) -> None:
        """Waits for the queued steps, and gives each row its tokens, up to the one that ends it."""
        steps, self._unread = self._unread, []
        if not any(rows for rows, _ in steps):
            return
        results = [results for _, results in steps]
        values = iter((results[0] if len(results) == 1 else torch.cat(results)).tolist())
        ended: list[Row] = []
        for rows, own in steps:
            drawn = [next(values) for _ in range(len(own))]
            for row, (token, log_prob) in zip(rows, drawn, strict=False):  # the rest is padding
                row.unread -= 1
                if not row.completion.finish_reason:
                    self._append(row, int(token), log_prob)
                    if row.completion.finish_reason:
                        ended.append(row)
        for row in ended:
            self._take_out(row)
            self.scheduler.cache.truncate(row, len(row.tokens) - 1)  # it may have run on
        self._finished += ended

    def _append(self, row: Row, token: int, log_prob: float) -> None:
        completion = row.completion
        row.tokens.append(token)
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        completion.has_stop_token = token in self.vocabulary.stop_tokens
        if self._stop_texts and token < len(self.vocabulary.token_bytes):
            longest = max(map(len, self._stop_texts))
            row.text = row.text[-longest:] + self.vocabulary.token_bytes[token]
        if completion.has_stop_token or any(text in row.text for text in self._stop_texts):
            completion.finish_reason = "stop"
        elif len(completion.tokens) == row.limit:
            completion.finish_reason = "length"

    # All ranks' rows

    def answer_all(self, requests: Iterable[Request]) -> Iterator[list[list[Completion]]]:
        """Yields each request's completions, in order and in batches, on every rank. A collective.

        Only rank 0's `requests` are read, and only as the ranks run short of prompts.
        """
        runtime = self.runtime
        ranks = 1 if self.has_same_rows else runtime.world
        source = enumerate(requests)
        mine: dict[int, list[Row]] = {}  # by the request's number
        answered: dict[int, list[Completion]] = {}
        ready: list[list[Completion]] = []
        assigned = 0
        yielded = 0
        with self.opened():
            rows = self.scheduler.limits.rows
            while True:
                done = {
                    number: [row.completion for row in mine.pop(number)]
                    for number, group in list(mine.items())
                    if all(row.completion.finish_reason for row in group)
                }
                reports = runtime.from_all_ranks((done, len(self.scheduler.waiting)))[:ranks]
                for theirs, _ in reports:
                    answered |= theirs
                while yielded + len(ready) in answered:
                    ready.append(answered.pop(yielded + len(ready)))
                waiting = [count for _, count in reports]
                shares, has_more = runtime.from_rank0(partial(_assign, source, waiting, rows))
                assigned += sum(map(len, shares))
                is_over = yielded + len(ready) == assigned
                if ready and (is_over or sum(map(len, ready)) >= rows):
                    yield ready
                    yielded += len(ready)
                    ready = []
                if is_over:
                    return
                self.prepare_images(request for share in shares for request in share.values())
                share = shares[runtime.rank % ranks]
                mine |= zip(share, self.add(list(share.values())), strict=True)
                for _ in range(_STEPS_PER_ROUND // self.steps_per_read):
                    if not self.is_busy():
                        break
                    self.advance()
                    if has_more and self._on_any_rank(len(self.scheduler.waiting) < rows):
                        break


def sampler_within(
    free: float,
    engine: Engine,
    sampling: Sampling,
    vocabulary: Vocabulary,
    shares_prefixes: bool,
    may_compile: bool,
) -> Sampler:
    """Returns a sampler for an engine in training, which has `free` bytes between its steps."""
    trained = sum(info.nbytes for info in engine.blueprint.parameters.values() if info.trains)
    budget = Budget.in_layout(
        free,
        _weight_bytes(engine),
        trained,
        engine.layout,
        keep_gathered=engine.settings.keep_gathered,
        reshards_adapters=engine.settings.reshards_adapters,
        has_same_rows=_has_same_rows(engine),
    )
    return Sampler(
        engine,
        sampling,
        vocabulary,
        budget=budget.rest,
        gathers=budget.gathers,
        may_compile=may_compile,
        shares_prefixes=shares_prefixes,
    )


def _assign(
    source: Iterator[tuple[int, Request]], waiting: list[int], rows: int
) -> tuple[list[dict[int, Request]], bool]:
    """Returns requests by number for each rank with few rows waiting, and whether more may come."""
    wanted = _QUEUED_BATCHES * rows
    short = [rank for rank, count in enumerate(waiting) if count < wanted / 2]
    taken: deque[tuple[int, Request]] = deque()
    answers = 0
    while answers < wanted * len(short) and (numbered := next(source, None)):
        taken.append(numbered)
        answers += len(numbered[1].seeds)
    shares: list[dict[int, Request]] = [{} for _ in waiting]
    for place, rank in enumerate(short):  # neighbours often share a prefix, so they stay together
        count = math.ceil(len(taken) / (len(short) - place))
        shares[rank] = dict(taken.popleft() for _ in range(count))
    return shares, answers >= wanted * len(short)
