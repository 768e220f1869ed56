"""Where a rank stands on each axis, and which part of each parameter it holds."""

from abc import ABC, abstractmethod

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from finetune.parallel.collectives import ProcessRanks
from finetune.parallel.stage import Stage
from finetune.parallel.views import Views, Wrapping
from model.blueprint import Blueprint
from model.parameters import ParameterInfo
from model.ranks import ALONE, RankGroup


class Sharding(ABC):
    """mesh.py does this with DTensor and FSDP, and xla.py without them."""

    blueprint: Blueprint

    pipeline_rank = 0
    data_rank = 0
    context_rank = 0
    tensor_rank = 0
    dropout_rank = 0  # ranks with the same one draw the same masks

    token_ranks = 1  # how many ranks split a pass's tokens
    tensor_ranks: RankGroup = ALONE  # as the network's own arithmetic must see them
    context_ranks: ProcessRanks | None = None
    fsdp_mesh: DeviceMesh | None = None
    averaged_ranks = 1  # the backward pass divides gradients by this

    @abstractmethod
    def split(self, stage: Stage, infos: dict[str, ParameterInfo]) -> tuple[Views, list[Wrapping]]:
        """Leaves this rank its part of each parameter, and says how to compute with the parts."""

    @abstractmethod
    def put(self, name: str, whole: Tensor, into: Tensor) -> None:
        """Copies this rank's part of `whole` to a tensor that is laid out like parameter `name`."""

    def put_rows(self, info: ParameterInfo, rows: slice, whole: Tensor, into: Tensor) -> None:
        """As `put`, where `whole` is only these rows of a joined parameter."""
        raise NotImplementedError("with static shapes, nothing is joined")

    @abstractmethod
    def gather(self, name: str, part: Tensor) -> Tensor:
        """The whole of such a tensor. Every rank that holds a part must call this."""

    @abstractmethod
    def copies(self, name: str, parameter: Tensor) -> int:
        """How many of a stage's ranks hold the same part of the parameter as this one."""

    def sum_gradients(self, parameters: list[Tensor]) -> None:  # noqa: B027
        """After a step's last pass, where the backward pass has not summed them itself."""
