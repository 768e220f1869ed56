"""From a config to a plan: what trains, and the choices that `auto` leaves to us."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from finetune.backends.runtime import Backend
from finetune.checkpoint import locating
from finetune.config.schema import Config
from finetune.engine.validation import refuse_teacher, suits_nf4
from finetune.errors import UserError, without_warnings
from finetune.inference.saved_model import SavedModel
from finetune.parallel.layout import Layout
from finetune.planning.plan import Plan, Sizes
from finetune.tokenizer.files import as_hf_tokenizer
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo
from finetune.weights.opening import open_base
from finetune.weights.record import at_recorded_commit
from model.blueprint import Blueprint
from model.rows import Rows


@dataclass(frozen=True)
class Teacher:
    base: BaseModel
    checkpoint: Path | None
    info: AdapterInfo
    quantize: str | None

    @staticmethod
    def of(config: Config) -> "Teacher":
        model = config.objective.teacher or ""
        checkpoint = None
        info = AdapterInfo()
        try:
            if Path(model).exists():
                place = locating.find(Path(model))
                info = locating.recorded_info(place)
                if not info.base:
                    raise UserError(f"{place} does not name its base. Merge it, and give that.")
                model = at_recorded_commit(info.base, info.base, info.base_record)
                checkpoint = None if info.base == str(place) else place
            base = open_base(model, info.backbone, info.base_format)
            if checkpoint:
                base = locating.fitting_base(checkpoint, base)
        except UserError as error:
            raise UserError(f"objective.teacher: {error}") from None
        wanted = config.objective.quantize_teacher
        quantize = {"auto": info.quantize or config.quantize, "none": None}.get(wanted, wanted)
        if quantize == "nf4" and not suits_nf4(base.backbone, Layout()):
            raise UserError(
                f"{base.files.name}'s widths don't suit nf4. Set objective.quantize_teacher: int8."
            )
        return Teacher(base, checkpoint, info, quantize)

    def blueprint(self, seq_len: int, dtype: torch.dtype) -> Blueprint:
        """Without any adapters, which are small."""
        return Blueprint(
            self.base.backbone.for_length(seq_len),
            dtype,
            lora=None,
            quantize=self.quantize,
            stored_as=self.base.expected_dtypes(),
            saved_adapters={},
        )

    def open(self) -> SavedModel:
        """Downloads its weights."""
        self.base.check_weights()
        if self.checkpoint is None:
            return SavedModel.of(self.base, None)
        result = locating.read(self.checkpoint, self.base)
        result.check_base(self.base)
        return SavedModel.of(self.base, result)

    def tokens_shared_with(self, student: BaseModel, config: Config) -> int | None:
        """Returns how many tokens the student has, if the teacher has more after those.

        It refuses a teacher that lacks one of the student's, or numbers it otherwise.
        """
        with without_warnings():  # opening the student's has given them
            ours = as_hf_tokenizer(student.files, tokenizer=config.tokenizer).get_vocab()
            theirs = as_hf_tokenizer(self.base.files, tokenizer=self.info.tokenizer).get_vocab()
        count = max(ours.values()) + 1
        shared = {token: index for token, index in theirs.items() if index < count}
        differing = ours.items() ^ shared.items()
        if differing:
            first = min(token for _, token in differing)
            raise UserError(
                f"objective.teacher: {self.base.files.name} has another tokenizer than "
                f"{student.files.name}: {len(theirs):,} tokens against {len(ours):,}, which differ "
                f"from id {first:,} on. Choose a teacher of the same family, or train on its "
                "answers from `finetune generate --input`."
            )
        return count if len(theirs) > len(shared) else None


# Shares of a device. Running out costs far more than the little that a closer fit would gain.
_ROOM_WITHOUT_CHECKPOINTING = 0.9
_ROOM_WITH_GATHERED_WEIGHTS = 0.8
_LONGEST_PASS = 16384  # that is chosen for its speed


def rows_by_config(config: Config, base: BaseModel) -> Rows:
    """A run may find others to train, once it has the weights and the data."""
    if not config.lora.enable or config.lora.train_embeddings is False:
        return Rows()
    if config.lora.train_embeddings is True:
        return Rows((range(base.backbone.vocab_size),))
    return Rows.of(base.new_tokens)


def blueprint_for(
    config: Config, base: BaseModel, dtype: torch.dtype, rows: Rows | None = None
) -> Blueprint:
    lora = config.lora.args if config.lora.enable else None
    if lora and config.objective.has_reference:
        lora = replace(lora, dropout=0.0)  # it would set the model apart from its reference
    teacher = None
    if config.objective.teacher:
        with without_warnings():  # a run gives them once, as it opens the teacher
            teacher = Teacher.of(config).blueprint(config.seq_len, dtype)
    backbone = base.backbone.for_length(config.seq_len)
    return Blueprint(
        backbone,
        dtype,
        lora,
        trained_rows=rows_by_config(config, base) if rows is None else rows,
        quantize=config.quantize,
        stored_as=base.expected_dtypes(),
        teacher=teacher,
    )


def make_plan(
    config: Config,
    blueprint: Blueprint,
    layout: Layout,
    backend: Backend,
    capacity: float,
    sizes: Sizes | None = None,
) -> Plan:
    """From the config alone. `sizes` saves counting again."""
    if blueprint.teacher:
        refuse_teacher(config, blueprint.teacher, backend)
    microbatches = config.num_microbatches
    if config.records_per_step and microbatches == 1:
        microbatches = layout.pipeline
    plan = Plan(
        blueprint=blueprint,
        sizes=sizes or Sizes.of(blueprint),
        layout=layout,
        backend=backend,
        tokens=config.pack_size,
        microbatches=microbatches,
        static_shapes=config.static_shapes or backend.static_shapes,
        recomputed_blocks=0,
        offload=config.offload_activations,
        keep_gathered=False,
    )
    if config.records_per_step and not plan.fixed_length:
        tokens = full_speed_tokens(plan)
        while tokens > config.pack_size:
            longer = settled(config, replace(plan, tokens=tokens), capacity)
            if longer.fits(capacity):
                return longer
            tokens //= 2
    return settled(config, plan, capacity)


def full_speed_tokens(plan: Plan) -> int:
    """The shortest pass that keeps its ranks busy."""
    blueprint = plan.blueprint
    backbone = blueprint.backbone
    cost = backbone.block_cost(backbone.n_layers - 1, blueprint.lora, plan.static_shapes)
    speed = plan.backend.full_speed
    multiply_adds = cost.multiply_adds / plan.layout.tensor
    tokens = min(max(speed.multiply_adds / multiply_adds, speed.tokens), _LONGEST_PASS)
    return round(tokens) * plan.layout.context


def settled(config: Config, plan: Plan, capacity: float) -> Plan:
    """Settles `checkpoint` and `parallel.reshard`, for the plan's passes."""
    backend = plan.backend
    recomputed = plan.blueprint.backbone.n_layers
    if config.checkpoint is not True and config.checkpoint != "auto":
        recomputed = min(int(config.checkpoint), recomputed)
    keep_gathered = config.parallel.reshard is False and backend.has_fsdp
    plan = replace(plan, recomputed_blocks=recomputed, keep_gathered=keep_gathered)
    # Without FSDP, it is checkpointing that frees a block's gathered weights.
    must_checkpoint = plan.layout.shard > 1 and not backend.has_fsdp
    if config.checkpoint == "auto" and not must_checkpoint and not plan.offload:
        plan = _with_least_checkpointing(plan, capacity)
    if config.parallel.reshard == "auto":
        plan = _kept_gathered_if_that_fits(plan, capacity)
    return plan


def _with_least_checkpointing(plan: Plan, capacity: float) -> Plan:
    for count in range(plan.recomputed_blocks):
        fewer = replace(plan, recomputed_blocks=count)
        if fewer.fits(_ROOM_WITHOUT_CHECKPOINTING * capacity):
            return fewer
    return plan


def _kept_gathered_if_that_fits(plan: Plan, capacity: float) -> Plan:
    layout = plan.layout
    gathers_each_pass = layout.shard > 1 and layout.pipeline == 1 and plan.backend.has_fsdp
    if not gathers_each_pass:
        return plan
    kept = replace(plan, keep_gathered=True)
    return kept if kept.fits(_ROOM_WITH_GATHERED_WEIGHTS * capacity) else plan
