"""What is held out, how texts are cut, and what can go wrong on the way to the cache."""

import itertools
import json
import os
import pickle
import random
import signal

import psutil
import pytest

from finetune.data import cache, encoding, packing
from finetune.data.diagnostics import statistics, summary_lines
from finetune.errors import UserError
from finetune.io.hub import locate
from tests.data.helpers import prepared, warnings_of
from tests.support import tiny
from tests.support.conversations import mistral_codec
from tests.support.launch import config_file
from tests.support.records import ids_and_masks
from utils import validate_data

RELEASED_IDENTITY = {"seq_len": 96}  # it names no version of the rules


def documents(count, words=60):
    rng = random.Random(0)
    return [{"text": tiny.sentence(rng, words, words)} for _ in range(count)]


def prefixes(count):
    """Each conversation three times, an exchange longer each time."""
    rng = random.Random(0)
    for _ in range(count):
        messages = []
        for _ in range(3):
            messages += tiny.chat(tiny.sentence(rng, 3, 3), tiny.sentence(rng, 2, 2))["messages"]
            yield {"messages": list(messages)}


def held_out(zoo, tmp_path, records, **changes):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", records)
    return prepared(zoo, data={"data": path, "eval_fraction": 0.25}, **changes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["prefixes", "documents"])
def test_related_samples_are_held_out_together(zoo, tmp_path, kind, seed):
    if kind == "prefixes":
        records, together, seq_len = list(prefixes(8)), 3, 256
    else:
        records, together, seq_len = documents(8), 1, 24
    data = held_out(zoo, tmp_path, records, seq_len=seq_len, seed=seed)
    trained, evaluated = (
        set(part.column("record") // together) for part in (*data.train, *data.evaluation)
    )
    assert (len(trained), len(evaluated)) == (6, 2) and not trained & evaluated
    assert "flatters" not in warnings_of(data)


def test_the_only_document_is_split_and_the_overlap_is_counted(zoo, tmp_path):
    data = held_out(zoo, tmp_path, documents(1, 400), seq_len=24)
    assert "1 evaluation records overlap the training data" in warnings_of(data)


def test_each_piece_of_a_text_starts_with_bos(zoo, tmp_path):
    (record,) = documents(1)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [record])
    data = prepared(zoo, model=zoo.mistral()[0], data={"data": path}, seq_len=16)
    samples = ids_and_masks(data.train[0].samples())
    bos, *tokens = mistral_codec(tiny.V3).text(record["text"])
    assert len(samples) > 3 and {ids[0] for ids, _ in samples} == {bos}
    assert [token for ids, mask in samples for token in ids[mask]] == [*tokens, 2]


def test_a_stored_run_keeps_its_pieces_and_its_split(zoo, tmp_path):
    records = [*documents(8), *prefixes(8)]
    settings = {"model": zoo.mistral()[0], "seq_len": 48, "data__shuffle": False}
    old = held_out(zoo, tmp_path, records, **settings, stored=RELEASED_IDENTITY)
    # As the released code gives it.
    assert old.identity() == {
        "training data": ["30 samples 7c7b34c8c787, weight 1"],
        "evaluation data": ["10 samples 05bb3b61a6cf"],
    }
    assert "overlap the training data" in warnings_of(old)
    new = held_out(zoo, tmp_path, records, **settings)
    assert new.identity()["evaluation data"] != old.identity()["evaluation data"]
    for data in (old, new):
        again = held_out(zoo, tmp_path, records, **settings, stored=data.identity())
        on_another_rank = pickle.loads(pickle.dumps(again))
        assert on_another_rank.identity() == data.identity()


def test_many_epochs_are_counted_without_being_built(zoo, monkeypatch):
    fill = packing.fill
    calls = []
    monkeypatch.setattr(packing, "fill", lambda *args: calls.append(1) or fill(*args))
    data = prepared(zoo, num_epochs=10_000)
    assert data.steps(1) > 10_000 and next(data.packs()) and len(calls) < 100


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("stored", [None, RELEASED_IDENTITY])
def test_the_steps_cover_every_epoch(zoo, stored, shuffle):
    data = prepared(zoo, stored=stored, num_epochs=70, data__instruct={"shuffle": shuffle})
    packs = list(data.packs())
    rows = [row for pack in packs for row in pack.rows]
    assert data.steps(1) == len(packs) and sorted(rows) == sorted([*range(60)] * 70)
    if stored and shuffle:
        assert len({tuple(rows[start : start + 60]) for start in range(0, 4200, 60)}) == 70


def test_few_steps_are_warned_of_with_max_steps_too(zoo):
    assert "only 2 steps" in warnings_of(prepared(zoo, max_steps=2))
    assert "steps" not in warnings_of(prepared(zoo, max_steps=10))


