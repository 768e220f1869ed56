"""`generate`'s options for sampling, and training on the file that it writes."""

import pandas as pd
import pytest

from finetune import api
from finetune.data.diagnostics import unused_fields
from finetune.errors import UserError
from finetune.inference.generator import Generator
from finetune.inference.scheduler import Completion
from tests.data.helpers import prepared, warnings_of
from tests.support import tiny
from tests.support.conversations import TOOLS, said, template_text
from tests.support.launch import run
from utils import generate

EXACT = dict(vocab_size=len(tiny.tokenizer()))
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
WRITTEN = "<think>\nCold?\n</think>\n\nI will look.\n" + CALL


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model with Qwen3's template."""
    folder = tmp_path_factory.mktemp("thinker")
    tiny.random_model("llama", max_position_embeddings=2048).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template_text("qwen3"))
    return folder


@pytest.fixture
def script(monkeypatch):
    """Makes the model write the listed texts in turn, and returns the prompts that it gets."""

    def install(*answers):
        seen = []

        def answer_all(self, prompts, done=0):
            seen.extend(prompt.tolist() for prompt in prompts)
            for number in range(len(prompts)):
                text, reason = answers[number % len(answers)]
                yield [[Completion(tiny.tokenizer().encode(text), [], reason)]]

        monkeypatch.setattr(Generator, "answer_all", answer_all)
        return seen

    return install


def trained(zoo, model, path):
    """The prepared data, and each sample's context and the text of its targets."""
    data = prepared(zoo, model=model, seq_len=2048, data={"instruct_data": str(path)})
    found = []
    for sample in data.train[0].samples():
        context = sample.ids[~sample.loss_mask].tolist()
        found.append((context, tiny.tokenizer().decode(sample.ids[sample.loss_mask])))
    return data, found


def _chat(word, *more):
    history = [said("user", "Hello."), said("assistant", "An old turn.")]
    return [*history, said("user", word), *more]


OLD = said("assistant", "Old.", reasoning_content="Old reasons.")
# Each gives a record for a word and a class, or a table's header and its row. Then come arguments.
SHAPES = {
    "prompts": ("prompt\n{word}", {}),
    "question and answer": ("Question,Answer\n{word},Old {word}.", {}),
    "classes": ("text,label\n{word},{kind}", {}),
    "named classes": ("id,review,sentiment\n1,{word},{kind}", {"system": "Be brief."}),
    "own columns": (
        "Frage,Antwort\n{word},Alt.",
        {"columns": {"prompt": "Frage", "completion": "Antwort"}},
    ),
    "template": ("text,note\n{word},Some words.", {"data.prompt": "{note} Say {text}"}),
    "completions": (lambda word: {"prompt": word, "completion": "Old.", "reasoning": "Why."}, {}),
    "alpaca": (lambda word: {"instruction": "Say", "input": word, "output": "Old."}, {}),
    "unanswered": (lambda word: {"messages": _chat(word)}, {"system": "Be brief."}),
    "answered": (lambda word: {"messages": _chat(word, OLD), "tools": TOOLS}, {}),
    "true or false": (lambda word: {"text": word, "label": word < "s"}, {}),
    "bare list": (lambda word: _chat(word, OLD), {}),
    "turns": (lambda word: {"prompt": _chat(word)[:1], "completion": _chat(word, OLD)[1:]}, {}),
    "pairs": (lambda word: {"prompt": word, "chosen": "Old.", "rejected": "Bad."}, {}),
}
NEED_THEIR_PROMPT = ("own columns", "template", "turns", "pairs")


