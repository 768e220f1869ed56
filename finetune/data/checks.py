"""Whether tokenized sources can be trained on, with this model and this config."""

import numpy as np

from finetune.data.cache import TokenCache
from finetune.data.problems import Causes
from finetune.data.provenance import Entries, skipped_records
from finetune.data.sources import Source
from finetune.errors import BadData, UserError, brief, log
from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.tokenizer.files import V1_SIZE
from finetune.tokenizer.opening import extension_advice


def _why_no_targets(notes: dict[str, int]) -> str:
    if notes.get("truncated") or notes.get("skipped_long"):
        return "the answers don't fit in seq_len. Raise it"
    if not notes.get("records"):
        return "it holds no records. Check the file"
    if notes.get("unwanted") == notes["records"]:
        return "every label is false. If that means something else, add it to data.ignore_fields"
    return "every record is bad, or has weight 0. `finetune validate-data` shows which"


def context_length(files: ModelFiles) -> int | None:
    """The most tokens that the model was made for, if its config says."""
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
        raise BadData(f"{source.name} has no target tokens: {cause}.")
    largest = entry.summary["largest_token"]
    if largest >= vocab_size:
        advice = "Use the model's own tokenizer"
        if vocab_size == V1_SIZE:
            advice = extension_advice(files)
        raise UserError(
            f"{source.name} needs token {largest}, and the model has only {vocab_size:,}. {advice}."
        )


def check_skipped(source: Source, entry: TokenCache, max_share: float) -> None:
    """By source, or a large one would hide that a small one is all but lost."""
    counts = skipped_records([(source, entry)])
    skipped = counts["bad"] + counts["too_long"]
    if skipped / counts["of"] <= max_share:
        return
    causes = Causes()
    for problem in entry.problems():
        causes.add(source.files[problem.file], problem.line, problem.cause)
    remedies = []
    if counts["bad"]:
        remedies.append(f"mend the {counts['bad']:,} bad one(s)")
    if counts["too_long"]:
        remedies.append(f"raise seq_len for the {counts['too_long']:,} long one(s)")
    verdict = (
        f"{source.name}: {skipped:,} of {counts['of']:,} records ({skipped / counts['of']:.1%}) "
        f"would be skipped, and data.max_bad_share is {max_share:g}. "
        f"Raise that, or {' and '.join(remedies)}."
    )
    raise BadData("\n".join([verdict, *causes.messages()]))


def check_columns(columns: dict[str, str], entries: Entries) -> None:
    for ours, theirs in columns.items():
        if ours in ("role", "content"):  # these name a message's fields, not a record's
            continue
        if not any(f"column {ours}" in entry.summary["notes"] for _, entry in entries):
            raise BadData(
                f"data.columns.{ours}: no record has a field named {brief(theirs, 60)}. "
                "Check the name."
            )


def warn_of_long_samples(entries: Entries, context: int | None) -> None:
    if context is None:
        return
    lengths = np.concatenate([entry.index["length"] for _, entry in entries])
    if count := np.count_nonzero(lengths > context):
        log.warning(
            f"{count:,} sample(s) are longer than the model's context of {context:,} tokens "
            f"(up to {lengths.max():,}). It was not made for that: lower seq_len to {context}."
        )
