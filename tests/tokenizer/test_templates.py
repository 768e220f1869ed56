"""Every template that trl ships gives right targets, or is refused for a true reason."""

import json
import re
import shutil
import sys

import pytest

from finetune.tokenizer.conversation import RecordError, SetupError
from tests.support.conversations import (
    byte_codec,
    byte_tokenizer,
    template_text,
    trl_templates,
    turns,
)
from tests.support.launch import ROOT, execute
from tests.support.records import parse_record
from tests.tokenizer.kinds import KINDS
from tests.tokenizer.oracle import Oracle

# These must train on tools too. The others need only take the conversations without them.
TAKES_TOOLS = re.compile(
    r"qwen3|.*gemma4|diffusion|gptoss|mistral_(medium|large)|nemotron|glm|lfm2_(2_5|v2)|"
    r"olmo3_instruct|deepseekv4|inkling|laguna|muse"
)
NO_SYSTEM = re.compile(r"(gemma|mistral_v3)(_training)?")
SWITCHABLE = [name for name in trl_templates() if "enable_thinking" in template_text(name)]
RELEASED = "769d528"


def check_template(name, kwargs):
    oracle = Oracle(name, kwargs)
    codec = byte_codec(template_text(name))
    for kind, record in KINDS.items():
        print(kind)  # shown on a failure
        try:
            found = turns(codec, record, template_kwargs=kwargs)
        except RecordError as error:
            assert "probe" not in str(error)
            assert oracle.is_true(str(error), record), error
            if "has reasoning" in str(error):
                continue
            assert "tools" in record or (kind == "multi-turn" and NO_SYSTEM.fullmatch(name)), error
            assert not (kind.startswith("tools") and TAKES_TOOLS.match(name)), error
            continue
        answers = [i for i, entry in enumerate(record["messages"]) if entry["role"] == "assistant"]
        for index, (context, target) in zip(answers, found, strict=True):
            oracle.check_turn(record, index, context, target)


def slow_if_a_revision(name):
    """trl keeps each revision of a template, and a copy of each with generation marks."""
    is_both = re.search(r"_v\d+_training", name)
    return pytest.param(name, marks=[pytest.mark.slow] if is_both else [])


@pytest.mark.parametrize("name", [slow_if_a_revision(name) for name in trl_templates()])
@pytest.mark.quick_every(3)
def test_targets_are_right_or_the_refusal_is_true(name):
    check_template(name, {})


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", [slow_if_a_revision(name) for name in SWITCHABLE])
@pytest.mark.quick_every(3)
def test_with_thinking_switched(name, thinking):
    check_template(name, {"enable_thinking": thinking})


_RUN_RELEASED = """
import json, sys
from collections import Counter
from datetime import date
from pathlib import Path
from transformers import PreTrainedTokenizerFast
from finetune.data.conversation import RecordError
from finetune.data.hf_codec import HfCodec
from finetune.data.records import parse_record

root = Path(sys.argv[1])
results = []
for folder in sorted((root / "tokenizers").iterdir()):
    codec = HfCodec(PreTrainedTokenizerFast.from_pretrained(folder), None, date.today(), "test")
    for kind, record in json.loads((root / "kinds.json").read_text()).items():
        try:
            samples = codec.samples(parse_record(record, {}), Counter())
        except RecordError:
            continue
        found = [(s.tokens[:a], s.tokens[a:b]) for s in samples for a, b in s.spans]
        results.append((folder.name, kind, found))
(root / "results.json").write_text(json.dumps(results))
"""


@pytest.mark.slow
def test_what_the_released_code_got_right_is_unchanged(tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "code.tar", RELEASED]
    if not shutil.which("git") or execute(archive, check=False, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(tmp_path / "code.tar", tmp_path / "code")
    for name in trl_templates():
        byte_tokenizer(template_text(name)).save_pretrained(tmp_path / "tokenizers" / name)
    (tmp_path / "kinds.json").write_text(json.dumps(KINDS))
    execute([sys.executable, "-c", _RUN_RELEASED, tmp_path], cwd=tmp_path / "code")

    results = json.loads((tmp_path / "results.json").read_text())
    changed = set()
    for name, kind, before in results:
        codec = byte_codec(template_text(name))
        thoughts = [entry.get("reasoning_content", "") for entry in KINDS[kind]["messages"]]
        trained = "".join(codec.decode(target) for _, target in before)
        if kind == "inline-reasoning":
            thoughts = ["Orchards have them."]
            if not codec.keeps_think_tags(parse_record(KINDS[kind], {})):
                continue  # the tags were letters in the visible answer
        if not all(thought in trained for thought in thoughts):
            continue  # the reasoning was left out
        try:
            after = turns(codec, KINDS[kind])
        except SetupError:  # thinking is off
            after = None
        if after != list(map(tuple, before)):
            changed.add((name.removesuffix("_training"), kind))
    wrong = {"glm4_7", "glm5", "cohere2", "inkling", "diffusion_gemma"}
    assert len(results) > 900
    assert {name for name, _ in changed} >= wrong
    # These had an answer inside an unclosed thought, or a second thought after an empty one.
    doubled = "deepseekv4_1_flash deepseekv4_1_flash_1017 laguna_v3 laguna_v4 qwen3_8 qwen3_8_v2"
    doubled += " deepseekv3_v5 deepseekv3_v6"  # their _training copies only
    also_wrong = {(name, "inline-reasoning") for name in doubled.split()}
    also_wrong.add(("qwen3_thinking_2507", "two-answers"))
    assert {case for case in changed if case[0] not in wrong} == also_wrong
