"""The part of a run's report that shows what `evaluate` found."""

from typing import Any

from finetune.errors import brief
from finetune.evidence.wording import HEADINGS, is_percentage
from finetune.run import scores
from finetune.run.page import table, text

_SHOWN_CHARACTERS = 600
_LARGEST_MATRIX = 30  # classes


def score_section(result: scores.Result | None) -> str:
    if result is None:
        return ""
    claims = "".join(f"<li>{text(claim)}</li>" for claim in scores.claims(result))
    remarks = "<br>".join(map(text, scores.remarks(result)))
    return f"""<h2>Scores</h2>{_bars(result)}<ul>{claims}</ul>
{table(*scores.table(result))}<p>{remarks}</p>
{_classes(result["models"][-1])}
{_examples(result)}"""


def _bars(result: scores.Result) -> str:
    """Draws the deciding score of every model and baseline, each with its interval."""
    name = result.get("metric")
    if not name or not is_percentage(name):
        header, rows = scores.baseline_table(result)
        return table(header, rows) if rows else ""
    everyone = [*result["models"], *result["baselines"]]
    everyone.sort(key=lambda own: own["role"] == "checkpoint")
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
    section = f"<h2>Classes</h2><p>By the likeliest label of {text(scores.title(model))}.</p>"
    section += _matrix(model)
    for header, rows in (scores.confusion_table(model), scores.class_table(model)):
        section += f"<p></p>{table(header, rows)}" if rows else ""
    return f"{section}<h2>Choosing a threshold</h2>{table(*scores.coverage_table(model))}"


def _matrix(model: dict[str, Any]) -> str:
    """Draws the confusion matrix. Of many classes, it has the weakest."""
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


def _examples(result: scores.Result) -> str:
    """Lists the failures first."""
    rows = []
    header: list[str] = []
    for example in sorted(result["examples"], key=lambda own: own["change"] == "better"):
        texts = scores.example_texts(result, example)
        header = ["", *map(str.capitalize, texts)]
        change = example["change"]
        if scores.has_several_checkpoints(result):
            change += f": {example['model']}"
        rows.append([change, *(brief(own, _SHOWN_CHARACTERS) for own in texts.values())])
    return f"<h2>Answers</h2>{table(header, rows)}" if rows else ""
