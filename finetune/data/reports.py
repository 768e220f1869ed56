"""The files that validate_data writes on request, in mistral-finetune's form."""

import itertools
import json
from collections import deque
from pathlib import Path
from typing import Any

from finetune.data.dataset import Dataset
from finetune.data.reading import decoded, read_file
from finetune.errors import UserError, log
from finetune.files import atomic, file_digest, write_json, write_text


def _require_not_input(path: Path, data: Dataset, *others: Path) -> None:
    inputs = [*others, *(file for source, _ in data.sources for file in source.files)]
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


def write_corrected(data: Dataset) -> None:
    """For each file with a bad record, the others as JSON Lines."""
    for source, entry in data.sources:
        bad, faulty_files = {p.record for p in entry.problems()}, {p.file for p in entry.problems()}
        numbers = itertools.count()  # records are numbered through the whole source
        for file_number, path in enumerate(source.files):
            good = (
                raw
                for _, raw in read_file(path, data.config.data.columns)
                if next(numbers) not in bad
            )
            if file_number not in faulty_files:
                deque(good, maxlen=0)
                continue
            out = path.with_name(f"{path.name}.corrected")
            _require_not_input(out, data)
            with (
                atomic(out) as partial,
                partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.writelines(
                    json.dumps(decoded(raw), ensure_ascii=False, default=str) + "\n" for raw in good
                )
                file.flush()
                if out.exists() and file_digest(out) != file_digest(
                    partial
                ):  # it may hold the user's own mending
                    raise UserError(f"{out} exists, with other content. Move it away first.")
            log.info(f"Wrote {out}")
