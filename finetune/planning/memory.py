"""Estimates a rank's peak memory from the config alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from finetune.config.schema import Config
from finetune.parallel.layout import Layout
from model.blueprint import Blueprint
from model.kernels.log_probs import ACCELERATOR_CHUNK_LOGITS, CPU_CHUNK_LOGITS

GIB = 2**30
USABLE = 0.92  # of a device; the rest goes to fragmentation
_LIBRARIES = {"cpu": 0.55 * GIB, "other": 1.0 * GIB}


@dataclass(frozen=True)
class Sizes:
    """Bytes of the whole model's parameters."""

    frozen_blocks: list[int]
    trained_blocks: list[int]
    frozen_table: int
    trained_table: int

    @staticmethod
    def of(blueprint: Blueprint) -> "Sizes":
        blocks = {trains: [0] * blueprint.args.n_layers for trains in (False, True)}
        table = {False: 0, True: 0}
        for name, parameter in blueprint.parameters.items():
            kind, index, *_ = name.split(".")
            if kind == "layers":
                blocks[parameter.requires_grad][int(index)] += parameter.nbytes
            elif kind == "tok_embeddings":
                table[parameter.requires_grad] += parameter.nbytes
        return Sizes(blocks[False], blocks[True], table[False], table[True])


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    sizes: Sizes
    layout: Layout
    device: str
    tokens: int  # in a microbatch
    microbatches: int
    static_shapes: bool
    recomputed_blocks: int
    keep_gathered: bool = False

    def _kept_by_block(self, layer: int) -> float:
        """Bytes that a block holds for its backward pass."""
        args, lora, layout = self.blueprint.args, self.blueprint.lora, self.layout
        experts = args.experts_of(layer)
        copies = (experts.count if self.static_shapes else experts.per_token) if experts else 1
        hidden = copies * (experts.hidden_dim if experts else args.hidden_dim)
        attention = 2 * (args.n_heads + args.n_kv_heads) * args.head_dim
        # Split over tensor ranks: the norms' inputs, and all that lies between a column and a row split.
        split = args.dim * (4 if args.block == "sandwich" else 2) + attention * (
            1.5 if args.qk_norm else 1
        )
        split += (2 + args.gated) * hidden
        whole = args.dim * (2 + 2 * copies * bool(experts)) + (4 + 3 * copies) * (
            lora.rank if lora else 0
        )
        if lora and lora.dropout:  # each adapter keeps its own dropped input, and the mask
            whole += args.dim * (2 * (3 + 2 * copies) - 2)
            split += hidden + args.n_heads * args.head_dim
        if lora and lora.dora:
            split, whole = (
                split + attention / 2 + args.n_kv_heads * args.head_dim + 2 * hidden,
                whole + 2 * args.dim,
            )
        if layout.context > 1:
            split += args.n_heads * args.head_dim
        tokens = self.tokens / layout.context
        kept = tokens * (split / layout.tensor + whole) * self.blueprint.dtype.itemsize
        if self.static_shapes:  # the mask, and on Neuron the scores too
            heads = 1 if self.device == "cpu" else args.n_heads / (layout.tensor * layout.context)
            kept += self.tokens**2 * heads * self.blueprint.dtype.itemsize
        return kept

    def _stage(self, rank: int) -> dict[str, float]:
        blueprint, sizes, layout = self.blueprint, self.sizes, self.layout
        args, width = blueprint.args, blueprint.dtype.itemsize
        layers = [
            layer
            for own in layout.stage_layers(args.n_layers)[rank :: layout.pipeline]
            for layer in own
        ]
        has_head = rank == layout.pipeline - 1
        tables = min((rank == 0) + has_head, 1 if args.tied else 2)
        frozen = (
            sum(sizes.frozen_blocks[i] for i in layers) + tables * sizes.frozen_table
        ) / layout.tensor
        trained = (
            sum(sizes.trained_blocks[i] for i in layers) + tables * sizes.trained_table
        ) / layout.tensor

        # What FSDP gathers: the frozen weights under LoRA, else the trained ones in the arithmetic's width.
        narrow = 1 if blueprint.lora else width / 4
        block = (
            max(sizes.frozen_blocks if blueprint.lora else sizes.trained_blocks)
            * narrow
            / layout.tensor
        )
        ends = (
            tables
            * (sizes.frozen_table if blueprint.lora else sizes.trained_table)
            * narrow
            / layout.tensor
        )
        held = len(layers) if self.keep_gathered or layout.pipeline > 1 else 0
        gathered = 2 * ends + (held + 3) * block if layout.shard > 1 else 0
        if layout.world > 1:
            gathered += (
                3 * trained
                if blueprint.lora or layout.pipeline > 1
                else 2 * (ends + block) / narrow
            )

        residual = self.tokens * args.dim * width / (layout.tensor * layout.context)
        kept = sum(
            residual if i < self.recomputed_blocks else self._kept_by_block(i) for i in layers
        )
        in_flight = min(
            layout.pipeline - rank + layout.pipeline // 2 * layout.interleaved, self.microbatches
        )
        buffers = (
            2
            * self.microbatches
            * residual
            * layout.stage_count
            / layout.pipeline
            * (layout.pipeline > 1)
        )
        one_block = max(self._kept_by_block(i) for i in layers)
        head = args.vocab_size * args.dim / layout.tensor
        chunk = CPU_CHUNK_LOGITS if self.device == "cpu" else ACCELERATOR_CHUNK_LOGITS
        loss = (
            12 * min(chunk, self.tokens * args.vocab_size)
            + 8 * self.tokens * args.dim / layout.context
        )
        if sizes.trained_table:
            loss += 8 * head
        elif (
            self.device != "cpu" or width < 4 or args.logit_softcap or layout.tensor > 1
        ):  # it is widened whole
            loss += head * width * (sizes.frozen_table < head * layout.tensor * width)
        # Measured: freed buffers leave gaps in glibc's heap, until they are large enough to be mapped one by one.
        gaps = min(4.5 * one_block, 0.7 * GIB) if self.device == "cpu" else 0
        return {
            "libraries": _LIBRARIES.get(self.device, _LIBRARIES["other"]) + gaps,
            "frozen weights": frozen / layout.shard,
            "trained weights, gradients and Adam": 4
            * trained
            / (1 if self.device == "xla" else layout.shard),
            "gathered weights": gathered,
            "kept activations": kept * in_flight + buffers,
            "one block or the loss at work": max(
                one_block * (1.8 if self.recomputed_blocks else 0.8), loss * has_head
            ),
        }

    @cached_property
    def parts(self) -> dict[str, float]:
        """Of the fullest rank."""
        return max(
            (self._stage(rank) for rank in {0, 1 % self.layout.pipeline, self.layout.pipeline - 1}),
            key=lambda p: sum(p.values()),
        )

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def fits(self, capacity: float) -> bool:
        return self.total <= USABLE * capacity

    def traffic(self) -> float:
        """Roughly the bytes that a rank receives in a step, for comparing layouts."""
        layout, args = self.layout, self.blueprint.args
        share = layout.tensor * layout.pipeline
        weights = (
            sum(self.sizes.frozen_blocks if self.blueprint.lora else self.sizes.trained_blocks)
            / share
        )
        gathers = 1 if layout.pipeline > 1 else 0 if self.keep_gathered else 2 * self.microbatches
        hidden = (
            self.microbatches
            * self.tokens
            * args.dim
            * self.blueprint.dtype.itemsize
            / layout.context
        )
        passes = (2 * args.n_layers + self.recomputed_blocks) / layout.pipeline
        across = 4 * (1 - 1 / layout.tensor) + 2.5 * (1 - 1 / layout.context) / layout.tensor
        trained = 2 * sum(self.sizes.trained_blocks) / share * (layout.data * layout.context > 1)
        return (
            gathers * weights * (1 - 1 / layout.shard)
            + hidden * (passes * across + 2 * (layout.pipeline > 1))
            + trained
        )