def source_of(shape, folder):
    words = tiny.WORDS[:6]
    if callable(shape):
        return tiny.write_jsonl(folder / "in.jsonl", map(shape, words))
    header, row = shape.split("\n")
    kinds = ["positive", "negative"] * 3
    rows = [row.format(word=word, kind=kind) for word, kind in zip(words, kinds, strict=True)]
    (folder / "in.csv").write_text("\n".join([header, *rows]) + "\n")
    return folder / "in.csv"


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.quick_every(3)
def test_training_gets_the_prompt_that_was_asked_and_the_answer_that_was_written(
    zoo, thinker, script, tmp_path, name
):
    shape, arguments = SHAPES[name]
    source = source_of(shape, tmp_path)
    for output in (tmp_path / "once.jsonl", tmp_path / "twice.jsonl"):  # answers are input too
        prompts = script((WRITTEN, "stop"))
        answers = api.generate(model=thinker, input=source, output=output, **arguments)
        assert answers == ["I will look."] * 6
        row = tiny.read_jsonl(output)[0]
        assert (row["reasoning"], row["finish_reason"]) == ("Cold?", "stop")
        assert [call["function"]["name"] for call in row["tool_calls"]] == ["weather"]
        assert ("generated_from" in row) == (name in NEED_THEIR_PROMPT)
        data, found = trained(zoo, thinker, output)
        assert found == [(prompt, WRITTEN + "<|im_end|>") for prompt in prompts]
        assert "records" not in warnings_of(data) and unused_fields(data.sources).keys() <= {"id"}
        source, arguments = output, {}


def test_plain_text_is_continued_and_trains_as_one_text(zoo, script, tmp_path):
    script((" <think> stone", "stop"))
    output = tmp_path / "out.jsonl"
    api.generate(model=zoo.hf(), input=[{"text": "river"}], output=output, columns={"text": "text"})
    (sample,) = trained(zoo, zoo.hf(), output)[0].train[0].samples()
    assert tiny.tokenizer().decode(sample.ids) == "river <think> stone<|im_end|>"


def test_unfinished_answers_are_told_of_and_not_trained(zoo, thinker, script, tmp_path, capsys):
    answers = [("Whole.", "stop"), ("Half", "length"), ("<think>\nHm", "length")]
    script(*answers, ("<think>\nHm", "stop"), (CALL[:-20], "stop"), ("", "stop"))
    output = tmp_path / "out.jsonl"
    api.generate(model=thinker, input=source_of("prompt\n{word}", tmp_path), output=output)
    rows = tiny.read_jsonl(output)
    reasons = [row["finish_reason"] for row in rows]
    assert reasons == ["stop", "length", "length", "malformed", "malformed", "stop"]
    assert (rows[2]["reasoning"], rows[4]["completion"]) == ("Hm", CALL[:-20])
    shown = "".join(capsys.readouterr())
    assert "2 answer(s) were cut off" in shown and "2 answer(s) have a broken" in shown
    data, found = trained(zoo, thinker, output)
    assert [text for _, text in found] == ["<think>\n\n</think>\n\nWhole.<|im_end|>"]
    assert "5 of 6 records have a generated answer that is cut off" in warnings_of(data)
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "cut.jsonl", rows[1:3])}
    with pytest.raises(UserError, match="Generate them with more --max_tokens"):
        run(zoo.config(tmp_path / "run", thinker, data=data, no_eval=True))
    keys = {"completion": "Say: {completion}"}
    keys["instruct_data"] = tiny.write_jsonl(tmp_path / "two.jsonl", rows[:2])
    (sample,) = prepared(zoo, model=thinker, data=keys).train[0].samples()
    assert "Say: Whole." in tiny.tokenizer().decode(sample.ids)


def _answered_table(thinker, script, folder, name):
    """Returns the prompts, and the rows in pandas. Every other answer is cut off."""
    shape, arguments = SHAPES[name]
    prompts = script(("New.", "stop"), ("Half", "length"))
    output = folder / "out.jsonl"
    api.generate(model=thinker, input=source_of(shape, folder), output=output, **arguments)
    return prompts, pd.DataFrame(tiny.read_jsonl(output))


