"""What a finished run prints."""

import shlex
from pathlib import Path
from typing import Any

from finetune.errors import log
from finetune.run.metrics import Row, read_rows
from finetune.run.verdict import verdict_of
from finetune.weights.standing import best_checkpoint, own_checkpoints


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
    manifests = own_checkpoints(run_dir, run["id"])
    if best := best_checkpoint(manifests):
        _suggest_uses("Best", best, run_dir)
    elif manifests:
        _suggest_uses("Last", next(iter(manifests)), run_dir)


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
