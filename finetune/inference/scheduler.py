"""Continuous batching: lays prompts out as a tree, and chooses the tokens of each step.

It runs on the host, and needs no sampled token's value. When the cache is full, the row that began
last gives up its room and is computed again later, which does not change its answer.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import numpy as np

from model.kernels.cache import LEVELS, Need, Node, TreeCache
from model.sample import common_prefix, image_ids

_SHORTEST_PREFIX = 8  # tokens that different prompts must have in common to share a node
_PREFIX_LEVELS = LEVELS - 2  # the others are for a group's prompt, and for a row's own tokens
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int] | np.ndarray
    max_tokens: int  # with the stop token
    seeds: Sequence[int] = (0,)  # one for each answer. Equal seeds draw with equal noise.
    pauses: bool = False  # a finished row keeps its cache until it is resumed or released


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)
    # "stop" is a stop token or a stop text, and "length" the limit. It is None until the end.
    finish_reason: Literal["stop", "length"] | None = None
    has_stop_token: bool = False

    @property
    def content(self) -> list[int]:
        """The tokens without the stop token."""
        return self.tokens[:-1] if self.has_stop_token else self.tokens


class Branch(Node):
    """A node of the cache, with its tokens."""

    def __init__(self, parent: "Branch | None", tokens: list[int]) -> None:
        super().__init__(parent, parent.end if parent else 0)
        self.tokens = tokens
        self.unread = 0  # tokens that follow those, and that only the device knows yet
        self.users = 0  # the rows at or below it
        self.order: tuple[int, ...] = (*(parent.order if parent else ()), next(_serials))
        self.ids = np.zeros(0, np.int64)  # of a prefix that later prompts may share too
        self.prefixes: dict[bytes, Branch] = {}  # its children that are such, by their start
        self._last_image = int(np.flatnonzero(np.array(tokens) < 0).max(initial=-1))
        # What images add to the positions of its tokens, and last to those of any further ones.
        self.offsets: np.ndarray | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) + self.unread

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.unread - self.length

    @property
    def path(self) -> tuple["Branch", ...]:
        return cast(tuple[Branch, ...], (*self.ancestors, self))

    @property
    def has_images_ahead(self) -> bool:
        return self.length <= self._last_image

    def with_whole_images(self, count: int) -> int:
        """Returns how many tokens to compute next: `count`, or more to reach an image's end."""
        if not self.has_images_ahead:
            return count
        ahead = np.array(self.tokens[self.length :])
        while True:
            rest = np.flatnonzero(np.isin(ahead[count:], list(image_ids(ahead[:count]))))
            if not len(rest):
                return count
            count += int(rest[-1]) + 1

    def need(self, states: int, more: int = 0) -> Need:
        """Returns the room for its tokens and `more`, with so many state slots."""
        return Need(self, len(self.tokens) + self.unread + more, states)


class Row(Branch):
    """One answer. Its own tokens begin with at least the last of the prompt."""

    def __init__(self, parent: Branch | None, tokens: list[int], seed: int, pauses: bool) -> None:
        super().__init__(parent, tokens)
        self.seed = seed
        self.pauses = pauses
        self.completion = Completion()  # since it was added or resumed
        self.text = b""  # the end of that, where there are stop texts
        self.limit = 0  # of the completion's tokens
        self.place = 0  # among the running rows


@dataclass
class _Prompt:
    number: int
    request: Request
    ids: np.ndarray  # of all but its last token, which gives each row its first logits

    def tokens(self, start: int, stop: int | None = None) -> list[int]:
        return np.asarray(self.request.prompt[start:stop]).tolist()


@dataclass(frozen=True)
class Limits:
    rows: int  # that run at once
    tokens: int  # in a step
    cached_length: float  # a longer row runs alone, without the cache
    has_states: bool
    runs_ahead: bool  # steps are queued before the last one's tokens are read


