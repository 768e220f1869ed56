"""What a finished run prints."""

import shlex
from pathlib import Path
from typing import Any

from finetune.errors import log
from finetune.evidence.wording import in_a_sentence, number
from finetune.run.metrics import Row, read_rows
from finetune.run.verdict import verdict_of
from finetune.weights.standing import best_of_run


def summarise(run_dir: Path, run: dict[str, Any]) -> None:
    """`run` is what run.json holds."""
    if rows := read_rows(run_dir, "train"):
        log.info(f"Training loss: {rows[0]['loss']:.4f} -> {rows[-1]['loss']:.4f}")
        tokens = sum(row["tokens"] for row in rows)
        computed = sum(row["computed_tokens"] for row in rows)
        saved = max(1 - computed / tokens, 0)
        log.info(
            f"Computed {computed:,} of the logged steps' {tokens:,} tokens ({saved:.0%} saved)."
        )
        _warn_of_skipped_steps(rows[-1])
    if rows := read_rows(run_dir, "eval"):
        log.info(f"Evaluation loss: {rows[0]['eval_loss']:.4f} -> {rows[-1]['eval_loss']:.4f}")
        if scored := [row for row in rows if "score" in row]:
            name = scored[-1]["metric"]
            before, after = (number(name, row["score"]) for row in (scored[0], scored[-1]))
            log.info(f"Held-out {in_a_sentence(name)}: {before} -> {after}")
        if "reward_accuracy" in rows[-1]:
            log.info(
                f"Held-out reward accuracy: {rows[-1]['reward_accuracy']:.1%}, "
                f"with a margin of {rows[-1]['reward_margin']:.3f}"
            )
    verdict = verdict_of(run_dir, run)
    log.info(f"Verdict: {verdict.text}")
    for warning in verdict.warnings:
        log.warning(warning)
    for purpose, command in verdict.next_steps:
        _suggest(purpose, command)
    if best := best_of_run(run_dir, run["id"]):
        _suggest_uses("Best" if best.evidence else "Last", best.checkpoint, run_dir)


def _warn_of_skipped_steps(last: Row) -> None:
    if "updates" not in last:
        return
    skipped = last["step"] - int(last["updates"])
    if skipped:
        log.warning(
            f"{skipped} of {last['step']} steps overflowed float16, and trained nothing. A few are "
            "usual. If they are many, lower optim.lr, or use dtype: bfloat16 or float32."
        )


def _suggest(purpose: str, command: str) -> None:
    log.info(f"  {purpose + ':':11}{command}")


def _suggest_uses(which: str, checkpoint: Path, run_dir: Path) -> None:
    path = shlex.quote(str(checkpoint))
    out = shlex.quote(str(run_dir / "merged"))
    log.info(f"{which} checkpoint: {checkpoint}")
    _suggest("Try it", f"finetune generate --checkpoint {path}")
    _suggest("Export it", f"finetune export --checkpoint {path} --format hf --out {out}")
