"""Several runs side by side: their results, their curves, and the settings that differ."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from finetune.checkpoint.format import RunRecord
from finetune.checkpoint.history import History, Row, read_rows
from finetune.config.schema import dotted
from finetune.errors import NothingToLearn, UserError, brief, log
from finetune.io.files import write_text
from finetune.report import scores
from finetune.report.page import Curve, curve, gallery, is_our_page, page, plot, table, text
from finetune.report.run_report import read_run, write_report
from finetune.report.scores import show_table
from finetune.report.verdict import has_rewards, recommended_step, verdict_of
from finetune.significance import HEADINGS, LOSS, Measurement, compare, number, sentence

_HEADINGS = (
    *("Run", "Step", "Score", "Held-out reward", "Training reward"),
    *("Eval loss", "Training loss", "Outcome"),
)
# Two runs' rewards mean the same only if these keys do.
_REWARD_KEYS = ("rewards", "reward_weights", "answer_regex", "environment")
_OUTCOMES = {
    "unknown": "finished",
    "flat": "nothing to learn",
    "worse": "worse",
    "close": "too close to call",
    "overfitting": "overfitting",
    "declining": "getting worse",
    "improving": "better, and may improve",
    "better": "better",
}


@dataclass(frozen=True)
class RunResults:
    """A run's record and metrics, under its name in a comparison."""

    name: str
    folder: Path
    record: RunRecord
    train: list[Row]
    evaluations: list[Row]

    @staticmethod
    def of(name: str, folder: Path) -> "RunResults":
        record = read_run(folder)
        return RunResults(
            name, folder, record, read_rows(folder, "train"), read_rows(folder, "eval")
        )

    @cached_property
    def history(self) -> History:
        return History.of(self.folder, self.record["id"])

    @cached_property
    def best(self) -> Row | None:
        """Returns the evaluation row of the step that the run folder stands for."""
        step = recommended_step(self.folder, self.record, self.history)
        trained = [row for row in self.evaluations if row["step"] > 0]
        last = trained[-1] if trained else None
        return next((row for row in trained if row["step"] == step), last)

    @property
    def outcome(self) -> str:
        if self.record.get("finished"):
            return _OUTCOMES[verdict_of(self.folder, self.record).kind]
        if step := self.record.get("diverged_at"):
            return f"diverged at step {step:,}"
        if self.record.get("status") == "failed":
            error = self.record.get("error")
            return _OUTCOMES["flat"] if error and error["kind"] == NothingToLearn.kind else "failed"
        return "unfinished"

    def cells(self) -> dict[str, str]:
        """Returns its row of the results, by heading."""

        def cell(row: Row, key: str) -> str:
            return "" if row.get(key) is None else f"{row[key]:.4f}"

        best = self.best or {}
        last = self.train[-1] if self.train else {}
        cells = {"Run": self.name, "Step": f"{best['step']:,}" if best else ""}
        if not has_rewards(self.record) or best.get("metric", "reward") != "reward":
            cells["Score"] = number(best["metric"], best["score"]) if "score" in best else ""
        if has_rewards(self.record):
            cells["Held-out reward"] = cell(best, "eval_reward")
            cells["Training reward"] = cell(last, "reward")
        else:
            cells |= {"Eval loss": cell(best, "eval_loss"), "Training loss": cell(last, "loss")}
        return cells | {"Outcome": self.outcome}


def _results(runs: list[RunResults]) -> scores.Table:
    rows = [run.cells() for run in runs]
    header = [name for name in _HEADINGS if any(name in row for row in rows)]
    return header, [[row.get(name, "") for name in header] for row in rows]


def show_results(runs: list[RunResults]) -> None:
    show_table(*_results(runs))
    if warning := _caveat(runs):
        log.warning(warning)


def _differ_in(runs: list[RunResults], *keys: str) -> bool:
    identities = [run.record["identity"] for run in runs]
    return any(len({str(one.get(f"objective.{key}")) for one in identities}) > 1 for key in keys)


def _caveat(runs: list[RunResults]) -> str | None:
    evaluated_on = {str(run.record["identity"]["evaluation data"]) for run in runs if run.best}
    if len({run.record["identity"].get("objective", "sft") for run in runs}) > 1:
        return "These runs have different objectives, so their losses don't compare."
    by_reward = has_rewards(runs[0].record)
    if by_reward and _differ_in(runs, *_REWARD_KEYS):
        return "These runs have different rewards. To rank them by one score, set metrics."
    if len(evaluated_on) > 1:
        figures = "rewards" if by_reward else "losses"
        return (
            f"These runs were evaluated on different samples, so their {figures} may not compare."
        )
    if by_reward and _differ_in(runs, "temperature"):
        return (
            "Each run's held-out answers are sampled at its own temperature, which favours a low "
            "one. `finetune evaluate` compares greedy answers."
        )
    return None


