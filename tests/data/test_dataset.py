"""Packing, the cache, and what validate_data says."""

import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
from collections import Counter

import numpy as np
import pytest

from finetune.batching.scheduler import Scheduler
from finetune.data import cache, encoding, packing
from finetune.data.diagnostics import statistics
from finetune.data.sources.mapping import RecordMapping
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from model.batch import forest
from tests.data.helpers import prepared
from tests.support import tiny
from tests.support.conversations import TOOL_CHAT, TOOLS, hf_codec, mistral_codec, turns
from tests.support.launch import ROOT, config_file
from tests.support.records import ANSWER, ASK, CALL, FUNCTION, damaged, ids_and_masks, parse_record
from utils import reformat_data, reformat_data_glaive, validate_data


def targets_in_context(batch):
    """Each target with all the tokens that it sees."""
    end = batch.end.numpy()
    tokens = batch.tokens.numpy()
    pairs = zip(batch.target_index.tolist(), batch.target_token.tolist(), strict=True)
    return Counter(
        (*tokens[: index + 1][end[: index + 1] > index].tolist(), token) for index, token in pairs
    )


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_loses_and_repeats_no_target(zoo, tmp_path, seed):
    rng = random.Random(seed)
    tokenizer = tiny.tokenizer()
    records = tiny.chats(rng.randint(1, 400), seed)
    epochs = rng.randint(1, 3)
    share = seed % 2 == 0
    half = len(records) // 2
    paths = [
        tiny.write_jsonl(tmp_path / f"{n}.jsonl", part)
        for n, part in enumerate((records[:half], records[half:]))
        if part
    ]
    data = prepared(
        zoo,
        data__instruct_data=paths,
        num_epochs=epochs,
        seed=seed,
        seq_len=rng.randint(100, 300),
        batch_size=rng.randint(1, 3),
    )
    want = Counter()
    for record in records:
        context = tokenizer.apply_chat_template(
            record["messages"][:-1], add_generation_prompt=True
        )["input_ids"]
        tokens = tokenizer.apply_chat_template(record["messages"])["input_ids"][:-1]
        want.update(
            {tuple(tokens[: stop + 1]): epochs for stop in range(len(context), len(tokens))}
        )
    packs = list(data.packs())
    assert (
        sum((targets_in_context(forest(pack.samples(), share)) for pack in packs), Counter())
        == want
    )
    assert max(pack.tokens for pack in packs) <= data.config.pack_size
    for ranks, slots in ((1, 4), (3, 2), (4, 1)):
        scheduler = Scheduler(ranks, size=64, room=data.config.pack_size, packs_per_rank=slots)
        samples = [sample for pack in packs[:4] for sample in pack.samples()]
        sizes = [len(pack.rows) for pack in packs[:4]]
        schedules = [scheduler.schedule(samples, rank, sizes) for rank in range(ranks)]
        dealt = [batch for schedule in schedules for batch in schedule.batches]
        assert sum(batch.target_weight.sum() for batch in dealt) == sum(
            p.targets for p in packs[:4]
        )


@pytest.mark.parametrize("seq_len", [2, 3, 17, 64])
def test_split_text_trains_each_token_once(zoo, tmp_path, seq_len):
    text = tiny.sentence(random.Random(0), 90, 90)
    (part,) = prepared(
        zoo,
        data__instruct_data="",
        data__data=tiny.write_jsonl(tmp_path / "t.jsonl", [{"text": text}]),
        seq_len=seq_len,
        no_eval=True,
    ).train
    assert [t for ids, mask in ids_and_masks(part.samples()) for t in ids[mask]] == [
        *tiny.tokenizer().encode(text)[1:],
        2,
    ]
    assert part.column("length").max() <= seq_len


@pytest.mark.parametrize("low, high", [(120, 470), (20, 60), (200, 260)])
def test_short_chats_fill_their_packs(low, high):
    lengths = np.random.default_rng(0).integers(low, high, 5000).tolist()
    assert sum(lengths) / (len(list(packing.fill(lengths, 2048))) * 2048) >= 0.95


def test_weights_are_token_shares_and_epochs_are_shuffled(zoo, tmp_path):
    other = tiny.write_jsonl(tmp_path / "b.jsonl", tiny.chats(9, 5))
    packs = list(
        itertools.islice(prepared(zoo, data__instruct_data=f"{zoo.train}:3,{other}").packs(), 400)
    )
    first = [pack for pack in packs if pack.source.name == zoo.train]
    assert sum(pack.tokens for pack in first) / sum(pack.tokens for pack in packs) == pytest.approx(
        0.75, abs=0.01
    )
    rows = np.concatenate([pack.rows for pack in first]).tolist()
    assert (
        sorted(rows[:60]) == sorted(rows[60:120]) == list(range(60)) and rows[:60] != rows[60:120]
    )


def test_eval_fraction_keeps_copies_on_one_side(zoo, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(50) * 2)
    data = prepared(zoo, data={"instruct_data": path, "eval_fraction": 0.2}, no_eval=None)
    stats = statistics(data, 1)
    assert [(row["records"], row["duplicates"]) for row in stats["sources"]] == [
        (80, 40),
        (20, 10),
    ] and not stats["overlap"]


