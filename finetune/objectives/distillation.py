"""Distillation: the mean over a step's targets of KL(teacher || student), at a temperature.

On-policy, the targets are the student's own, and the loss is KL(student || teacher).
"""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.batching.scheduler import BatchSchedule
from finetune.checkpoint import locating
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.engine.loading import suits_nf4
from finetune.engine.self_checks import choose_attention
from finetune.errors import UserError, need, without_warnings
from finetune.inference.generator import stop_tokens
from finetune.inference.saved_model import SavedModel, load_as_planned
from finetune.io.images import known
from finetune.objectives.objective import Objective, OnPolicy, RunContext
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.tokenizer.files import as_hf_tokenizer
from finetune.tokenizer.image_processor import ImageProcessor
from finetune.tokenizer.opening import codec_for, open_codec
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo
from finetune.weights.opening import open_base, open_vision
from finetune.weights.precision import compute_dtype
from finetune.weights.record import at_recorded_commit
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention, ForestAttention
from model.kernels.divergence import Prediction, divergences, weighted_divergence
from model.loss import Counts, Loss, Outputs


@dataclass(frozen=True)
class Teacher:
    """The model that objective.teacher names, found but not yet downloaded."""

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

    def blueprint(self, config: Config, student_dtype: torch.dtype) -> Blueprint:
        """Returns its blueprint for planning, without any adapters, which are small."""
        return Blueprint(
            self.base.backbone.for_length(config.longest_sample),
            compute_dtype(self.base, config.dtype, student_dtype),
            lora=None,
            quantize=self.quantize,
            stored_as=self.base.expected_dtypes(),
            saved_adapters={},
        )

    def processor_kwargs(self, config: Config) -> dict[str, Any]:
        """Returns the settings that it was trained with, or else the student's."""
        return self.info.processor_kwargs or config.processor_kwargs

    def open(self) -> SavedModel:
        """Downloads its weights, and returns the model."""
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
        with without_warnings():  # they were shown when the student's tokenizer was opened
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


class Distillation(Objective):
    """The teacher is a second engine, which runs each micro-batch just before the student."""

    name = "distill"
    splits_samples = True
    is_reversed = False

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self._saved = SavedModel(None, None)  # only rank 0 opens the teacher

    def check(self, config: Config, base: BaseModel) -> None:
        self._teacher = Teacher.of(config)
        self._shared_tokens = self._teacher.tokens_shared_with(base, config)
        if self._teacher.quantize == "nf4":
            need("torchao", "A teacher in nf4", "nf4")

    def check_images(self, data: Dataset, processor: ImageProcessor) -> None:
        """Refuses a teacher whose own processor makes other tokens of any of the images."""
        teacher = self._teacher
        try:
            theirs = open_vision(
                teacher.base, teacher.processor_kwargs(data.config)
            ).vision.processor
        except UserError as error:
            raise UserError(f"objective.teacher: {error}") from None
        for width, height in sorted({known[image].size for image in data.image_ids()}):
            if theirs.text_for((width, height)) != processor.text_for((width, height)):
                raise UserError(
                    f"objective.teacher: {teacher.base.files.name} makes other tokens of an image "
                    f"of {width:,} x {height:,} pixels than the student. Choose a teacher with the "
                    "same processor, or train on its answers from `finetune generate --input`."
                )

    def download(self) -> dict[str, Any]:
        self._saved = self._teacher.open()
        return {"teacher's weights": self._saved.fingerprint}

    def start(self, run: RunContext) -> dict[str, float]:
        """Loads the teacher in the layout that the plan has for it."""
        runtime = run.engine.runtime
        student = run.engine.settings
        dtype = run.engine.blueprint.dtype
        blueprint, self._shared_tokens = runtime.from_rank0(
            lambda: (self._teacher.blueprint(run.data.config, dtype), self._shared_tokens)
        )
        attention: type[ForestAttention] = DenseAttention
        if not student.static_shapes:
            attention = choose_attention(
                runtime,
                blueprint.backbone,
                blueprint.dtype,
                run.most_keys,
                student.keeps_trunks,
                student.compiles or not run.engine.blueprint.backbone.uses_our_attention,
            )
        settings = Settings(
            layout=run.layouts[-1],
            attention=attention,
            max_tokens=student.max_tokens,
            static_shapes=student.static_shapes,
            keeps_trunks=student.keeps_trunks,
        )
        self._engine = load_as_planned(runtime, self._saved, blueprint, settings)
        if not run.data.has_images:
            return {}
        started = time.perf_counter()
        images = self._engine.images
        images.open_files = lambda: self._saved.open_vision(
            self._teacher.processor_kwargs(run.data.config)
        )
        images.prepare(run.engine.images.prepared, keeps_tower=False)
        return {"teacher_tower_seconds": time.perf_counter() - started}

    def extra_pass(self, schedule: BatchSchedule) -> Iterator[Prediction]:
        """Yields the teacher's hidden states and its head, which stays gathered. A collective."""
        predictions = []

        def keep(outputs: Outputs) -> Tensor:
            predictions.append(Prediction(outputs.hidden, outputs.head, self._shared_tokens))
            return outputs.hidden

        for inputs, _ in self._engine.microbatch_inputs(schedule, self):
            self._engine.infer(inputs, keep)
            yield predictions.pop()

    def loss(self, outputs: Outputs) -> Loss:
        assert outputs.extra
        student = Prediction(outputs.hidden, outputs.head)
        weight = outputs.batch.target_weight
        total = weighted_divergence(
            student, outputs.extra, weight, self.temperature, outputs.traits, self.is_reversed
        )
        return Loss(outputs.context_ranks.sum(total))

    def evaluation_loss(self, outputs: Outputs) -> Loss:
        assert outputs.extra
        student = Prediction(outputs.hidden, outputs.head)
        by_target = divergences(
            student, outputs.extra, self.temperature, outputs.traits, self.is_reversed
        )
        losses = outputs.sum_by_sample(by_target)
        return Loss(losses.sum(), by_sample=losses)

    def normaliser(self, counts: Counts) -> float:
        return counts.targets


class OnPolicyDistillation(OnPolicy, Distillation):
    name = "on-policy distill"
    rate_divisor = (3, "the student moves its own training data as it learns")
    is_reversed = True
    draws_padding = False  # the teacher may have no row for such a token

    def __init__(self, config: Config) -> None:
        OnPolicy.__init__(self, config)
        Distillation.__init__(self, config.objective.temperature)

    def check(self, config: Config, base: BaseModel) -> None:
        """Also refuses a teacher that would teach the student an end that it does not stop at."""
        super().check(config, base)
        teacher = self._teacher
        with without_warnings():
            ours = codec_for(config, base.files)
            theirs = open_codec(
                teacher.base.files,
                teacher.info.chat_template,
                date.today(),
                tokenizer=teacher.info.tokenizer,
            )
        if theirs.stop_token not in stop_tokens(base.files, ours):
            name = teacher.base.files.name
            raise UserError(
                f"objective.teacher: {name} ends an answer with "
                f"{theirs.decode([theirs.stop_token])}, and the student stops at "
                f"{ours.decode([ours.stop_token])}, so it would learn never to stop. Choose a "
                f"teacher with the same chat format, or add --chat_template {shlex.quote(name)}."
            )
