"""Any other device that PyTorch knows, such as mps. `generate` and `verify` can run on one."""

import torch
import torch.distributed as dist

from finetune.backends.backend import Backend
from finetune.backends.runtime import Runtime
from model.kernels.attention import TiledAttention


class PlainRuntime(Runtime):
    def __init__(self, place: torch.device) -> None:
        self.backend = Backend(name=place.type, attention=TiledAttention)
        self.place = place
        super().__init__()

    def start(self, store: dist.Store | None) -> torch.device:
        return self.place
