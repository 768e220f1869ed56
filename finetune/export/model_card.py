"""Writes an export's model card, README.md, from what `shareable` lets through."""

import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from finetune.config.schema import dotted
from finetune.config.sections import keys_of_objective
from finetune.errors import printable
from finetune.io.hub import ModelFiles
from finetune.tokenizer.image_processor import has_image_processor
from finetune.weights.merge import Provenance
from finetune.weights.provenance import shareable

WITH_IMAGES = ("peft", "hf")  # the formats that keep a model's vision tower
_MARKDOWN = re.compile(r"[\\`*_\[\]()#!|~${}@:]")
_LIBRARIES = {
    "peft": "peft",
    "hf": "transformers",
    "mistral": "mistral-inference",
    "gguf": "gguf",
    "ollama": "gguf",
}
# The keys that decide what is learned. shardtune.json has the others.
_SETTINGS = (
    "objective.kind",
    "seq_len",
    "records_per_step",
    "batch_size",
    "num_microbatches",
    "max_steps",
    "num_epochs",
    "seed",
    "max_norm",
    "dtype",
    "quantize",
    "optim.",
    "lora.",
)


@dataclass(frozen=True)
class Scores:
    """The run's metrics on its validation set, by name."""

    before: dict[str, float] = field(default_factory=dict)  # at step 0
    after: dict[str, float] = field(default_factory=dict)


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    one_line = " ".join(printable(value).split())
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", one_line), quote=False)


def licence_of(files: ModelFiles) -> dict[str, str]:
    """Returns the licence keys of the base's model card, or none if that can't be read."""
    from huggingface_hub import metadata_load

    try:
        card = metadata_load(files.folder / "README.md") or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    stated = card.get("license")
    if isinstance(stated, list) and len(stated) == 1:
        stated = stated[0]
    if not isinstance(stated, str):
        return {}
    licence = {"license": stated}
    if isinstance(card.get("license_name"), str):
        licence["license_name"] = card["license_name"]
    link = card.get("license_link")
    if isinstance(link, str) and link.startswith("https://"):
        licence["license_link"] = link
    elif isinstance(link, str) and files.on_hub:  # a file beside the base's card
        licence["license_link"] = f"https://huggingface.co/{files.name}/blob/{files.commit}/{link}"
    return licence


def model_card(
    files: ModelFiles,
    provenance: Provenance | None = None,
    kind: str = "hf",
    title: str | None = None,
    scores: Scores | None = None,
) -> str:
    """Returns the card's text. `files` are the base's, which stays unnamed if it is a folder."""
    record = shareable(provenance or {})
    base = record.get("base", {})
    if "name" not in base and files.on_hub:
        base = {"name": files.name, "commit": files.commit}
    scores = scores or Scores()
    recorded = {name: record[name] for name in ("eval_loss", "eval_reward") if name in record}
    scores = Scores(scores.before, scores.after | recorded)
    base_name = base.get("name", "a model that is not on the hub")
    title = title or base.get("name", "A model")

    header: dict[str, Any] = {"library_name": _LIBRARIES[kind], "pipeline_tag": "text-generation"}
    limits = ""
    if has_image_processor(files) and kind in WITH_IMAGES:
        header["pipeline_tag"] = "image-text-to-text"
    elif has_image_processor(files):
        limits = " This is only the language model, which can't see images by itself."
    if "name" in base:
        header["base_model"] = base["name"]
        if provenance:
            header["base_model_relation"] = "adapter" if kind == "peft" else "finetune"
    header |= licence_of(files)
    if datasets := _training_sets(record):
        header["datasets"] = datasets
    objective = record.get("config", {}).get("objective", {})
    header["tags"] = ["shardtune"]
    method = ""
    if objective.get("kind") == "grpo":
        header["tags"].append("grpo")
        method = ", with reinforcement learning (GRPO)"
    elif objective.get("on_policy"):
        method = ", with on-policy distillation"
    if scores.after:
        header["model-index"] = _model_index(title, scores)

    # huggingface_hub's ModelCardData would order the keys, and escape text, differently.
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_as_text(title)}",
        f"Written by shardtune from {_as_text(base_name)}{method}. "
        f"The base model's licence applies.{limits}",
        *_sections(record, scores),
    ]
    return "\n\n".join(parts) + "\n"


def _training_sets(record: Provenance) -> list[str]:
    sources = [source for source in record.get("data", []) if "eval" not in source.get("key", "")]
    return list(dict.fromkeys(source["dataset"] for source in sources if "dataset" in source))


def _model_index(title: str, scores: Scores) -> list[dict[str, Any]]:
    result = {
        "task": {"type": "text-generation"},
        "dataset": {"type": "held-out", "name": "The run's held-out data"},
        "metrics": [{"type": name, "value": value} for name, value in scores.after.items()],
    }
    return [{"name": title, "results": [result]}]


def _sections(record: Provenance, scores: Scores) -> Iterator[str]:
    columns = {"After": scores.after}
    if scores.before:
        columns = {"Before training": scores.before} | columns
    score_rows = []
    for name in scores.after:
        cells = [f"{values[name]:.4f}" if name in values else "" for values in columns.values()]
        score_rows.append((name, *cells))
    yield from _table("Scores on held-out data", ("Score", *columns), score_rows)
    yield from _table("Settings", ("Key", "Value"), _setting_rows(record.get("config", {})))

    file_rows = []
    for source in record.get("data", []):
        origin = "@".join(source[key] for key in ("dataset", "revision") if key in source)
        for file in source.get("files", []):
            file_rows.append((source.get("key", ""), origin, file.get("sha256", "")))
    yield from _table("Data", ("Key", "Data set", "SHA-256 of the file"), file_rows)
    yield from _table("Labels", ("Label", "Value"), list(record.get("labels", {}).items()))

    facts = {"step": record.get("step"), "base commit": record.get("base", {}).get("commit")}
    facts |= record.get("versions", {})
    known = [(name, value) for name, value in facts.items() if value is not None]
    yield from _table("Made with", ("What", "Value"), known)


def _setting_rows(config: dict[str, Any]) -> list[tuple[str, Any]]:
    settings = {key: value for key, value in dotted(config) if value is not None}
    kind, on_policy = settings.get("objective.kind"), settings.get("objective.on_policy")
    shown = (
        *_SETTINGS,
        *(f"objective.{key}" for key in keys_of_objective(str(kind), bool(on_policy))),
    )
    return [(key, value) for key, value in settings.items() if key.startswith(shown)]


def _table(heading: str, columns: tuple[str, ...], rows: list[Any]) -> Iterator[str]:
    if not rows:
        return
    lines = [" | ".join(columns), " | ".join("---" for _ in columns)]
    lines += [" | ".join(map(_as_text, row)) for row in rows]
    yield f"## {heading}"
    yield "\n".join(f"| {line} |" for line in lines)
