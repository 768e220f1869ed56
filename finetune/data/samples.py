"""Turns one record into samples: tokenized, fitted to seq_len, and with their loss masks."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal

import numpy as np

from finetune.data.records.preferences import Preference
from finetune.data.records.prompts import asked_in, with_bare_answer
from finetune.data.sources.mapping import Content, RecordMapping
from finetune.tokenizer.codec import Codec, TokenizedSample, starts_with
from finetune.tokenizer.conversation import Conversation, RecordError
from model.sample import Sample, common_prefix

_LONGEST_LABEL = 100  # characters
_MOST_CLASSES = 256
_RECORDS_PER_CLASS = 3  # on average, at least
_MOST_SINGLE_SHARE = 0.1  # of records whose answer no other has, as a new record's would be
TARGET_BIT = np.uint32(1 << 31)
STORED_IMAGE = np.uint32(1 << 30)  # stands for an image's token, whose id is stored apart


def label_digest(conversation: Conversation) -> int:
    """Returns a digest of the conversation's one short answer, or 0 if it has anything else."""
    answers = [message for message in conversation.messages if message.trained]
    if len(answers) != 1 or answers[0].calls or answers[0].reasoning:
        return 0
    label = answers[0].content.strip()
    if len(label) > _LONGEST_LABEL or "</think>" in label:
        return 0
    return short_digest(label.encode(errors="replace"))


def are_classes(labels: np.ndarray) -> bool:
    """Returns whether records with these label digests look like a classification task."""
    classes, counts = np.unique(labels, return_counts=True)
    if not labels.all() or not 2 <= len(classes) <= _MOST_CLASSES:
        return False
    has_few_singles = (counts == 1).sum() <= _MOST_SINGLE_SHARE * len(labels)
    return bool(has_few_singles and len(labels) >= _RECORDS_PER_CLASS * len(classes))


@dataclass(frozen=True)
class Options:
    seq_len: int
    too_long: str
    mapping: RecordMapping
    bos_on_pieces: bool = True
    train_on_prompts: bool | Literal["messages"] = False

    def trains_prompts_of(self, content: Content) -> bool:
        """Returns whether the prompt is in the loss mask. A preference pair's never is."""
        if not isinstance(content, Conversation):
            return False
        if self.train_on_prompts == "messages":
            return not content.is_prompt_completion
        return bool(self.train_on_prompts)


def _split(tokens: list[int], limit: int, bos: list[int]) -> list[TokenizedSample]:
    """Splits a long text into pieces that overlap by a token, so each token is a target once."""
    if not starts_with(tokens, bos) or limit < len(bos) + 2:  # no room for a target after it
        bos = []
    samples = [TokenizedSample(tokens[:limit], [(1, limit)])]
    room = limit - len(bos)
    for start in range(limit - 1, len(tokens) - 1, room - 1):
        piece = bos + tokens[start : start + room]
        samples.append(TokenizedSample(piece, [(len(bos) + 1, len(piece))]))
    return samples


def _truncated(sample: TokenizedSample, limit: int) -> TokenizedSample:
    spans = [(start, min(stop, limit)) for start, stop in sample.spans if start < limit]
    return TokenizedSample(sample.tokens[:limit], spans)


def _fit(
    samples: list[TokenizedSample], options: Options, notes: Counter[str]
) -> list[TokenizedSample]:
    limit = options.seq_len
    longest = max((len(sample.tokens) for sample in samples), default=0)
    if longest <= limit or options.too_long == "stop":  # the run stops once all are measured
        return samples
    cut = [_truncated(sample, limit) for sample in samples]
    if options.too_long == "skip" or not any(map(_has_targets, cut)):
        notes["skipped_long"] += 1
        return []
    notes["truncated"] += 1
    return cut


def _has_targets(sample: TokenizedSample) -> bool:
    return any(start < stop for start, stop in sample.spans)


def _trainable(tokenized: TokenizedSample) -> Sample:
    """Returns the tokens up to the last target, with their loss mask."""
    _, end = tokenized.spans[-1]
    ids = np.array(tokenized.tokens[:end], np.int64)
    loss_mask = np.zeros(len(ids), bool)
    for start, stop in tokenized.spans:
        loss_mask[start:stop] = True
    return Sample(ids, loss_mask)


def to_stored(sample: Sample) -> np.ndarray:
    """Returns the tokens as the token cache stores them, with TARGET_BIT set on each target."""
    ids = np.where(sample.ids < 0, STORED_IMAGE, sample.ids)
    return ids.astype(np.uint32) | (sample.loss_mask * TARGET_BIT)


def image_tokens(sample: Sample) -> np.ndarray:
    return sample.ids[sample.ids < 0].astype(np.int64)


