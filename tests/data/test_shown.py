"""Files that are easy to misread, through all of `validate-data --show`.

Those in inputs/ are model-written.
"""

import bz2
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.data.helpers import offered
from tests.support import tiny
from tests.support.conversations import byte_tokenizer, template_text
from tests.support.launch import config_file
from utils import validate_data

INPUTS = Path(__file__).with_name("inputs")
END = "<|im_end|>"
NO_THOUGHT = "<think>\n\n</think>\n\n"
HELLO = tiny.chat("Say hello.", "Hello.")


def call(name="tide", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


BREST = call(port="Brest")


def targets(out):
    return re.findall("⟦(.*?)⟧", out.partition("\n---")[2], re.S)


@pytest.fixture
def show(zoo, tmp_path, capsys):
    """Runs the command, on a model with a token for each byte unless one is given."""

    def shown(name, *flags, template="qwen2_5", model=None, status=0):
        if model is None:
            model = tmp_path / template
            byte_tokenizer(template_text(template)).save_pretrained(model)
            shutil.copy(zoo.hf() / "config.json", model)
        data = {"instruct_data": str(INPUTS / name)}
        config = zoo.config(tmp_path / "run", model, data=data, no_eval=None, seq_len=4096)
        arguments = ["--train_yaml", str(config_file(config)), "--show", "99", *flags]
        assert validate_data.main(arguments) == status
        return capsys.readouterr()

    return shown


@pytest.mark.parametrize(
    "name, answers, warning",
    [
        ("mask_flag.jsonl", ["Lima."], None),
        ("more_mask_flags.jsonl", ["good"] * 3, "1 of 4 records have no target token"),
        ("message_cells.csv", ["Blue."], None),
        ("arrow_nulls.jsonl", [BREST, call("gate", colour="blue")], "Arrow's fill-ins"),
        ("numbers.jsonl", ["19.90", "3.10"], None),
        ("table.txt", ["Four", "Blue"], None),
        ("value_parts.jsonl", ["Pear."], None),
        ("bare_lists.jsonl", ["Pear."], None),
        ("chatbot_role.jsonl", ["Pear."], None),
        ("gemini_system.jsonl", ["Salut."], None),
        ("anthropic_tools.jsonl", [BREST, "At 16:40."], None),
        ("bedrock_tools.jsonl", [BREST], None),
        ("hermes_tools.jsonl", [BREST, "At 16:40."], None),
        ("one_observation.jsonl", [f"{BREST}\n{call(port='Cork')}", "16:40 and 17:05."], None),
        ("arguments_twice.jsonl", [BREST], None),
    ],
)
def test_what_is_trained_and_what_is_said(show, name, answers, warning):
    out, err = show(name)
    assert targets(out) == [answer + END for answer in answers]
    assert warning in err if warning else name not in err


@pytest.mark.parametrize(
    "name, template, expected",
    [
        ("pair_reasoning", "qwen3", [f"<think>\nTen and twelve make 22.\n</think>\n\n22{END}"]),
        ("template_kwargs", "qwen3", [f"Hello.{END}"]),
        (
            "think_tag_in_answer",
            "qwen3",
            [
                "<think>\nSplit on the tag.\n</think>\n\n"
                f'Use reply.split("</think>")[-1] for that.{END}'
            ],
        ),
        (
            "qwen3_two_assistants",
            "qwen3",
            [NO_THOUGHT + answer + END for answer in ("I will look.", BREST, "At 16:40.")],
        ),
        ("glm_open_think", "glm4_7", ["</think>Pear.<eos>"]),
        (
            "r1_distill",
            "deepseek_r1_distill",
            ["7 times 13.\n</think>\n\nNo.<｜end▁of▁sentence｜>"],
        ),
    ],
)
def test_thoughts(show, name, template, expected):
    assert targets(show(f"{name}.jsonl", template=template).out) == expected


@pytest.mark.parametrize(
    "name, message",
    [
        ("image_column.jsonl", "line 1: it has an image, but"),
        ("open_quote.tsv", "line 2: a cell starts with a quote"),
    ],
)
def test_bad_records(show, name, message):
    assert f"{name}, {message}" in show(name, status=1).out


def test_a_mask_on_a_call_alone_is_refused(show):
    assert "one weight" in show("call_weight.jsonl", status=1).out


def test_unused_text_is_an_error_with_lines_to_paste(show):
    keeping, ignoring = offered(show("kto_label.jsonl", status=1).out)
    assert targets(show("kto_label.jsonl", *keeping).out) == ["Yes." + END]
    assert len(targets(show("kto_label.jsonl", *ignoring).out)) == 2
    using, _ = offered(show("question_answer.csv", status=1).out)
    assert "content: Bob wrote it.\nWho?" in show("question_answer.csv", *using).out


def test_a_config_finds_columns_and_test_files_as_init_does(show):
    assert targets(show("answer_column.csv").out) == ["negative" + END, "positive" + END]
    out = show("split_folder").out
    assert re.search(r"Train .*: 4 records in 1 file.*\nEval .*: 4 records in 2 file", out)


def test_lost_characters_are_refused_with_their_lines(show, zoo, tmp_path):
    model = tmp_path / "smol"
    tiny.transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM).save_pretrained(model)
    config = json.loads((zoo.hf() / "config.json").read_text()) | {"vocab_size": 49152}
    (model / "config.json").write_text(json.dumps(config))
    out = show("lost_bytes.jsonl", model=model, status=1).out
    assert re.search(r"lost_bytes.jsonl, line 1: .*drops or garbles.*line 2", out, re.S)


