"""Checks that tokenized sources can be trained on, with this model and this config."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from finetune.data import media
from finetune.data.cache import TokenCache
from finetune.data.column_roles import LostFields
from finetune.data.copies import Copy
from finetune.data.problems import Causes
from finetune.data.records.images import BARE_MARK, HAS_IMAGES
from finetune.data.sources.source import Record, Source
from finetune.data.suggestions import flags_line, listed
from finetune.data.unused_fields import disguised_fields, split_fields
from finetune.errors import BadData, UserError, log
from finetune.io.files import read_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.conversation import IMAGE_MARK
from finetune.tokenizer.files import V1_SIZE
from finetune.tokenizer.opening import extension_advice

Entries = list[tuple[Source, TokenCache]]

_SMALLER_IMAGES = (
    "To give each image fewer tokens, set processor_kwargs, such as max_pixels for Qwen, or "
    "do_image_splitting: false for SmolVLM."
)


def _record_of(source: Source, digests: Sequence[str]) -> Record:
    files = []
    for file, name, digest in zip(source.files, source.file_names(), digests, strict=True):
        described: dict[str, Any] = {"name": name, "sha256": digest}
        if isinstance(file, Copy) and file.rows:
            described["rows"] = [file.rows.start, file.rows.stop]
        if isinstance(file, Copy) and not source.dataset:
            described["url"] = file.label
        files.append(described)
    return {
        "key": source.key,
        "source": source.name,
        "remote": isinstance(source.files[0], Copy),
        "dataset": source.dataset,
        "revision": source.revision,
        "query_sha256": source.query_sha256,
        "files": files,
    }


def records_of_remote(sources: list[Source]) -> list[Record]:
    """Returns the remote sources' records, with which `sources_of` does not fetch them again."""
    records = []
    for source in sources:
        if digests := [file.sha256 for file in source.files if isinstance(file, Copy)]:
            records.append(_record_of(source, digests))
    return records


def data_files(entries: Entries) -> list[dict[str, Any]]:
    return [_record_of(source, entry.summary["digests"]) for source, entry in entries]


def skipped_records(entries: Entries) -> dict[str, int]:
    notes: Counter[str] = Counter()
    for _, entry in entries:
        notes.update(entry.summary["notes"])
    return {
        "bad": notes["bad"],
        "too_long": notes["skipped_long"],
        "left_out": notes["unwanted"] + notes["targetless"] + notes["unfinished"],
        "cut": notes["truncated"],
        "of": notes["records"],
    }


def _why_no_targets(notes: dict[str, int]) -> str:
    if notes.get("truncated") or notes.get("skipped_long"):
        return "the answers don't fit in seq_len. Raise it"
    if notes.get("unfinished"):
        return (
            "the answers under completion are missing, cut off or malformed. "
            "Generate them with more --max_tokens"
        )
    if not notes.get("records"):
        return "it holds no records. Check the file"
    if notes.get("unwanted") == notes["records"]:
        return "data.columns.keep or data.map leaves every record out. Check that"
    return "every record is bad, or has weight 0. `finetune validate-data` shows which"


def _advice_on_images(entry: TokenCache) -> str:
    notes = entry.summary["notes"]
    return f" {_SMALLER_IMAGES}" if notes.get("skipped_long") and notes.get(HAS_IMAGES) else ""


def has_marks_taken_for_text(source: Source, notes: Mapping[str, int]) -> bool:
    """Says whether marks were read as text only because the first records had no image."""
    return bool(notes.get(BARE_MARK) and notes.get(HAS_IMAGES)) and not source.mapping.has_images


def check_marks_have_images(source: Source, notes: Mapping[str, int]) -> None:
    """Refuses a source that has images' marks in most records, and whose images were not found."""
    is_ignored = any(media.kind_named(name) == "image" for name in source.mapping.ignored)
    if 2 * notes.get(BARE_MARK, 0) > notes.get("records", 0) and not is_ignored:
        raise BadData(
            f"{source.name}: {notes[BARE_MARK]:,} record(s) have the mark {IMAGE_MARK}, and "
            "none has an image. Name the images' column with data.columns.images, or add one "
            "with data.map. To keep the marks as text, add image to data.ignore_fields."
        )


def context_length(files: ModelFiles) -> int | None:
    """Returns the model's context length in tokens, if its config states one."""
    config = read_json(files.config)
    config = config.get("text_config") or config
    stated = config.get("max_position_embeddings") or config.get("max_seq_len")
    if not isinstance(stated, int):
        return None
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
        # It is often added to a config that still states the length without it.
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def check_source(source: Source, entry: TokenCache, files: ModelFiles, vocab_size: int) -> None:
    if not len(entry.index):
        cause = _why_no_targets(entry.summary["notes"])
        raise BadData(f"{source.name} has no target tokens: {cause}.{_advice_on_images(entry)}")
    largest = entry.summary["largest_token"]
    if largest >= vocab_size:
        advice = "Use the model's own tokenizer"
        if vocab_size == V1_SIZE:
            advice = extension_advice(files)
        raise UserError(
            f"{source.name} needs token {largest}, and the model has only {vocab_size:,}. {advice}."
        )


