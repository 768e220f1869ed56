"""Recognises a classifier's data by its small set of answers."""

import hashlib

import numpy as np

from finetune.tokenizer.conversation import Conversation

_LONGEST_LABEL = 100  # characters
_MOST_CLASSES = 256
_RECORDS_A_CLASS = 3  # on average, at least
_MOST_SINGLE_SHARE = 0.1  # of records whose answer no other has, as a new record's would be


def label_digest(conversation: Conversation) -> int:
    """Returns a digest of the conversation's one short answer, or 0 if it has anything else."""
    answers = [message for message in conversation.messages if message.trained]
    if len(answers) != 1 or answers[0].calls or answers[0].reasoning:
        return 0
    label = answers[0].content.strip()
    if len(label) > _LONGEST_LABEL or "</think>" in label:
        return 0
    digest = hashlib.blake2b(label.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def are_classes(labels: np.ndarray) -> bool:
    """Says whether the records that have these label digests are a classifier's."""
    classes, counts = np.unique(labels, return_counts=True)
    if not labels.all() or not 2 <= len(classes) <= _MOST_CLASSES:
        return False
    has_few_singles = (counts == 1).sum() <= _MOST_SINGLE_SHARE * len(labels)
    return bool(has_few_singles and len(labels) >= _RECORDS_A_CLASS * len(classes))
