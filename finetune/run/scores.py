"""The results of `evaluate`: where a run keeps them, and how they are shown."""

from pathlib import Path
from typing import Any

from finetune.errors import brief, log
from finetune.files import read_json
from finetune.run.tables import show_table

Result = dict[str, Any]

# Each with its heading.
FIGURES = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "valid_json": "Valid JSON",
    "tool_call_accuracy": "Tool calls",
    "tool_name_accuracy": "Tool names",
    "bits_per_byte": "Bits a byte",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "chosen_log_prob": "Chosen log-probability",
    "rejected_log_prob": "Rejected log-probability",
}
_NOT_SHARES = ("loss", "bits_per_byte", "reward_margin", "chosen_log_prob", "rejected_log_prob")
_FOLDER = "evaluations"
_SHOWN_CHARACTERS = 100


def _numbers(run_dir: Path) -> list[int]:
    stems = (path.name.partition(".")[0] for path in (run_dir / _FOLDER).glob("*.json*"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def next_path(run_dir: Path) -> Path:
    return run_dir / _FOLDER / f"{max(_numbers(run_dir), default=0) + 1}.json"


def latest(run_dir: Path) -> Result | None:
    paths = [run_dir / _FOLDER / f"{number}.json" for number in reversed(_numbers(run_dir))]
    return next((read_json(path) for path in paths if path.exists()), None)


def cell(figures: dict[str, Any], name: str) -> str:
    if figures.get(name) is None:
        return ""
    value, bound = (".4f", ".3f") if name in _NOT_SHARES else (".1%", ".0%")
    text = format(figures[name], value)
    if interval := figures["intervals"].get(name):
        text += f" ({interval[0]:{bound}} to {interval[1]:{bound}})"
    return text


def _title(model: dict[str, Any]) -> str:
    return model["name"] if model["role"] == "checkpoint" else model["role"]


def has_several_checkpoints(result: Result) -> bool:
    return sum(model["role"] == "checkpoint" for model in result["models"]) > 1


def _against_the_original(models: list[dict[str, Any]]) -> list[str]:
    original = next((model for model in models if model["role"] == "original"), None)
    if original is None:
        return []
    lines = [f"The original is {original['name']}, from before the vocabulary was extended."]
    for model in [model for model in models if model["role"] == "checkpoint"] or models[:1]:
        for source, figures in model["sources"].items():
            bits = figures["bits_per_byte"]
            to_beat = original["sources"][source]["bits_per_byte"]
            if bits and to_beat:
                word = "better" if bits < to_beat else "worse"
                lines.append(
                    f"{_title(model)} is {word} than the original on {source}: "
                    f"{bits / to_beat - 1:+.1%} bits a byte."
                )
    return lines


def table(result: Result) -> tuple[list[str], list[list[str]]]:
    """A column for each model. Several sources get rows of their own."""
    models = result["models"]
    groups = {"": models}
    if len(models[0]["sources"]) > 1:
        for source in models[0]["sources"]:
            groups[f", {source}"] = [model["sources"][source] for model in models]
    rows = []
    for suffix, group in groups.items():
        for name, heading in FIGURES.items():
            cells = [cell(figures, name) for figures in group]
            if any(cells):
                rows.append([heading + suffix, *cells])
    return ["", *map(_title, models)], rows


def remarks(result: Result) -> list[str]:
    lines = [f"On {result['records']:,} record(s), with 95% confidence intervals."]
    if result["also_trained"]:
        lines[0] += f" {result['also_trained']:,} of them were also trained on."
    lines += _against_the_original(result["models"])
    if not result["questions"]:
        return lines
    for model in result["models"]:
        said = []
        if model["role"] == "checkpoint":
            said.append(
                f"of {result['questions']:,} answers, {model['better']:,} got better and "
                f"{model['worse']:,} worse"
            )
        if model["cut_off"]:
            said.append(f"{model['cut_off']:,} cut off at --max_tokens {result['max_tokens']}")
        if said:
            lines.append(f"{_title(model)}: {'; '.join(said)}.")
    return lines


def show(result: Result) -> None:
    base = result["models"][0]["name"]
    for example in result["examples"]:
        log.info(f"\n{example['change'].capitalize()}: {example['file']}, line {example['line']}")
        texts = {
            "prompt": example["prompt"],
            "wanted": example["reference"],
            "base": example["answers"][base],
            "tuned": example["answers"][example["model"]],
        }
        for label, text in texts.items():
            log.info(f"  {label + ':':8}{brief(text, _SHOWN_CHARACTERS)}")
        if has_several_checkpoints(result):
            log.info(f"  {'by:':8}{example['model']}")
    log.info("")
    show_table(*table(result))
    log.info("\n" + "\n".join(remarks(result)))
