"""Writes a run's report.html: its verdict, scores, curves, sample answers, data and config."""

from pathlib import Path
from typing import Any

import yaml

from finetune.checkpoint.format import RUN_FILE, OriginalModel, RunRecord, read_record
from finetune.checkpoint.history import BY_SOURCE, Row, read_rows
from finetune.errors import NothingToLearn, UserError, brief
from finetune.io import thumbnails
from finetune.io.files import write_text
from finetune.report import rollouts, scores
from finetune.report.page import Curve, Prompt, curve, gallery, images, page, plot, table, text
from finetune.report.verdict import has_rewards, samples_answers, verdict_of
from finetune.significance import HEADINGS, is_percentage

_SHOWN_CHARACTERS = 600
_LARGEST_MATRIX = 30  # classes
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


def score_section(run_dir: Path, result: scores.Result | None) -> str:
    if result is None:
        return ""
    claims = "".join(f"<li>{text(claim)}</li>" for claim in scores.claims(result))
    remarks = "<br>".join(map(text, scores.remarks(result)))
    return f"""<h2>Scores</h2>{_bars(result)}<ul>{claims}</ul>
{table(*scores.table(result))}<p>{remarks}</p>
{_classes(result["models"][-1])}
{_examples(run_dir, result)}"""


def _bars(result: scores.Result) -> str:
    """Draws the deciding score of every model and baseline, each with its interval."""
    name = result.get("metric")
    if not name or not is_percentage(name):
        header, rows = scores.baseline_table(result)
        return table(header, rows) if rows else ""
    everyone = [*result["models"], *result["baselines"]]
    everyone.sort(key=lambda model: model["role"] == "checkpoint")
    lines = []
    for model in everyone:
        value = scores.value_of(model, name)
        if value is None:
            continue
        low, high = model["intervals"][name]
        kind = "bar tuned" if model["role"] == "checkpoint" else "bar"
        lines.append(
            f"<span>{text(scores.title(model))}</span>"
            f'<span class="track"><span class="{kind}" style="width: {value:.1%}"></span>'
            f'<span class="interval" style="left: {low:.1%}; width: {high - low:.1%}"></span>'
            f'</span><span class="value">{scores.cell(model, name)}</span>'
        )
    bars = f'<div class="bars">{"".join(lines)}</div>'
    return f"<figure><figcaption>{HEADINGS[name]}</figcaption>{bars}</figure>" if lines else ""


def _classes(model: dict[str, Any]) -> str:
    if "classes" not in model:
        return ""
    section = f"<h2>Classes</h2><p>By the most probable label of {text(scores.title(model))}.</p>"
    section += _matrix(model)
    for header, rows in (scores.confusion_table(model), scores.class_table(model)):
        section += f"<p></p>{table(header, rows)}" if rows else ""
    return f"{section}<h2>Choosing a threshold</h2>{table(*scores.coverage_table(model))}"


def _matrix(model: dict[str, Any]) -> str:
    """Draws the confusion matrix, of only the weakest classes if there are many."""
    classes = model["classes"]
    names = sorted(sorted(classes, key=lambda name: classes[name]["f1"])[:_LARGEST_MATRIX])
    numbers = "".join(f"<th>{number}</th>" for number in range(1, len(names) + 1))
    lines = [f"<tr><th>Wanted, and across: predicted</th>{numbers}</tr>"]
    for number, wanted in enumerate(names, 1):
        cells = []
        for given in names:
            count = model["confusion"].get(wanted, {}).get(given, 0)
            colour = "42 114 200" if given == wanted else "217 100 30"
            strength = 0.15 + 0.6 * count / classes[wanted]["rows"] if count else 0
            style = f"background: rgb({colour} / {strength:.0%})"
            cells.append(f'<td style="{style}" title="{text(given)}">{count or ""}</td>')
        lines.append(f"<tr><th>{text(wanted)} <b>{number}</b></th>{''.join(cells)}</tr>")
    matrix = f'<div class="table"><table class="matrix">{"".join(lines)}</table></div>'
    if len(names) < len(classes):
        matrix += f"<p>These are the {len(names)} weakest of {len(classes)} classes.</p>"
    return matrix


