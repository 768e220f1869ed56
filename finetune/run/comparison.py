"""Several runs side by side: their results, their curves, and the settings that differ."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.schema import dotted
from finetune.errors import UserError, brief, log
from finetune.files import write_text
from finetune.run import scores
from finetune.run.metrics import Row, read_rows
from finetune.run.page import is_our_page, page, table, text
from finetune.run.plots import curve, gallery, plot
from finetune.run.report import read_run, write_report
from finetune.run.tables import show_table
from finetune.run.verdict import verdict_of

_HEADER = ["Run", "Best eval loss", "At step", "Last eval loss", "Training loss", "Outcome"]
_OUTCOMES = {
    "unknown": "finished",
    "worse": "no better than at the start",
    "overfitting": "overfitting",
    "improving": "still improving",
    "better": "levelling off",
}


@dataclass(frozen=True)
class Standing:
    name: str
    folder: Path
    run: dict[str, Any]  # what run.json holds
    train: list[Row]
    evaluations: list[Row]

    @staticmethod
    def of(name: str, folder: Path) -> "Standing":
        run = read_run(folder)
        return Standing(name, folder, run, read_rows(folder, "train"), read_rows(folder, "eval"))

    @property
    def best(self) -> Row | None:
        trained = [row for row in self.evaluations if row["step"] > 0]
        return min(trained, key=lambda row: row["eval_loss"], default=None)

    @property
    def outcome(self) -> str:
        if self.run.get("finished"):
            return _OUTCOMES[verdict_of(self.folder, self.run).kind]
        if step := self.run.get("diverged_at"):
            return f"diverged at step {step:,}"
        if self.run.get("status") == "failed":
            return "failed"
        return "unfinished"

    def cells(self) -> list[str]:
        evaluated = ["", "", ""]
        if best := self.best:
            last = self.evaluations[-1]["eval_loss"]
            evaluated = [f"{best['eval_loss']:.4f}", f"{best['step']:,}", f"{last:.4f}"]
        loss = f"{self.train[-1]['loss']:.4f}" if self.train else ""
        return [self.name, *evaluated, loss, self.outcome]


def standings(run_dirs: list[Path]) -> list[Standing]:
    """Each is named by what its path does not share with the others'."""
    common = os.path.commonpath([run_dir.resolve().parent for run_dir in run_dirs])
    return [Standing.of(str(folder.resolve().relative_to(common)), folder) for folder in run_dirs]


def results(runs: list[Standing]) -> tuple[list[str], list[list[str]]]:
    return _HEADER, [run.cells() for run in runs]


def caveat(runs: list[Standing]) -> str | None:
    evaluated_on = {str(run.run["identity"]["evaluation data"]) for run in runs if run.best}
    if len({run.run["identity"].get("objective", "sft") for run in runs}) > 1:
        return "These runs have different objectives, so their losses don't compare."
    if len(evaluated_on) > 1:
        return "These runs were evaluated on different samples, so their losses may not compare."
    return None


def differences(runs: list[Standing]) -> tuple[list[str], list[list[str]]]:
    configs = [dict(dotted(run.run["config"])) for run in runs]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [json.dumps(config.get(key), ensure_ascii=False) for config in configs]
        if len(set(values)) > 1 and key != "run_dir":
            rows.append([key, *(brief(value.strip('"'), 80) for value in values)])
    return ["Setting", *(run.name for run in runs)], rows


def _scores(runs: list[Standing]) -> str:
    """Of the last checkpoint in each one's latest evaluation."""
    latest = {run.name: result for run in runs if (result := scores.latest(run.folder))}
    rows = []
    for name, heading in scores.FIGURES.items():
        cells = [scores.cell(result["models"][-1], name) for result in latest.values()]
        if any(cells):
            rows.append([heading, *cells])
    return f"<h2>Scores</h2>{table(['', *latest], rows)}" if rows else ""


def write_comparison(runs: list[Standing], path: Path) -> None:
    trained = [[row for row in run.evaluations if row["step"] > 0] for run in runs]
    held_out = [curve(rows, "eval_loss", run.name) for run, rows in zip(runs, trained, strict=True)]
    plots = [
        plot("Evaluation loss", *held_out, from_zero=False),
        plot("Training loss", *(curve(run.train, "loss", run.name) for run in runs)),
        plot("Learning rate", *(curve(run.train, "lr", run.name) for run in runs)),
        plot("Gradient norm", *(curve(run.train, "grad_norm", run.name) for run in runs)),
    ]
    header, rows = differences(runs)
    body = f"""{table(*results(runs))}<p>{text(caveat(runs) or "")}</p>
{_scores(runs)}
{gallery(plots)}
<h2>Settings that differ</h2>{table(header, rows) if rows else "<p>None.</p>"}"""
    write_text(path, page(f"{len(runs)} runs", body))


def report_on(run_dirs: list[Path], out: Path | None) -> Path:
    """One run's report, or a comparison of several."""
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: {out} should end in .html.")
    run_dirs = list({run_dir.resolve(): run_dir for run_dir in run_dirs}.values())
    if len(run_dirs) > 1:
        out = out or Path("comparison.html")
    if out and out.exists() and not is_our_page(out):
        raise UserError(f"--out: {out} already exists, and is no report. Choose a new path.")
    if len(run_dirs) == 1:
        return write_report(run_dirs[0], out)
    assert out
    runs = standings(run_dirs)
    show_table(*results(runs))
    if warning := caveat(runs):
        log.warning(warning)
    write_comparison(runs, out)
    return out
