"""`generate --input`."""

import json
import shutil
from pathlib import Path

import pytest

from finetune import api
from finetune.errors import UserError
from finetune.tokenizer.conversation import Message
from tests.support import tiny
from tests.support.launch import execute, run, torchrun
from tests.support.reference import our_generator, their_answer
from utils import generate

EXACT = dict(vocab_size=len(tiny.tokenizer()))


def answer(model, source, output, *flags):
    files = ["--input", str(source), "--output", str(output)]
    generate.main(["--model", str(model), *files, "--max_tokens", "6", *flags])
    return tiny.read_jsonl(output)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_rows_come_in_order_with_transformers_answers(zoo, tmp_path, family):
    """More than are answered at once, with prompts that share some of their tokens or all."""
    chats = [chat["messages"][:-1] for chat in tiny.branching_chats(45) + tiny.chats(45)]
    records = [{"id": number, "messages": messages} for number, messages in enumerate(chats)]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", records)
    rows = answer(zoo.hf(family, **EXACT), source, tmp_path / "out.jsonl")
    assert [{"id": row["id"], "messages": row["messages"]} for row in rows] == records
    model = tiny.load_hf(zoo.hf(family, **EXACT))
    for row in rows[::4] + rows[-3:]:
        assert row["completion"] == their_answer(model, tiny.tokenizer(), row["messages"], 6)


def test_a_table_a_reference_and_a_system_prompt(zoo, tmp_path):
    folder = zoo.hf(**EXACT)
    (tmp_path / "a.csv").write_text("id,ticket\n7,slow river\n")
    (row,) = answer(folder, tmp_path / "a.csv", tmp_path / "a.jsonl", "--system", "green")
    messages = tiny.chat("slow river", "", system="green")["messages"][:-1]
    want = their_answer(tiny.load_hf(folder), tiny.tokenizer(), messages, 6)
    added = {"completion": want, "reasoning": "", "tool_calls": [], "finish_reason": "length"}
    assert row.pop("fields_before_generation") == "id ticket"
    assert row == {"id": "7", "ticket": "slow river", "system": "green"} | added
    pair = {"system": "green", "prompt": "slow river", "completion": "lamp"}
    (row,) = answer(folder, tiny.write_jsonl(tmp_path / "b.jsonl", [pair]), tmp_path / "c.jsonl")
    assert row.pop("fields_before_generation") == "system prompt reference"
    assert row == pair | {"reference": "lamp"} | added


