"""A run's report.html."""

from pathlib import Path
from typing import Any

import yaml

from finetune.errors import UserError
from finetune.evidence.wording import HEADINGS, is_percentage
from finetune.files import read_json, write_text
from finetune.run import scores
from finetune.run.metrics import BY_SOURCE, Row, read_rows
from finetune.run.page import page, table, text
from finetune.run.plots import Curve, curve, gallery, plot
from finetune.run.score_section import score_section
from finetune.run.verdict import verdict_of
from finetune.weights.state import RUN_FILE

_SOURCE_COLUMNS = (
    "source",
    "role",
    "records",
    "tokens",
    "targets",
    "median",
    "longest",
    "duplicates",
    "pack_fill",
    "epochs",
)


def read_run(run_dir: Path) -> dict[str, Any]:
    if not (run_dir / RUN_FILE).is_file():
        raise UserError(f"{run_dir} has no run.json. Give the run_dir of a run that has started.")
    run = read_json(run_dir / RUN_FILE)
    if "id" not in run:
        raise UserError(f"{run_dir} holds no run yet: its launch has not passed its checks.")
    return run


def write_report(run_dir: Path, out: Path | None = None) -> Path:
    run = read_run(run_dir)
    train = read_rows(run_dir, "train")
    evaluations = read_rows(run_dir, "eval")
    config = yaml.safe_dump(run["config"], sort_keys=False, allow_unicode=True)
    body = f"""<p>{text(run["model"])}<br>{_facts(run, train, evaluations)}</p>
{_verdict(run_dir, run)}
{score_section(scores.latest(run_dir))}
{_plots(train, evaluations, run.get("original", {}))}
{_samples(read_rows(run_dir, "samples"))}
{_data(run["data"])}
<h2>Config</h2><pre>{text(config)}</pre>"""
    path = out or run_dir / "report.html"
    write_text(path, page(run_dir.resolve().name, body))
    return path


def _verdict(run_dir: Path, run: dict[str, Any]) -> str:
    if not run.get("finished"):
        return ""
    verdict = verdict_of(run_dir, run)
    lines = [f"<strong>{text(verdict.text)}</strong>", *map(text, verdict.warnings)]
    lines += [f"{purpose}: <code>{text(command)}</code>" for purpose, command in verdict.next_steps]
    looks = {"worse": " bad", "overfitting": " bad", "close": " unsure", "unknown": " unsure"}
    kind = "verdict" + looks.get(verdict.kind, "")
    return f'<div class="{kind}">{"".join(f"<p>{line}</p>" for line in lines)}</div>'


def _facts(run: dict[str, Any], train: list[Row], evaluations: list[Row]) -> str:
    steps = run["data"]["steps"]
    if run.get("finished"):
        last_step = run.get("last_step", steps)
        facts = f"Finished {steps:,} steps."
        if last_step < steps:
            facts = f"Stopped early, at step {last_step:,} of {steps:,}."
    else:
        reached = train[-1]["step"] if train else 0
        facts = f"At step {reached} of {steps:,} steps."
    facts += f" {run['trainable']:,} of {run['total']:,} parameters train."
    if evaluations:
        first = evaluations[0]["eval_loss"]
        last = evaluations[-1]["eval_loss"]
        facts += f" Evaluation loss {first:.4f} → {last:.4f}."
    return facts


def _by_source(evaluations: list[Row], key: str) -> list[Curve]:
    curves = []
    for source in evaluations[-1].get(key, {}) if evaluations else []:
        rows = [{"step": row["step"], key: row.get(key, {}).get(source)} for row in evaluations]
        curves.append(curve(rows, key, name=source))
    return curves


def _bits(evaluations: list[Row], original: dict[str, Any]) -> list[Curve]:
    """Only after an extension do they say more than the loss."""
    if not original or not evaluations:
        return []
    level = [original | {"step": row["step"]} for row in (evaluations[0], evaluations[-1])]
    return [
        curve(evaluations, "bits_per_byte", name="this run"),
        curve(level, "bits_per_byte", name="the original model"),
    ]


def _preference_plots(train: list[Row], evaluations: list[Row]) -> list[str]:
    def both(key: str, prefix: str = "") -> list[Curve]:
        roles = {"training": train, "evaluation": evaluations}
        return [curve(rows, key, name=prefix + role) for role, rows in roles.items()]

    sides = [*both("chosen_log_prob", "chosen, "), *both("rejected_log_prob", "rejected, ")]
    return [
        plot("Reward accuracy", *both("reward_accuracy")),
        plot("Reward margin", *both("reward_margin"), from_zero=False),
        plot("Log-probability of an answer", *sides, from_zero=False),
    ]


def _plots(train: list[Row], evaluations: list[Row], original: dict[str, Any]) -> str:
    training_loss = curve(train, "loss", name="training")
    evaluation_loss = curve(evaluations, "eval_loss", name="evaluation")
    metric = next((row["metric"] for row in evaluations if "metric" in row), "")
    scored = curve(evaluations, "score")
    figures = [
        plot(f"{HEADINGS.get(metric, metric)}, held out", scored, from_zero=is_percentage(metric)),
        plot("Loss", training_loss, evaluation_loss),
        plot("Evaluation loss by source", *_by_source(evaluations, BY_SOURCE)),
        plot("Bits a byte", *_bits(evaluations, original), from_zero=False),
        *_preference_plots(train, evaluations),
        plot("Learning rate", curve(train, "lr")),
        plot("Tokens a second", curve(train, "wps")),
        plot("Gradient norm", curve(train, "grad_norm")),
    ]
    return gallery(figures)


def _samples(rows: list[Row]) -> str:
    if not rows:
        return ""
    by_prompt: dict[str, list[list[Any]]] = {}
    for row in rows:
        answers = by_prompt.setdefault(row["prompt"], [])
        if not answers or answers[-1][1] != row["answer"]:
            answers.append([row["step"], row["answer"]])
    section = "<h2>Sample answers</h2>"
    for prompt, answers in by_prompt.items():
        section += f"<h3>{text(prompt)}</h3>"
        section += table(["From step", "Answer"], answers)
    return section


def _data(data: dict[str, Any]) -> str:
    header = [column.replace("_", " ").capitalize() for column in _SOURCE_COLUMNS]
    rows = []
    for source in data["sources"]:
        rows.append([source.get(column, "") for column in _SOURCE_COLUMNS])
    warnings = "".join(f"<li>{text(warning)}</li>" for warning in data["warnings"])
    return f"<h2>Data</h2>{table(header, rows)}\n<ul>{warnings}</ul>"
