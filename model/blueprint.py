"""Which parameters a run has, which of them train, and how each is stored."""

import math
import zlib
from dataclasses import dataclass, field, fields
from functools import cached_property

import torch
from torch import Tensor, nn

from model.args import LoraArgs
from model.layers.linear import add_adapters, projections
from model.native.args import ModelArgs
from model.native.projections import PROJECTIONS
from model.native.transformer import TrainedRows, Transformer, tensor_shapes


@dataclass(frozen=True)
class Blueprint:
    args: ModelArgs
    dtype: torch.dtype
    lora: LoraArgs | None  # None trains every weight
    trained_rows: range = range(0)  # of the embedding and the head, beside the adapters
    quantize: str | None = None
    stored_as: dict[str, torch.dtype] = field(
        default_factory=dict
    )  # in the checkpoint; bf16 where not given

    def __getstate__(self) -> dict[str, object]:
        return {
            entry.name: getattr(self, entry.name) for entry in fields(self)
        }  # without the cached model

    def build(self, layers: range | None = None) -> Transformer:
        """On the meta device."""
        with torch.device("meta"):
            model = Transformer(self.args, self.dtype, layers)
            if self.lora:
                self._freeze(model, self.lora)
        return model

    def _freeze(self, model: Transformer, lora: LoraArgs) -> None:
        add_adapters(model, lora)
        for table in filter(None, (model.tok_embeddings, model.output)):
            if len(self.trained_rows) == self.args.vocab_size:
                table.requires_grad_(True)
            elif self.trained_rows:
                table.rows = TrainedRows(self.trained_rows, self.args.dim)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:  # widening it would cost memory and add nothing
                stored = self.stored_as.get(name, torch.bfloat16)
                parameter.data = parameter.data.to(
                    stored if stored.itemsize < self.dtype.itemsize else self.dtype
                )
        for linear in projections(model, PROJECTIONS).values() if self.quantize else ():
            linear.store_quantized(str(self.quantize))

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.build().named_parameters())

    @cached_property
    def trainable(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(p.shape) for name, p in self.parameters.items() if p.requires_grad}

    def counts(self) -> tuple[int, int]:
        """Trainable and total parameters. A quantised weight counts as the numbers that it stands for."""
        base = tensor_shapes(self.args)
        return sum(map(math.prod, self.trainable.values())), sum(
            map(math.prod, (self.trainable | base).values())
        )

    def initial_adapter(self, name: str, seed: int) -> Tensor:
        """B is zero and A Kaiming-uniform, from a generator of its own so that no layout changes it."""
        shape = self.trainable[name]
        if name.endswith(".B"):
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        """The arithmetic that a step needs, without recomputation. `pairs` counts the keys that queries see."""
        args, passes = self.args, 2 if self.lora else 3
        per_token = 0
        for layer in range(args.n_layers):
            experts = args.experts_of(layer)
            hidden = experts.per_token * experts.hidden_dim if experts else args.hidden_dim
            per_token += args.dim * (
                2 * (args.n_heads + args.n_kv_heads) * args.head_dim + (2 + args.gated) * hidden
            )
        attention = 3 * 2 * pairs * args.n_layers * args.n_heads * args.head_dim
        return 2 * (
            passes * (tokens * per_token + targets * args.vocab_size * args.dim) + attention
        )
