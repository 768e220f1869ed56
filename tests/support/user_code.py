"""Rewards and a tool for tiny random models. They go by token ids, since the text means nothing."""

import os
import time
import zlib


def mean_id(completion_ids, mode, **_):
    """Gives None for every other answer of a record whose mode is "gaps"."""
    rewards = [sum(ids) / len(ids) / 100 for ids in completion_ids]
    for number, kind in enumerate(mode):
        if kind == "flat":
            rewards[number] = 0.3
        if kind == "gaps" and number % 2:
            rewards[number] = None
    return rewards


def length(completion_ids, mode, **_):
    """With `mean_id`, it leaves a group's fourth answer without any reward."""
    return [
        None if kind == "flat" or (kind == "gaps" and number % 4 == 3) else len(ids) / 5
        for number, (ids, kind) in enumerate(zip(completion_ids, mode, strict=True))
    ]


def checksum(completion_ids, log_metric, **_):
    """Logs a number that changes with any token of any answer."""
    log_metric(
        "checksum", zlib.crc32(repr([list(map(int, ids)) for ids in completion_ids]).encode())
    )
    return [None] * len(completion_ids)


def id_sum(completion_ids, **_):
    return [sum(ids) / 500 for ids in completion_ids]


def flat_in_step_2(completion_ids, trainer_state, **_):
    return [1.0 if trainer_state.global_step == 1 else sum(ids) / 500 for ids in completion_ids]


def fails_in_step_3(completion_ids, trainer_state, mode, **_):
    """Fails until the file exists that the first record's mode names."""
    if trainer_state.global_step == 2 and not os.path.exists(mode[0]):
        raise ConnectionError("the judge is away")
    return [sum(ids) / 500 for ids in completion_ids]


def waits_in_step_4(completion_ids, trainer_state, mode, **_):
    """Waits until the file exists that the first record's mode names."""
    while trainer_state.global_step == 3 and not os.path.exists(mode[0]):
        time.sleep(0.1)
    return [sum(ids) / 500 for ids in completion_ids]


def look(word: str) -> str:
    """Looks.

    Args:
        word: A word.
    """
    return {"lamp": "green north"}[word]
