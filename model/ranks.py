"""The little that the mathematics has to know of ranks that split its work."""

from torch import Tensor


class RankGroup:
    """One rank, working alone. finetune.parallel has the subclass for several."""

    rank = 0
    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """Returns the sum over the ranks. A collective, whose gradient is not summed again."""
        return values

    def stack(self, values: Tensor) -> Tensor:
        """Returns every rank's `values`, along a new first axis. A collective."""
        return values[None]

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends each rank an equal part of the rows, and returns theirs in order. A collective."""
        return x

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Does the same with unequal parts, of so many rows for each rank. A collective."""
        return x


ALONE = RankGroup()