def test_a_cut_off_job_goes_on_to_the_same_file_and_no_other_is_touched(zoo, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    sampled = ["--temperature", "1", "--seed", "3"]
    answer(zoo.hf(), zoo.eval, output, *sampled)
    whole = output.read_bytes()
    output.write_bytes(whole[: whole.index(b"\n", len(whole) // 2) + 9])
    answer(zoo.hf(), zoo.eval, output, *sampled)
    assert output.read_bytes() == whole and "Resuming after row" in capsys.readouterr().out
    for model, source, flags in (
        (zoo.hf(), zoo.eval, []),
        (zoo.hf("qwen3"), zoo.eval, sampled),
        (zoo.hf(), zoo.train, sampled),
    ):
        with pytest.raises(UserError, match="holds answers from another"):
            answer(model, source, output, *flags)
    with pytest.raises(UserError, match="already exists"):
        answer(zoo.hf(), output.rename(tmp_path / "in.jsonl"), tmp_path / "in.jsonl")
    assert (tmp_path / "in.jsonl").read_bytes() == whole


@pytest.fixture
def job(zoo, tmp_path):
    """Returns the records, their file, and an output with a row for each."""
    words = enumerate(tiny.WORDS[:4])
    records = [{"id": number, "prompt": word, "completion": "lamp"} for number, word in words]
    source = Path(tiny.write_jsonl(tmp_path / "in.jsonl", records))
    answer(zoo.hf(), source, tmp_path / "out.jsonl")
    return records, source, tmp_path / "out.jsonl"


def test_a_job_does_not_go_on_with_other_fields_or_arithmetic(zoo, tmp_path, job):
    records, source, output = job
    begun = output.read_bytes().splitlines(keepends=True)[0]
    output.write_bytes(begun)
    for edit in ({"id": 9}, {"completion": "stone"}):
        tiny.write_jsonl(source, [records[0] | edit, *records[1:]])
        with pytest.raises(UserError, match="What differs: the input\\."):
            answer(zoo.hf(), source, output)
    tiny.write_jsonl(source, records)
    with pytest.raises(UserError, match="What differs: --dtype\\."):
        answer(zoo.hf(), source, output, "--dtype", "bfloat16")
    for name, edit in (
        ("config.json", {"rms_norm_eps": 0.5}),
        ("generation_config.json", {"eos_token_id": [5, 6]}),
    ):
        path = shutil.copytree(zoo.hf(), tmp_path / name) / name
        path.write_text(json.dumps(json.loads(path.read_text()) | edit))
        with pytest.raises(UserError, match="What differs: the model\\."):
            answer(path.parent, source, output)
    assert output.read_bytes() == begun
    assert len(answer(zoo.hf(), source, output, "--dtype", "float32")) == len(records)


def test_an_edited_output_is_refused_and_kept_and_a_shortened_one_is_completed(zoo, job):
    _, source, output = job
    whole = output.read_bytes()
    a, b, c, d = whole.splitlines(keepends=True)
    corrected = b.replace(b'"lamp"', b'"LAMP"')
    for edited, line in (
        (a + c, 2),
        (a + b + b, 3),
        (b + a, 1),
        (a + b"\n" + b, 2),
        (a + corrected + c + d, 2),
        (a + corrected.rstrip(), 2),
        (whole + d, 5),
        (whole + b"my note", 5),
    ):
        output.write_bytes(edited)
        with pytest.raises(UserError, match=f"out.jsonl, line {line} is not the row"):
            answer(zoo.hf(), source, output)
        assert output.read_bytes() == edited
    for shortened in (a, a + b.rstrip(), a + b + c[:9], b""):
        output.write_bytes(shortened)
        answer(zoo.hf(), source, output)
        assert output.read_bytes() == whole


def test_a_bad_record_is_named_before_anything_is_written(zoo, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    with pytest.raises(UserError, match="a.jsonl, line 2"):
        answer(zoo.hf(), tmp_path / "a.jsonl", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    "backbone", ["native", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_a_quantised_run_on_two_ranks_answers_as_it_does_one_prompt_at_a_time(
    zoo, tmp_path, backbone
):
    run_dir = run(zoo.config(tmp_path / "run", quantize="int8", backbone=backbone))
    source = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": word} for word in tiny.WORDS[:5]])
    flags = ["--checkpoint", run_dir, "--input", source, "--output", tmp_path / "b.jsonl"]
    execute([*torchrun(2), "-m", "--", "utils.generate", *flags, "--max_tokens", 5])
    generator = our_generator(None, run_dir, 5)
    want = ["".join(generator.stream([Message("user", word)])) for word in tiny.WORDS[:5]]
    assert [row["completion"] for row in tiny.read_jsonl(tmp_path / "b.jsonl")] == want
    assert api.generate(run_dir, tiny.WORDS[:5], max_tokens=5) == want


def test_the_input_is_read_in_the_stated_encoding_or_not_at_all(zoo, tmp_path):
    (tmp_path / "in.csv").write_bytes("prompt\ncafé lamp\n".encode("cp1252"))
    with pytest.raises(UserError, match="--data.encoding cp1252"):
        answer(zoo.hf(), tmp_path / "in.csv", tmp_path / "out")
    answer(zoo.hf(), tmp_path / "in.csv", tmp_path / "out", "--data.encoding", "cp1252")
    assert json.loads((tmp_path / "out").read_text())["prompt"] == "café lamp"
