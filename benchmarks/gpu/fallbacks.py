"""Notices where a run left a fast path."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune.backends.runtime import Runtime
from finetune.errors import brief, log


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def graph_breaks() -> list[str]:
    return list(torch._dynamo.utils.counters["graph_break"])


@contextmanager
def noting_fallbacks(runtime: Runtime) -> Iterator[list[str]]:
    """Start-up warns of each kernel that it drops. The compiler gives up a graph in silence."""
    found: list[str] = []
    collector = _Collector(found)
    log.addHandler(collector)
    try:
        yield found
    finally:
        log.removeHandler(collector)
    if runtime.backend.compiles:  # any other attention kernel is kept out of graphs on purpose
        found += [f"A graph broke: {brief(reason, 200)}" for reason in graph_breaks()]
