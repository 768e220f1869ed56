"""The results of `evaluate`: where a run keeps them, and how they are shown."""

from collections import Counter
from pathlib import Path
from typing import Any

from finetune.errors import brief, log, printable
from finetune.io.files import read_json
from finetune.significance import HEADINGS, is_percentage, number

Result = dict[str, Any]
Table = tuple[list[str], list[list[str]]]  # its header and its rows
_FOLDER = "evaluations"
_SHOWN_CHARACTERS = 100
_SHOWN_EXAMPLES = 3  # of each kind
_SHOWN_CLASSES = 20
_SHOWN_CONFUSIONS = 5


def show_table(header: list[str], rows: list[list[str]]) -> None:
    lines = [[printable(" ".join(cell.split())) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        log.info("   ".join(map(str.ljust, line, widths)).rstrip())


def _numbers(run_dir: Path) -> list[int]:
    stems = (path.name.partition(".")[0] for path in (run_dir / _FOLDER).glob("*.json*"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def next_path(run_dir: Path) -> Path:
    return run_dir / _FOLDER / f"{max(_numbers(run_dir), default=0) + 1}.json"


def latest(run_dir: Path) -> Result | None:
    paths = [run_dir / _FOLDER / f"{number}.json" for number in reversed(_numbers(run_dir))]
    return next((read_json(path) for path in paths if path.exists()), None)


def value_of(figures: dict[str, Any], name: str) -> float | None:
    return figures.get("metrics", {}).get(name, figures.get(name) if name in HEADINGS else None)


def figure_names(group: list[dict[str, Any]]) -> list[str]:
    """Returns the metrics that any of these models has: the user's own, and then ours."""
    custom = [
        name for figures in group for name in figures.get("metrics", {}) if name not in HEADINGS
    ]
    names = dict.fromkeys([*custom, *HEADINGS])
    return [name for name in names if any(value_of(one, name) is not None for one in group)]


def cell(figures: dict[str, Any], name: str) -> str:
    value = value_of(figures, name)
    if value is None:
        return ""
    text = number(name, value)
    if interval := figures["intervals"].get(name):
        bound = ".0%" if is_percentage(name) else ".3f"
        text += f" ({interval[0]:{bound}} to {interval[1]:{bound}})"
    return text


def title(model: dict[str, Any]) -> str:
    if model["role"] in ("checkpoint", "baseline"):
        return model["name"]
    return model["role"] + (f" ({model['quantize']})" if model.get("quantize") else "")


def has_several_checkpoints(result: Result) -> bool:
    return sum(model["role"] == "checkpoint" for model in result["models"]) > 1


def table(result: Result) -> Table:
    """Returns a column for each model. Each source, and the trained records, get their own rows."""
    models = result["models"]
    groups = {"": models}
    if len(models[0]["sources"]) > 1:
        for source in models[0]["sources"]:
            groups[f", {source}"] = [model["sources"][source] for model in models]
    if models[0].get("trained"):
        groups[", on trained rows"] = [model["trained"] for model in models]
    rows = []
    for suffix, group in groups.items():
        for name in figure_names(group):
            rows.append([HEADINGS.get(name, name) + suffix, *(cell(one, name) for one in group)])
    return ["", *map(title, models)], rows


def baseline_table(result: Result) -> Table:
    baselines = result.get("baselines", [])
    shown = (result.get("metric"), "macro_f1", "loss")
    names = [name for name in figure_names(baselines) if name in shown]
    rows = [[one["name"], *(cell(one, name) for name in names)] for one in baselines]
    return ["Baseline", *(HEADINGS.get(name, name) for name in names)], rows if names else []


def class_table(model: dict[str, Any]) -> Table:
    """Returns each class's recall, precision and F1, the weakest first."""
    classes = sorted(model.get("classes", {}).items(), key=lambda pair: pair[1]["f1"])
    rows = [
        [name, f"{one['rows']:,}", *(f"{one[key]:.0%}" for key in ("recall", "precision", "f1"))]
        for name, one in classes
    ]
    return ["Class", "Rows", "Recall", "Precision", "F1"], rows


def confusion_table(model: dict[str, Any]) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    for wanted, row in model.get("confusion", {}).items():
        counts.update({(wanted, given): count for given, count in row.items() if given != wanted})
    rows = [[*pair, f"{count:,}"] for pair, count in counts.most_common(_SHOWN_CONFUSIONS)]
    return ["Wanted", "Taken for", "Rows"], rows


def coverage_table(model: dict[str, Any]) -> Table:
    rows = []
    for row in model.get("coverage", []):
        accuracy = "{:.1%} ({:.0%} to {:.0%})".format(row["accuracy"], *row["interval"])
        rows.append([f"{row['threshold']:g}", f"{row['coverage']:.1%}", accuracy])
    return ["Confidence from", "Coverage", "Accuracy"], rows


def claims(result: Result) -> list[str]:
    """Returns a sentence for each paired test."""
    named = has_several_checkpoints(result)
    return [
        f"{row['model']}: {row['text']}" if named else row["text"]
        for row in result.get("comparisons", [])
    ]


def remarks(result: Result) -> list[str]:
    models = result["models"]
    rows = models[0].get("rows", result["records"])
    lines = [f"On {rows:,} record(s), with 95% confidence intervals."]
    if result["also_trained"]:
        place = "stand apart" if models[0].get("trained") else "are among them"  # as in 0.1
        lines[0] += f" {result['also_trained']:,} that were trained on {place}."
    if not rows:
        lines = ["Every record was trained on, so nothing shows whether it does well on new ones."]
    if result.get("skipped"):
        lines.append(f"{result['skipped']:,} bad record(s) are left out, by data.on_error: skip.")
    for model in models:
        said = []
        if model["role"] == "original":
            said.append(f"this is {model['name']}, from before the vocabulary was extended")
        is_scored = result["questions"] and figure_names([model])
        if model["role"] == "checkpoint" and models[0]["role"] == "base" and is_scored:
            said.append(f"{model['better']:,} answers got better and {model['worse']:,} worse")
        if model.get("outside"):
            said.append(f"{model['outside']:,} free answers are none of the labels")
        if model["cut_off"]:
            said.append(f"{model['cut_off']:,} cut off at their limit, which --max_tokens sets")
        if said:
            lines.append(f"{title(model)}: {'; '.join(said)}.")
    return lines


def example_texts(result: Result, example: dict[str, Any]) -> dict[str, str]:
    texts = {"prompt": example.get("shown") or example["prompt"], "wanted": example["reference"]}
    if not any(one["reference"] for one in result["examples"]):  # they are prompts alone
        del texts["wanted"]
    base = result["models"][0]
    if base["role"] == "base" and "classes" not in base:  # it was not told a classifier's labels
        texts["base"] = example["answers"][base["name"]]
    return texts | {"tuned": example["answers"][example["model"]]}


def show(result: Result) -> None:
    shown: Counter[tuple[str, str]] = Counter()
    for example in result["examples"]:
        kind = example["model"], example["change"]
        shown[kind] += 1
        if shown[kind] > _SHOWN_EXAMPLES:
            continue
        log.info(f"\n{example['change'].capitalize()}: {example['file']}, line {example['line']}")
        if images := example.get("images"):
            log.info(f"  {'image:':8}{brief(', '.join(images), _SHOWN_CHARACTERS)}")
        for label, text in example_texts(result, example).items():
            log.info(f"  {label + ':':8}{brief(text, _SHOWN_CHARACTERS)}")
        if has_several_checkpoints(result):
            log.info(f"  {'by:':8}{example['model']}")
    last = result["models"][-1]
    if "classes" in last and has_several_checkpoints(result):
        log.info(f"\nThe classes of {title(last)}:")
    header, classes = class_table(last)
    tables = [(header, classes[:_SHOWN_CLASSES]), confusion_table(last), coverage_table(last)]
    for header, rows in [*tables, table(result), baseline_table(result)]:
        if rows:
            log.info("")
            show_table(header, rows)
    log.info("\n" + "\n".join([*remarks(result), *claims(result)]))
