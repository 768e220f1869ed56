"""Pipeline parallelism: each rank holds some stages, and PyTorch's schedules run them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from finetune.batching.scheduler import BatchSchedule
from finetune.engine.engine import Engine, Scorer
from finetune.parallel.mesh import MeshSharding, local
from finetune.parallel.stage import Inputs, ReadOut
from model.kernels.divergence import Prediction


class _ScheduledStage(PipelineStage):
    """Only hidden states travel, since every rank has the step's micro-batches already."""

    microbatches: list[Inputs]
    score: ReadOut

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.current = self.microbatches[fwd_chunk_id]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden = None if self.is_first else args[0]
        return self.submod(self.current, self.score, hidden)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        """Sends a copy of the output and frees the original. Backward needs only its graph."""
        operations = super().get_fwd_send_ops(fwd_chunk_id)
        for operation in operations:
            output = operation.tensor
            operation.tensor = output.detach().clone()
            output.untyped_storage().resize_(0)
        return operations


def _scaled(loss: Tensor, scale: Tensor) -> Tensor:
    return loss * scale[0]


class PipelineEngine(Engine):
    """An engine whose stages pass hidden states to those of other ranks."""

    sharding: MeshSharding

    @cached_property
    def group(self) -> dist.ProcessGroup:
        return self.sharding.mesh.get_group("pipeline")

    def _empty_hidden(self, tokens: int, place: torch.device | str) -> Tensor:
        blueprint = self.blueprint
        return torch.empty(tokens, blueprint.backbone.dim, dtype=blueprint.dtype, device=place)

    @cached_property
    def stages(self) -> list[_ScheduledStage]:
        # Examples of what stages take and give, so that none has to be run to find out.
        tokens = self.padded_length(0) // self.sharding.token_ranks
        hidden = self._empty_hidden(tokens, "meta").requires_grad_()
        placeholder = torch.empty(1, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = []
        for number, root in enumerate(self.roots):
            stage = _ScheduledStage(
                root,
                stage_index=self.sharding.pipeline_rank + number * self.layout.pipeline,
                num_stages=self.layout.stage_count,
                device=self.runtime.device.torch_device,
                input_args=placeholder if root.stage.is_first else hidden,
                output_args=loss if root.stage.is_last else hidden,
                group=self.group,
            )
            stages.append(stage)
        return stages

    @cached_property
    def schedule(self) -> Any:
        # The scale normalises the loss already, so the schedule must not divide by microbatches.
        options: dict[str, Any] = {"loss_fn": _scaled, "scale_grads": False}
        if self.layout.interleaved:
            return ScheduleInterleaved1F1B(list(self.stages), self.settings.microbatches, **options)
        return Schedule1F1B(self.stages[0], self.settings.microbatches, **options)

    def _forward_and_backward(
        self,
        schedule: BatchSchedule,
        scorer: Scorer,
        scale: Tensor,
        extra: Iterator[Prediction] | None,
    ) -> None:
        microbatches = (
            self._tallied(inputs)
            for inputs, _ in self.microbatch_inputs(schedule, scorer.objective, extra)
        )
        while in_a_round := list(islice(microbatches, self.settings.microbatches)):
            self._run_schedule(in_a_round, scorer.score, scale)
        self._sum_tied_gradients()

    def _run_schedule(self, microbatches: list[Inputs], score: ReadOut, scale: Tensor) -> None:
        for stage in self.stages:
            stage.microbatches = microbatches
            stage.score = score
        # The schedule splits its input and its target into a piece for each micro-batch.
        placeholders = torch.zeros(len(microbatches), device=self.runtime.device.torch_device)
        scales = placeholders + scale * self.sharding.averaged_ranks
        inputs = [placeholders] if self.stages[0].is_first else []
        self.schedule.step(*inputs, target=scales, return_outputs=False)

    def _forward(self, inputs: Inputs, read_out: ReadOut) -> Tensor | None:
        previous = (self.sharding.pipeline_rank - 1) % self.layout.pipeline
        following = (self.sharding.pipeline_rank + 1) % self.layout.pipeline
        for root in self.roots:
            hidden = None
            if not root.stage.is_first:
                tokens = len(inputs.batch) // self.layout.tensor
                hidden = self._empty_hidden(tokens, self.runtime.device.torch_device)
                dist.recv(hidden, group=self.group, group_src=previous)
            out = root(inputs, read_out, hidden)
            if root.stage.is_last:
                return out
            dist.send(out, group=self.group, group_dst=following)
        return None

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        """The pipeline ranks that hold each parameter. Both ends hold a tied embedding."""
        holders: dict[str, list[int]] = {}
        stages = self.layout.stage_layers(self.blueprint.backbone.n_layers)
        for number, layers in enumerate(stages):
            network = self.blueprint.build(replace(self.options, layers=layers))
            for name, _ in network.named_parameters():
                holders.setdefault(name, []).append(number % self.layout.pipeline)
        return holders

    def _sum_tied_gradients(self) -> None:
        for name, parameter in self.trainable.items():
            if len(self._holders[name]) == 1:
                continue
            if parameter.grad is None or local(parameter).numel() == 0:
                continue
            grad = local(parameter.grad)
            received = torch.empty_like(grad)
            first, last = self._holders[name]
            # One after the other: NCCL may need every rank of the group in a batched exchange.
            if self.sharding.pipeline_rank == first:
                dist.send(grad, group=self.group, group_dst=last)
                dist.recv(received, group=self.group, group_src=last)
            else:
                dist.recv(received, group=self.group, group_src=first)
                dist.send(grad, group=self.group, group_dst=first)
            grad += received

    def norm_weight(self, name: str) -> float:
        if self.sharding.pipeline_rank != self._holders[name][0]:
            return 0.0  # a tied embedding counts once
        return super().norm_weight(name)

    @torch.no_grad()
    def _full_tensor(self, name: str, part: Tensor | None) -> Tensor | None:
        ranks_per_stage = self.layout.world // self.layout.pipeline
        sender = self._holders[name][0] * ranks_per_stage
        if sender == 0:
            return super()._full_tensor(name, part)
        if self.runtime.rank == 0:
            received = torch.empty(self.fusion.infos[name].shape)
            dist.recv(received, sender, self.runtime.host_group)
            return received
        if part is not None:
            full = self.sharding.gather(name, part)
            if full is not None and self.runtime.rank == sender:
                dist.send(full.contiguous(), 0, self.runtime.host_group)
        return None