def test_long_conversations_are_counted(zoo, tmp_path):
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl",
        [tiny.chat("a", "b"), tiny.chat("a", "b " * 200), tiny.chat("a " * 200, "b")],
    )
    notes = {
        mode: prepared(zoo, data__instruct_data=path, data__too_long=mode)
        .sources[0][1]
        .summary["notes"]
        for mode in ("truncate", "skip")
    }
    assert notes == {
        "truncate": {"records": 3, "truncated": 1, "skipped_long": 1},
        "skip": {"records": 3, "skipped_long": 2},
    }
    data = prepared(zoo, data__instruct_data=path, data__on_error="skip")
    with pytest.raises(UserError, match=r"line 2: it has .* 2 record\(s\) are too long"):
        data.check(locate(data.config.model_id_or_path), vocab_size=10**6)


@pytest.mark.parametrize(
    "codec",
    [lambda: hf_codec("qwen3"), lambda: hf_codec("llama3_1"), lambda: mistral_codec(tiny.V3)],
)
def test_no_record_causes_a_traceback(codec):
    rng = random.Random(0)
    forms = [
        {"messages": TOOL_CHAT, "tools": TOOLS, "only_last": False},
        {
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": '{"name": "f"}', "weight": 1},
            ],
            "function_description": "{}",
        },
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "system": "f"},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "a"}]},
                {
                    "role": "assistant",
                    "content": [{"type": "thinking", "thinking": "b"}, "c"],
                    "reasoning": "d",
                },
            ]
        },
        {"system": "SYSTEM: a", "chat": "USER: a\n\nASSISTANT: b", "text": "c"},
    ]
    chunk = [(n, 0, n, json.dumps(damaged(rng.choice(forms), rng))) for n in range(2500)]
    result = encoding.encode_chunk(
        codec(), encoding.Options(512, "truncate", RecordMapping()), chunk
    )
    assert len(result.problems) > 200 and len(result.index) > 200


def test_the_cache_is_keyed_by_content_and_the_same_in_parallel(zoo, tmp_path, monkeypatch):
    def entry(path, **changes):
        return prepared(zoo, data__instruct_data=str(path), **changes).sources[0][1]

    records = tiny.chats(300, 77)
    first = entry(tiny.write_jsonl(tmp_path / "a.jsonl", records))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "encode_files", None)  # tokenizing again would fail
        assert entry(tiny.write_jsonl(tmp_path / "b.jsonl", records)).key == first.key
    assert entry(tiny.write_jsonl(tmp_path / "b.jsonl", records[::-1])).key != first.key
    assert entry(tmp_path / "a.jsonl", seq_len=97).key != first.key

    tokens = (first.folder / "tokens.bin").read_bytes()
    (first.folder / "tokens.bin").write_bytes(tokens[:-8])
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(encoding, "worker_count", lambda: 3)
    assert (entry(tmp_path / "a.jsonl").folder / "tokens.bin").read_bytes() == tokens


def test_the_cache_key_covers_all_the_code_that_makes_tokens(tmp_path):
    package = shutil.copytree(ROOT / "finetune", tmp_path / "finetune")
    paths = [package / "io/files.py"]
    for folder in ("data", "tokenizer"):
        paths += (package / folder).rglob("*.py")
    assert package / "data/formats/tables.py" in paths
    for path in paths:
        before = cache.code_digest(package)
        path.write_text(path.read_text() + "# changed\n")
        assert cache.code_digest(package) != before, path


def test_the_cache_survives_a_crash_and_two_runs_at_once(zoo, tmp_path, monkeypatch):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(900, 78))
    encode = cache.encode_files

    def counted(*args):
        (tmp_path / f"encoded-by-{os.getpid()}").touch()
        yield from encode(*args)
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(cache, "encode_files", counted)
    runs = [
        multiprocessing.get_context("fork").Process(
            target=prepared, args=(zoo,), kwargs={"data__instruct_data": path, "no_eval": True}
        )
        for _ in range(3)
    ]
    for action in ("start", "join"):
        for process in runs:
            getattr(process, action)()
    assert sorted(process.exitcode for process in runs) == [-9, 0, 0]
    assert len(prepared(zoo, data__instruct_data=path, no_eval=True).train[0].rows) == 900
    assert len(list(tmp_path.glob("encoded-by-*"))) == 2