@pytest.mark.parametrize("rope, warns", [(None, True), ({"type": "yarn", "factor": 4.0}, False)])
def test_samples_longer_than_the_context_are_warned_of(zoo, tmp_path, capsys, rope, warns):
    config = {"max_position_embeddings": 32, "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prepared(zoo).check(locate(str(tmp_path)), tiny.VOCAB)
    assert ("longer than the model's context of 32" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "summary.json"])
def test_a_cache_file_zeroed_in_place_is_built_again(zoo, tmp_path, name):
    def tokens(data):
        return [ids.tolist() for ids, _ in ids_and_masks(data.train[0].samples())]

    settings = {"data": tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(5, 91))}
    first = prepared(zoo, data=settings)
    expected = tokens(first)
    path = first.sources[0][1].folder / name
    path.write_bytes(bytes(path.stat().st_size))
    assert tokens(prepared(zoo, data=settings)) == expected


def test_a_file_rewritten_while_it_is_tokenized_is_not_cached(zoo, tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl"
    settings = {"data": tiny.write_jsonl(path, tiny.chats(5, 92))}
    encode = cache.encode_files

    def rewriting(*args):
        tiny.write_jsonl(path, tiny.chats(9, 93))
        return encode(*args)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="a.jsonl changed while"):
        patch.setattr(cache, "encode_files", rewriting)
        prepared(zoo, data=settings)
    tiny.write_jsonl(path, tiny.chats(5, 92))
    assert len(prepared(zoo, data=settings).train[0].rows) == 5


def test_a_killed_worker_is_one_message(zoo, tmp_path, monkeypatch):
    parent = os.getpid()
    encode = encoding.encode_chunk

    def dying(*args, **keywords):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(*args, **keywords)

    monkeypatch.setattr(encoding, "encode_chunk", dying)
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(encoding, "worker_count", lambda: 2)
    with pytest.raises(UserError, match="was killed"):
        prepared(zoo, data={"data": tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(40, 94))})


def test_many_sources_hold_few_files_open_and_print_few_lines(zoo, tmp_path):
    record = tiny.chat("a", "b") | {"topic": "c"}
    paths = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", [record, {"text": ""}]) for n in range(300)]
    before = psutil.Process().num_fds()
    data = prepared(zoo, data={"data": paths, "on_error": "skip"})
    stats = statistics(data, 1)
    for pack in itertools.islice(data.packs(), 300):
        pack.samples()
    assert psutil.Process().num_fds() - before < 100
    lines = [*summary_lines(stats), *stats["warnings"], *data.skipped()]
    assert len(lines) < 30 and "topic (300 record(s))" in str(lines) and len(str(lines)) < 10_000


def test_one_cause_is_one_message_with_a_count(zoo, tmp_path, capsys, monkeypatch):
    def stray_result(number):
        result = {"role": "tool", "tool_call_id": f"id-{chr(97 + number % 26)}", "content": "a"}
        question, answer = tiny.chat("a", "b")["messages"]
        return {"messages": [*[question] * (1 + number % 3), result, answer]}

    rows = [*map(stray_result, range(1000)), {"text": ""}, tiny.chat("a", "b")]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    monkeypatch.setattr(encoding, "worker_count", lambda: 1)
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 20_000)
    with pytest.raises(UserError) as error:
        prepared(zoo, data={"data": path})
    config = config_file(zoo.config(tmp_path / "run", data__instruct_data=path))
    assert validate_data.main(["--train_yaml", str(config)]) == 1
    for text in (str(error.value), capsys.readouterr().out):
        assert text.count("is a tool result") == 1 and "1,000 records have this fault" in text
        assert "line 1001: the text is empty" in text

    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 1000)
    with pytest.raises(UserError, match="The rest of .* was not read"):
        prepared(zoo, data={"data": path}, seq_len=97)


def test_validate_data_refuses_a_model_that_train_would(zoo, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "bert"}))
    config = config_file(zoo.config(tmp_path / "run", tmp_path / "model"))
    with pytest.raises(UserError, match="bert"):
        validate_data.main(["--train_yaml", str(config)])


def test_a_corrected_file_keeps_what_was_typed(zoo, tmp_path):
    path = tmp_path / "a.json"
    path.write_text('[{\n "prompt": "a\n b",\n "completion": 19.90\n}, {"text": ""}]')
    config = config_file(zoo.config(tmp_path / "run", data__instruct_data=str(path)))
    validate_data.main(["--train_yaml", str(config), "--create_corrected"])
    corrected = (tmp_path / "a.json.corrected").read_text()
    assert corrected == '{ "prompt": "a\\n b", "completion": 19.90 }\n'
