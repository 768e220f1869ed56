"""The reward that `init` chooses for numbers, on answers as models write them."""

import pytest

from finetune.data.last_number import is_a_number
from finetune.evaluation.answers import AnswerParser, Reference, compile_answer_regex
from finetune.evaluation.metrics import built_in_score
from tests.support.conversations import byte_codec, template_text
from tests.support.prompts import Scripted, qwen

RIGHT = [
    ("1000", "It is 1,000."),
    ("So 9 * 120.\n#### 1,080", "1080"),
    ("$18", "She makes $18.00 a day"),
    ("7.0", "3 + 4 = 7"),
    ("0.5", "about .5"),
    ("1/2", r"\boxed{\frac{1}{2}}"),
    ("-5", "x=−5"),
    ("-5", "He has -$5."),
    ("72", "答案是72"),
    ("72", "Well...72"),
    ("70000", r"\boxed{70{,}000}"),
    ("24", "24 cm^2, as in H2O"),
    ("3", "10-3"),
    ("3", "1,2,3"),
]
WRONG = [
    ("5", "−5"),
    ("5", "-$5"),
    ("2", r"\frac{1}{2}"),
    ("1/2", "7/2"),
    ("7", "7.5"),
    ("0", "no"),
]


def test_numbers_are_compared_by_value():
    reader = AnswerParser(qwen(), compile_answer_regex("last_number"))
    for pairs, score in ((RIGHT, 1), ([*WRONG, ("0", "1/0"), ("9", "9" * 5000)], 0)):
        for reference, answer in pairs:
            assert is_a_number(reference), reference
            wanted = Reference(reference, [], [])
            assert built_in_score("exact_match", reader, answer, wanted) == score, answer
    assert not any(map(is_a_number, ["x + 2", "7 apples", "", "1.2.3"]))


@pytest.mark.parametrize("template", ["qwen3_5_think", "deepseek_r1_distill"])
def test_reasoning_that_the_prompt_opened_is_no_answer_until_it_ends(tmp_path, template):
    keys = {"rewards": "exact_match", "answer_regex": "last_number"}
    codec = byte_codec(template_text(template))
    run = Scripted(tmp_path, [{"prompt": "8 * 9?", "answer": 72}], 2, codec=codec, **keys)
    run.say("Hmm, maybe 72", "Hmm.\n</think>\n\n72")
    assert run.score().total.tolist() == [0, 1]