def make_plan(
    config: Config,
    blueprint: Blueprint,
    layout: Layout,
    device: str,
    capacity: float,
    sizes: Sizes | None = None,
) -> Plan:
    """Settles `checkpoint: auto` and `parallel.reshard: auto`."""
    n_layers, wanted = blueprint.args.n_layers, config.checkpoint
    static = config.static_shapes or device in ("neuron", "xla")
    blocks = n_layers if wanted is True or wanted == "auto" else min(int(wanted), n_layers)
    sizes = sizes or Sizes.of(blueprint)
    keep = config.parallel.reshard is False and device != "xla"
    plan = Plan(
        blueprint,
        sizes,
        layout,
        device,
        config.pack_size,
        config.num_microbatches,
        static,
        blocks,
        keep,
    )
    if wanted == "auto" and not (device == "xla" and layout.shard > 1):
        # With a margin: running out costs far more than a block or two of recomputation.
        fewer = (replace(plan, recomputed_blocks=count) for count in range(n_layers))
        plan = next((other for other in fewer if other.fits(0.9 * capacity)), plan)
    kept = replace(plan, keep_gathered=True)
    pays = (
        config.num_microbatches > 1
        and layout.shard > 1
        and layout.pipeline == 1
        and device != "xla"
    )
    return (
        kept if config.parallel.reshard == "auto" and pays and kept.fits(0.8 * capacity) else plan
    )


