"""How answers are judged, and the intervals around the scores."""

from importlib.resources import files

import numpy as np
import pytest

from finetune.errors import UserError
from finetune.hub import locate
from finetune.scoring import intervals
from finetune.scoring.answers import Judge, Reference, compile_answer_regex
from finetune.scoring.calls import calls_in_text
from finetune.tokenizer.opening import open_codec
from tests.support import tiny

TOOLS = ["get_weather", "get_time"]


@pytest.fixture(scope="module")
def codec(zoo):
    return open_codec(locate(str(zoo.hf())))


@pytest.mark.parametrize(
    "answer, reference, regex, marks",
    [
        (" spam\n", "spam", None, {"exact_match": True}),
        ("Spam", "spam", None, {"exact_match": False}),
        ("<think>ham?</think>\nspam<|endoftext|>", "spam", None, {"exact_match": True}),
        ("", "spam", None, {"exact_match": False}),
        ("#### 3 or #### 42", "6 x 7\n#### 42", r"#### (\d+)", {"exact_match": True}),
        ("so #### 42", "42", r"#### (\d+)", {"exact_match": True}),
        ("42", "#### 42", r"#### (\d+)", {"exact_match": False}),
        ('{"a":1}', '{"a": 1}', None, {"exact_match": False, "valid_json": True}),
        ('{"a": NaN}', '{"a": 1}', None, {"exact_match": False, "valid_json": False}),
        ("7", "[7]", None, {"exact_match": False, "valid_json": False}),
    ],
)
def test_text_answers(codec, answer, reference, regex, marks):
    judge = Judge(codec, compile_answer_regex(regex))
    assert judge.marks(answer, Reference(reference, [], [])) == marks


@pytest.mark.parametrize("regex, message", [("(a", "not a regular"), ("(a)(b)", "2 groups")])
def test_a_bad_regex_is_named(regex, message):
    with pytest.raises(UserError, match=message):
        compile_answer_regex(regex)


def written_call(template, name, arguments):
    """By transformers, from the template itself."""
    tokenizer = tiny.tokenizer()
    source = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    asked = [{"role": "user", "content": "Well?"}]
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = tokenizer.apply_chat_template([*asked, answer], chat_template=source, tokenize=False)
    return text.partition("Well?")[2]


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4"]
)
def test_calls_are_judged_by_name_and_arguments(codec, template):
    def marks(name, **arguments):
        given = written_call(template, name, arguments)
        found = Judge(codec, None).marks(given, reference)
        return found["tool_name_accuracy"], found["tool_call_accuracy"]

    wanted = written_call(template, "get_weather", {"city": "Oslo", "days": 3})
    reference = Reference(wanted, ["get_weather"], TOOLS)
    assert marks("get_weather", days=3, city="Oslo") == (True, True)
    assert marks("get_weather", city="Oslo", days=4) == (True, False)
    assert marks("get_weather", city="Oslo") == (True, False)
    assert marks("get_time", city="Oslo", days=3) == (False, False)
    assert not any(Judge(codec, None).marks("It rains.", reference).values())


def test_mistrals_two_forms_and_parallel_calls_in_any_order():
    older = '[TOOL_CALLS][{"name": "get_time", "arguments": {}}, '
    older += '{"name": "get_weather", "arguments": "{\\"days\\": 3.0}"}]'
    newer = '[TOOL_CALLS]get_weather[ARGS]{"days":3}[TOOL_CALLS]get_time[ARGS]{}'
    want = [("get_time", "{}"), ("get_weather", '{"days": 3}')]
    assert calls_in_text(older, TOOLS) == calls_in_text(newer, TOOLS) == want


def test_a_shares_interval_is_wilsons():
    """The cases are Newcombe's (1998)."""
    for right, count, bounds in ((81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))):
        marks = [True] * right + [False] * (count - right)
        assert intervals.share(marks).interval == pytest.approx(bounds, abs=1e-4)


def test_the_losss_interval_covers_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(2000):
        sizes = rng.integers(1, 200, 150)
        low, high = intervals.ratio(sizes * rng.gamma(4, 0.5, 150), sizes).interval
        covered += low < 2 < high
    assert covered / 2000 == pytest.approx(0.95, abs=0.02)