def test_control_tokens_are_told_from_letters(show, zoo, tmp_path):
    mistral = zoo.mistral()[0]
    out = show("pretemplated_mistral.jsonl", model=mistral).out
    assert "\n<s>⟦[INST]Name a metal. [/INST]Tin.</s>⟧\n" in out
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("Is [TOOL_CALLS] one?", "No</s>")])
    assert "<s>[INST]Is ‹[TOOL_CALLS]› one?[/INST]⟦No‹</s>›</s>⟧" in show(path, model=mistral).out
    path = tiny.write_jsonl(tmp_path / "b.jsonl", [{"text": f"a<|eot_id|>{END}\n"}])
    assert targets(show(path).out) == [f"‹<|eot_id|>›{END}"]


def test_each_piece_starts_with_bos(show, zoo):
    out = show("piece_bos.jsonl", "--seq_len", "48", model=zoo.mistral()[0]).out
    assert re.findall("trained\n(...)", out) == ["<s>"] * 3


@pytest.mark.parametrize("name, seq_len", [("prefix_leak.jsonl", 4096), ("split_leak.jsonl", 64)])
def test_nothing_evaluated_is_trained(show, name, seq_len):
    out, err = show(name, "--data.eval_fraction", "0.25", "--seq_len", str(seq_len))
    trained, evaluated = map(int, re.findall(r"(?:Train|Eval) \S+: (\d+) records", out))
    assert trained + evaluated == len((INPUTS / name).read_text().splitlines())
    assert "flatters" not in err


def test_a_folder_of_other_kinds_of_file(show, tmp_path):
    import openpyxl
    import pyarrow

    folder = tmp_path / "data"
    folder.mkdir()
    pair = b'{"input": "Kind?", "output": "%s", "text": "Both"}\n'
    (folder / "a.jsonl.bz2").write_bytes(bz2.compress(pair % b"bz2"))
    (folder / "b.jsonl.zst").write_bytes(pyarrow.compress(pair % b"zst", "zstd", asbytes=True))
    (folder / "c.csv").write_bytes("prompt;completion\nKind?;Café\n".encode("utf-16"))
    workbook = openpyxl.Workbook()
    workbook.active.append(["Question", "Answer"])
    workbook.active.append(["Kind?", "xlsx"])
    workbook.save(folder / "d.xlsx")
    (folder / "e.txt").write_text('[{"prompt": "Kind?", "completion": "array"}]')
    (folder / "f.md").write_text("# Notes")
    out, _ = show(folder, "--data.ignore_files", "[f.md]", "--data.ignore_fields", "[text]")
    assert targets(out) == [answer + END for answer in ("bz2", "zst", "Café", "xlsx", "array")]
    assert targets(show(folder / "f.md").out) == [" Notes<eos>"]


def test_the_runs_template_kwargs_are_used_and_keyed_and_a_records_win(show, tmp_path):
    own = ['{"enable_thinking": true}', {"enable_thinking": None}, {"enable_thinking": "False"}]
    records = [HELLO | {"chat_template_kwargs": kwargs} for kwargs in own]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", records)

    def thinks(*flags):
        return [NO_THOUGHT in text for text in targets(show(path, *flags, template="qwen3").out)]

    assert thinks() == [True, True, False]
    assert thinks("--chat_template_kwargs.enable_thinking", "false") == [True, False, False]
    assert thinks("--data.ignore_fields", "[chat_template_kwargs]") == [True, True, True]
    assert "2 of 3 records have chat_template_kwargs that" in show(path).err


@pytest.mark.parametrize("kwargs", [False, ["enable_thinking"], "[1]", "enable_thinking=false"])
def test_template_kwargs_that_are_no_mapping_make_the_record_bad(show, tmp_path, kwargs):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [HELLO | {"chat_template_kwargs": kwargs}])
    assert "line 1: chat_template_kwargs " in show(path, status=1).out


def test_a_column_may_switch_thinking(show, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,Enable thinking\na,b,FALSE\nc,d,TRUE\n")
    out, err = show(tmp_path / "a.csv", template="qwen3")
    assert targets(out) == [f"b{END}", f"{NO_THOUGHT}d{END}"] and "not used" not in err


def test_a_flag_that_looks_like_a_mask_is_followed_or_refused(show, tmp_path):
    ask, answer = HELLO["messages"]
    flags = ({"train_on_turn": False}, {"skip_loss": True}, {"train_split": "a"})
    records = [{"messages": [ask, answer | flag]} for flag in flags]
    out, _ = show(tiny.write_jsonl(tmp_path / "a.jsonl", records), status=1)
    assert len(targets(out)) == 1 and "line 2: messages.skip_loss is a mask" in out
    assert "metadata or copies: messages.train_split" in out


def test_the_tokenizer_key_is_used_and_keyed(show, zoo, tmp_path):
    both = shutil.copytree(zoo.hf("mistral", vocab_size=32768), tmp_path / "both")
    shutil.copy(tiny.mistral_file(tiny.V3), both / "tokenizer.model.v3")
    for choice, end in (("hf", END), ("mistral", "</s>")):
        (target,) = targets(show("bare_lists.jsonl", "--tokenizer", choice, model=both).out)
        assert target.endswith(end)
    assert "Or set tokenizer: mistral" in show("bedrock_tools.jsonl", model=both, status=1).out
    assert "tokenizer:" not in show("bedrock_tools.jsonl", model=zoo.hf(), status=1).out
