"""The experts' balance over a step: each one's load, and the model's load-balancing loss."""

import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.checkpoint.history import Row
from finetune.parallel.sharding import Sharding
from model.backbone import Backbone, Network
from model.batch import Batch
from model.layers.balance import Balanced, Counted, Routing, Slot, Tally


class ExpertBalance:
    """Holds this rank's tally of the latest step. Nothing here waits for the device.

    A token counts once for each sample that has it, so sharing a prefix changes no result.
    """

    def __init__(
        self, backbone: Backbone, coefficient: float, runtime: Runtime, sharding: Sharding
    ) -> None:
        self.layers = backbone.expert_layers
        self.coefficient = coefficient
        self.loss = backbone.balancing_loss if coefficient else None
        self.runtime = runtime
        self.sharding = sharding
        self.tally = Tally()
        self.aux_loss: Tensor | None = None  # of the latest step, before the coefficient
        self._loss_scale: Tensor | float = 1.0
        # Tensor ranks all route the same tokens. It is a tensor, so that they trace the same graph.
        self._reports = runtime.device.upload(torch.tensor([float(sharding.tensor_rank == 0)]))

    def watch(self, network: Network) -> None:
        """Has a stage's layers report to the tally. Call it before the stage is compiled."""
        for layer, block in network.blocks().items():
            numbers = [number for number, (at, _) in enumerate(self.layers) if at == layer]
            modules = [module for module in block.modules() if isinstance(module, Counted)]
            for number, module in zip(numbers, modules, strict=True):
                module.load_slot = Slot(number)
            for router in block.modules():
                if isinstance(router, Balanced):
                    router.balances = self.loss is not None

    def _zeros(self, *shape: int) -> Tensor:
        """Uploads them, since a lazy device would compile a graph apart for a constant."""
        return self.runtime.device.upload(torch.zeros(shape))

    def begin_step(self, loss_scale: Tensor | float) -> None:
        """Starts a tally, which counts the loss's sums until `settle`."""
        self._loss_scale = loss_scale
        self.tally = Tally()
        if self.loss:
            self.tally = Tally(
                sums=self._zeros(2, self.loss.experts), per_token=self.loss.per_token
            )

    def count_loads(self) -> None:
        """Has the micro-batches from here on add to the experts' loads."""
        self.tally.loads = [self._zeros(count) for _, count in self.layers]

    def routing(self, batch: Batch) -> Routing:
        """Returns the part of a micro-batch, as this rank runs it, in the tally."""
        weight = torch.zeros(len(batch)) if batch.token_weight is None else batch.token_weight
        return Routing(self.tally, self.runtime.device.upload(weight))

    def settle(self) -> None:
        """Works out the loss and its slopes from all ranks' sums, once a step. A collective."""
        tally = self.tally
        if self.loss is None or tally.sums is None:
            return
        choices, probabilities = self.runtime.sum_over_ranks(tally.sums * self._reports)
        tally.sums = None
        tokens = (choices.sum() / tally.per_token).clamp(min=1)  # each once for each router
        slopes = self.loss.experts * choices / tokens / tokens
        self.aux_loss = (slopes * probabilities).sum()
        # FSDP averages gradients over its ranks. Tensor ranks each compute them, and sum them.
        ranks = self.sharding.averaged_ranks / self.sharding.tensor_ranks.size
        tally.slopes = slopes * (self.coefficient * ranks) * self._loss_scale

    def local_loads(self) -> Tensor:
        """Returns this rank's part of the step's loads, as a vector to sum over all ranks."""
        assert self.tally.loads is not None
        return torch.cat(self.tally.loads) * self._reports

    def figures(self, loads: Tensor, expert_ranks: int) -> Row:
        """Returns a step's figures for its row. `loads` is summed over all ranks, on the host."""
        rows = loads.split([count for _, count in self.layers])
        # A layer that no token reaches, such as one for images, has nothing to balance.
        by_layer = [row for row in rows if row.any()]
        if not by_layer:
            return {}
        every = torch.cat(by_layer)
        figures: Row = {"experts": len(every), "idle_experts": int((every == 0).sum())}
        if expert_ranks > 1:  # each layer waits for its own busiest rank
            busiest = sum(row.view(expert_ranks, -1).sum(1).max().item() for row in by_layer)
            figures["busiest_rank_share"] = busiest / every.sum().item()
            figures["even_rank_share"] = 1 / expert_ranks
        return figures
