"""What a finished run prints."""

import shlex
from pathlib import Path

from finetune.errors import log
from finetune.run.metrics import Row, read_rows
from finetune.weights.standing import best_checkpoint, own_checkpoints


def summarise(run_dir: Path, run_id: str) -> None:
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
        _warn_if_worse_than_the_base(rows)
    manifests = own_checkpoints(run_dir, run_id)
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


def _warn_if_worse_than_the_base(evaluations: list[Row]) -> None:
    first, *later = evaluations
    if first["step"] != 0 or not later:
        return
    best = min(row["eval_loss"] for row in later)
    if best > first["eval_loss"]:
        log.warning(
            f"Even the best evaluation loss, {best:.4f}, is worse than the base model's "
            f"{first['eval_loss']:.4f}. Lower optim.lr, or check that the evaluation data is like "
            "the training data."
        )


def _suggest_uses(which: str, checkpoint: Path, run_dir: Path) -> None:
    path = shlex.quote(str(checkpoint))
    out = shlex.quote(str(run_dir / "merged"))
    log.info(f"{which} checkpoint: {checkpoint}")
    log.info(f"  Try it:    finetune generate --checkpoint {path}")
    log.info(f"  Export it: finetune export --checkpoint {path} --format hf --out {out}")
