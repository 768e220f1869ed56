"""Generated conversations of a shop's assistant, which reasons and calls tools from one list."""

import json
import random
from typing import Any

_THINGS = ("order", "invoice", "shipment", "refund")
_ACTIONS = {
    "find": "Looks up one {thing} by its number, and returns its status and its latest change.",
    "hold": "Stops all work on one {thing} until it is released, and tells the customer why.",
    "release": "Lets work go on with one {thing} that was on hold, and returns its new date.",
}
_REASONS = ("the address is wrong", "the payment is late", "an item is missing", "it was doubled")


def _tool(action: str, thing: str) -> dict[str, Any]:
    properties = {
        "number": {"type": "integer", "description": f"The {thing}'s number."},
        "note": {"type": "string", "description": "What the customer said."},
    }
    function = {
        "name": f"{action}_{thing}",
        "description": _ACTIONS[action].format(thing=thing),
        "parameters": {"type": "object", "properties": properties, "required": ["number"]},
    }
    return {"type": "function", "function": function}


def _exchange(rng: random.Random, call_id: str) -> list[dict[str, Any]]:
    action, thing = rng.choice(list(_ACTIONS)), rng.choice(_THINGS)
    number, reason, days = rng.randint(1000, 9999), rng.choice(_REASONS), rng.randint(2, 9)
    arguments = json.dumps({"number": number, "note": reason})
    call = {"name": f"{action}_{thing}", "arguments": arguments}
    return [
        {"role": "user", "content": f"Please {action} {thing} {number}, since {reason}."},
        {
            "role": "assistant",
            "reasoning_content": f"They gave the {thing}'s number, so I can {action} it at once. "
            "I should pass their reason on.",
            "content": "",
            "tool_calls": [{"id": call_id, "type": "function", "function": call}],
        },
        {
            "role": "tool",
            "tool_call_id": call_id,
            "content": json.dumps({"ok": True, "days": days}),
        },
        {
            "role": "assistant",
            "reasoning_content": f"That worked, and the next change is {days} days away.",
            "content": f"Done. You will hear about {thing} {number} within {days} days.",
        },
    ]


def trace(rng: random.Random) -> dict[str, Any]:
    messages = [{"role": "system", "content": "You help the customers of a hardware shop."}]
    for number in range(3):
        messages += _exchange(rng, f"call_{number}")
    tools = [_tool(action, thing) for thing in _THINGS for action in _ACTIONS]
    return {"messages": messages, "tools": tools}
