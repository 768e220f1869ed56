"""Rewrites a data file in the `messages` form, and keeps the original."""

import json
import shutil
from collections import Counter
from pathlib import Path

from finetune.data.fields import FUNCTION, ReadState
from finetune.data.formats.reading import decoded, read_file
from finetune.data.formats.rows import uncompressed_name
from finetune.data.problems import Causes
from finetune.data.records.forms import as_record, read_record
from finetune.data.records.generated import is_generated, read_row
from finetune.data.unused_fields import counted_fields, lost_fields
from finetune.data.values import with_data_urls
from finetune.errors import BadData, MissingFile, log
from finetune.io.files import atomic, require_new
from finetune.tokenizer.conversation import RecordError


def _convert(path: Path, out: Path) -> tuple[int, int]:
    """Writes the converted records, and returns how many were written and how many left out."""
    written = 0
    left_out = 0
    causes = Causes()
    unused: Counter[str] = Counter()
    with out.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for line, raw in read_file(path):
            state = ReadState(folder=str(path.parent))
            try:
                fields = decoded(raw)
                content = (read_row if is_generated(fields) else read_record)(fields, state)
                record = as_record(content, state.folder)
                # Unused content stays in the record, so that training can still report it.
                lost = lost_fields(state, content, takes_images=True)
                kept = {name for name in lost if "." not in name}
                kept -= record.keys()
                values = {name: value for name, value in state.unused_values if name in kept}
                record |= with_data_urls(values)
                state.unused -= kept
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
                written += 1
                unused.update(name for name in state.unused if not name.startswith(FUNCTION))
            except (RecordError, UnicodeError, TypeError) as error:
                causes.add(path, line, str(error))
                left_out += 1
    for message in causes.messages(limit=None):
        log.warning(f"Left out: {message}")
    if unused:
        log.warning(f"{path}: these fields are not written: {counted_fields(unused)}.")
    return written, left_out


def reformat(path: Path) -> None:
    """Rewrites JSON Lines in place, as mistral-finetune does. Others get a .jsonl beside them."""
    if not path.is_file():
        raise MissingFile(f"{path} is not a file. Give one data file.")
    in_place = path.suffix.lower() == ".jsonl"
    if in_place:
        out = path
        original = path.with_name(f"{path.name}.original")
        require_new(original, "output")
    else:
        out = path.with_name(uncompressed_name(path)).with_suffix(".jsonl")
        original = path
        require_new(out, "output")
    with atomic(out) as partial:
        written, left_out = _convert(path, partial)
        if not written:
            raise BadData(f"{path} has no record that can be converted. It is unchanged.")
        shutil.copymode(path, partial)
        if in_place:
            with atomic(original) as copy:
                shutil.copy2(path, copy)
    log.info(
        f"Wrote {written:,} records to {out}, and left out {left_out:,}. "
        f"The original is {original}."
    )
