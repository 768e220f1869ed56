"""Shows samples with their loss masks, and writes mistral-finetune's `validate-data` files."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.copies import Copy, DataFile
from finetune.data.dataset import Dataset
from finetune.data.encoding import CHOSEN, REJECTED
from finetune.data.formats.reading import ignore_remark
from finetune.data.formats.rows import Raw
from finetune.data.items import conversations_in
from finetune.data.packing import Part
from finetune.data.sources.mapping import RecordMapping
from finetune.errors import UserError, brief, log, printable
from finetune.io.files import atomic, file_digest, write_json, write_text
from finetune.io.image_sources import ImageSource
from finetune.io.images import known
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation

_SIDES = {0: "", CHOSEN: ", chosen", REJECTED: ", rejected"}
_BOLD_GREEN = "\x1b[1;32m"
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"
# Other models' control tokens, which a borrowed template or formatted text may bring.
_WELL_KNOWN_CONTROLS = r"<[|｜][^\s<>]+[|｜]>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>"
_STRING_OR_LINE_BREAK = re.compile(r'"(?:[^"\\]|\\.)*+"|\s*\n\s*', re.S)


def _decoded(codec: Codec, tokens: np.ndarray, start: int, stop: int) -> str:
    """Decodes tokens[start:stop] after the previous token, as decoders may drop a first space."""
    previous = max(start - 1, 0)
    before = codec.decode(tokens[previous:start].tolist())
    with_previous = codec.decode(tokens[previous:stop].tolist())
    if with_previous.startswith(before):
        return with_previous.removeprefix(before)
    return codec.decode(tokens[start:stop].tolist())


def _runs(flags: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int]]:
    changes = np.flatnonzero(np.diff(flags[start:stop])) + start + 1
    return itertools.pairwise([start, *changes.tolist(), stop])


def marked_text(
    codec: Codec, tokens: np.ndarray, is_target: np.ndarray, images: Iterable[ImageSource] = ()
) -> list[tuple[str, bool]]:
    """Returns a sample's text in spans, each with whether the loss mask covers it.

    Each of its record's `images` that it has becomes one marker.
    """
    spans: list[tuple[str, bool]] = []
    start = 0
    for source in images:
        places = start + np.flatnonzero(tokens[start:] < 0)
        if not len(places):
            break
        assert codec.image_processor
        image = known[int(tokens[places[0]])]
        count = codec.image_processor.tokens_for(image.size)
        first, stop = int(places[0]), int(places[count - 1]) + 1
        marker = f"image {source.name}, {image.width:,} x {image.height:,}: {count:,} tokens"
        if separators := stop - first - count:
            marker += f" and {separators:,} between them"
        spans += [*_text_spans(codec, tokens, is_target, start, first), (f"⟪{marker}⟫", False)]
        start = stop
    return spans + _text_spans(codec, tokens, is_target, start, len(tokens))


def _text_spans(
    codec: Codec, tokens: np.ndarray, is_target: np.ndarray, begin: int, end: int
) -> list[tuple[str, bool]]:
    is_control = np.isin(tokens, list(codec.added.values()))
    look_alike = re.compile(f"{codec.special_text.pattern}|{_WELL_KNOWN_CONTROLS}")
    stretches = []
    for start, stop in _runs(is_target, begin, end) if begin < end else ():
        text = ""
        for first, last in _runs(is_control, start, stop):
            piece = _decoded(codec, tokens, first, last)
            text += piece if is_control[first] else look_alike.sub(r"‹\g<0>›", piece)
        stretches.append((text, bool(is_target[start])))
    return stretches


def _styled(text: str, trained: bool) -> str:
    text = printable(text)
    style = _DIM
    if trained:
        text = f"⟦{text}⟧"
        style = _BOLD_GREEN
    if sys.stdout.isatty():
        return f"{style}{text}{_RESET}"
    return text


def show_samples(data: Dataset, codec: Codec, count: int) -> None:
    """Prints the first `count` samples of each source, with the trained tokens marked."""
    objective = data.config.objective
    if objective.generates:
        print("These are prompts. Only the answers that the model samples are trained.")
    else:
        print("Trained tokens stand between ⟦ and ⟧.")
    if objective.has_tools:
        print("A run adds the tools' definitions, and any observation, to each prompt.")
    print("Letters that only look like a control token stand between ‹ and ›.")
    if data.has_images:
        print("An image stands between ⟪ and ⟫, in place of its tokens.")
    for part in data.train + data.evaluation:
        if objective.generates:
            _show_prompts(replace(part, rows=part.rows[:count]), codec)
            continue
        shown = part.records()[:count][-1].stop if part.has_groups else count
        rows = part.rows[:shown]
        with_images = replace(part, rows=rows[part.column("image_tokens")[:shown] > 0])
        items = {item.record: item for item, _ in conversations_in(with_images)}
        for row in rows:
            sample = Part(part.source, part.cache, np.array([row]))
            place = printable(sample.places()[0])
            place += _SIDES[sample.column("side")[0]]
            print(f"\n--- {place}: {sample.tokens} tokens, {sample.targets} trained")
            stored = part.cache.sample(row)
            images = []
            if item := items.get(sample.column("record")[0]):
                side = item.rejected if sample.column("side")[0] == REJECTED else item.content
                images = side.images if isinstance(side, Conversation) else []
            for text, trained in marked_text(codec, stored.ids, stored.loss_mask, images):
                print(_styled(text, trained), end="")
            print()
    print()


def _show_prompts(part: Part, codec: Codec) -> None:
    records = zip(part.places(), part.samples(), conversations_in(part), strict=True)
    for place, sample, (_, conversation) in records:
        prompt = sample.ids[:-1]  # the stop token only stands for the answers to come
        print(f"\n--- {printable(place)}: {len(prompt)} tokens")
        spans = marked_text(codec, prompt, np.zeros(len(prompt), bool), conversation.images)
        print("".join(_styled(text, trained=False) for text, _ in spans))
        if (answer := conversation.messages[-1]).trained and answer.content:
            print(f"Its own answer, which is not trained: {printable(brief(answer.content))}")


def _require_not_input(path: Path, data: Dataset, *others: Path) -> None:
    inputs = [*others, *(Path(file) for source, _ in data.sources for file in source.files)]
    if path.exists() and any(path.samefile(other) for other in inputs):
        raise UserError(
            f"{path} is one of the inputs, so it is not overwritten. Choose another name."
        )


def save_reports(
    data: Dataset,
    stats: dict[str, Any],
    errors: list[str],
    errors_path: Path,
    stats_path: Path,
    config_file: Path,
) -> None:
    for path in (errors_path, stats_path):
        _require_not_input(path, data, config_file)
    rows = [row for row in stats["sources"] if row["role"] == "train"]
    tokens = {row["source"]: row["tokens"] for row in rows}
    trained = {row["source"]: round(row["tokens"] * row["epochs"]) for row in rows}
    expected = {
        "eta": None,  # mistral-finetune assumes a speed for this
        "data_tokens": sum(tokens.values()),
        "train_tokens": sum(trained.values()),
        "epochs": sum(trained.values()) / max(sum(tokens.values()), 1),
        "max_steps": stats["steps"],
        "data_tokens_per_dataset": tokens,
        "train_tokens_per_dataset": trained,
        "epochs_per_dataset": {row["source"]: row["epochs"] for row in rows},
    }
    write_text(errors_path, "".join(f"{error}\n" for error in errors))
    write_json(stats_path, {"expected": expected, **stats})
    log.info(f"Wrote {errors_path} and {stats_path}")


def _on_one_line(raw: Raw) -> str:
    """Returns a record as one line of JSON. JSON text keeps its numbers as they were typed."""
    if not isinstance(raw, str):
        return json.dumps(raw, ensure_ascii=False, default=str)

    def replacement(match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return match[0].replace("\n", "\\n").replace("\t", "\\t")
        return " "

    return _STRING_OR_LINE_BREAK.sub(replacement, raw)


def _good_records(
    path: DataFile, mapping: RecordMapping, numbers: Iterator[int], bad_records: set[int]
) -> Iterator[Raw]:
    for _, raw in mapping.rows(path, ignore_remark):
        if next(numbers) not in bad_records and not isinstance(raw, Exception):
            yield raw


def _write_records(out: Path, records: Iterable[Raw]) -> None:
    with atomic(out) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for raw in records:
                file.write(_on_one_line(raw) + "\n")
        # An earlier file may hold the user's own fixes.
        if out.exists() and file_digest(out) != file_digest(partial):
            raise UserError(f"{out} exists, with other content. Move it away first.")


def write_corrected(data: Dataset) -> None:
    """Writes the good records of each file that has a bad one to FILE.corrected, as JSON Lines."""
    for source, entry in data.sources:
        bad_records = {problem.record for problem in entry.problems()}
        bad_files = {problem.file for problem in entry.problems()}
        numbers = itertools.count()  # records are numbered through the whole source
        for file_number, path in enumerate(source.files):
            if file_number not in bad_files:
                for _ in source.mapping.rows(path, ignore_remark):
                    next(numbers)
                continue
            # A remote file's corrected copy goes to the working folder.
            beside = Path(Path(path.name).name) if isinstance(path, Copy) else path
            out = beside.with_name(f"{beside.name}.corrected")
            _require_not_input(out, data)
            _write_records(out, _good_records(path, source.mapping, numbers, bad_records))
            log.info(f"Wrote {out}")