def check_skipped(source: Source, entry: TokenCache, max_share: float) -> None:
    """Enforces data.max_bad_share on one source, as a total would hide a small source's losses."""
    counts = skipped_records([(source, entry)])
    skipped = counts["bad"] + counts["too_long"]
    if skipped / counts["of"] <= max_share:
        return
    causes = Causes()
    for problem in entry.problems():
        causes.add(source.files[problem.file], problem.line, problem.cause)
    remedies = []
    if counts["bad"]:
        remedies.append(f"fix the {counts['bad']:,} bad one(s)")
    if counts["too_long"]:
        remedies.append(f"raise seq_len for the {counts['too_long']:,} long one(s)")
    verdict = (
        f"{source.name}: {skipped:,} of {counts['of']:,} records ({skipped / counts['of']:.1%}) "
        f"would be skipped, and data.max_bad_share is {max_share:g}. "
        f"Raise that, or {' and '.join(remedies)}.{_advice_on_images(entry)}"
    )
    raise BadData("\n".join([verdict, *causes.messages()]))


def check_all_is_used(entries: Entries) -> None:
    """Stops if a field's text would go unused, or if a source mixes training and test records."""
    lost = LostFields()
    for source, entry in entries:
        for name, field in entry.lost().items():
            lost.add(name, source, source.files[field.file], field.line, field.count)
        unused = entry.summary["unused"]
        for name, (path, line) in disguised_fields(source).items() if unused else ():
            if name in unused and name not in entry.lost():
                lost.add(name, source, path, line, unused[name])
    lost.require_none()
    for source, entry in entries:
        _require_one_split(source, entry)


def _require_one_split(source: Source, entry: TokenCache) -> None:
    held_out = entry.summary["notes"].get("held_out_split", 0)
    if 0 < held_out < len(np.unique(entry.index["record"])):
        names = split_fields(entry.summary["unused"])
        flags = flags_line({"ignore_fields": [*source.mapping.ignore_fields, *names]})
        raise BadData(
            f"{source.name}: {listed(names)} marks {held_out:,} of its records as test or "
            "validation data. Save those as a file of their own, or leave them out with "
            f"data.map. To use all records alike, add:\n    {flags}"
        )


def check_system_prompt(entries: Entries) -> None:
    has_conversations = any(entry.index["prompt"].any() for _, entry in entries)
    has_samples = any(len(entry.index) for _, entry in entries)
    if "system" in entries[0][0].mapping.templates and has_samples and not has_conversations:
        raise BadData(
            "data.system is set, but the data is plain text, which has no place for it. "
            "Remove it, or make conversations with data.prompt and data.completion."
        )


def longest_sample(entries: Entries) -> int:
    return max(int(entry.index["length"].max(initial=0)) for _, entry in entries)


def too_long_samples(entries: Entries, limit: float) -> str | None:
    """Returns two sentences on the records with a sample over the limit, if there are any."""
    count = 0
    places = []
    for source, entry in entries:
        rows = entry.index[entry.index["length"] > limit]
        count += len(np.unique(rows["record"]))
        for row in rows[:1]:
            places.append(
                f"{source.files[row['file']]}, line {row['line']}: it has {row['length']:,} "
                f"tokens, and seq_len is {limit:,}."
            )
    if not count:
        return None
    longest = longest_sample(entries)
    return f"{places[0]} {count:,} record(s) are too long, with up to {longest:,} tokens."


def check_lengths(entries: Entries, seq_len: int, context: int | None) -> None:
    """Stops at samples over seq_len, which `data.too_long: stop` has not truncated."""
    too_long = too_long_samples(entries, seq_len)
    if too_long is None:
        return
    longest = longest_sample(entries)
    lines = [too_long]
    if context is None or longest <= context:
        lines += ["  To train on them whole:", f"    --seq_len {longest}"]
    else:
        lines[0] += f" The model's context has {context:,}."
    lines += ["  To leave them out:", "    --data.too_long skip"]
    rows = np.concatenate([entry.index[entry.index["length"] > seq_len] for _, entry in entries])
    if not entries[0][0].mapping.prompts and (rows["image_tokens"] < seq_len).any():
        lines += ["  To cut their ends off:", "    --data.too_long truncate"]
    if (rows["length"] - rows["image_tokens"] <= seq_len).any():
        most = rows["image_tokens"].max()
        lines.append(f"Images take up to {most:,} of a record's tokens. {_SMALLER_IMAGES}")
    raise BadData("\n".join(lines))


def warn_of_long_samples(entries: Entries, context: int | None) -> None:
    if context is None:
        return
    lengths = np.concatenate([entry.index["length"] for _, entry in entries])
    if count := np.count_nonzero(lengths > context):
        log.warning(
            f"{count:,} sample(s) are longer than the model's context of {context:,} tokens "
            f"(up to {lengths.max():,}). It was not made for that: lower seq_len to {context}."
        )
