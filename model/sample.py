"""A sample, which is one sequence of tokens. The data code imports this, so it needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

# Spreads a sharing key over all 64 bits, so that no small key can stand for a difference in ids.
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Sample:
    """Token ids with their loss mask, and whatever else an objective reads of them."""

    ids: np.ndarray  # (tokens,)
    loss_mask: np.ndarray  # (tokens,), true at each token that the model is trained to predict
    # By name, a number for the whole sample, such as a reference's log-probability.
    values: Mapping[str, float] = field(default_factory=dict)
    # By name, a number for each token. A batch keeps those of the targets.
    token_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Samples of one group, such as a preference pair, run in one micro-batch on one rank.
    group: int | None = None
    # (tokens,), not 0 where the id alone does not say what the model reads, as with an image's
    # placeholder. Two tokens are the same only if both their ids and their keys are.
    sharing_keys: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def identities(self) -> np.ndarray:
        """Combines each token's id and sharing key into the number that prefix sharing compares."""
        ids = self.ids.astype(np.int64, copy=False)
        if self.sharing_keys is None:
            return ids
        return ids + (self.sharing_keys.astype(np.uint64) * _KEY_MULTIPLIER).view(np.int64)

    def prefix(self, length: int) -> "Sample":
        """Returns the sample cut to its first `length` tokens."""
        if length >= len(self):
            return self
        keys = self.sharing_keys
        return replace(
            self,
            ids=self.ids[:length],
            loss_mask=self.loss_mask[:length],
            token_values={name: values[:length] for name, values in self.token_values.items()},
            sharing_keys=None if keys is None else keys[:length],
        )


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Returns how many elements the two arrays have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sorted_by_prefix(inputs: list[np.ndarray]) -> list[int]:
    """Returns an order in which each input shares all that it can with the one before it."""
    return sorted(range(len(inputs)), key=lambda number: inputs[number].tobytes())
