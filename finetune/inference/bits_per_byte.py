"""Compares a model with the one from before its vocabulary was extended, in bits per byte."""

import math
from collections.abc import Iterator

import numpy as np

from finetune.data.checks import context_length
from finetune.data.packing import Part
from finetune.inference.saved_model import SavedModel
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.files import as_hf_tokenizer
from finetune.weights import lineage
from finetune.weights.base import BaseModel
from finetune.weights.lineage import Retokenizer
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.opening import open_base
from model.sample import Sample

NOT_COMPARED = "So the model from before the vocabulary was extended is not scored."


def target_bytes(codec: Codec, sample: Sample) -> int:
    """Returns the size in bytes of the text under the sample's loss mask."""
    ids, is_target = sample.ids, sample.loss_mask
    # SentencePiece decodes no space at the start, though one that follows text is real.
    first = int(is_target.argmax())
    before = [token for token in ids[first - 1 : first].tolist() if token not in codec.special_ids]
    return codec.byte_count(before + ids[is_target].tolist()) - codec.byte_count(before)


def bits_per_byte(summed_loss: float, size: int) -> float | None:
    if not size or not math.isfinite(summed_loss):
        return None
    return summed_loss / math.log(2) / size


class UnextendedModel:
    """The model from before its vocabulary was extended. Only rank 0 has one."""

    def __init__(self, stage: lineage.Stage, extended: BaseModel, run: AdapterInfo) -> None:
        """Opens the model, which is quantised and sees images as `run` says."""
        base = open_base(lineage.name_of(stage), extended.backbone_name, extended.files.format)
        lineage.require_unchanged(stage, base)
        self.name = base.files.name
        info = AdapterInfo(quantize=run.quantize, processor_kwargs=run.processor_kwargs)
        self.saved = SavedModel.of(base, Trained({}, info))
        old, new = (as_hf_tokenizer(model.files).backend_tokenizer for model in (base, extended))
        self.retokenizer = Retokenizer(old, new)
        self._context = base.backbone.max_positions or context_length(base.files)

    def samples(self, part: Part) -> list[list[Sample]]:
        """Returns each sample in the old tokens, in several pieces if it is then too long."""
        notes = part.cache.summary["notes"]
        is_text = notes.get("texts", 0) == notes["records"] - notes.get("bad", 0)
        retokenized = (self.retokenizer.sample(sample, is_text) for sample in part.samples())
        return [list(self._within_context(sample)) for sample in retokenized]

    def _within_context(self, sample: Sample) -> Iterator[Sample]:
        is_whole = sample.ids.min() < 0  # an image is never cut
        room = len(sample.ids) if is_whole or not self._context else self._context
        for start in range(0, len(sample.ids) - 1, room - 1):
            loss_mask = sample.loss_mask[start : start + room].copy()
            loss_mask[0] = False
            if loss_mask.any():
                yield Sample(np.array(sample.ids[start : start + room]), loss_mask)