def _leaner(
    config: Config, blueprint: Blueprint, device: str
) -> Iterator[tuple[str, Config, Blueprint]]:
    """Ever leaner settings, the harmless ones first. Each keeps those before it."""
    if config.checkpoint is not True:
        config = replace(config, checkpoint=True)
        yield "checkpoint: true", config, blueprint
    if config.parallel.reshard is False:
        config = replace(config, parallel=replace(config.parallel, reshard=True))
        yield "parallel.reshard: true", config, blueprint
    if config.batch_size > 1:
        config = replace(
            config,
            batch_size=1,
            num_microbatches=min(config.num_microbatches * config.batch_size, 2**16),
        )
        yield f"batch_size: 1, num_microbatches: {config.num_microbatches}", config, blueprint
    if not blueprint.lora:
        config = replace(config, lora=replace(config.lora, enable=True))
        blueprint = replace(blueprint, lora=config.lora.args)
        yield "lora.enable: true", config, blueprint
    if config.quantize != "nf4" and device in ("cpu", "cuda") and blueprint.args.dim % 64 == 0:
        config, blueprint = replace(config, quantize="nf4"), replace(blueprint, quantize="nf4")
        yield "quantize: nf4", config, blueprint
    while config.seq_len >= 1024:
        config = replace(config, seq_len=config.seq_len // 2)
        yield f"seq_len: {config.seq_len}", config, blueprint


def best_layout(config: Config, plan: Plan, capacity: float) -> Plan | None:
    """Of the layouts that fit, the one that spends least time per pack on anything but arithmetic."""
    layouts = plan.layout.alternatives(config, plan.blueprint.args, plan.device)
    plans = (
        make_plan(config, plan.blueprint, layout, plan.device, capacity, plan.sizes)
        for layout in layouts
    )

    def cost(option: Plan) -> float:
        layout = option.layout
        pack_flops = option.blueprint.flops(
            option.tokens, option.tokens, option.tokens * config.seq_len / 2
        )
        compute = option.microbatches * pack_flops * layout.data / layout.world / 4e14
        # Links between machines of eight devices are taken as four times slower than those within one.
        reach = layout.tensor * (layout.context if option.keep_gathered else layout.shard)
        bubble = 1 + (layout.pipeline - 1) / (
            option.microbatches * layout.stage_count / layout.pipeline
        )
        return (compute * bubble + option.traffic() / (2e11 if reach <= 8 else 5e10)) / layout.data

    return min((option for option in plans if option.fits(capacity)), key=cost, default=None)


def advice(config: Config, plan: Plan, capacity: float) -> str:
    """Settings with which the run should fit."""
    options, changes = [], list[str]()
    for change, leaner, blueprint in _leaner(config, plan.blueprint, plan.device):
        changes = [earlier for earlier in changes if not earlier.startswith("seq_len")] + [change]
        sizes = plan.sizes if blueprint is plan.blueprint else None
        if (other := make_plan(leaner, blueprint, plan.layout, plan.device, capacity, sizes)).fits(
            capacity
        ):
            options.append(f"{', '.join(changes)} ({other.total / GIB:.1f} GiB)")
            break
    if (best := best_layout(config, plan, capacity)) and best.layout != plan.layout:
        options.append(f"{best.layout} ({best.total / GIB:.1f} GiB)")
    for world in (plan.layout.world * 2**power for power in range(1, 8)):
        if (other := replace(plan, layout=replace(plan.layout, world=world))).fits(capacity):
            options += (
                [] if plan.fits(capacity) else [f"{world} devices ({other.total / GIB:.1f} GiB)"]
            )
            break
    return (
        f"These should fit: {'; or '.join(options)}."
        if options
        else "Use a shorter seq_len, or larger devices."
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    signs = (
        "can't allocate memory",
        "Cannot allocate memory",
        "out of memory",
        "RESOURCE_EXHAUSTED",
        "bad_alloc",
    )
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            sign in str(error) for sign in signs
        ):
            return True
        error = error.__cause__
    return False
