"""Judges a run by its curves: whether it did any good, and what to do next."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from finetune.run.metrics import BITS_BY_SOURCE, BY_SOURCE, Row, read_rows

Kind = Literal["unknown", "worse", "overfitting", "improving", "better"]

# A change of the evaluation loss counts if it is more than both.
_NOTABLE_SHARE = 0.02
_NOTABLE_NATS = 0.01
_STILL_FALLING = 0.9  # the training loss of the last quarter, as a share of the third's
_FEW_UPDATES = 50
_MUCH_LESS_LIKELY = 1.5  # times a log-probability


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    warnings: list[str]
    next_steps: list[tuple[str, str]]  # each with its command


def _is_notably_above(higher: float, lower: float) -> bool:
    return higher - lower > max(_NOTABLE_SHARE * lower, _NOTABLE_NATS)


def _is_still_improving(evaluations: list[Row], train: list[Row]) -> bool:
    """Over its last quarter. Without an evaluation there, the training loss must tell."""
    last = evaluations[-1]
    before = [row for row in evaluations[1:] if row["step"] <= 0.8 * last["step"]]
    if before:
        return _is_notably_above(before[-1]["eval_loss"], last["eval_loss"])
    quarter = len(train) // 4
    if last["step"] < _FEW_UPDATES or not quarter:
        return last["step"] < _FEW_UPDATES
    third = fmean(row["loss"] for row in train[-2 * quarter : -quarter])
    fourth = fmean(row["loss"] for row in train[-quarter:])
    return fourth < _STILL_FALLING * third and _is_notably_above(third, fourth)


def _forgotten(earlier: dict[str, float], later: dict[str, float], figure: str) -> list[str]:
    warnings = []
    for source, before in earlier.items():
        after = later.get(source, before)
        if before and _is_notably_above(after, before):
            warnings.append(
                f"{source} got worse: its {figure} went from {before:.4f} to {after:.4f}. "
                "To keep it, train on some data like it, or lower optim.lr."
            )
    return warnings


def _displaced(first: Row, best: Row) -> list[str]:
    """A preference loss falls too if both answers get less likely, the rejected one faster."""
    before, after = (row.get("chosen_log_prob", 0.0) for row in (first, best))
    if after >= _MUCH_LESS_LIKELY * before:
        return []
    return [
        f"The chosen answers got less likely too: their log-probability went from {before:.1f} to "
        f"{after:.1f}. Read some answers. If they have drifted, set objective.sft_weight: 1, or "
        "lower optim.lr."
    ]


def _longer(run_dir: Path, run: dict[str, Any]) -> list[tuple[str, str]]:
    config = run["config"]
    if config["no_ckpt"] or not config.get("keep_optimizer", True):
        return []
    length = f"--max_steps {2 * run['data']['steps']}"
    if config["num_epochs"]:
        length = f"--num_epochs {2 * config['num_epochs']}"
    command = f"finetune train {shlex.quote(str(run_dir / 'args.yaml'))} {length}"
    if run.get("ranks", 1) > 1:
        command += f" --devices {run['ranks']}"
    return [("Train on", command)]


def verdict_of(run_dir: Path, run: dict[str, Any]) -> Verdict:
    """`run` is what run.json holds."""
    evaluations = read_rows(run_dir, "eval")
    evaluate = f"finetune evaluate --checkpoint {shlex.quote(str(run_dir))}"
    has_checkpoints = not run["config"]["no_ckpt"]
    if len(evaluations) < 2 or evaluations[0]["step"] != 0:
        text = "Nothing shows whether it got better: it was not evaluated before and after."
        scoring = [("Score it", f"{evaluate} --data HELD_OUT")] if has_checkpoints else []
        return Verdict("unknown", text, [], scoring)

    first, *later = evaluations
    last = later[-1]
    best = min(later, key=lambda row: row["eval_loss"])
    start = "the starting adapter" if run["config"].get("init_from") else "the base model"
    if best["eval_loss"] == first["eval_loss"]:
        return Verdict("worse", f"No better than {start}.", [], [])
    if best["eval_loss"] > first["eval_loss"]:
        warning = (
            f"Even the best evaluation loss, {best['eval_loss']:.4f}, is worse than {start}'s "
            f"{first['eval_loss']:.4f}. Lower optim.lr, or check that the evaluation data is like "
            "the training data."
        )
        return Verdict("worse", f"Worse than {start}.", [warning], [_lower_rates(run_dir, run)])

    if best is not last:
        evaluate += " --step best"
    scoring = [("Score it", evaluate)] if has_checkpoints else []
    warnings = _forgotten(first.get(BY_SOURCE, {}), best.get(BY_SOURCE, {}), "loss")
    warnings += _displaced(first, best)
    # New tokens set a model back at first, so a falling loss says little.
    original = run.get("original", {})
    if (to_beat := original.get("bits_per_byte")) and (bits := best.get("bits_per_byte")):
        start = f"the original model ({bits:.4f} bits a byte, against {to_beat:.4f})"
        if bits >= to_beat:
            remedy = "The new tokens have not paid off yet. Train on more text, or learn fewer."
            longer = _longer(run_dir, run) if best is last else []
            return Verdict("worse", f"Worse than {start}.", [remedy], scoring + longer)
        warnings = _forgotten(original["by_source"], best.get(BITS_BY_SOURCE, {}), "bits a byte")
    elif original:
        warnings.append(
            f"It may still be worse than {original['name']}, from before the vocabulary was "
            "extended, which was not scored."
        )
    if _is_notably_above(last["eval_loss"], best["eval_loss"]):
        text = (
            f"Overfitting since step {best['step']:,}, which is better than {start}. The "
            f"evaluation loss was {best['eval_loss']:.4f} there, and {last['eval_loss']:.4f} now."
        )
        return Verdict("overfitting", text, warnings, scoring)
    if _is_still_improving(evaluations, read_rows(run_dir, "train")):
        text = f"Better than {start}, and still improving."
        if last["step"] < _FEW_UPDATES:
            text += f" {last['step']} updates are too few for most tasks."
        return Verdict("improving", text, warnings, scoring + _longer(run_dir, run))
    return Verdict("better", f"Better than {start}, and levelling off.", warnings, scoring)


def _lower_rates(run_dir: Path, run: dict[str, Any]) -> tuple[str, str]:
    rates = ",".join(f"{run['config']['optim']['lr'] / divisor:.1g}" for divisor in (10, 3))
    config = shlex.quote(str(run_dir / "args.yaml"))
    folder = shlex.quote(f"{run_dir}-sweep")
    return "Try again", f"finetune sweep {config} --optim.lr {rates} --run_dir {folder}"
