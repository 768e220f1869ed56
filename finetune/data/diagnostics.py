"""Computes statistics of the data and of how a run will use it, and warns of likely mistakes."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from finetune.config.schema import Config
from finetune.data.checks import Entries
from finetune.data.copies import DataFile
from finetune.data.dataset import Dataset
from finetune.data.encoding import PLACES_KEPT
from finetune.data.fields import FUNCTION
from finetune.data.image_counts import ImageCounts
from finetune.data.packing import Pack, Part, epoch_packs, leading
from finetune.data.record_steps import count_records
from finetune.data.sources.source import Source, weights_differ
from finetune.data.suggestions import listed
from finetune.data.unused_fields import counted_fields
from model.batch import forest

_NOTES = {
    "bad": "are bad, and are left out",
    "truncated": "are longer than seq_len, and are cut",
    "skipped_long": "are longer than seq_len, and are left out",
    "targetless": "have no target token, and are left out",
    "unwanted": "are left out by data.columns.keep or data.map",
    "unfinished": (
        "have a generated answer that is cut off, malformed or empty, and are left out. "
        "If you have fixed one, set its finish_reason to stop"
    ),
    "cut_off": "have the finish_reason length, and teach the model to stop in mid-answer",
    "null_fill_ins": (
        "have nulls in a call's arguments or result that look like Arrow's fill-ins, and are "
        "dropped. To keep them, write those as JSON text"
    ),
    "answer_nulls": (
        "have nulls in an answer that is an object, and are trained to write them. If Arrow or "
        "Parquet filled those in, save the answers as JSON text"
    ),
    "joined": "are joined without a chat template, since the model has none",
    "promptless": (
        "have no prompt, so what their two texts begin with stands for it, without a chat "
        "template. If another field is the prompt, name it with data.columns"
    ),
    "trimmed": "end with unanswered turns, which are trimmed",
    "special_text": "hold the text of a control token, which is trained as letters",
    "text_before_call": (
        "have text before a tool call, which mistral-common can't send to this model when serving"
    ),
    "unread_template_kwargs": (
        "have chat_template_kwargs that this model's chat format doesn't read. "
        "Check their spelling, or set chat_template"
    ),
}
_SAMPLED_PACKS = 200
_PACKS_SAMPLED_FOR_SHARING = 20
_MANY_EPOCHS = 20
_FEW_EPOCHS = 0.05
_NEARLY_ALL = 0.95
_FEW_STEPS = 10
_SOURCES_LISTED = 20


def _first_places(entries: Entries, note: str) -> str:
    """Returns a sentence on where a note first applies, or "" if no places were kept for it."""
    places = [
        (source.files[file], line)
        for source, entry in entries
        for file, line in entry.summary["places"].get(note, [])
    ]
    words = []
    previous = None
    for path, line in places[:PLACES_KEPT]:
        words.append(f"line {line}" if path == previous else f"{path}, line {line}")
        previous = path
    return f" First in {', '.join(words)}." if words else ""


def _notes(entries: Entries) -> Iterator[str]:
    for note, text in _NOTES.items():
        noted = {source.name: entry.summary["notes"] for source, entry in entries}
        noted = {name: notes for name, notes in noted.items() if notes.get(note)}
        if noted:
            count = sum(notes[note] for notes in noted.values())
            records = sum(notes["records"] for notes in noted.values())
            places = _first_places(entries, note)
            yield f"{listed(noted)}: {count:,} of {records:,} records {text}.{places}"


def _texts_among_conversations(entries: Entries) -> Iterator[str]:
    names = []
    count = 0
    for source, entry in entries:
        is_text = entry.index["prompt"] == 0
        if is_text.any() and not is_text.all():
            names.append(source.name)
            count += entry.summary["notes"]["texts"]
    if names:
        yield (
            f"{listed(names)} holds {count:,} plain texts among its conversations, "
            "and trains all their tokens."
        )


def unused_fields(entries: Entries, passed_on: bool = False) -> dict[str, int]:
    """Returns how many records have each field that is metadata, or repeats what is used.

    With `passed_on`, these are the fields that only the user's functions get.
    """
    counts: Counter[str] = Counter()
    for source, entry in entries:
        if source.mapping.new_read_state().passes_columns != passed_on:
            continue
        unused = entry.summary["unused"]
        counts.update({name: unused[name] for name in unused if name not in entry.summary["lost"]})
    return {name: count for name, count in counts.most_common() if not name.startswith(FUNCTION)}


def _fields_of_tools(entries: Entries) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for _, entry in entries:
        unused = entry.summary["unused"]
        counts.update({name: unused[name] for name in unused if name.startswith(FUNCTION)})
    if counts:
        yield (
            "These fields of tools go to the chat format, which may not write them: "
            f"{counted_fields(counts)}. If that is right, list them in data.ignore_fields."
        )


def _remarks(entries: Entries) -> Iterator[str]:
    by_cause: dict[str, list[tuple[DataFile, str]]] = {}
    for source, entry in entries:
        for file, text in entry.summary["remarks"]:
            advice = text.rpartition(". ")[2]  # the same for every remark of a kind
            by_cause.setdefault(advice, []).append((source.files[file], text))
    for (path, text), *others in by_cause.values():
        more = f" The same goes for {listed(path for path, _ in others)}." if others else ""
        yield f"{path} {text}.{more}"


def _unevaluated_files(sources: list[Source]) -> Iterator[str]:
    evaluated = {source.name for source in sources if source.is_eval}
    names = [source.name for source in sources if source.has_held_out_files]
    if names := [name for name in names if name not in evaluated]:
        yield (
            f"The test and validation files of {listed(names)} are not trained on. They are "
            "evaluated only if the config lists them, or says nothing of evaluation."
        )


def source_warnings(entries: Entries) -> list[str]:
    return [
        *_unevaluated_files([source for source, _ in entries]),
        *_remarks(entries),
        *_fields_of_tools(entries),
        *_notes(entries),
        *_texts_among_conversations(entries),
    ]


def _record_digests(part: Part, column: str = "digest") -> np.ndarray:
    _, first_samples = np.unique(part.column("record"), return_index=True)
    return part.column(column)[first_samples]


def _saved_by_sharing(packs: list[Pack]) -> float:
    """Returns the share of tokens that prefix sharing within each pack saves."""
    with_sharing = sum(len(forest(pack.samples(), share=True)) for pack in packs)
    without_sharing = sum(pack.tokens - len(pack.rows) for pack in packs)
    return 1 - with_sharing / without_sharing


def _part_row(part: Part, pack_size: int, role: str) -> dict[str, Any]:
    lengths = part.column("length")
    digests = _record_digests(part)
    packs = list(itertools.islice(epoch_packs(part, pack_size, seed=0), _SAMPLED_PACKS + 1))
    if len(packs) > 1:
        packs.pop()  # an epoch's last pack takes what is left
    images = ImageCounts.of([part])
    return {
        "source": part.source.name,
        "role": role,
        "files": len(part.source.files),
        "records": len(digests),
        "samples": len(lengths),
        "tokens": part.tokens,
        "targets": 0 if part.source.mapping.prompts else part.targets,  # answers are sampled
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "duplicates": len(digests) - len(np.unique(digests)),
        "pack_fill": sum(pack.tokens for pack in packs) / (len(packs) * pack_size),
        "shared": _saved_by_sharing(packs[:_PACKS_SAMPLED_FOR_SHARING]),
        **({"images": images.as_row()} if images.shown else {}),
    }


def _tokens_per_pack(row: dict[str, Any], pack_size: int) -> float:
    """Returns the mean, counting the last, part-filled pack, which matters in a small source."""
    packs = np.ceil(row["tokens"] / (row["pack_fill"] * pack_size) - 1e-9)
    return row["tokens"] / packs


def _epochs(data: Dataset, rows: list[dict[str, Any]], taken: int) -> list[float]:
    """Returns each training source's epochs, in a run that takes `taken` packs or records."""
    config = data.config
    if not rows:
        return []
    if config.num_epochs and data.mixes_epochs:
        leader = data.train[leading(data.train)]
        tokens_per_weight = config.num_epochs * leader.tokens / leader.source.weight
        return [
            round(tokens_per_weight * part.source.weight / part.tokens, 9) for part in data.train
        ]
    if config.num_epochs:
        return [config.num_epochs] * len(rows)
    total_weight = sum(part.source.weight for part in data.train)
    shares = [part.source.weight / total_weight for part in data.train]
    if config.records_per_step:
        sizes = [part.tokens / count_records(part) for part in data.train]
    else:
        sizes = [_tokens_per_pack(row, config.pack_size) for row in rows]
    taken_per_token = sum(share / size for share, size in zip(shares, sizes, strict=True))
    trained_tokens = taken / (taken_per_token or 1)
    return [
        float(trained_tokens * share / row["tokens"])
        for row, share in zip(rows, shares, strict=True)
    ]


