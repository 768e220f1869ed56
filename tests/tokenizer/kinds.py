"""The kinds of conversation that every template is tried on. No text is part of another."""

from tests.support.conversations import TOOLS, call, said


def _asks(number, city, content="", **more):
    return said(
        "assistant", content, tool_calls=[call(f"abcdefgh{number}", {"city": city})], **more
    )


def _result(number, text):
    return said("tool", text, tool_call_id=f"abcdefgh{number}", name="weather")


_FRUIT = said("user", "Name a fruit.")
_ANOTHER = said("user", "One more?")
_OSLO = said("user", "How is it in the north?")
_SNOW = [_result(1, "Minus four"), said("assistant", "It snows.")]

KINDS = {
    "plain": {"messages": [_FRUIT, said("assistant", "Pear.")]},
    "multi-turn": {
        "messages": [
            said("system", "Keep it terse."),
            _FRUIT,
            said("assistant", "Pear."),
            _ANOTHER,
            said("assistant", "Quince, é ✓."),
        ]
    },
    "reasoning": {
        "messages": [
            _FRUIT,
            said("assistant", "Pear.", reasoning_content="Orchards have them."),
            _ANOTHER,
            said("assistant", "Quince.", reasoning_content="Rarer now."),
        ]
    },
    "inline-reasoning": {
        "messages": [_FRUIT, said("assistant", "<think>\nOrchards have them.\n</think>\n\nPear.")]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            _OSLO,
            _asks(1, "Oslo"),
            *_SNOW,
            said("user", "And in the south?"),
            _asks(2, "Lima"),
            _result(2, "Damp air"),
            said("assistant", "Foggy."),
        ],
    },
    "tools-reasoning": {
        "tools": TOOLS,
        "messages": [
            _OSLO,
            _asks(1, "Oslo", reasoning_content="Worth a check."),
            _result(1, "Minus four"),
            said("assistant", "It snows.", reasoning_content="That is cold."),
        ],
    },
    "text-and-call": {
        "tools": TOOLS,
        "messages": [_OSLO, _asks(1, "Oslo", "I will look."), *_SNOW],
    },
    "two-answers": {
        "tools": TOOLS,
        "messages": [_OSLO, said("assistant", "I will look."), _asks(1, "Oslo"), *_SNOW],
    },
}