class RowScheduler:
    def __init__(self, cache: TreeCache, limits: Limits, shares_prefixes: bool) -> None:
        self.cache = cache
        self.limits = limits
        self.shares_prefixes = shares_prefixes
        self.waiting: deque[Row] = deque()
        self.running: dict[Row, None] = {}  # in the order in which they began
        self._free_places = list(range(limits.rows))
        self._holding: dict[Branch, None] = {}  # the nodes that have room in the cache
        self._prefixes: dict[bytes, Branch] = {}  # those that have no parent

    # The tree

    def add(self, requests: Sequence[Request]) -> list[list[Row]]:
        """Returns each request's rows. Those that share a prefix wait next to each other."""
        prompts = []
        for number, request in enumerate(requests):
            prompts.append(_Prompt(number, request, np.asarray(request.prompt, np.int64)[:-1]))
        rows: list[list[Row]] = [[] for _ in requests]
        for prompt, parent in self._with_parents(prompts, None):
            request = prompt.request
            start = parent.end if parent else 0
            if self.shares_prefixes and len(request.seeds) > 1 and start < len(prompt.ids):
                parent = Branch(parent, prompt.tokens(start, -1))
                start = parent.end
            for seed in request.seeds:
                row = Row(parent, prompt.tokens(start), seed, request.pauses)
                for node in row.path:
                    node.users += 1
                rows[prompt.number].append(row)
                self.waiting.append(row)
        return rows

    def _with_parents(
        self, prompts: list[_Prompt], parent: Branch | None
    ) -> Iterator[tuple[_Prompt, Branch | None]]:
        """Yields each prompt with the node of the longest prefix that it shares, depth first."""
        start = parent.end if parent else 0
        has_level = parent is None or len(parent.path) < _PREFIX_LEVELS
        alike: dict[bytes | int, list[_Prompt]] = {}
        for prompt in prompts:
            opening = prompt.ids[start : start + _SHORTEST_PREFIX]
            may_share = self.shares_prefixes and has_level and len(opening) == _SHORTEST_PREFIX
            alike.setdefault(opening.tobytes() if may_share else prompt.number, []).append(prompt)

        known = parent.prefixes if parent else self._prefixes
        for key, group in alike.items():
            first = group[0]
            if isinstance(key, int):
                yield first, parent
                continue
            stop = min(common_prefix(first.ids, other.ids) for other in group)
            shared = first.ids[start:stop]
            node = known.get(key)
            if node is None or common_prefix(node.ids, shared) < len(node.ids):
                if len(group) == 1:
                    yield first, parent
                    continue
                node = known[key] = Branch(parent, first.tokens(start, stop))
                node.ids = shared.copy()
            yield from self._with_parents(group, node)

    def pause(self, row: Row) -> None:
        """Takes the row out of the batch. It keeps its cache, unless the room is needed."""
        if row in self.running:
            del self.running[row]
            self._free_places.append(row.place)
        elif row in self.waiting:
            self.waiting.remove(row)

    def release(self, row: Row) -> None:
        """Frees the row, and each prefix that no other row has."""
        if not row.users:
            return
        self.pause(row)
        known = self._prefixes
        for node in row.path:
            node.users -= 1
            key = node.ids[:_SHORTEST_PREFIX].tobytes()
            if not node.users:
                self._drop(node)
                if known.get(key) is node:
                    del known[key]
            known = node.prefixes

    def close(self) -> None:
        """Empties the cache. A paused row that another scheduler resumes is computed again."""
        for node in list(self._holding):
            self._drop(node)

    # Room in the cache

    def _needs(self, row: Row, nodes: Sequence[Branch]) -> list[Need]:
        if row.end > self.limits.cached_length:
            return []
        states = int(self.limits.has_states)
        # A row that ran past its stop token must go back to a snapshot, if it is to be resumed.
        own_states = 2 * states if row.pauses and self.limits.runs_ahead else states
        return [node.need(own_states if node is row else states) for node in nodes]

    def _drop(self, node: Branch) -> None:
        self.cache.drop(node)
        self._holding.pop(node, None)

    def _drop_an_idle_node(self, kept: Sequence[Branch] = ()) -> bool:
        """Drops the newest node that no running row reads, and returns whether there was one."""
        in_use = {node for row in self.running for node in row.path}.union(kept)
        idle = next((node for node in reversed(self._holding) if node not in in_use), None)
        if idle is not None:
            self._drop(idle)
        return idle is not None

    def _grow_running_rows(self) -> None:
        """Gives each row room for its next token. A row that is alone may exceed the budget."""
        for row in list(self.running):
            needs = self._needs(row, [row])
            if not needs or not needs[0].missing_pages:
                continue
            while row in self.running and not self.cache.has_room(needs):
                if self._drop_an_idle_node():
                    continue
                if len(self.running) == 1:
                    break
                newest = next(reversed(self.running))
                self.pause(newest)
                self.waiting.appendleft(newest)
            if row in self.running:
                self.cache.reserve(needs)

    def _admit_waiting_rows(self) -> None:
        while self.waiting and self._free_places and not self.waiting[0].unread:
            row = self.waiting[0]
            needs = self._needs(row, row.path)
            # A spare page for each running row keeps this one from being sent back at once.
            while not self.cache.has_room(needs, spare_pages=len(self.running)):
                if self._drop_an_idle_node(kept=row.path):
                    continue
                if self.running:
                    return
                break
            self.cache.reserve(needs)
            self._holding |= dict.fromkeys(row.path if needs else ())
            row.place = self._free_places.pop()
            self.running[self.waiting.popleft()] = None

    # Steps

    def next_step(self) -> list[tuple[Branch, int]] | Row:
        """Returns how many tokens of which nodes to compute, or a row to run without the cache."""
        self._grow_running_rows()
        self._admit_waiting_rows()
        decoding: list[Row] = []
        prefilling: list[Row] = []
        for row in self.running:
            if row.end > self.limits.cached_length:
                return row
            is_ready = row.uncomputed == 1 and not any(n.uncomputed for n in row.path[:-1])
            (decoding if is_ready else prefilling).append(row)
        if prefilling and self.limits.has_states:
            decoding = []  # states advance in place, and far faster, in a step of their own
        if any(node.has_images_ahead for row in prefilling for node in row.path):
            decoding = []  # a step with images needs all its tokens on the host

        pieces: dict[Branch, int] = dict.fromkeys(decoding, 1)
        room = self.limits.tokens - len(pieces)
        for node in (node for row in prefilling for node in row.path):
            if room > 0 and node.uncomputed and node not in pieces:
                pieces[node] = node.with_whole_images(min(node.uncomputed, room))
                room -= pieces[node]
        for row in decoding:
            if row.unread == 1 and len(row.states) > 1:
                self.cache.take_snapshot(row)
        return sorted(pieces.items(), key=lambda piece: piece[0].order)