def _overlap(data: Dataset, column: str) -> int:
    """Counts the evaluation records that share `column` (digest or origin) with a trained one."""
    if not data.train or not data.evaluation:
        return 0
    trained = np.concatenate([_record_digests(part, column) for part in data.train])
    evaluated = np.concatenate([_record_digests(part, column) for part in data.evaluation])
    return int(np.isin(evaluated, trained).sum())


def _overlap_warnings(copies: int, related: int, are_prompts: bool) -> Iterator[str]:
    if are_prompts:
        if related:
            yield (
                f"{related:,} evaluation records have a prompt that is also trained on, so the "
                "evaluation flatters. Give separate evaluation data."
            )
        return
    if copies:
        yield (
            f"{copies:,} evaluation records are also in the training data, "
            "so the evaluation loss flatters."
        )
    if related > copies:
        yield (
            f"{related - copies:,} evaluation records overlap the training data: their first "
            "answer, or another piece of their text, is trained on. So the evaluation loss "
            "flatters. Give separate evaluation data."
        )


def _share_trained(rows: list[dict[str, Any]]) -> float:
    return sum(row["epochs"] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)


def _epoch_warnings(data: Dataset, train_rows: list[dict[str, Any]]) -> Iterator[str]:
    if many := [row for row in train_rows if row["epochs"] > _MANY_EPOCHS]:
        names = listed(row["source"] for row in many)
        verb = "is trained" if len(many) == 1 else "are trained up to"
        most = max(row["epochs"] for row in many)
        yield f"{names} {verb} {most:,.0f} times over, which invites memorising."
    few = [row for row in train_rows if row["epochs"] < _FEW_EPOCHS]
    # Those ask for only a part of the lighter sources, and sampled answers make prompts go far.
    if few and not data.mixes_epochs and not data.config.objective.generates:
        names = listed(row["source"] for row in few)
        remedy = "Set num_epochs to use it all"
        is_weighted = weights_differ(part.source for part in data.train)
        if is_weighted and few != [train_rows[leading(data.train)]]:
            remedy = "For more, raise max_steps or its weight"
        yield f"Only {_share_trained(few):.1%} of {names} is trained on. {remedy}."


