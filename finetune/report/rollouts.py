"""The report's curves and answers for a run that samples its own answers."""

import math
from functools import partial
from pathlib import Path

from finetune.checkpoint.history import Row
from finetune.report.page import Curve, Prompt, curve, plot, table

_SHOWN_ANSWERS = 4  # at each end
_SHOWN_CHARACTERS = 1200
_MOST_LOGGED = 12  # figures that the rewards log themselves


def _both(train: list[Row], evaluations: list[Row], key: str) -> list[Curve]:
    return [curve(train, key, "training"), curve(evaluations, f"eval_{key}", "held out")]


def _names(rows: list[Row], prefix: str) -> list[str]:
    keys = dict.fromkeys(key.removeprefix("eval_") for row in rows for key in row)
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def reward_plots(train: list[Row], evaluations: list[Row]) -> list[str]:
    """Returns the weighted sum, each reward if there are several, and what the rewards log."""
    rows = train + evaluations
    keys = {"Reward": "reward"}
    if len(names := _names(rows, "rewards/")) > 1:
        keys |= {f"Reward: {name}": f"rewards/{name}" for name in names}
    keys |= {f"Logged: {name}": f"logged/{name}" for name in _names(rows, "logged/")[:_MOST_LOGGED]}
    figures = []
    for title, key in keys.items():
        curves = _both(train, evaluations, key)
        is_positive = all(value >= 0 for line in curves for value in line.values)
        figures.append(plot(title, *curves, from_zero=is_positive))
    return figures


def answer_plots(train: list[Row], evaluations: list[Row]) -> list[str]:
    titles = {
        "answer_tokens": "Tokens an answer",
        "flat_group_share": "Share of flat groups, whose rewards are all equal",
        "cut_off_share": "Share of answers cut off",
        "tool_calls": "Tool calls an answer",
        "failed_call_share": "Share of calls that failed",
        "kl": "KL divergence from the start",
        "sampler_gap": "The sampler's gap in log-probability",
    }
    return [plot(title, *_both(train, evaluations, key)) for key, title in titles.items()]


def _shortened(text: str) -> str:
    """Leaves out the middle, since an answer's end is often what is scored."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"


def _table(run_dir: Path, rows: list[Row]) -> str:
    def figure(value: float | None) -> str:
        return "none" if value is None else f"{value:.4g}"

    is_scored = "reward" in rows[0]
    lines = []
    for row in rows:
        facts = [f"{row['answer_tokens']:,} tokens{', cut off' if row['cut_off'] else ''}"]
        if len(row.get("rewards", {})) > 1:
            facts += [f"{name}: {figure(value)}" for name, value in row["rewards"].items()]
        facts += [f"{name}: {value}" for name, value in row.get("extras", {}).items()]
        prompt = Prompt(run_dir, row, _shortened(row["prompt"]))
        cells = ["\n".join(facts), prompt, _shortened(row["answer"])]
        lines.append([figure(row["reward"]), *cells] if is_scored else cells)
    header = ["Reward"] * is_scored + ["Details", "Prompt", "Answer"]
    return f'<div class="answers">{table(header, lines)}</div>'


def answers_section(run_dir: Path, rollouts: list[Row]) -> str:
    """Shows the best and worst answers of the last evaluation, or else of the last step."""
    rows = [row for row in rollouts if row["held_out"] and row["step"]] or rollouts
    if not rows:
        return ""
    step, is_held_out = rows[-1]["step"], rows[-1]["held_out"]
    rows = [row for row in rows if (row["step"], row["held_out"]) == (step, is_held_out)]
    table_of = partial(_table, run_dir)
    about = f"{'held-out' if is_held_out else 'training'} answers at step {step:,}"
    if "reward" not in rows[0]:
        return f"<h2>Some {about}</h2>{table_of(rows[:_SHOWN_ANSWERS])}"
    rows.sort(key=lambda row: math.inf if row["reward"] is None else -row["reward"])
    if rows[0]["reward"] == rows[-1]["reward"]:
        return f"<h2>Some {about}, whose rewards are equal</h2>{table_of(rows[:_SHOWN_ANSWERS])}"
    half = min(len(rows) // 2, _SHOWN_ANSWERS)
    best = [row for row in rows[:half] if row["reward"] != rows[-1]["reward"]]
    worst = [row for row in rows[len(best) :] if row["reward"] != rows[0]["reward"]]
    return (
        f"<h2>The best {about}</h2>{table_of(best)}"
        f"<h2>The worst {about}</h2>{table_of(worst[::-1][:_SHOWN_ANSWERS])}"
    )
