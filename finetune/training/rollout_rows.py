"""What a run records of its sampled answers: their figures, and the rows of rollouts.jsonl."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from finetune.checkpoint.history import Row
from finetune.errors import brief
from finetune.evaluation.eval_set import text_since_last_answer
from finetune.evaluation.rewards import Scored
from finetune.inference.episodes import Episode
from finetune.io import thumbnails
from finetune.tokenizer.codec import Codec

_MOST_ROWS = 8  # for a step or an evaluation: the best half and the worst
_LONGEST_PROMPT = 2000  # characters, of which the last are kept


def figures_of(episodes: Sequence[Episode]) -> Row:
    figures = {
        "answer_tokens": fmean(sum(episode.is_sampled) for episode in episodes),
        "cut_off_share": fmean(episode.is_cut_off for episode in episodes),
    }
    if episodes[0].turns:
        calls = sum(episode.calls for episode in episodes)
        figures["tool_calls"] = calls / len(episodes)
        figures["failed_call_share"] = sum(each.failed_calls for each in episodes) / max(calls, 1)
    return figures


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def rows_of(
    step: int,
    episodes: Sequence[Episode],
    scored: Scored | None,
    numbers: Sequence[int],
    codec: Codec,
    is_held_out: bool,
) -> list[Row]:
    """Returns rows for the episodes with these numbers, or for their best and worst, best first."""
    chosen = list(numbers)
    if scored:
        merits = np.nan_to_num(scored.total, nan=-math.inf)
        chosen.sort(key=lambda number: -merits[number])
    if len(chosen) > _MOST_ROWS:
        chosen = chosen[: _MOST_ROWS // 2] + chosen[-_MOST_ROWS // 2 :]
    rows = []
    for number in chosen:
        episode = episodes[number]
        row: Row = {
            "step": step,
            "held_out": is_held_out,
            "prompt": text_since_last_answer(episode.asked)[-_LONGEST_PROMPT:],
            "answer": episode.transcript(codec),
            "answer_tokens": sum(episode.is_sampled),
            "cut_off": episode.is_cut_off,
            **thumbnails.fields_for(episode.prompt),
        }
        if scored:
            row["reward"] = _number(scored.total[number])
            row["rewards"] = {name: _number(each[number]) for name, each in scored.by_name.items()}
        if scored and scored.extras:
            row["extras"] = {name: brief(each[number]) for name, each in scored.extras.items()}
        rows.append(row)
    return rows