def test_validate_data_lists_everything_and_needs_no_weights(zoo, tmp_path, capsys, monkeypatch):
    model = tmp_path / "model"
    tiny.tokenizer().save_pretrained(model)
    (model / "config.json").write_text((zoo.hf() / "config.json").read_text())
    good = [tiny.chat("green \x1b[31m", "lamp"), tiny.chats(7, 1)[0]]
    path = tmp_path / "a.jsonl"
    path.write_text(
        f'{json.dumps(good[0])}\n{{broken\n\n{{"messages": []}}\n{json.dumps(good[1])}\n'
    )
    monkeypatch.chdir(tmp_path)
    config = config_file(
        zoo.config(tmp_path / "run", model, data__instruct_data=str(path), max_steps=500)
    )
    assert (
        validate_data.main(
            ["--train_yaml", str(config), "--show", "1", "--save_reports", "--create_corrected"]
        )
        == 1
    )
    out, err = capsys.readouterr()
    assert re.findall(
        r"a.jsonl, line (\d): the record is not valid|a.jsonl, line (\d): messages is empty", out
    ) == [
        ("2", ""),
        ("", "4"),
    ]
    assert "assistant\n⟦lamp<|im_end|>⟧" in out and "\x1b" not in out
    assert "1 evaluation records are also" in err and "500 times over" in err
    assert [
        json.loads(line) for line in (tmp_path / "a.jsonl.corrected").read_text().splitlines()
    ] == good
    assert json.loads((tmp_path / "train_stats.json").read_text())["expected"][
        "epochs"
    ] == pytest.approx(500)
    assert len((tmp_path / "data_errors.txt").read_text().splitlines()) == 2
    assert (
        validate_data.main(
            ["--train_yaml", str(config), "--data.instruct_data", f"{path}.corrected"]
        )
        == 0
    )
    with pytest.raises(UserError, match="one of the inputs"):
        validate_data.main(
            ["--train_yaml", str(config), "--save_reports", "--error_report_txt", str(path)]
        )


@pytest.mark.parametrize("command", [reformat_data, reformat_data_glaive])
def test_reformatting_keeps_the_original_and_the_tokens(tmp_path, command):
    record = {
        "functions": [FUNCTION],
        "messages": [
            ASK,
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "content": "3"},
            ANSWER,
        ],
    }
    path = tmp_path / "a.jsonl"
    tiny.write_jsonl(path, [record])
    original = path.read_bytes()
    command.main([str(path)])
    written = json.loads(path.read_text())
    assert (tmp_path / "a.jsonl.original").read_bytes() == original and "tool_calls" in written[
        "messages"
    ][1]
    assert turns(mistral_codec(tiny.V3), written) == turns(mistral_codec(tiny.V3), record)
    with pytest.raises(UserError, match="already exists"):
        command.main([str(path)])


def test_every_example_in_the_manual_is_a_valid_record():
    examples = re.findall(r"```json\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.S)
    result = encoding.encode_chunk(
        mistral_codec(tiny.V3),
        encoding.Options(999, "stop", RecordMapping()),
        [(n, 0, n, text) for n, text in enumerate(examples)],
    )
    assert not result.problems and len(set(result.index["record"])) == len(examples) >= 9


def test_the_pieces_of_one_long_text_are_shuffled_and_held_out(zoo, tmp_path):
    (tmp_path / "book.txt").write_text(tiny.sentence(random.Random(0), 2000, 2000))
    data = prepared(
        zoo,
        data={"data": str(tmp_path / "book.txt"), "shuffle": True, "eval_fraction": 0.2},
        num_epochs=1,
    )
    order = [row for pack in data.packs() for row in pack.rows]
    held = data.evaluation[0].rows
    assert order != sorted(order) and not set(order) & set(held)
    assert len(held) / (len(held) + len(order)) == pytest.approx(0.2, abs=0.03)


def test_a_misspelt_column_is_refused(zoo, tmp_path):
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b", "persona": "c"}]
    )
    settings = dict(data={"data": path}, no_eval=True)
    prepared(zoo, **settings, data__columns={"system": "Persona"}).check(
        locate(str(zoo.hf())), tiny.VOCAB
    )
    with pytest.raises(UserError, match="data.columns.system: no record has a field named presona"):
        prepared(zoo, **settings, data__columns={"system": "presona"}).check(
            locate(str(zoo.hf())), tiny.VOCAB
        )


def test_plain_texts_among_conversations_are_reported(zoo, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [*tiny.chats(3), {"text": "green lamp"}])
    assert "1 plain texts among" in str(
        statistics(prepared(zoo, data__instruct_data=str(tmp_path)), 1)["warnings"]
    )


def test_an_empty_system_message_still_replaces_the_templates_default():
    codec = hf_codec("qwen2_5")
    record = tiny.chat("a", "b")
    record["messages"].insert(0, {"role": "system", "content": ""})
    (sample,) = codec.samples(parse_record(record, {}), Counter())
    assert codec.decode(sample.tokens).startswith("<|im_start|>system\n<|im_end|>")
    assert mistral_codec(tiny.V3).samples(parse_record(record, {}), Counter())


def test_a_borrowed_template_that_does_not_suit_the_model_is_warned_about(zoo, capsys):
    open_codec(locate(str(zoo.hf())), tiny.TEMPLATE)
    assert not capsys.readouterr().err
    open_codec(locate(str(zoo.mistral()[0])), tiny.TEMPLATE)
    err = capsys.readouterr().err
    assert "does not start with <s>" in err and "writes <|im_end|> <|im_start|>" in err
