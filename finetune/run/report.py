"""report.html: one file, with no script and nothing to fetch."""

from html import escape
from pathlib import Path
from typing import Any

import yaml

from finetune.errors import UserError, printable
from finetune.files import read_json, write_text
from finetune.run.metrics import Row, read_rows
from finetune.run.plots import curve, plot

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h3, p, td, pre { overflow-wrap: anywhere }
h2 { margin-top: 2rem }
.plots {
  display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr))
}
figure { margin: 0 }
figcaption { font-weight: 600 }
figcaption span { font-weight: 400; margin-left: .8rem }
svg text { fill: currentColor }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td {
  text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #8884
}
td, pre { white-space: pre-wrap }
td { min-width: 4rem }
td.number { white-space: nowrap; min-width: 0 }
pre { background: #8881; padding: 1rem }
"""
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


def write_report(run_dir: Path) -> Path:
    if not (run_dir / "run.json").is_file():
        raise UserError(f"{run_dir} has no run.json. Give the run_dir of a run that has started.")
    run = read_json(run_dir / "run.json")
    train = read_rows(run_dir, "train")
    evaluations = read_rows(run_dir, "eval")
    name = _text(run_dir.resolve().name)
    config = yaml.safe_dump(run["config"], sort_keys=False, allow_unicode=True)
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}</title><style>{_STYLE}</style>
<h1>{name}</h1><p>{_text(run["model"])}<br>{_facts(run, train, evaluations)}</p>
<div class="plots">{_plots(train, evaluations)}</div>
{_samples(read_rows(run_dir, "samples"))}
{_data(run["data"])}
<h2>Config</h2><pre>{_text(config)}</pre>
</html>
"""
    path = run_dir / "report.html"
    write_text(path, page)
    return path


def _facts(run: dict[str, Any], train: list[Row], evaluations: list[Row]) -> str:
    steps = run["data"]["steps"]
    if run.get("finished"):
        facts = f"Finished {steps:,} steps."
    else:
        reached = train[-1]["step"] if train else 0
        facts = f"At step {reached} of {steps:,} steps."
    facts += f" {run['trainable']:,} of {run['total']:,} parameters train."
    if evaluations:
        first = evaluations[0]["eval_loss"]
        last = evaluations[-1]["eval_loss"]
        facts += f" Evaluation loss {first:.4f} → {last:.4f}."
    return facts


def _plots(train: list[Row], evaluations: list[Row]) -> str:
    training_loss = curve(train, "loss", name="training")
    evaluation_loss = curve(evaluations, "eval_loss", name="evaluation")
    figures = [
        plot("Loss", training_loss, evaluation_loss),
        plot("Learning rate", curve(train, "lr")),
        plot("Tokens a second", curve(train, "wps")),
        plot("Gradient norm", curve(train, "grad_norm")),
    ]
    return "".join(figures)


def _samples(rows: list[Row]) -> str:
    if not rows:
        return ""
    by_prompt: dict[str, list[list[Any]]] = {}
    for row in rows:
        by_prompt.setdefault(row["prompt"], []).append([row["step"], row["answer"]])
    section = "<h2>Sample answers</h2>"
    for prompt, answers in by_prompt.items():
        section += f"<h3>{_text(prompt)}</h3>"
        section += _table(["Step", "Answer"], answers)
    return section


def _data(data: dict[str, Any]) -> str:
    header = [column.replace("_", " ").capitalize() for column in _SOURCE_COLUMNS]
    rows = []
    for source in data["sources"]:
        rows.append([source.get(column, "") for column in _SOURCE_COLUMNS])
    warnings = "".join(f"<li>{_text(warning)}</li>" for warning in data["warnings"])
    return f"<h2>Data</h2>{_table(header, rows)}\n<ul>{warnings}</ul>"


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = ["".join(f"<th>{_text(name)}</th>" for name in header)]
    for row in rows:
        lines.append("".join(_cell(value) for value in row))
    content = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="table"><table>{content}</table></div>'


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"<td>{_text(value)}</td>"
    if isinstance(value, int):
        return f'<td class="number">{value:,}</td>'
    return f'<td class="number">{value:.3g}</td>'


def _text(value: object) -> str:
    return escape(printable(str(value)))
