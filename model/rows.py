"""Some rows of the embedding and the head, as runs of neighbouring token ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """A set of token ids. A tensor that holds only these rows has them in the order of the ids."""

    spans: tuple[range, ...] = ()

    @staticmethod
    def of(tokens: Iterable[int]) -> "Rows":
        ids = set(tokens)
        starts = sorted(token for token in ids if token - 1 not in ids)
        stops = sorted(token + 1 for token in ids if token + 1 not in ids)
        return Rows(tuple(map(range, starts, stops)))

    @staticmethod
    def from_bounds(bounds: Iterable[list[int]]) -> "Rows":
        return Rows(tuple(range(*pair) for pair in bounds))

    @property
    def bounds(self) -> list[list[int]]:
        """The spans as files record them: the first id, and the one after the last."""
        return [[span.start, span.stop] for span in self.spans]

    def __iter__(self) -> Iterator[int]:
        return (token for span in self.spans for token in span)

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def within(self, start: int, stop: int) -> "Rows":
        """Returns the rows from `start` to before `stop`, counted from `start`."""
        spans = []
        for span in self.spans:
            first, last = max(span.start, start), min(span.stop, stop)
            if first < last:
                spans.append(range(first - start, last - start))
        return Rows(tuple(spans))

    def places(self, tokens: Tensor) -> Tensor:
        """Returns each token's index among these rows, or -1 if it is not one of them."""
        places = torch.full_like(tokens, -1)
        before = 0
        for span in self.spans:
            is_inside = (tokens >= span.start) & (tokens < span.stop)
            places = torch.where(is_inside, tokens + (before - span.start), places)
            before += span.stop - span.start
        return places

    def select(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Returns these rows of a tensor that has every token along `dim`."""
        parts = [tensor.narrow(dim, span.start, span.stop - span.start) for span in self.spans]
        return torch.cat(parts or [tensor.narrow(dim, 0, 0)], dim)
