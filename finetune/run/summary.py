"""What a finished run prints."""

import shlex
from pathlib import Path

from finetune.errors import log
from finetune.run.metrics import read_rows
from finetune.run.retention import best_checkpoint, own_checkpoints


def summarise(run_dir: Path, run_id: str) -> None:
    if rows := read_rows(run_dir, "train"):
        log.info(f"Training loss: {rows[0]['loss']:.4f} -> {rows[-1]['loss']:.4f}")
        tokens = sum(row["tokens"] for row in rows)
        computed = sum(row["computed_tokens"] for row in rows)
        saved = max(1 - computed / tokens, 0)
        log.info(
            f"Computed {computed:,} of the logged steps' {tokens:,} tokens ({saved:.0%} saved)."
        )
    if rows := read_rows(run_dir, "eval"):
        log.info(f"Evaluation loss: {rows[0]['eval_loss']:.4f} -> {rows[-1]['eval_loss']:.4f}")
    manifests = own_checkpoints(run_dir, run_id)
    if best := best_checkpoint(manifests):
        _suggest_uses("Best", best, run_dir)
    elif manifests:
        _suggest_uses("Last", next(iter(manifests)), run_dir)
    log.info(f"Report: {run_dir / 'report.html'}")


def _suggest_uses(which: str, checkpoint: Path, run_dir: Path) -> None:
    path = shlex.quote(str(checkpoint))
    out = shlex.quote(str(run_dir / "merged"))
    log.info(f"{which} checkpoint: {checkpoint}")
    log.info(f"  Try it:    python -m utils.generate --checkpoint {path}")
    log.info(f"  Export it: python -m utils.export --checkpoint {path} --format hf --out {out}")