def _examples(run_dir: Path, result: scores.Result) -> str:
    """Returns a table of the answers that changed, those that got worse first."""
    rows = []
    header: list[str] = []
    for example in sorted(result["examples"], key=lambda one: one["change"] == "better"):
        texts = scores.example_texts(result, example)
        header = ["", *map(str.capitalize, texts)]
        change = example["change"]
        if scores.has_several_checkpoints(result):
            change += f": {example['model']}"
        prompt, *answers = (brief(part, _SHOWN_CHARACTERS) for part in texts.values())
        rows.append([change, Prompt(run_dir, example, prompt), *answers])
    return f"<h2>Answers</h2>{table(header, rows)}" if rows else ""


def read_run(run_dir: Path) -> RunRecord:
    if not (run_dir / RUN_FILE).is_file():
        raise UserError(f"{run_dir} has no run.json. Give the run_dir of a run that has started.")
    record = read_record(run_dir)
    if "id" not in record:
        raise UserError(f"{run_dir} holds no run yet: its launch has not passed its checks.")
    return record


def write_report(run_dir: Path, out: Path | None = None) -> Path:
    record = read_run(run_dir)
    train = read_rows(run_dir, "train")
    evaluations = read_rows(run_dir, "eval")
    config = yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True)
    body = f"""<p>{text(record["model"])}<br>{_summary(record, train, evaluations)}</p>
{_verdict(run_dir, record)}
{score_section(run_dir, scores.latest(run_dir))}
{_plots(train, evaluations, record)}
{rollouts.answers_section(run_dir, read_rows(run_dir, "rollouts"))}
{_samples(run_dir, read_rows(run_dir, "samples"))}
{_data(record)}
<h2>Config</h2><pre>{text(config)}</pre>"""
    path = out or run_dir / "report.html"
    write_text(path, page(run_dir.resolve().name, body))
    return path


def _verdict(run_dir: Path, record: RunRecord) -> str:
    if not record.get("finished"):
        error = record.get("error")
        if error and error["kind"] == NothingToLearn.kind:
            return f'<div class="verdict bad"><p>{text(error["message"])}</p></div>'
        return ""
    verdict = verdict_of(run_dir, record)
    lines = [f"<strong>{text(verdict.text)}</strong>", *map(text, verdict.warnings)]
    lines += [f"{purpose}: <code>{text(command)}</code>" for purpose, command in verdict.next_steps]
    looks = {"better": "", "improving": "", "close": " unsure", "unknown": " unsure"}
    kind = "verdict" + looks.get(verdict.kind, " bad")
    return f'<div class="{kind}">{"".join(f"<p>{line}</p>" for line in lines)}</div>'


def _summary(record: RunRecord, train: list[Row], evaluations: list[Row]) -> str:
    steps = record["data"]["steps"]
    if record.get("finished"):
        last_step = record.get("last_step", steps)
        summary = f"Finished {steps:,} steps."
        if last_step < steps:
            summary = f"Stopped early, at step {last_step:,} of {steps:,}."
    else:
        reached = train[-1]["step"] if train else 0
        summary = f"At step {reached} of {steps:,} steps."
    summary += f" {record['trainable']:,} of {record['total']:,} parameters train."
    if train and "idle_experts" in (last := train[-1]):
        summary += (
            f" At step {last['step']:,}, {last['idle_experts']:,} of {last['experts']:,} experts "
            "got no tokens."
        )
        if "busiest_rank_share" in last:
            summary += (
                f" A block's busiest rank got {last['busiest_rank_share']:.1%} of its tokens "
                f"on average, where {last['even_rank_share']:.1%} is even."
            )
    if evaluations:
        name, key = "Evaluation loss", "eval_loss"
        if has_rewards(record):
            name, key = "Held-out reward", "eval_reward"
        ends = evaluations[:1] + evaluations[1:][-1:]
        summary += f" {name} {' → '.join(f'{row[key]:.4f}' for row in ends)}."
    return summary


