"""This rank's part of the model. Training, evaluation, generation and verify all run through it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.data.packing import Pack
from finetune.parallel import context, fsdp
from finetune.parallel.parallelize import parallelize, unwrap
from finetune.parallel.passes import Passes, cut, one_sample_each
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Inputs, ReadOut, Root, Stage
from model.backbone import BuildOptions
from model.batch import Batch
from model.blueprint import Blueprint
from model.kernels.attention import Attention
from model.kernels.cache import KeyValueCache
from model.objective import Objective, Outputs
from model.parameters import stored_buffers
from model.ranks import ALONE


class _Scorer:
    """Reads each pass out as its loss, and keeps a row for it: the loss, and then the metrics."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.rows: list[Tensor] = []

    def score(self, outputs: Outputs) -> Tensor:
        loss = self.objective.loss(outputs)
        metrics = [loss.metrics[name].float() for name in self.objective.metric_names]
        self.rows.append(torch.stack([loss.total, *metrics]).detach())
        return loss.total


class Engine:
    def __init__(
        self, blueprint: Blueprint, runtime: Runtime, settings: Settings, sharding: Sharding
    ) -> None:
        """The parameters are empty until loading.py fills them."""
        self.blueprint = blueprint
        self.runtime = runtime
        self.settings = settings
        self.layout = settings.layout
        self.sharding = sharding
        self.options = self._build_options()
        # Parameters go by the names that they are held under, and files by the stored ones.
        self.holding = blueprint.holding(self.options)
        stages = self.layout.own_stages(blueprint.backbone.n_layers, sharding.pipeline_rank)
        self.roots = [self._parallelize(self._build_stage(layers)) for layers in stages]
        self.allocate()

    def _build_options(self) -> BuildOptions:
        settings = self.settings
        needs_steady_shapes = settings.fixed_length or settings.compile or self.layout.tensor > 1
        return BuildOptions(
            static_shapes=settings.static_shapes,
            trims_last_block=not needs_steady_shapes,
            tensor_ranks=self.sharding.tensor_ranks,
            joins=not settings.static_shapes,
            traits=self.runtime.device.traits,
        )

    def _build_stage(self, layers: range) -> Stage:
        return Stage(
            self.blueprint.build(replace(self.options, layers=layers)),
            is_first=layers.start == 0,
            is_last=layers.stop == self.blueprint.backbone.n_layers,
        )

    def _parallelize(self, stage: Stage) -> Root:
        return parallelize(
            stage,
            self.holding.infos,
            self.settings,
            self.runtime,
            self.sharding,
            self.blueprint.backbone.blocks_are_apart,
        )

    def recompute(self, blocks: int) -> None:
        """Gives the first so many blocks activation checkpointing. Only on a single device."""
        assert self.layout.world == 1
        (root,) = self.roots
        unwrap(root.stage)
        self.settings = replace(self.settings, recomputed_blocks=blocks)
        self.roots = [self._parallelize(root.stage)]

    def allocate(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        for root in self.roots:
            root.to_empty(device=self.runtime.device.place)
            root.stage.network.fill_buffers()
            self.parameters |= dict(root.stage.network.named_parameters())
            self.parameters |= stored_buffers(root.stage.network)
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}

    # Steps

    @property
    def packs_per_step(self) -> int:
        return self.layout.data * self.settings.microbatches

    def cut(self, packs: list[Pack], passes_per_rank: int | None = None) -> Passes:
        """Takes all ranks' packs of a step. It works on the host alone, so it may run ahead."""
        slots = passes_per_rank or self.settings.microbatches
        if not self.blueprint.backbone.packs_samples:
            packs = one_sample_each(packs)
            slots = max(math.ceil(len(packs) / self.layout.data), 1)
        return cut(
            packs,
            ranks=self.layout.data,
            rank=self.sharding.data_rank,
            slots=slots,
            share_prefixes=self.shares_prefixes,
        )

    @property
    def shares_prefixes(self) -> bool:
        if self.settings.fixed_length:
            return False  # what sharing saved would be padded again
        return self.settings.share_prefixes and self.blueprint.backbone.shares_prefixes

    def train(self, passes: Passes, objective: Objective, scale: Tensor) -> Tensor:
        """Leaves the gradients of `scale` times the loss, summed over the passes of all ranks.

        Returns a row for each of those passes, with its loss and then its metrics. Only this rank's
        rows are filled in, so the sum over ranks has them all.
        """
        for root in self.roots:
            root.train()
        scorer = _Scorer(objective)
        self._forward_and_backward(passes.batches, scorer.score, scale)
        for parameter in self.trainable.values():
            if parameter.grad is None:  # the model has it, but no text reaches it
                parameter.grad = torch.zeros_like(parameter)
        self.sharding.sum_gradients(list(self.trainable.values()))
        own_passes = len(passes.batches)
        before = own_passes * self.sharding.data_rank
        after = own_passes * self.layout.data - own_passes - before
        return F.pad(self._own_rows(scorer, own_passes), (0, 0, before, after))

    def _forward_and_backward(self, batches: list[Batch], score: ReadOut, scale: Tensor) -> None:
        (root,) = self.roots
        for number, batch in enumerate(batches, 1):
            fsdp.before_pass(root, number == len(batches), self.settings.keep_gathered)
            loss = root(self.inputs(batch), score, None)
            # FSDP averages gradients over ranks, and we want their sum.
            (loss * scale * self.sharding.averaged_ranks).backward()

    def evaluate(self, passes: Passes, objective: Objective) -> Tensor:
        """This rank's share of the summed loss and metrics, with no dropout and no gradients."""
        scorer = _Scorer(objective)
        for batch in passes.batches:
            self.infer(self.inputs(batch), scorer.score)
        return self._own_rows(scorer, len(passes.batches)).sum(0)

    def _own_rows(self, scorer: _Scorer, passes: int) -> Tensor:
        device = self.runtime.device
        if not scorer.rows:  # another stage has the head
            return torch.zeros(passes, 1 + len(scorer.objective.metric_names), device=device.place)
        # Multiplied by a tensor, so that a lazy device traces the same graph on every rank.
        return torch.stack(scorer.rows) * device.upload(torch.tensor([float(self.reports_passes)]))

    @property
    def reports_passes(self) -> bool:
        """Of the pipeline, tensor and context ranks that run the same passes, one counts them."""
        holds_head = self.roots[-1].stage.is_last
        return holds_head and self.sharding.tensor_rank == 0 and self.sharding.context_rank == 0

    # Single passes

    def padded_length(self, length: int) -> int:
        return self.settings.padded_length(length, self.sharding.token_ranks)

    def inputs(self, batch: Batch, cache: KeyValueCache | None = None) -> Inputs:
        """From a batch on the host."""
        device = self.runtime.device
        attention: Attention
        if cache is None:
            batch = batch.padded(self.padded_length(len(batch)))
            attention = self.settings.attention(batch, device)
        else:
            attention = cache
        whole_length = len(batch)
        context_ranks = self.sharding.context_ranks
        if context_ranks:
            batch = context.own_stretch(batch, context_ranks, keep_all_targets=cache is not None)
            attention = context.ContextAttention(attention, context_ranks)
        if self.settings.static_shapes and cache is None:
            # Without shared prefixes, no token has more than one target.
            batch = batch.with_padded_targets(targets=len(batch), samples=whole_length)
        return Inputs(batch.to(device), attention, device.traits, context_ranks or ALONE)

    @torch.no_grad()
    def infer(self, inputs: Inputs, read_out: ReadOut) -> Tensor | None:
        """What `read_out` makes of the pass, or None on a rank that doesn't hold the head."""
        for root in self.roots:
            if root.training:
                root.eval()
        return self._forward(inputs, read_out)

    def _forward(self, inputs: Inputs, read_out: ReadOut) -> Tensor | None:
        (root,) = self.roots
        return root(inputs, read_out, None)

    def next_tokens(
        self, batch: Batch, cache: KeyValueCache | None, pick: Callable[[Tensor], Tensor]
    ) -> list[int]:
        """The token that `pick` takes from each target's logits, on every rank."""
        if cache is None and self.blueprint.backbone.uses_our_attention:
            # An empty cache attends as the pass itself would, and takes any length.
            cache = KeyValueCache(len(batch), self.runtime.device)
            cache.admit(torch.zeros_like(batch.positions), batch.positions)
        inputs = self.inputs(batch, cache)
        with self._uncompiled():  # blocks would compile again for every length of the cache
            logits = self.infer(inputs, Outputs.logits)
        # Every data rank has the same batch. Context ranks each weight their own targets.
        is_held = inputs.batch.target_weight
        tokens = torch.zeros_like(is_held)
        if logits is not None:
            speaks = self.sharding.data_rank == 0 and self.sharding.tensor_rank == 0
            # Multiplied, not skipped, so that a lazy device still runs the pass's collectives.
            tokens = is_held * pick(logits) * int(speaks)
        tokens = self.runtime.sum_over_ranks(tokens)
        self.runtime.end_graph()
        return [int(token) for token in tokens.tolist()]

    def _uncompiled(self) -> AbstractContextManager[object]:
        if self.settings.compile:
            return torch.compiler.set_stance("force_eager")
        return nullcontext()

    def release(self) -> None:
        """Frees the weights that passes without gradients left gathered."""
        if not self.settings.keep_gathered:
            for root in self.roots:
                fsdp.release(root)

    # Parameters

    def clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def holds(self, name: str) -> bool:
        """Whether a stored tensor is this rank's stages', and not only another's."""
        return self.holding.places[name].held in self.parameters

    @torch.no_grad()
    def put(self, name: str, whole: Tensor, into: Mapping[str, Tensor] | None = None) -> None:
        """Copies this rank's part of a stored tensor to the parameters, or to tensors like them."""
        if into is None:
            into = self.parameters
        place = self.holding.places[name]
        if place.rows is None:
            self.sharding.put(place.held, whole, into[place.held])
        else:
            info = self.holding.infos[place.held]
            self.sharding.put_rows(info, place.rows, whole, into[place.held])

    def wholes(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """From tensors like the trained parameters, host copies by stored name, on rank 0.

        Every rank must run through this.
        """
        for held in self.holding.trainable:
            whole = self._whole(held, parts.get(held))
            if whole is not None:
                yield from self.holding.split(held, whole, self.layout.tensor)

    @torch.no_grad()
    def _whole(self, name: str, part: Tensor | None) -> Tensor | None:
        """`part` is None if the parameter is another stage's."""
        if part is None:
            return None
        whole = self.sharding.gather(name, part)
        if self.runtime.rank != 0:
            return None
        return whole.to("cpu", copy=True)

    def norm_weight(self, name: str) -> float:
        """The share of this parameter's local squares that belongs in a sum over all ranks."""
        return 1 / self.sharding.copies(name, self.trainable[name])
