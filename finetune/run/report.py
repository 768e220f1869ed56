"""report.html: one file, with no script and nothing to fetch."""

import math
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from finetune.errors import UserError, printable
from finetune.files import read_json, write_text
from finetune.run.metrics import Row, read_rows

_STYLE = """
:root { color-scheme: light dark; --first: #2a72c8; --second: #d9641e; --grid: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, td { overflow-wrap: anywhere } h2 { margin-top: 2rem } figure { margin: 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem }
figcaption { font-weight: 600 } figcaption span { font-weight: 400; margin-left: .8rem }
svg text { font-size: 12px; fill: currentColor } svg line { stroke: var(--grid) }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid var(--grid) }
td, pre { white-space: pre-wrap } td.number { white-space: nowrap } pre { background: #8881; padding: 1rem }
"""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 480, 240, 62, 36, 12
_MAX_POINTS = 600
Points = list[tuple[float, float]]


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _points(rows: list[Row], key: str) -> Points:
    """Long runs are shown as means over stretches of steps."""
    points = [
        (row["step"], row[key])
        for row in rows
        if row.get(key) is not None and math.isfinite(row[key])
    ]
    size = max(-(-len(points) // _MAX_POINTS), 1)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in stretches]


def _ticks(top: float, least: float = 0) -> list[float]:
    rough = max(top / 4, least) or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(max(math.ceil(top / step - 1e-9), 1) + 1)]


def plot(title: str, series: dict[str, Points]) -> str:
    series = {name: points for name, points in series.items() if points}
    if not series:
        return ""
    everything = [point for points in series.values() for point in points]
    xs, ys = _ticks(max(x for x, _ in everything), 1), _ticks(max(y for _, y in everything))

    def at(x: float, y: float) -> tuple[float, float]:
        left = _LEFT + x / xs[-1] * (_WIDTH - _LEFT - 2 * _MARGIN)
        return round(left, 1), round(_MARGIN + (1 - y / ys[-1]) * (_HEIGHT - _BOTTOM - _MARGIN), 1)

    shapes = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>']
    for y in ys:
        shapes.append(
            f'<line x1="{_LEFT}" x2="{at(xs[-1], y)[0]}" y1="{at(0, y)[1]}" y2="{at(0, y)[1]}"/>'
        )
        shapes.append(
            f'<text x="{_LEFT - 6}" y="{at(0, y)[1] + 4}" text-anchor="end">{y:,g}</text>'
        )
    shapes += [
        f'<text x="{at(x, 0)[0]}" y="{_HEIGHT - 20}" text-anchor="middle">{x:,g}</text>' for x in xs
    ]
    legend = ""
    for (name, points), colour in zip(
        series.items(), ("var(--first)", "var(--second)"), strict=False
    ):
        path = " ".join("{},{}".format(*at(*point)) for point in points)
        shapes.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>'
        )
        dots = points if len(points) <= 30 else []
        shapes += [
            '<circle cx="{}" cy="{}" r="2.5" fill="{}"/>'.format(*at(*point), colour)
            for point in dots
        ]
        legend += f'<span style="color: {colour}">{name}</span>' if len(series) > 1 else ""
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{title}{legend}</figcaption>{svg}</figure>"


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"<td>{_text(value)}</td>"
    return (
        f'<td class="number">{value:,}</td>'
        if isinstance(value, int)
        else f'<td class="number">{value:.3g}</td>'
    )


def _table(header: list[str], rows: list[list[Any]]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    return f"<table><tr>{head}</tr>{''.join('<tr>' + ''.join(map(_cell, row)) + '</tr>' for row in rows)}</table>"


def _samples(rows: list[Row]) -> str:
    by_prompt: dict[str, list[list[Any]]] = {}
    for row in rows:
        by_prompt.setdefault(row["prompt"], []).append([row["step"], row["answer"]])
    tables = (
        f"<h3>{_text(prompt)}</h3>{_table(['Step', 'Answer'], answers)}"
        for prompt, answers in by_prompt.items()
    )
    return "<h2>Sample answers</h2>" + "".join(tables) if rows else ""


def write_report(run_dir: Path) -> Path:
    if not (run_dir / "run.json").is_file():
        raise UserError(f"{run_dir} has no run.json. Give the run_dir of a run that has started.")
    run = read_json(run_dir / "run.json")
    train, evaluations, samples = (
        read_rows(run_dir, kind) for kind in ("train", "eval", "samples")
    )
    progress = (
        "Finished" if run.get("finished") else f"At step {train[-1]['step'] if train else 0} of"
    )
    facts = f"{progress} {run['data']['steps']:,} steps. {run['trainable']:,} of {run['total']:,} parameters train."
    if evaluations:
        facts += f" Evaluation loss {evaluations[0]['eval_loss']:.4f} → {evaluations[-1]['eval_loss']:.4f}."
    plots = (
        plot(
            "Loss",
            {"training": _points(train, "loss"), "evaluation": _points(evaluations, "eval_loss")},
        ),
        plot("Learning rate", {"": _points(train, "lr")}),
        plot("Tokens a second", {"": _points(train, "wps")}),
        plot("Gradient norm", {"": _points(train, "grad_norm")}),
    )
    columns = [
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
    ]
    sources = [[row.get(column, "") for column in columns] for row in run["data"]["sources"]]
    config = yaml.safe_dump(run["config"], sort_keys=False, allow_unicode=True)
    name = _text(run_dir.resolve().name)
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}</title><style>{_STYLE}</style>
<h1>{name}</h1><p>{_text(run["model"])}<br>{facts}</p>
<div class="plots">{"".join(plots)}</div>
{_samples(samples)}
<h2>Data</h2>{_table([column.replace("_", " ").capitalize() for column in columns], sources)}
<ul>{"".join(f"<li>{_text(warning)}</li>" for warning in run["data"]["warnings"])}</ul>
<h2>Config</h2><pre>{_text(config)}</pre>
</html>
"""
    write_text(run_dir / "report.html", page)
    return run_dir / "report.html"
