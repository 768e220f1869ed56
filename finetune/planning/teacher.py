"""Finds a run's teacher, and says what it is like without its weights."""

from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.config.schema import Config
from finetune.errors import UserError, without_warnings
from finetune.inference.saved_model import SavedModel
from finetune.parallel.layout import Layout
from finetune.parallel.refusals import suits_nf4
from finetune.tokenizer.files import as_hf_tokenizer
from finetune.weights import trained
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo
from finetune.weights.opening import open_base
from finetune.weights.record import at_recorded_commit
from model.blueprint import Blueprint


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
                place = trained.find(Path(model))
                info = trained.recorded_info(place)
                if not info.base:
                    raise UserError(f"{place} does not name its base. Merge it, and give that.")
                model = at_recorded_commit(info.base, info.base, info.base_record)
                checkpoint = None if info.base == str(place) else place
            base = open_base(model, info.backbone, info.base_format)
            if checkpoint:
                base = trained.fitting_base(checkpoint, base)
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
        result = trained.read(self.checkpoint, self.base)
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
