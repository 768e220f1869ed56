"""This rank's part of the model. Training, evaluation, generation and verify all run through it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.batching.scheduler import BatchSchedule
from finetune.engine.balance import ExpertBalance
from finetune.engine.images import Images, StepImages
from finetune.engine.self_checks import checked_for_images
from finetune.parallel import fsdp
from finetune.parallel.parallelize import parallelize, unwrap
from finetune.parallel.settings import Settings
from finetune.parallel.sharding import Sharding
from finetune.parallel.stage import Inputs, ReadOut, Root, Stage
from model.backbone import BuildOptions
from model.batch import Batch
from model.blueprint import Blueprint
from model.kernels import context
from model.kernels.attention import Attention
from model.kernels.divergence import Prediction
from model.kernels.trunk import TrunkAttention
from model.loss import Loss, LossFunction, Outputs
from model.parameters import stored_buffers
from model.ranks import ALONE
from model.sample import image_ids


class Scorer:
    """Computes each micro-batch's loss, and keeps a row for it: the loss, and then the metrics."""

    def __init__(self, objective: LossFunction) -> None:
        self.objective = objective
        self.rows: list[Tensor] = []
        self.by_sample: list[Tensor | None] = []  # for each micro-batch of an evaluation

    def score(self, outputs: Outputs) -> Tensor:
        return self._keep(self.objective.loss(outputs))

    def evaluate(self, outputs: Outputs) -> Tensor:
        loss = self.objective.evaluation_loss(outputs)
        self.by_sample.append(loss.by_sample)
        return self._keep(loss)

    def _keep(self, loss: Loss) -> Tensor:
        metrics = [loss.metrics[name].float() for name in self.objective.metric_names]
        self.rows.append(torch.stack([loss.total, *metrics]).detach())
        return loss.total

    def add_up(self) -> None:
        if self.rows:
            self.rows = [torch.stack(self.rows).sum(0)]


def _images_finished_by(schedule: BatchSchedule) -> dict[int, list[int]]:
    """Returns, by a micro-batch's number, the images whose last backward pass follows it."""
    last: dict[int, int] = {}
    for number, batch in enumerate(schedule.batches):
        for image in sorted(image_ids(batch.tokens.numpy())):
            last[image] = max(last.get(image, 0), schedule.trunk_of(number).last_branch)
    finished: dict[int, list[int]] = {}
    for image, number in last.items():
        finished.setdefault(number, []).append(image)
    return finished


