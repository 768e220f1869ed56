"""Pipeline parallelism: each rank holds some stages, and torch.distributed.pipelining schedules them."""

from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from finetune.parallel.engine import Engine, local
from model.batch import Batch
from model.kernels.attention import Mask


class _Stage(PipelineStage):
    """Only hidden states travel: every rank has the microbatches already."""

    inputs: list[tuple[Batch, Mask]]
    losses: list[Tensor]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.current = self.inputs[fwd_chunk_id]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Tensor:
        output = self.submod(*self.current, None if self.is_first else args[0])
        self.losses += [output.detach().clone()] if self.is_last else []
        return output

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        """Backward needs the output's graph but not its values, so the send takes those away with it."""
        operations = super().get_fwd_send_ops(fwd_chunk_id)
        for operation in operations:
            output, operation.tensor = operation.tensor, operation.tensor.detach().clone()
            output.untyped_storage().resize_(0)
        return operations


class PipelineEngine(Engine):
    @cached_property
    def group(self) -> dist.ProcessGroup:
        assert self.mesh
        return self.mesh.get_group("pipeline")

    def _hidden(self, tokens: int, device: Any) -> Tensor:
        blueprint = self.blueprint
        return torch.empty(tokens, blueprint.args.dim, dtype=blueprint.dtype, device=device)

    @cached_property
    def stages(self) -> list[_Stage]:
        hidden = self._hidden(self.padded_length(0) // self.token_ranks, "meta").requires_grad_()
        nothing, loss = (
            torch.empty(1, device="meta"),
            torch.empty((), device="meta", requires_grad=True),
        )
        indices = range(self.stage_rank, self.layout.stage_count, self.layout.pipeline)
        return [
            _Stage(
                root,
                index,
                self.layout.stage_count,
                self.runtime.device,
                input_args=nothing if root.model.is_first else hidden,
                output_args=loss if root.model.is_last else hidden,
                group=self.group,
            )
            for root, index in zip(self.roots, indices, strict=True)
        ]

    @cached_property
    def schedule(self) -> Any:
        # The loss is normalised by targets already, so the schedule must not divide by microbatches.
        options: Any = {"loss_fn": lambda loss, scale: loss * scale[0], "scale_grads": False}
        if self.layout.interleaved:
            return ScheduleInterleaved1F1B(list(self.stages), self.settings.microbatches, **options)
        return Schedule1F1B(self.stages[0], self.settings.microbatches, **options)

    def train(self, batches: list[Batch], scale: Tensor) -> Tensor:
        inputs = [self.inputs(batch) for batch in batches]
        for stage in self.stages:
            stage.submod.train()
            stage.inputs, stage.losses = inputs, []
        nothing = torch.zeros(len(batches), device=self.runtime.device)
        scales = nothing + scale * self.averaged_ranks
        self.schedule.step(
            *[nothing] * self.stages[0].is_first, target=scales, return_outputs=False
        )
        self._join_tied_gradients()
        return torch.stack(self.stages[-1].losses) if self.reports_loss else nothing

    def _is_tied(self, name: str) -> bool:
        return self.blueprint.args.tied and name.startswith("tok_embeddings.")

    def _join_tied_gradients(self) -> None:
        other = self.layout.pipeline - 1 - self.stage_rank
        for name, parameter in self.trainable.items():
            if self._is_tied(name) and parameter.grad is not None and local(parameter).numel():
                own = local(parameter.grad)
                theirs = torch.empty_like(own)
                # One after the other: NCCL may need every rank of the group to join a batched exchange.
                send = partial(dist.send, own, group=self.group, group_dst=other)
                receive = partial(dist.recv, theirs, group=self.group, group_src=other)
                for transfer in (receive, send) if self.stage_rank else (send, receive):
                    transfer()
                own += theirs

    def norm_weight(self, name: str) -> float:
        return 0.0 if self._is_tied(name) and self.stage_rank else super().norm_weight(name)

    def forward(self, batch: Batch, mask: Mask, logits: bool) -> Tensor | None:
        ranks, out = self.layout.pipeline, None
        for root in self.roots:
            hidden = (
                None
                if root.model.is_first
                else self._hidden(len(batch) // self.layout.tensor, self.runtime.device)
            )
            if hidden is not None:
                dist.recv(hidden, group=self.group, group_src=(self.stage_rank - 1) % ranks)
            out = root.eval()(batch, mask, hidden, logits)
            if not root.model.is_last:
                dist.send(out, group=self.group, group_dst=(self.stage_rank + 1) % ranks)
        return out if self.roots[-1].model.is_last else None

    def _holder(self, name: str) -> int:
        """The first rank of the stage that holds a parameter."""
        n_layers, (kind, index, *_) = self.blueprint.args.n_layers, name.split(".")
        layer = int(index) if kind == "layers" else 0 if kind == "tok_embeddings" else n_layers - 1
        stage = next(
            number for number, own in enumerate(self.layout.stage_layers(n_layers)) if layer in own
        )
        return stage % self.layout.pipeline * (self.layout.world // self.layout.pipeline)

    @torch.no_grad()
    def whole(self, name: str, part: Any) -> Tensor | None:
        holder, rank = self._holder(name), self.runtime.rank
        if holder == 0:
            return super().whole(name, part)
        if rank == 0:
            received = torch.empty(self.blueprint.trainable[name])
            dist.recv(received, holder, self.runtime.host_group)
            return received
        whole = None if part is None else part.full_tensor()
        if rank == holder and whole is not None:
            dist.send(whole.cpu().contiguous(), 0, self.runtime.host_group)
        return None
