"""A sample, which is one sequence of tokens. The data code imports this, so it needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    """Token ids with their loss mask, and whatever else an objective reads of them."""

    ids: np.ndarray  # (tokens,). An image's are negative: see images.py.
    loss_mask: np.ndarray  # (tokens,), true at each token that the model is trained to predict
    # By name, a number for the whole sample, such as a reference's log-probability.
    values: Mapping[str, float] = field(default_factory=dict)
    # By name, a number for each token. A batch keeps those of the targets.
    token_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Samples of one group, such as a preference pair, run in one micro-batch on one rank.
    group: int | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def inputs(self) -> np.ndarray:
        """The ids that the model reads. The last token is only predicted."""
        return self.ids[:-1].astype(np.int64, copy=False)

    def prefix(self, length: int) -> "Sample":
        """Returns the sample cut to its first `length` tokens."""
        if length >= len(self):
            return self
        return replace(
            self,
            ids=self.ids[:length],
            loss_mask=self.loss_mask[:length],
            token_values={name: values[:length] for name, values in self.token_values.items()},
        )


def image_ids(tokens: Sequence[int] | np.ndarray) -> set[int]:
    ids = np.asarray(tokens)
    return set(np.unique(ids[ids < 0]).tolist())


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many elements the two arrays have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sorted_by_prefix(inputs: list[np.ndarray]) -> list[int]:
    """Returns an order in which each input shares all that it can with the one before it."""
    return sorted(range(len(inputs)), key=lambda number: inputs[number].tobytes())
