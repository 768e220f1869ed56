"""The little that the mathematics has to know of ranks that split its work."""

from torch import Tensor


class RankGroup:
    """One rank, working alone. finetune.parallel has the subclass for several."""

    rank = 0
    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """The sum over the ranks. All go on alike with it, so its gradient is not summed again."""
        return values

    def stack(self, values: Tensor) -> Tensor:
        """Every rank's `values`, along a new first axis."""
        return values[None]


ALONE = RankGroup()