@pytest.mark.parametrize("name", ["named classes", "template", "unanswered"])
def test_rows_that_were_edited_in_a_table_train_as_edited(zoo, thinker, script, tmp_path, name):
    prompts, table = _answered_table(thinker, script, tmp_path, name)
    table = table.drop(columns=["reasoning", "tool_calls"]).assign(score=0.5)
    table.loc[0, "completion"] = "Mended."
    table.loc[2, "completion"] = None
    table.to_csv(tmp_path / "edited.csv", index=False)
    table.to_parquet(tmp_path / "edited.parquet")
    for path in (tmp_path / "edited.csv", tmp_path / "edited.parquet"):
        assert trained(zoo, thinker, path)[1] == [
            (prompts[0], "<think>\n\n</think>\n\nMended.<|im_end|>"),
            (prompts[4], "<think>\n\n</think>\n\nNew.<|im_end|>"),
        ]


@pytest.mark.parametrize("name", ["question and answer", "template"])
def test_a_verdict_or_a_correction_in_a_new_column_stops_the_run(
    zoo, thinker, script, tmp_path, name
):
    _, table = _answered_table(thinker, script, tmp_path, name)
    added = dict(label="bad", approved=False, response="Better.", corrected_answer="Better.")
    table.assign(**added).to_csv(tmp_path / "judged.csv", index=False)
    with pytest.raises(UserError) as error:
        trained(zoo, thinker, tmp_path / "judged.csv")
    assert all(f"{column} (3 record(s))" in str(error.value) for column in added)


def test_other_records_with_such_fields_are_read_as_any_record(zoo, thinker, script, tmp_path):
    _, table = _answered_table(thinker, script, tmp_path, "unanswered")
    written = pd.DataFrame([{"messages": _chat("a", said("assistant", "Mine."))}])
    pd.concat([table[:1], written]).to_json(tmp_path / "both.jsonl", orient="records", lines=True)
    assert "Mine." in trained(zoo, thinker, tmp_path / "both.jsonl")[1][-1][1]

    log = {"completion": "Half", "reasoning": "high", "tool_calls": [], "finish_reason": "length"}
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "a"} | log])
    keys = {"instruct_data": path, "ignore_fields": ["reasoning"]}
    data = prepared(zoo, model=thinker, data=keys)
    assert len(list(data.train[0].samples())) == 1 and "finish_reason length" in warnings_of(data)

    path = tiny.write_jsonl(tmp_path / "own.jsonl", [dict(text="a", label="b", generated_from=7)])
    assert trained(zoo, thinker, path)[1][0][1].endswith("b<|im_end|>")


def test_a_chosen_reference_gets_none_of_the_new_answer(zoo, thinker, script, tmp_path):
    output = str(tmp_path / "out.jsonl")
    script(("<think>\nHm\n</think>\n\n42", "length"))  # a number, which could pass as metadata
    api.generate(model=thinker, input=[{"prompt": "a", "completion": "Old."}], output=output)
    keys = {"instruct_data": output, "columns": {"completion": "reference"}}
    with pytest.raises(UserError, match="add --data.columns.completion completion"):
        prepared(zoo, model=thinker, data=keys)
    data = prepared(zoo, model=thinker, data=keys | {"ignore_fields": ["completion"]})
    (sample,) = data.train[0].samples()
    text = tiny.tokenizer().decode(sample.ids[sample.loss_mask])
    assert text == "<think>\n\n</think>\n\nOld.<|im_end|>"


@pytest.mark.slow
def test_a_classifiers_rows_train_and_evaluation_uses_its_system_prompt(zoo, tmp_path):
    pairs = [(f"{word} {other}", word) for word in ("slow", "lamp") for other in tiny.WORDS[:6]]
    with_system = [tiny.chat(*pair, system="green north") for pair in pairs]
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "train.jsonl", with_system)}
    settings = dict(data=data, no_eval=True, max_steps=30, optim__lr=2e-2)
    first = run(zoo.config(tmp_path / "first", **settings))
    table = [{"text": text, "label": "old"} for text, _ in pairs]
    output = tmp_path / "out.jsonl"
    api.generate(first, input=table, output=output, max_tokens=4, n=2, temperature=0.01)
    rows = tiny.read_jsonl(output)
    assert [row["text"] for row in rows[::2]] == [row["text"] for row in rows[1::2]]
    assert all(row["predicted_label"] == row["completion"] for row in rows)
    data, found = trained(zoo, zoo.hf(), output)
    assert [text for _, text in found] == [row["completion"] + "<|im_end|>" for row in rows]
    assert "green north" in tiny.tokenizer().decode(found[0][0])
    assert not unused_fields(data.sources)
    run(zoo.config(tmp_path / "second", data={"instruct_data": str(output)}, no_eval=True))

    def loss(system, **keys):
        chats = [tiny.chat("music", "slow", system)]
        return api.evaluate(first, chats, loss_only=True, no_base=True, **keys)["models"][0]["loss"]

    assert loss(None) == loss("green north") != loss(None, **{"data.system": None})


