"""Three workloads of generated word problems: short chats, chats behind one long prompt, and documents."""

import json
import random
from pathlib import Path
from typing import Any

_PLACES = (
    "bakery",
    "school library",
    "repair shop",
    "market stall",
    "ferry terminal",
    "greenhouse",
    "print shop",
)
_THINGS = (
    "crates",
    "tickets",
    "spare parts",
    "notebooks",
    "seedlings",
    "envelopes",
    "jars",
    "batteries",
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")


def problem(rng: random.Random) -> tuple[str, str]:
    place, things, stock = rng.choice(_PLACES), rng.choice(_THINGS), rng.randint(200, 900)
    question, steps = [f"A {place} starts the week with {stock} {things}."], []
    for day in _DAYS[: rng.randint(1, 6)]:
        change = rng.randint(-30, 90) or 1
        question.append(f"On {day} {abs(change)} {'arrive' if change > 0 else 'are sold'}.")
        sign = "+" if change > 0 else "-"
        steps.append(
            f"After {day}, the {place} has {stock} {sign} {abs(change)} = {stock + change} {things} in stock."
        )
        stock += change
    return " ".join([*question, f"How many {things} are left?"]), "\n".join(
        [*steps, f"So the answer is {stock}."]
    )


def conversation(rng: random.Random, system: str = "") -> dict[str, Any]:
    turns = zip(("system", "user", "assistant"), (system, *problem(rng)), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


def write(folder: Path) -> None:
    rng = random.Random(0)

    def worked(count: int) -> str:
        return "\n\n".join("Question: {}\nAnswer: {}".format(*problem(rng)) for _ in range(count))

    system = f"Answer in the style of these examples.\n\n{worked(6)}"
    workloads = {
        "chat": [conversation(rng) for _ in range(64)],
        "prompted": [conversation(rng, system) for _ in range(32)],
        "text": [{"text": worked(9)} for _ in range(8)],
    }
    for name, records in workloads.items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records)
        )
