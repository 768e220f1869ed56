"""Where a running network holds each stored tensor.

Files know every projection and every expert by its own name. A network that has joined some holds
their tensors one below the other, in one parameter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from model.parameters import ParameterInfo


@dataclass(frozen=True)
class Place:
    held: str  # the parameter's name
    rows: slice | None  # None if the parameter is this tensor alone


class Holding:
    def __init__(self, stored: dict[str, ParameterInfo], parts: dict[str, list[str]]) -> None:
        """`parts` has the stored names in each parameter, by the name that it is held under."""
        self.parts = parts
        self.stored = stored
        self.infos: dict[str, ParameterInfo] = {}  # by held name
        self.places: dict[str, Place] = {}  # by stored name
        for held, names in parts.items():
            first = stored[names[0]]
            if len(names) == 1:
                self.infos[held] = first
                self.places[names[0]] = Place(held, None)
                continue
            start = 0
            for name in names:
                stop = start + stored[name].shape[0]
                self.places[name] = Place(held, slice(start, stop))
                start = stop
            self.infos[held] = replace(first, shape=(start, *first.shape[1:]))

    @property
    def trainable(self) -> list[str]:
        return [held for held, info in self.infos.items() if info.trains]

    def split(self, held: str, whole: Tensor, tensor_ranks: int) -> Iterator[tuple[str, Tensor]]:
        """Where tensor ranks split the rows, each holds its share of every part, in order."""
        names = self.parts[held]
        if len(names) == 1:
            yield names[0], whole
            return
        ranks = tensor_ranks if self.infos[held].split_axis == 0 else 1
        heights = [self.stored[name].shape[0] // ranks for name in names]
        parts = whole.unflatten(0, (ranks, -1)).split(heights, 1)
        for name, part in zip(names, parts, strict=True):
            yield name, part.flatten(0, 1).clone()