def test_a_group_that_a_kill_cut_resumes_and_other_options_are_another_job(zoo, tmp_path, capsys):
    options = dict(n=3, temperature=1.5, top_k=40, min_p=0.01, stop=["e"], max_tokens=6)
    output = tmp_path / "out.jsonl"
    job = dict(model=zoo.hf(**EXACT), input=source_of("prompt\n{word}", tmp_path), output=output)
    answers = api.generate(**job, **options)
    assert answers == api.generate(model=job["model"], prompts=tiny.WORDS[:6], **options)
    rows = tiny.read_jsonl(output)
    assert [row["prompt"] for row in rows] == [word for word in tiny.WORDS[:6] for _ in range(3)]
    assert len(set(answers[:3])) > 1 and "e" not in "".join(answers)
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    lines = output.read_bytes().splitlines(keepends=True)
    for kept in (4, 17):
        output.write_bytes(b"".join(lines[:kept]) + lines[kept][:9])
        capsys.readouterr()
        api.generate(**job, **options)
        assert output.read_bytes() == b"".join(lines)
        cut_off = sum(row["finish_reason"] == "length" for row in rows)
        assert f"{cut_off} answer(s) were cut off" in capsys.readouterr().err
    for name, value in dict(n=2, top_k=5, min_p=0.5, stop="a").items():
        with pytest.raises(UserError, match=f"What differs: --{name}\\."):
            api.generate(**job, **options | {name: value})


def test_the_command_prints_each_answer_and_a_stop_text_is_whole(zoo, capsys):
    model = zoo.hf(**EXACT)
    options = dict(model=model, prompts="slow", temperature=1.0, max_tokens=40, n=3)
    whole = api.generate(**options)
    stop = whole[0].replace("\ufffd", " ").split()[-1][-2:] + "never"
    assert api.generate(**options, stop=stop) == whole
    flags = ["--model", str(model), "--prompt=slow", "--temperature=1", "--max_tokens=40", "--n=3"]
    capsys.readouterr()
    generate.main([*flags, "--stop", r"\n", "--stop", "e"])
    cut = [answer.partition("\n")[0].partition("e")[0] for answer in whole]
    assert cut != whole and api.generate(**options, stop=("\n", "e")) == cut
    shown = [f"[{count}] {generate.printable(text)}\n" for count, text in enumerate(cut, 1)]
    assert capsys.readouterr().out == "".join(shown)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--n 2 --temperature 1", "--n needs --prompt or --input"),
        ("--prompt a --n 2", "every answer is the same"),
        ("--prompt a --top_k 5", "top_k does nothing at temperature 0"),
        ("--prompt a --min_p 0.1", "min_p does nothing at temperature 0"),
        ("--prompt a --min_p 2 --temperature 1", "min_p should be from 0 to 1"),
        ("--prompt a --stop=", "stop should be texts that are not empty"),
    ],
)
def test_options_that_would_do_nothing_are_refused_before_the_model_is_opened(flags, message):
    with pytest.raises(UserError, match=message):
        generate.main(["--model", "./missing", *flags.split()])


def test_top_p_alone_is_greedy_and_says_so(zoo, capsys):
    options = dict(model=zoo.hf(), prompts="a", max_tokens=3)
    assert api.generate(**options, top_p=0.5) == api.generate(**options)
    assert "top_p does nothing" in capsys.readouterr().err
