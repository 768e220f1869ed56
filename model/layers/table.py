"""One row a token: the embedding, the head, or both when they are tied."""

import torch
from torch import Tensor, nn

from model.kernels.log_probs import Head, VocabularyShare
from model.ranks import ALONE, RankGroup


class TrainedRows(nn.Module):
    """Trainable rows that stand in for some rows of a frozen table."""

    def __init__(self, rows: range, dim: int) -> None:
        super().__init__()
        self.start = rows.start
        self.weight = nn.Parameter(torch.empty(len(rows), dim))


class Table(nn.Module):
    def __init__(self, vocab_size: int, dim: int, tensor_ranks: RankGroup = ALONE) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.rows: TrainedRows | None = None
        self.share = VocabularyShare(vocab_size, tensor_ranks)

    def train_rows(self, rows: range) -> None:
        self.rows = TrainedRows(rows, self.weight.shape[1])

    def as_head(self, softcap: float | None = None) -> Head:
        """This rank's rows."""
        if self.rows is None:
            return Head(self.weight, self.share, softcap)
        # Counted from this rank's first row, the trained rows may start or stop outside its share.
        start = self.rows.start - self.share.first
        stop = start + len(self.rows.weight)
        own_start = min(max(start, 0), len(self.weight))
        own_stop = min(max(stop, 0), len(self.weight))
        skipped = max(own_start - start, 0)
        trained = self.rows.weight[skipped : skipped + own_stop - own_start]
        return Head(self.weight, self.share, softcap, trained, own_start)

    def matrix(self) -> Tensor:
        """With the trained rows in their places."""
        return self.as_head().joined().weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.as_head().rows_of(tokens)


def tables(network: nn.Module) -> list[Table]:
    return [module for module in network.modules() if isinstance(module, Table)]
