"""Writes the arithmetic problems of docs/reinforcement-learning.md into a folder."""

import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

from calculator import calculator
from transformers.utils import get_json_schema


def write_table(path: Path, rows: list[tuple[str, int]]) -> None:
    path.write_text("question,answer\n" + "".join(f"{text},{answer}\n" for text, answer in rows))


def demonstration(expression: str, uses_the_tool: bool) -> dict[str, Any]:
    result = calculator(expression)
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {expression}?"}]
    if uses_the_tool:
        call = {"name": "calculator", "arguments": {"expression": expression}}
        messages.append(
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
        )
        messages.append({"role": "tool", "content": result})
    messages.append({"role": "assistant", "content": f"It is {result}."})
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    small = list(itertools.product(range(1, 21), repeat=2))
    write_table(folder / "sums.csv", [(f"What is {a} + {b}?", a + b) for a, b in small])

    # The demonstrations show how to call the tool, but not when: only a third of them do.
    chats = [
        demonstration(f"{a} {rng.choice('+*')} {b}", uses_the_tool=number % 3 == 0)
        for number, (a, b) in enumerate(rng.sample(small, 48))
    ]
    (folder / "calls.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))

    large = rng.sample(list(itertools.product(range(12, 100), repeat=2)), 400)
    write_table(folder / "products.csv", [(f"What is {a} * {b}?", a * b) for a, b in large])


if __name__ == "__main__":
    main()