def _order_warnings(data: Dataset, train_rows: list[dict[str, Any]]) -> Iterator[str]:
    by_key: dict[str, list[dict[str, Any]]] = {}
    for part, row in zip(data.train, train_rows, strict=True):
        if row["epochs"] < _NEARLY_ALL and not part.source.shuffle:
            key = "data.shuffle" if part.source.key == "data.data" else "data.instruct.shuffle"
            by_key.setdefault(key, []).append(row)
    for key, rows in by_key.items():
        names = listed(row["source"] for row in rows)
        yield (
            f"Only the first {_share_trained(rows):.1%} of {names} is trained on, in file order, "
            f"and the rest never. Set {key}: true."
        )


def _run_warnings(config: Config, steps: int) -> Iterator[str]:
    if 0 < steps < _FEW_STEPS:
        remedy = "Raise max_steps"
        if config.num_epochs and config.records_per_step:
            remedy = "Lower records_per_step, or raise num_epochs"
        elif config.num_epochs:
            remedy = "Lower seq_len, batch_size or num_microbatches"
        length = "1 step" if steps == 1 else f"{steps} steps"
        yield f"The run has only {length}, too few to learn much. {remedy} for more."


def statistics(data: Dataset, packs_per_step: int) -> dict[str, Any]:
    config = data.config
    steps = data.steps(packs_per_step)
    train_rows = [_part_row(part, config.pack_size, "train") for part in data.train]
    epochs = _epochs(data, train_rows, steps * (config.records_per_step or packs_per_step))
    for row, source_epochs in zip(train_rows, epochs, strict=True):
        row["epochs"] = source_epochs
    eval_rows = [_part_row(part, config.pack_size, "eval") for part in data.evaluation]
    overlap = _overlap(data, "digest")
    warnings = [
        *source_warnings(data.sources),
        *_overlap_warnings(overlap, _overlap(data, "origin"), config.objective.generates),
        *_epoch_warnings(data, train_rows),
        *_order_warnings(data, train_rows),
        *_run_warnings(config, steps),
    ]
    of_prompts = {"are_prompts": True, "fields_for_functions": unused_fields(data.sources, True)}
    return {
        "sources": train_rows + eval_rows,
        "steps": steps,
        "records_per_step": config.records_per_step,
        "packs_per_step": None if config.records_per_step else packs_per_step,
        "overlap": overlap,
        "unused_fields": unused_fields(data.sources),
        "warnings": warnings,
        **(of_prompts if config.objective.generates else {}),
    }


