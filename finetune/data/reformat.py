"""Rewrites a data file in the `messages` form, and keeps the original."""

import json
import shutil
from pathlib import Path

from finetune.data.reading import decoded, read_file
from finetune.data.records import as_record, parse_record
from finetune.errors import UserError, log
from finetune.files import atomic, require_new
from finetune.tokenizer.conversation import RecordError


def reformat(path: Path) -> None:
    """JSON Lines are rewritten in place, as mistral-finetune does. Any other file gets a .jsonl beside it."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give one data file.")
    in_place = path.suffix.lower() == ".jsonl"
    out = path if in_place else path.with_name(path.name.removesuffix(".gz")).with_suffix(".jsonl")
    original = path.with_name(f"{path.name}.original") if in_place else path
    require_new(original if in_place else out, "output")
    written = left_out = 0
    with atomic(out) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for line, raw in read_file(path, {}):
                try:
                    file.write(
                        json.dumps(as_record(parse_record(decoded(raw), {})), ensure_ascii=False)
                        + "\n"
                    )
                    written += 1
                except (RecordError, UnicodeError, TypeError) as error:
                    log.warning(f"{path}, line {line} is left out: {error}.")
                    left_out += 1
        if not written:
            raise UserError(f"{path} has no record that can be converted. It is unchanged.")
        shutil.copymode(path, partial)
        if in_place:
            with atomic(original) as copy:
                shutil.copy2(path, copy)
    log.info(
        f"Wrote {written:,} records to {out}, and left out {left_out:,}. The original is {original}."
    )
