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


ALONE = RankGroup()