def _by_source(evaluations: list[Row], key: str) -> list[Curve]:
    curves = []
    for source in evaluations[-1].get(key, {}) if evaluations else []:
        rows = [{"step": row["step"], key: row.get(key, {}).get(source)} for row in evaluations]
        curves.append(curve(rows, key, name=source))
    return curves


def _bits(evaluations: list[Row], original: OriginalModel | None) -> list[Curve]:
    """Returns the bits-per-byte curves, which add to the loss only after a vocabulary extension."""
    if not original or not evaluations:
        return []
    level = [{**original, "step": row["step"]} for row in (evaluations[0], evaluations[-1])]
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


def _expert_plots(train: list[Row]) -> list[str]:
    experts = max((row.get("experts", 0) for row in train), default=0)
    shares = curve(train, "busiest_rank_share", "this run"), curve(train, "even_rank_share", "even")
    return [
        plot(f"Experts with no tokens, of {experts:,}", curve(train, "idle_experts")),
        plot("Busiest rank's share of the routed tokens", *shares),
        plot("Load-balancing loss", curve(train, "aux_loss"), from_zero=False),
    ]


def _plots(train: list[Row], evaluations: list[Row], record: RunRecord) -> str:
    metric = next((row["metric"] for row in evaluations if "metric" in row), "")
    scored = curve(evaluations, "score")
    title = f"{HEADINGS.get(metric, metric)}, held out"
    figures = []
    if not (has_rewards(record) and metric == "reward"):
        figures.append(plot(title, scored, from_zero=is_percentage(metric)))
    if has_rewards(record):
        figures += rollouts.reward_plots(train, evaluations)
    else:
        losses = curve(train, "loss", "training"), curve(evaluations, "eval_loss", "evaluation")
        figures.append(plot("Loss", *losses))
    figures += [
        *rollouts.answer_plots(train, evaluations),
        plot("Evaluation loss by source", *_by_source(evaluations, BY_SOURCE)),
        plot("Bits a byte", *_bits(evaluations, record.get("original")), from_zero=False),
        *_preference_plots(train, evaluations),
        *_expert_plots(train),
        plot("Learning rate", curve(train, "lr")),
        plot("Tokens a second", curve(train, "wps")),
        plot("Gradient norm", curve(train, "grad_norm")),
    ]
    return gallery(figures)


def _samples(run_dir: Path, rows: list[Row]) -> str:
    if not rows:
        return ""
    by_prompt: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        changes = by_prompt.setdefault((row["prompt"], *thumbnails.names_in(row)), [])
        if not changes or changes[-1]["answer"] != row["answer"]:
            changes.append(row)
    section = "<h2>Sample answers</h2>"
    for first, *later in by_prompt.values():
        answers = [[row["step"], row["answer"]] for row in (first, *later)]
        section += f"<h3>{text(first['prompt'])}</h3>{images(run_dir, first)}"
        section += table(["From step", "Answer"], answers)
    return section


def _data(record: RunRecord) -> str:
    data = record["data"]
    hidden = ("targets", "pack_fill") if samples_answers(record) else ()
    columns = [column for column in _SOURCE_COLUMNS if column not in hidden]
    header = [column.replace("_", " ").capitalize() for column in columns]
    rows = [[source.get(column, "") for column in columns] for source in data["sources"]]
    warnings = "".join(f"<li>{text(warning)}</li>" for warning in data["warnings"])
    return f"<h2>Data</h2>{table(header, rows)}\n<ul>{warnings}</ul>"
