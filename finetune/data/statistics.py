"""What the data holds, and what the config will do with it."""

import itertools
from typing import Any

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.packing import Part, epoch_packs
from finetune.tokenizer.codec import Codec
from model.batch import forest

_NOTES = {
    "bad": "are bad, and are left out",
    "truncated": "are longer than seq_len, and are cut",
    "skipped_long": "are longer than seq_len, and are left out",
    "targetless": "have no target token, and are left out",
    "joined": "are joined without a chat template, since the model has none",
    "trimmed": "end with unanswered turns, which are trimmed",
    "special_text": "hold the text of a special token in their content",
    "text_before_call": "have text before a tool call, which mistral-common can't send to this model when serving",
    "reasoning_dropped": "have reasoning that this model's chat format leaves out (see chat_template)",
}
_SAMPLED_PACKS = 200
_MANY_EPOCHS, _FEW_STEPS = 20, 10


def _record_digests(part: Part) -> np.ndarray:
    return part.column("digest")[np.unique(part.column("record"), return_index=True)[1]]


def _part_row(part: Part, pack_size: int, role: str) -> dict[str, Any]:
    lengths, digests = part.column("length"), _record_digests(part)
    packs = list(itertools.islice(epoch_packs(part, pack_size, 0), _SAMPLED_PACKS + 1))
    full = packs[:-1] or packs  # an epoch's last pack takes what is left
    computed = sum(len(forest(pack.samples(), share=True)) for pack in full[:20])
    return {
        "source": part.source.name,
        "role": role,
        "files": len(part.source.files),
        "records": len(digests),
        "samples": len(lengths),
        "tokens": part.tokens,
        "targets": part.targets,
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "duplicates": len(digests) - len(np.unique(digests)),
        "pack_fill": sum(pack.tokens for pack in full) / (len(full) * pack_size),
        "shared": 1 - computed / sum(pack.tokens - len(pack.rows) for pack in full[:20]),
    }


def statistics(data: Dataset, packs_per_step: int) -> dict[str, Any]:
    config, steps = data.config, data.steps(packs_per_step)
    rows = [_part_row(part, config.pack_size, "train") for part in data.train]
    total_weight = sum(part.source.weight for part in data.train)
    # A source's packs hold this many tokens on average; its last, part-filled one matters when it is small.
    per_pack = [
        row["tokens"] / np.ceil(row["tokens"] / (row["pack_fill"] * config.pack_size) - 1e-9)
        for row in rows
    ]
    shares = [part.source.weight / total_weight for part in data.train]
    trained = (
        steps
        * packs_per_step
        / (sum(share / size for share, size in zip(shares, per_pack, strict=True)) or 1)
    )
    for row, share in zip(rows, shares, strict=True):
        row["epochs"] = config.num_epochs or float(trained * share / row["tokens"])
    rows += [_part_row(part, config.pack_size, "eval") for part in data.evaluation]

    warnings = [
        f"{source.name}: {count:,} of {entry.summary['notes']['records']:,} records {text}."
        for source, entry in data.sources
        for note, text in _NOTES.items()
        if (count := entry.summary["notes"].get(note))
    ]
    for source, entry in data.sources:
        notes = entry.summary["notes"]
        if 0 < notes.get("texts", 0) < notes.get("records", 0) - notes.get("bad", 0):
            warnings.append(
                f"{source.name} holds {notes['texts']:,} plain texts among its conversations, and trains all their "
                "tokens. Check for a stray .txt file."
            )
    overlap = 0
    if data.train and data.evaluation:
        train, held = (
            np.concatenate([_record_digests(p) for p in parts])
            for parts in (data.train, data.evaluation)
        )
        overlap = int(np.isin(held, train).sum())
    if overlap:
        warnings.append(
            f"{overlap:,} evaluation records are also in the training data, so the evaluation loss flatters."
        )
    for row in rows[: len(data.train)]:
        if row["epochs"] > _MANY_EPOCHS:
            warnings.append(
                f"{row['source']} is trained {row['epochs']:,.0f} times over, which invites memorising."
            )
        elif row["epochs"] < 0.05:
            warnings.append(
                f"Only {row['epochs']:.1%} of {row['source']} is trained on. Set num_epochs to use it all."
            )
    if config.num_epochs and steps < _FEW_STEPS:
        warnings.append(
            f"The run has only {steps} steps. Lower seq_len, batch_size or num_microbatches for more."
        )
    if config.data.has_eval and config.no_eval is None and not config.evaluates:
        warnings.append(
            "data.eval_instruct_data is set, but evaluation is off. Set no_eval: false."
        )
    return {
        "sources": rows,
        "steps": steps,
        "packs_per_step": packs_per_step,
        "overlap": overlap,
        "warnings": warnings,
    }


def summary_lines(stats: dict[str, Any]) -> list[str]:
    return [
        f"{row['role'].capitalize()} {row['source']}: {row['records']:,} records in {row['files']:,} file(s) "
        f"({row['duplicates']:,} duplicates), "
        f"{row['tokens']:,} tokens, {row['targets']:,} targets; lengths {row['shortest']:,} to {row['longest']:,}, "
        f"median {row['median']:,}; packs {row['pack_fill']:.0%} full; sharing prefixes saves {row['shared']:.0%}"
        + (f"; {row['epochs']:.3g} epochs" if "epochs" in row else "")
        for row in stats["sources"]
    ]


def marked_text(codec: Codec, tokens: np.ndarray, is_target: np.ndarray) -> list[tuple[str, bool]]:
    """A sample's text in stretches, each with whether it is trained."""
    cuts = [0, *(np.flatnonzero(np.diff(is_target)) + 1).tolist(), len(tokens)]
    stretches = []
    for start, stop in itertools.pairwise(cuts):
        before = codec.decode(
            tokens[max(start - 1, 0) : start].tolist()
        )  # a decoder may drop a leading space
        text = codec.decode(tokens[max(start - 1, 0) : stop].tolist())
        text = (
            text[len(before) :]
            if text.startswith(before)
            else codec.decode(tokens[start:stop].tolist())
        )
        stretches.append((text, bool(is_target[start])))
    return stretches
