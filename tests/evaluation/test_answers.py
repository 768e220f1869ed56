"""How answers are judged."""

import json
from importlib.resources import files

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from finetune.errors import UserError
from finetune.evaluation.answers import AnswerParser, Reference, calls_in_text, compile_answer_regex
from finetune.evaluation.figures import differing_parts
from finetune.evaluation.metrics import PASS_FAIL, built_in_score
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from tests.support import tiny

TOOLS = ["get_weather", "get_time"]


@pytest.fixture(scope="module")
def codec(zoo):
    return open_codec(locate(str(zoo.hf())))


def scores_of(codec, answer, reference, regex=None, names=PASS_FAIL):
    reader = AnswerParser(codec, compile_answer_regex(regex))
    scores = {name: built_in_score(name, reader, answer, reference) for name in names}
    return {name: score for name, score in scores.items() if score is not None}


@pytest.mark.parametrize(
    "answer, reference, regex, wanted",
    [
        (" spam\n", "spam", None, {"exact_match": True}),
        ("Spam", "spam", None, {"exact_match": False}),
        ("<think>ham?</think>\nspam<|endoftext|>", "spam", None, {"exact_match": True}),
        ("", "spam", None, {"exact_match": False}),
        ("#### 3 or #### 42", "6 x 7\n#### 42", r"#### (\d+)", {"exact_match": True}),
        ("so #### 42", "42", r"#### (\d+)", {"exact_match": True}),
        (r"\boxed{42}", "42", r"\\boxed{(.*?)}\s*$", {"exact_match": True}),
        ("42", "#### 42", r"#### (\d+)", {"exact_match": False}),
        ('{"b":2,"a":1.0}', '{"a": 1, "b": 2}', None, {"exact_match": True, "valid_json": True}),
        ('{"a": true}', '{"a": 1}', None, {"exact_match": False, "valid_json": True}),
        ("[2, 1]", "[1, 2]", None, {"exact_match": False, "valid_json": True}),
        ('{"a": NaN}', '{"a": 1}', None, {"exact_match": False, "valid_json": False}),
        ("7", "[7]", None, {"exact_match": False, "valid_json": False}),
    ],
)
def test_text_answers(codec, answer, reference, regex, wanted):
    assert scores_of(codec, answer, Reference(reference, [], []), regex) == wanted


@pytest.mark.parametrize(
    "regex, message",
    [
        ("(a", "not a regular"),
        ("(a)(b)", "2 groups"),
        (r"((?:\w+\s?)+)$", "takes over 2 s"),
        ("a{100000}", "10,000 repeats"),
    ],
)
def test_a_bad_regex_is_named(regex, message):
    with pytest.raises(UserError, match=message):
        compile_answer_regex(regex)


def test_a_regex_that_is_slow_on_one_answer_is_stopped(codec, monkeypatch):
    reader = AnswerParser(codec, compile_answer_regex("((?:z|zz)+)$"))
    monkeypatch.setattr("finetune.evaluation.answers.REGEX_SECONDS", 0.2)
    with pytest.raises(UserError, match="on a text of 81 characters"):
        reader.extracted("z" * 80 + "!")


def written_call(template, name, arguments):
    """By transformers, from the template itself."""
    tokenizer = tiny.tokenizer()
    source = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    asked = [{"role": "user", "content": "Well?"}]
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = tokenizer.apply_chat_template([*asked, answer], chat_template=source, tokenize=False)
    return text.partition("Well?")[2]


FAMILIES = "qwen2_5 qwen3_5_think qwen3_coder_v2 llama3_1 gptoss glm4moe gemma4 inkling lfm2_2_5"
FAMILIES += " olmo3_instruct deepseekv4_1_flash mistral_large_4 muse_glimmer"


@pytest.mark.parametrize("template", FAMILIES.split())
def test_calls_are_judged_by_name_and_arguments(codec, template):
    def judged(name, **arguments):
        found = scores_of(codec, written_call(template, name, arguments), reference)
        return found["tool_name_accuracy"], found["tool_call_accuracy"]

    wanted = written_call(template, "get_weather", {"city": "Oslo", "days": 3})
    reference = Reference(wanted, ["get_weather"], TOOLS)
    assert judged("get_weather", days=3.0, city="Oslo") == (True, True)
    assert judged("get_weather", city="Oslo", days=4) == (True, False)
    assert judged("get_weather", city="Oslo") == (True, False)
    assert judged("get_time", city="Oslo", days=3) == (False, False)
    assert not any(scores_of(codec, "It rains.", reference).values())


@pytest.mark.parametrize("template", FAMILIES.split())
def test_each_notation_gives_back_the_values_that_were_written(template):
    arguments = {"at": "a, b: (c)", "on": True, "no": None, "all": [1, "x", False], "in": {"k": 2}}
    found = calls_in_text(written_call(template, "get_time", arguments), TOOLS)
    assert [(name, json.loads(text)) for name, text in found] == [("get_time", arguments)]


def test_true_is_true_in_either_spelling_and_is_not_one():
    def call(value):
        text = f"<function=get_time><parameter=on>\n{value}\n</parameter></function>"
        return calls_in_text(text, TOOLS)

    assert call("True") == call("true") != call("1")


def test_mistrals_two_forms_and_parallel_calls_in_any_order():
    older = '[TOOL_CALLS][{"name": "get_time", "arguments": {}}, '
    older += '{"name": "get_weather", "arguments": "{\\"days\\": 3.0}"}]'
    newer = '[TOOL_CALLS]get_weather[ARGS]{"days":3}[TOOL_CALLS]get_time[ARGS]{}'
    want = [("get_time", "{}"), ("get_weather", '{"days": 3}')]
    assert calls_in_text(older, TOOLS) == calls_in_text(newer, TOOLS) == want


def test_text_metrics_are_those_of_their_libraries(codec):
    pairs = [
        ("The cat sat on the mat, twice.", "A cat sat on a mat!"),
        ("SELECT name FROM t WHERE x = '3'", "select Name from t_1 where y = 3"),
        ("", "nothing"),
        ("one two", "one two"),
    ]
    rouge = RougeScorer(["rougeL", "rouge1"])
    for answer, wanted in pairs:
        ours = scores_of(codec, answer, Reference(wanted, [], []), names=("rouge_l", "f1", "chrf"))
        theirs = rouge.score(wanted, answer)
        assert ours == pytest.approx(
            {
                "rouge_l": theirs["rougeL"].fmeasure,
                "f1": theirs["rouge1"].fmeasure,
                "chrf": sacrebleu.corpus_chrf([answer], [[wanted]]).score / 100,
            }
        )


@pytest.mark.parametrize(
    "answer, wanted, share",
    [
        ("Привет, мир", "привет друг", 0.5),
        ("我爱你们", "我爱他们", 0.75),
        ("मेरा नाम", "मेरा घर", 0.5),
    ],
)
def test_words_of_any_script_count(codec, answer, wanted, share):
    found = scores_of(codec, answer, Reference(wanted, [], []), names=("rouge_l", "f1"))
    assert found == {"rouge_l": share, "f1": share}


def test_case_can_be_ignored(codec):
    names = ("exact_match", "exact_match_ignore_case")
    found = scores_of(codec, "STRASSE", Reference("Straße", [], []), names=names)
    assert list(found.values()) == [False, True]


def test_the_part_of_a_prompt_that_differs():
    prompts = [
        f"You sort mail.\nBe brief.\nText: {text} Answer now" for text in ("a b", "c", "a d")
    ]
    assert differing_parts(prompts) == ["a b", "c", "a d"]
    assert differing_parts(["the same", "the same"]) == ["the same", "the same"]
