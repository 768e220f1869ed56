"""The input embedding and the LM head, which each have a row for every token."""

import torch
from torch import Tensor, nn

from model.kernels.log_probs import Head, VocabularyShare
from model.ranks import ALONE, RankGroup
from model.rows import Rows


class TrainedRows(nn.Module):
    """Trainable rows that replace some rows of a frozen embedding or head."""

    def __init__(self, rows: Rows, dim: int) -> None:
        super().__init__()
        self.ids = rows
        self.weight = nn.Parameter(torch.empty(len(rows), dim))


class Embedding(nn.Module):
    """The input embedding, the LM head, or both where they are tied."""

    starts_the_graph = False  # its output needs a gradient, even if its weights need none

    def __init__(self, vocab_size: int, dim: int, tensor_ranks: RankGroup = ALONE) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.rows: TrainedRows | None = None
        self.share = VocabularyShare(vocab_size, tensor_ranks)

    def train_rows(self, rows: Rows) -> None:
        self.rows = TrainedRows(rows, self.weight.shape[1])

    def as_head(self, softcap: float | None = None) -> Head:
        """Returns this rank's rows as an LM head."""
        if self.rows is None:
            return Head(self.weight, self.share, softcap)
        first = self.share.first
        local = self.rows.ids.within(first, first + len(self.weight))
        skipped = len(self.rows.ids.within(0, first))
        trained = self.rows.weight[skipped : skipped + len(local)]
        return Head(self.weight, self.share, softcap, trained, local)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.as_head().rows_of(tokens)
        if self.starts_the_graph and torch.is_grad_enabled():
            return rows + rows.new_zeros((), requires_grad=True)
        return rows


def embeddings(network: nn.Module) -> list[Embedding]:
    return [module for module in network.modules() if isinstance(module, Embedding)]