def _shared_measurements(runs: list[RunResults]) -> list[Measurement] | None:
    """Returns each run's best step by one figure on one set of records: a score, or the loss."""
    steps = [run.best["step"] if run.best else 0 for run in runs]
    by_run = [
        {(series.last.figure, series.last.eval_set): series for series in run.history.having(step)}
        for run, step in zip(runs, steps, strict=True)
    ]
    shared = [key for key in by_run[0] if all(key in series for series in by_run)]
    if _differ_in(runs, *_REWARD_KEYS):
        shared = [key for key in shared if key[0] != "reward"]
    keys = [key for key in shared if any(series[key].is_telling_score for series in by_run)]
    keys += [key for key in shared if key[0] == LOSS and not _caveat(runs)]
    keys += [key for key in shared if key[0] == "reward"]  # which may never have left zero
    if not keys:
        return None
    found = [series[keys[0]].steps[step] for series, step in zip(by_run, steps, strict=True)]
    count = min(len(measurement.sums) for measurement in found)
    return [measurement.first(count) for measurement in found]


def ranking(runs: list[RunResults]) -> tuple[RunResults | None, str]:
    """Returns the finished run that leads, if any, and a sentence that says how sure that is."""
    runs = [run for run in runs if run.record.get("finished") and run.best]
    if len(runs) < 2:
        return (runs[0], f"Only {runs[0].name} finished and was evaluated.") if runs else (None, "")
    measurements = _shared_measurements(runs)
    if measurements is None:
        return None, "None is called the best, since they share no figure on the same records."
    pairs = zip(runs, measurements, strict=True)
    # Of equal scores, the one with the lower loss leads.
    (leader, ours), *others = sorted(
        pairs, key=lambda pair: (-pair[1].merit, pair[0].best and pair[0].best["eval_loss"])
    )
    tests = [(run, compare(ours, theirs, candidates=len(others))) for run, theirs in others]
    close = [(run, test) for run, test in tests if test.outcome != "better"]
    if not close:
        run, test = tests[0]
        return leader, f"Best: {leader.name}. {sentence(test, run.name)}"
    text = f"{leader.name} leads. {sentence(close[0][1], close[0][0].name)}"
    if len(close) > 1:
        text += f" Nor is it shown to beat {', '.join(run.name for run, _ in close[1:])}."
    return leader, text


def _differences(runs: list[RunResults]) -> tuple[list[str], list[list[str]]]:
    configs = [dict(dotted(run.record["config"])) for run in runs]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [json.dumps(config.get(key), ensure_ascii=False) for config in configs]
        if len(set(values)) > 1 and key != "run_dir":
            rows.append([key, *(brief(value.strip('"'), 80) for value in values)])
    return ["Setting", *(run.name for run in runs)], rows


def _scores(runs: list[RunResults]) -> str:
    """Returns a table of the scores of the last checkpoint in each run's latest evaluation."""
    latest = {run.name: result for run in runs if (result := scores.latest(run.folder))}
    rows = []
    models = [result["models"][-1] for result in latest.values()]
    for name in scores.figure_names(models):
        rows.append([HEADINGS.get(name, name), *(scores.cell(model, name) for model in models)])
    return f"<h2>Scores</h2>{table(['', *latest], rows)}" if rows else ""


def write_comparison(runs: list[RunResults], path: Path) -> None:
    def curves(chosen: list[RunResults], kind: str, key: str, first_step: int = 0) -> list[Curve]:
        """Returns a curve for every run, so that each keeps its colour in all the plots."""
        lines = []
        for run in runs:
            rows = {"train": run.train, "eval": run.evaluations}[kind] if run in chosen else []
            lines.append(curve([row for row in rows if row["step"] >= first_step], key, run.name))
        return lines

    by_reward = [run for run in runs if has_rewards(run.record)]
    by_loss = [run for run in runs if not has_rewards(run.record)]
    scored = [run for run in runs if "Score" in run.cells()]
    plots = [
        plot("Score", *curves(scored, "eval", "score"), from_zero=False),
        plot("Held-out reward", *curves(by_reward, "eval", "eval_reward"), from_zero=False),
        plot("Training reward", *curves(by_reward, "train", "reward"), from_zero=False),
        plot("Evaluation loss", *curves(by_loss, "eval", "eval_loss", 1), from_zero=False),
        plot("Training loss", *curves(by_loss, "train", "loss")),
        plot("Tokens an answer", *curves(runs, "train", "answer_tokens")),
        plot("Learning rate", *(curve(run.train, "lr", run.name) for run in runs)),
        plot("Gradient norm", *(curve(run.train, "grad_norm", run.name) for run in runs)),
    ]
    header, rows = _differences(runs)
    results = table(*_results(runs))
    body = f"""{results}<p>{text(ranking(runs)[1])} {text(_caveat(runs) or "")}</p>
{_scores(runs)}
{gallery(plots)}
<h2>Settings that differ</h2>{table(header, rows) if rows else "<p>None.</p>"}"""
    write_text(path, page(f"{len(runs)} runs", body))


def report_on(run_dirs: list[Path], out: Path | None) -> Path:
    """Writes one run's report, or a comparison of several, and returns its path."""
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
    # Each run is named by the part of its path that it does not share with the others.
    common = os.path.commonpath([run_dir.resolve().parent for run_dir in run_dirs])
    runs = [RunResults.of(str(folder.resolve().relative_to(common)), folder) for folder in run_dirs]
    show_results(runs)
    log.info(ranking(runs)[1])
    write_comparison(runs, out)
    return out