def step_size(config: Config, packs_per_step: int) -> str:
    if config.records_per_step and config.objective.generates:
        return f"{config.records_per_step:,} prompt(s) x {config.objective.group_size:,} answer(s)"
    if config.records_per_step:
        return f"{config.records_per_step:,} record(s)"
    return f"up to {packs_per_step * config.pack_size:,} tokens"


def summary_lines(stats: dict[str, Any]) -> list[str]:
    lines = []
    for role in ("train", "eval"):
        rows = [row for row in stats["sources"] if row["role"] == role]
        has_packs = not stats.get("records_per_step")
        lines += _source_lines(rows[:_SOURCES_LISTED], has_packs, stats.get("are_prompts", False))
        if rest := rows[_SOURCES_LISTED:]:
            records, tokens = (sum(row[name] for row in rest) for name in ("records", "tokens"))
            lines.append(
                f"{role.capitalize()} {len(rest):,} more source(s): "
                f"{records:,} records, {tokens:,} tokens"
            )
    if unused := stats.get("unused_fields"):
        lines.append(f"Not used, as metadata or copies: {counted_fields(unused)}")
    if passed := stats.get("fields_for_functions"):
        lines.append(f"Not in the prompt, and only for your functions: {counted_fields(passed)}")
    return lines


def _source_lines(rows: list[dict[str, Any]], has_packs: bool, are_prompts: bool) -> list[str]:
    lines = []
    for row in rows:
        targets = "" if are_prompts else f", {row['targets']:,} targets"
        line = (
            f"{row['role'].capitalize()} {row['source']}: "
            f"{row['records']:,} records in {row['files']:,} file(s) "
            f"({row['duplicates']:,} duplicates), "
            f"{row['tokens']:,} tokens{targets}; "
            f"lengths {row['shortest']:,} to {row['longest']:,}, median {row['median']:,}"
        )
        if has_packs:
            line += f"; packs {row['pack_fill']:.0%} full"
        if "epochs" in row:
            line += f"; {row['epochs']:.3g} epochs"
        lines.append(line)
        if "images" in row:
            lines.append(_image_line(row["images"], row["tokens"]))
    return lines


def _image_line(images: dict[str, Any], all_tokens: int) -> str:
    sizes = ["{:,} x {:,}".format(*images[name]) for name in ("smallest", "largest")]
    tokens = [f"{images[name]:,}" for name in ("fewest_tokens", "most_tokens")]
    return (
        f"  {images['count']:,} image(s), {images['distinct']:,} distinct; "
        f"{' to '.join(dict.fromkeys(sizes))} pixels; "
        f"{' to '.join(dict.fromkeys(tokens))} tokens an image, "
        f"{images['tokens'] / all_tokens:.0%} of all tokens"
    )