def from_stored(stored: np.ndarray, of_images: np.ndarray | None = None) -> Sample:
    """Undoes `to_stored`. `of_images` are the sample's `image_tokens`, if it has any."""
    ids = (stored & ~TARGET_BIT).astype(np.int64)
    if of_images is not None:
        ids[ids == STORED_IMAGE] = of_images
    return Sample(ids, stored >= TARGET_BIT)


def with_prompts_trained(samples: list[Sample]) -> list[Sample]:
    """Makes every token of text a target, except what a sample repeats of the one before it."""
    trained = []
    previous = np.zeros(0, np.int64)
    for sample in samples:
        start = max(common_prefix(previous, sample.ids), 1)
        is_new = (np.arange(len(sample)) >= start) & (sample.ids >= 0)
        trained.append(replace(sample, loss_mask=sample.loss_mask | is_new))
        previous = sample.ids
    return trained


def encode_item(
    codec: Codec, options: Options, item: Conversation | str, notes: Counter[str]
) -> list[list[Sample]]:
    """Returns the record's samples, grouped into the pieces that shuffling keeps together."""
    if not isinstance(item, str) and not any(message.trained for message in item.messages):
        notes["targetless"] += 1
        return []
    # The message that stops a run gives the full length, so then nothing is cut short.
    uncut = codec.samples(item, notes, None if options.too_long == "stop" else options.seq_len)
    if isinstance(item, str):
        notes["texts"] += 1
        samples = uncut
        if len(uncut[0].tokens) > options.seq_len:
            bos = codec.text("") if options.bos_on_pieces else []
            samples = _split(uncut[0].tokens, options.seq_len, bos)
    else:
        samples = _fit(uncut, options, notes)
        if item.trimmed:
            notes["trimmed"] += 1
    if uncut and not samples:  # too long, and counted as that
        return []
    trainable = [_trainable(sample) for sample in samples if _has_targets(sample)]
    if not trainable:
        notes["targetless"] += 1
        return []
    if isinstance(item, str):
        return [[sample] for sample in trainable]
    return [trainable]


def encode_prompt(
    codec: Codec, options: Options, item: Conversation, notes: Counter[str]
) -> list[list[Sample]]:
    """Returns one sample: the prompt, and a stop token that stands for the answers to come."""
    form = options.mapping.prompts
    assert form
    # This raises if the chat format would drop a part of the prompt, or can't write the answer.
    codec.samples(with_bare_answer(item, is_real=form.needs_answers), notes)
    tokens = [*codec.prompt(asked_in(item)), codec.stop_token]
    if len(tokens) == 1 and not form.has_environment:
        raise RecordError("the prompt has no tokens")
    fitted = _fit([TokenizedSample(tokens, [(len(tokens) - 1, len(tokens))])], options, notes)
    return [[_trainable(sample)] for sample in fitted]


def _forked_texts(
    codec: Codec, texts: tuple[str, str], notes: Counter[str]
) -> list[list[TokenizedSample]]:
    """Tokenizes two texts, with each one's targets starting where their tokens first differ."""
    both = [codec.samples(text, notes)[0].tokens for text in texts]
    fork = max(len(commonprefix(both)), 1)
    return [[TokenizedSample(tokens, [(fork, len(tokens))])] for tokens in both]


def encode_preference(
    codec: Codec, options: Options, pair: Preference, notes: Counter[str]
) -> list[list[Sample]]:
    """Returns the chosen and the rejected side's samples, or [] if the pair is left out."""
    if pair.texts and not (pair.conversations and (codec.has_chat or pair.conversations[0].images)):
        uncut = _forked_texts(codec, pair.texts, notes)
    else:
        assert pair.conversations
        uncut = [codec.samples(side, notes) for side in pair.conversations]
    if not any(uncut):
        notes["targetless"] += 1
        return []
    if not all(uncut):
        raise RecordError("one side has no answer that is trained, and a pair needs both")
    fitted = [_fit(side, options, notes) for side in uncut]
    if options.too_long == "skip" and not all(fitted):  # and counted as too long
        return []
    sides = [[_trainable(sample) for sample in side if _has_targets(sample)] for side in fitted]
    if not all(sides) or digest_of(sides[0]) == digest_of(sides[1]):
        if fitted != uncut:
            raise RecordError(
                f"cut to a seq_len of {options.seq_len:,}, its answers would not differ. Raise it"
            )
        raise RecordError("the two answers differ only in what this model's chat format leaves out")
    lengths = [len(sample) for side in sides for sample in side]
    if max(lengths) <= options.seq_len and (tokens := sum(lengths)) > 2 * options.seq_len:
        raise RecordError(
            f"the template rewrites its answers' turns, so it needs {tokens:,} tokens in one "
            "micro-batch, and has twice seq_len. Raise that"
        )
    return sides


def digest_of(samples: list[Sample]) -> int:
    """Returns a digest of the samples' ids and loss masks."""
    parts = [to_stored(sample).tobytes() + image_tokens(sample).tobytes() for sample in samples]
    return short_digest(b"".join(parts))


def short_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