class Engine:
    """Runs micro-batches through this rank's stages. Without a pipeline, there is one.

    Running a micro-batch is a collective. The parameters are empty until loading.py fills them.
    """

    def __init__(
        self, blueprint: Blueprint, runtime: Runtime, settings: Settings, sharding: Sharding
    ) -> None:
        self.blueprint = blueprint
        self.runtime = runtime
        self.settings = settings
        self.layout = settings.layout
        self.sharding = sharding
        needs_all_tokens = settings.fixed_length or settings.compile or self.layout.tensor > 1
        self.options = BuildOptions(
            static_shapes=settings.static_shapes,
            trims_last_block=not needs_all_tokens,
            tensor_ranks=sharding.tensor_ranks,
            fuses=not settings.static_shapes,
            traits=runtime.device.traits,
        )
        self.fusion = blueprint.fusion(self.options)
        self.balance: ExpertBalance | None = None
        if blueprint.backbone.expert_layers:
            self.balance = ExpertBalance(
                blueprint.backbone, settings.aux_loss_coef, runtime, sharding
            )
        self.roots: list[Root] = []
        n_layers = blueprint.backbone.n_layers
        for layers in self.layout.local_stages(n_layers, sharding.pipeline_rank):
            network = blueprint.build(replace(self.options, layers=layers))
            if self.balance:
                self.balance.watch(network)
            stage = Stage(network, is_first=layers.start == 0, is_last=layers.stop == n_layers)
            self.roots.append(self._parallelize(stage))
        self.allocate()
        with_tower = self.roots[0].stage.network if blueprint.backbone.has_tower else None
        self.images = Images(runtime, blueprint.dtype, with_tower)

    def _parallelize(self, stage: Stage) -> Root:
        independent = self.blueprint.backbone.blocks_are_independent
        return parallelize(
            stage, self.fusion.infos, self.settings, self.runtime, self.sharding, independent
        )

    def recompute(self, blocks: int) -> None:
        """Turns on gradient checkpointing for the first `blocks` blocks. Single device only."""
        assert self.layout.world == 1
        (root,) = self.roots
        unwrap(root.stage)
        self.settings = replace(self.settings, recomputed_blocks=blocks)
        self.roots = [self._parallelize(root.stage)]

    def allocate(self) -> None:
        self.parameters: dict[str, Tensor] = {}  # by held name: see model/blueprint.py
        for root in self.roots:
            root.to_empty(device=self.runtime.device.torch_device)
            root.stage.network.fill_buffers()
            self.parameters |= dict(root.stage.network.named_parameters())
            self.parameters |= stored_buffers(root.stage.network)
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}

    # Steps

    def train(
        self,
        schedule: BatchSchedule,
        objective: LossFunction,
        scale: Tensor,
        extra: Iterator[Prediction] | None = None,
        loss_scale: Tensor | float = 1.0,
    ) -> Tensor:
        """Accumulates the gradients of `scale` times the loss, over all ranks. A collective.

        Returns this rank's losses and metrics, (micro-batches, 1 + metrics). With a graph for each
        micro-batch, they are summed into one row. A balancing loss is a mean already, so it is
        multiplied only by `loss_scale`, and it is in none of these rows.
        """
        if self.balance:
            self._begin_tally(self.balance, schedule, loss_scale)
        for root in self.roots:
            root.train()
        scorer = Scorer(objective)
        self._forward_and_backward(schedule, scorer, scale, extra)
        for parameter in self.trainable.values():
            if parameter.grad is None:  # the model has it, but no text reaches it
                parameter.grad = torch.zeros_like(parameter)
        self.sharding.sum_gradients(self.trainable)
        return self._local_rows(scorer, len(schedule.batches))

    def _begin_tally(
        self, balance: ExpertBalance, schedule: BatchSchedule, loss_scale: Tensor | float
    ) -> None:
        """Starts to count the step's routing. A collective.

        A balancing loss needs all of it before the first backward pass. That takes a forward pass
        of its own, unless every rank has just one micro-batch.
        """
        balance.begin_step(loss_scale)
        runs_once = len(schedule.samples) == self.layout.data and self.layout.pipeline == 1
        # A lazy device would compile other graphs for such a step than for the rest.
        if balance.loss and (self.settings.graph_per_microbatch or not runs_once):
            for inputs, _ in self.microbatch_inputs(schedule):
                self.infer(self._tallied(inputs), lambda outputs: outputs.hidden)
                self.runtime.end_graph()
            balance.settle()
            self.runtime.end_graph()
        balance.count_loads()

    def _tallied(self, inputs: Inputs) -> Inputs:
        if not self.balance:
            return inputs
        return replace(inputs, routing=self.balance.routing(inputs.batch))

    def _forward_and_backward(
        self,
        schedule: BatchSchedule,
        scorer: Scorer,
        scale: Tensor,
        extra: Iterator[Prediction] | None,
    ) -> None:
        (root,) = self.roots
        losses = []  # of the micro-batches that have yet to run backward
        microbatches = self.microbatch_inputs(schedule, scorer.objective, extra, trains=True)
        for number, (inputs, finished) in enumerate(microbatches, 1):
            losses.append(root(self._tallied(inputs), scorer.score, None))
            if self.balance:
                self.balance.settle()
            for _ in range(finished):
                is_last = number == len(schedule.batches) and len(losses) == 1
                fsdp.before_backward(root, is_last, self.settings.keep_gathered)
                # FSDP averages gradients over ranks, and we want their sum.
                (losses.pop() * scale * self.sharding.averaged_ranks).backward()
            if self.settings.graph_per_microbatch:
                scorer.add_up()
                self.runtime.end_graph()

    def microbatch_inputs(
        self,
        schedule: BatchSchedule,
        objective: LossFunction | None = None,
        extra: Iterator[Prediction] | None = None,
        trains: bool = False,
    ) -> Iterator[tuple[Inputs, int]]:
        """Yields each micro-batch's inputs, and how many backward passes to run after it.

        A trunk's backward pass waits for its last branch. `extra` is an objective's extra pass.
        """
        self._check_attention_for_images()
        # A compiled run uses TrunkAttention for every micro-batch, so that one graph serves all.
        always_link = self.settings.keeps_trunks and self.settings.has_compiled_kernels
        unfinished: list[tuple[TrunkAttention | None, int]] = []
        images = StepImages(self.images, trains)
        finished_images = _images_finished_by(schedule) if self.images.rules else {}
        for number, batch in enumerate(schedule.batches):
            trunk = schedule.trunk_of(number)
            batch = self.images.attached(self._padded(batch), images.features_of)
            if objective:
                batch = batch.with_blank_values(objective.target_values, objective.sample_values)
            kernel = self.settings.attention(batch, self.runtime.device)
            linked = None
            if always_link or trunk.tokens or kernel.depth:
                parent = unfinished[-1][0] if unfinished else None
                linked = TrunkAttention(kernel, parent, trunk.tokens, trunk.forks)
            unfinished.append((linked, trunk.last_branch))
            finished = sum(last_branch == number for _, last_branch in unfinished)
            yield self._inputs(batch, linked or kernel, next(extra) if extra else None), finished
            del unfinished[len(unfinished) - finished :]
            for image in finished_images.get(number, ()):
                images.finish(image)

    def evaluate(
        self,
        schedule: BatchSchedule,
        objective: LossFunction,
        extra: Iterator[Prediction] | None = None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Runs the micro-batches with no dropout and no gradients. A collective.

        Returns this rank's share of the summed loss and metrics, (1 + metrics,), and the loss by
        sample for each micro-batch that it reports.
        """
        scorer = Scorer(objective)
        for inputs, _ in self.microbatch_inputs(schedule, objective, extra):
            self.infer(inputs, scorer.evaluate)
            scorer.add_up()
            self.runtime.end_graph()
        return self._local_rows(scorer, 1)[0], scorer.by_sample if self.reports_losses else []

    def _local_rows(self, scorer: Scorer, count: int) -> Tensor:
        device = self.runtime.device
        if not scorer.rows:  # another stage has the head
            return torch.zeros(
                count, 1 + len(scorer.objective.metric_names), device=device.torch_device
            )
        # Multiplied by a tensor, so that a lazy device traces the same graph on every rank.
        return torch.stack(scorer.rows) * device.upload(torch.tensor([float(self.reports_losses)]))

    @property
    def reports_losses(self) -> bool:
        """Says whether this rank reports the loss for all that run the same micro-batches."""
        holds_head = self.roots[-1].stage.is_last
        return holds_head and self.sharding.tensor_rank == 0 and self.sharding.context_rank == 0

    # Single micro-batches

    def padded_length(self, length: int) -> int:
        return self.settings.padded_length(length, self.sharding.token_ranks)

    def warm_up_length(self, tokens: int, expert_ranks: int = 1) -> int:
        """Returns a length at which padding takes no more memory than `tokens` real ones.

        Padding is one token over and over, so every expert rank sends it all to the same experts.
        `expert_ranks` are those of a second model that runs the same micro-batch.
        """
        second_shortest = self.padded_length(1) + 1
        share = tokens // max(self.layout.expert, expert_ranks)
        return self.padded_length(min(max(share, second_shortest), tokens))

    def _check_attention_for_images(self) -> None:
        """Checks the kernel once more, if images have come since start-up. A collective."""
        rules = self.images.rules
        if rules and rules != self.settings.images:
            self.settings = checked_for_images(self.runtime, self.blueprint, self.settings, rules)

    def _padded(self, batch: Batch) -> Batch:
        return batch.padded(self.padded_length(len(batch)))

    def inputs(self, batch: Batch, attention: Attention | None = None) -> Inputs:
        """Prepares a batch that is on the host for `infer`.

        With an `attention` of its own, as in generation, it is not padded and keeps its targets.
        """
        if attention is not None:
            return self._inputs(batch, attention, keeps_targets=True)
        self._check_attention_for_images()
        batch = self.images.attached(self._padded(batch))
        return self._inputs(batch, self.settings.attention(batch, self.runtime.device))

    def _inputs(
        self,
        batch: Batch,
        attention: Attention,
        extra: Prediction | None = None,
        keeps_targets: bool = False,
    ) -> Inputs:
        device = self.runtime.device
        full_length = len(batch)
        context_ranks = self.sharding.context_ranks
        is_kept = torch.ones(len(batch.target_index), dtype=torch.bool)
        if context_ranks:
            batch, is_kept = context.local_slice(batch, context_ranks, keeps_targets)
            attention = context.ContextAttention(attention, context_ranks)
        if self.settings.static_shapes and not keeps_targets:
            batch = batch.with_padded_targets(targets=len(batch), samples=full_length)
        if extra:
            rows = is_kept.nonzero()[:, 0]
            rows = F.pad(rows, (0, len(batch.target_index) - len(rows)))
            extra = replace(extra, hidden=extra.hidden.index_select(0, device.upload(rows)))
        return Inputs(batch.to(device), attention, device.traits, context_ranks or ALONE, extra)

    @torch.no_grad()
    def infer(self, inputs: Inputs, read_out: ReadOut) -> Tensor | None:
        """Returns `read_out` of the outputs, or None on a rank without the head. A collective."""
        for root in self.roots:
            if root.training:
                root.eval()
        return self._forward(inputs, read_out)

    def _forward(self, inputs: Inputs, read_out: ReadOut) -> Tensor | None:
        (root,) = self.roots
        return root(inputs, read_out, None)

    def release(self, always: bool = False) -> None:
        """Frees the weights that forward passes without gradients left gathered."""
        if always or not self.settings.keep_gathered:
            for root in self.roots:
                fsdp.release(root)

    def release_for_update(self) -> None:
        """Does `release`, and frees the trained weights even where the others stay gathered."""
        for root in self.roots:
            fsdp.release_trained(root)
        self.release()

    # Parameters

    def clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def holds(self, name: str) -> bool:
        """Returns whether this rank's pipeline stages have the tensor of this stored name."""
        return self.fusion.places[name].held in self.parameters

    @torch.no_grad()
    def load_tensor(
        self, name: str, full: Tensor, into: Mapping[str, Tensor] | None = None
    ) -> None:
        """Copies this rank's part of a full stored tensor to the parameters, or to `into`."""
        place = self.fusion.places[name]
        target = (self.parameters if into is None else into)[place.held]
        if place.rows is None:
            self.sharding.copy_local_part(place.held, full, target)
        else:
            self.sharding.copy_local_rows(self.fusion.infos[place.held], place.rows, full, target)

    @torch.no_grad()
    def load_rows(
        self, name: str, first: int, rows: Tensor, into: Mapping[str, Tensor] | None = None
    ) -> None:
        """Does `load_tensor` for the rows from `first` on. Tensor ranks must not split them."""
        place = self.fusion.places[name]
        target = (self.parameters if into is None else into)[place.held]
        first += place.rows.start if place.rows else 0
        span = slice(first, first + len(rows))
        self.sharding.copy_local_rows(self.fusion.infos[place.held], span, rows, target)

    def full_state_dict(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Gathers `parts`, and yields full CPU copies on rank 0 by stored name. A collective.

        `parts` are laid out like the trained parameters, as their optimizer states are.
        """
        for held in self.fusion.trainable:
            full = self._full_tensor(held, parts.get(held))
            if full is not None:
                yield from self.fusion.split(held, full, self.layout.tensor)

    @torch.no_grad()
    def _full_tensor(self, name: str, part: Tensor | None) -> Tensor | None:
        """Returns a CPU copy on rank 0. `part` is None if the parameter is another stage's."""
        if part is None:
            return None
        full = self.sharding.gather(name, part)
        return full if self.runtime.rank == 0 else None

    def norm_weight(self, name: str) -> float:
        """Returns the weight of this parameter's local squared norm in a sum over all ranks."""
        return 1 / self.sharding.copies(name, self.trainable[name])
