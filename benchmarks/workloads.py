"""Generated workloads: short chats, chats behind one prompt, documents, agent traces and pairs."""

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.agent_traces import trace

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
    """A question, and its worked answer."""
    place = rng.choice(_PLACES)
    things = rng.choice(_THINGS)
    stock = rng.randint(200, 900)
    question = [f"A {place} starts the week with {stock} {things}."]
    answer = []
    for day in _DAYS[: rng.randint(1, 6)]:
        change = rng.randint(-30, 90) or 1
        if change > 0:
            question.append(f"On {day} {change} arrive.")
            working = f"{stock} + {change}"
        else:
            question.append(f"On {day} {-change} are sold.")
            working = f"{stock} - {-change}"
        stock += change
        answer.append(f"After {day}, the {place} has {working} = {stock} {things} in stock.")
    question.append(f"How many {things} are left?")
    answer.append(f"So the answer is {stock}.")
    return " ".join(question), "\n".join(answer)


def conversation(rng: random.Random, system: str = "") -> dict[str, Any]:
    question, answer = problem(rng)
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    messages.append({"role": "user", "content": question})
    messages.append({"role": "assistant", "content": answer})
    return {"messages": messages}


def worked(rng: random.Random, count: int) -> str:
    return "\n\n".join("Question: {}\nAnswer: {}".format(*problem(rng)) for _ in range(count))


def pair(rng: random.Random) -> dict[str, Any]:
    """Behind a prompt of its own. The rejected answer is another problem's."""
    *prompt, chosen = conversation(rng, worked(rng, 2))["messages"]
    return {"prompt": prompt, "chosen": [chosen], "rejected": conversation(rng)["messages"][-1:]}


def write(folder: Path) -> None:
    rng = random.Random(0)
    system = f"Answer in the style of these examples.\n\n{worked(rng, 6)}"
    workloads = {
        "chat": [conversation(rng) for _ in range(64)],
        "prompted": [conversation(rng, system) for _ in range(32)],
        "text": [{"text": worked(rng, 9)} for _ in range(8)],
        "agent": [trace(rng) for _ in range(8)],
    }
    for name, records in workloads.items():
        lines = [json.dumps(record) + "\n" for record in records]
        (folder / f"{name}.jsonl").write_text("".join(lines))
