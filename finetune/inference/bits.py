"""Bits per byte: a loss that compares across vocabularies."""

import math

from finetune.tokenizer.codec import Codec
from model.batch import Sample


def target_bytes(codec: Codec, sample: Sample) -> int:
    ids, is_target = sample
    # SentencePiece decodes no space at the start, though one that follows text is real.
    first = int(is_target.argmax())
    before = [token for token in ids[first - 1 : first].tolist() if token not in codec.special_ids]
    return codec.byte_count(before + ids[is_target].tolist()) - codec.byte_count(before)


def bits_per_byte(summed_loss: float, size: int) -> float | None:
    if not size or not math.isfinite(summed_loss):
        return None
    return summed_loss / math.log(2) / size
