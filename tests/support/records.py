"""Pieces of records, and a way to damage any record."""

import copy

from finetune.data.fields import ReadState
from finetune.data.records.forms import read_record

FUNCTION = {"name": "add", "description": "Adds", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
ASK = {"role": "user", "content": "1+2?"}
ANSWER = {"role": "assistant", "content": "3"}
CALL = {"name": "add", "arguments": '{"a": "it\'s"}'}

JUNK = [
    None,
    "",
    " ",
    0,
    1.5,
    float("nan"),
    True,
    [],
    {},
    [[]],
    [None],
    {"a": {}},
    "\ud83d",
    "{",
    "[1]",
    "user",
    "tool",
    ["x"],
    [{"type": "thinking"}],
    10**30,
]


def damaged(value, rng):
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 3)):
        node = value
        while node:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.randrange(len(node))
            if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
                node = node[key]
            elif rng.random() < 0.25:
                del node[key]
                break
            else:
                node[key] = copy.deepcopy(rng.choice(JUNK))
                break
    return value


def parse_record(raw, columns, every_tool_turn=True):
    return read_record(raw, ReadState(columns, every_tool_turn=every_tool_turn))


def ids_and_masks(samples):
    return [(sample.ids, sample.loss_mask) for sample in samples]
