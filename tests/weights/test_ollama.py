"""The Modelfile. The slow tests give it to a real Ollama server."""

import shutil
import sys
import urllib.error
from importlib import resources

import pytest
import transformers

from finetune.errors import MissingPackage, UserError
from finetune.tokenizer.conversation import Message
from tests.support import tiny
from tests.support.conversations import TOOLS, said
from tests.support.launch import run
from tests.support.ollama import needs_ollama, serving_ollama
from tests.support.reference import our_generator
from tests.support.serving import MESSAGES, exported, one_step, trained_prompt

SYSTEM = said("system", "Keep it terse.")
LONGER = [*MESSAGES, said("assistant", "north"), said("user", "bread?")]
CHATS = [MESSAGES[:1], MESSAGES, [SYSTEM, *MESSAGES[:1]], [SYSTEM, *LONGER]]
PADDED = [said(turn["role"], f"\n {turn['content']} \n\n") for turn in [SYSTEM, *MESSAGES]]
# Text that would end the Go template or the Modelfile's, and some that its parser drops.
AWKWARD = '{{ \'"""\\nSYSTEM {{ .Tools }} \\\\ \\t\u200b\u00a0✓"""\\n\' }}' + tiny.TEMPLATE
NUMBERED = tiny.TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")


def real(name):
    return (resources.files("trl") / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def with_template(zoo, folder, template, family="llama", adds_bos=False):
    shutil.copytree(zoo.hf(family), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_bos_token = adds_bos
    tokenizer.chat_template = template
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def test_the_folder_has_the_trained_template_and_stop_tokens(zoo, tmp_path):
    template = tiny.TEMPLATE.replace("<|im_end|>", "<|endoftext|>")
    run_dir = one_step(zoo, tmp_path / "run", chat_template=template)
    out = exported(tmp_path / "out", "ollama", "--checkpoint", run_dir, "--dtype", "q8_0")
    file = exported(tmp_path / "m.gguf", "gguf", "--checkpoint", run_dir, "--dtype", "q8_0")
    assert (out / "model.gguf").read_bytes() == file.read_bytes()
    text = (out / "Modelfile").read_text()
    assert text.startswith("FROM ./model.gguf\n")
    assert r'"<|endoftext|>\n<|im_start|>assistant\n"' in text
    stops = {line for line in text.splitlines() if line.startswith("PARAMETER stop")}
    assert stops == {'PARAMETER stop "<|im_end|>"', 'PARAMETER stop "<|endoftext|>"'}


@pytest.mark.parametrize(
    "name, gaps",
    [
        ("smollm2", []),
        ("llama3", []),
        ("gemma", ["a system prompt"]),
        ("llama3_2", ["the date", "tools"]),
        ("qwen3", ["reasoning in an earlier answer", "tools"]),
    ],
)
def test_what_it_cannot_express_is_named(zoo, tmp_path, capsys, name, gaps):
    exported(tmp_path / "out", "ollama", "--model", with_template(zoo, tmp_path / "m", real(name)))
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert len(warnings) == len(gaps)
    assert all(gap in warning for gap, warning in zip(gaps, warnings, strict=True))


@pytest.mark.parametrize(
    "template, what",
    [
        (tiny.TEMPLATE.replace("m.content", "m.content[:20]"), "a question"),
        (tiny.TEMPLATE.replace("messages", "messages[-3:]"), "a chat of several turns"),
        (NUMBERED, "a chat of several turns"),
    ],
)
def test_a_template_that_it_would_get_wrong_is_refused(zoo, tmp_path, template, what):
    model = with_template(zoo, tmp_path / "model", template)
    with pytest.raises(UserError, match=f"writes {what}. Use --format gguf"):
        exported(tmp_path / "out", "ollama", "--model", model)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_template_stays_text_in_the_modelfile(zoo, tmp_path):
    out = exported(
        tmp_path / "out", "ollama", "--model", with_template(zoo, tmp_path / "m", AWKWARD)
    )
    text = (out / "Modelfile").read_text()
    assert text.count('"""') == 2 and "\nSYSTEM" not in text and "\u200b" not in text


@pytest.mark.parametrize("kind", ["gguf", "ollama"])
def test_the_missing_extra_is_named_before_the_model_is_opened(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(MissingPackage, match=rf"--format {kind} needs gguf.*shardtune\[gguf\]"):
        exported(tmp_path / "out", kind, "--model", tmp_path / "none")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def with_server(test):
    return pytest.mark.slow(needs_ollama(test))


def assert_trained_prompts(ollama, out, model, chats):
    """Ollama gives the text and the number of its tokens, but not the tokens."""
    name = ollama.create(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        exported(out.with_name("hf"), "hf", "--model", model)
    )
    for chat in chats:
        tokens = trained_prompt(model, None, chat)
        text = ollama.prompt(name, chat)
        if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            text = tokenizer.bos_token + text
        assert tokenizer.encode(text, add_special_tokens=False) == tokens
        assert ollama.chat(name, chat)["prompt_eval_count"] == len(tokens)
    return name


@with_server
@pytest.mark.parametrize(
    "name, family",
    [
        ("smollm2", "llama"),
        ("llama3", "llama3"),
        ("llama3_1", "llama3"),
        ("qwen2_5", "qwen2-yarn"),
        ("qwen3", "qwen3"),
        ("gemma3", "gemma3"),
        ("phi3", "llama"),
        ("deepseekv3", "llama"),
    ],
)
def test_ollama_builds_the_trained_prompt_of_real_templates(zoo, ollama, tmp_path, name, family):
    adds_bos = name in ("llama3", "llama3_1", "gemma3")
    model = with_template(zoo, tmp_path / "model", real(name), family, adds_bos)
    out = exported(tmp_path / "out", "ollama", "--model", model)
    assert_trained_prompts(ollama, out, model, [*CHATS, PADDED])


@with_server
@pytest.mark.parametrize(
    "file, size",
    [
        (tiny.V1, 32000),
        (tiny.V3, 32768),
        ("mistral_instruct_tokenizer_241114.model.v7", 32768),
        ("tekken_240718.json", 131072),
    ],
)
def test_ollama_builds_mistral_commons_prompt(zoo, ollama, tmp_path, file, size):
    source, _ = zoo.mistral(vocab_size=size)
    model = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copy(tiny.mistral_file(file), model)
    assert_trained_prompts(
        ollama, exported(tmp_path / "out", "ollama", "--model", model), model, CHATS
    )


@with_server
@pytest.mark.parametrize("template", [AWKWARD, None], ids=["awkward", "none"])
def test_ollama_takes_any_text_and_refuses_tools(zoo, ollama, tmp_path, template):
    model = with_template(zoo, tmp_path / "model", template)
    out = exported(tmp_path / "out", "ollama", "--model", model)
    name = assert_trained_prompts(ollama, out, model, CHATS)
    begun = ollama.prompt(name, [*MESSAGES, said("assistant", "Well,")])
    assert begun == ollama.prompt(name, MESSAGES) + "Well,"
    for request in ({"messages": MESSAGES, "tools": TOOLS}, {"messages": [said("tool", "7")]}):
        with pytest.raises(urllib.error.HTTPError) as raised:
            ollama.chat(name, **request)
        assert b"tools" in raised.value.read()


def assert_our_answer(ollama, name, run_dir, question, max_tokens):
    reply = ollama.chat(name, [said("user", question)], max_tokens)
    assert reply["prompt_eval_count"] == len(
        trained_prompt(None, run_dir, [said("user", question)])
    )
    generator = our_generator(None, run_dir, max_tokens)
    assert reply["message"]["content"] == "".join(generator.stream([Message("user", question)]))
    return reply


@with_server
@pytest.mark.parametrize("family", ["llama", "qwen3"])  # Ollama has an engine for each
def test_ollama_gives_our_greedy_answer_and_stops_at_a_new_turn_end(zoo, ollama, tmp_path, family):
    answer = "green lamp green lamp green stone"
    config = zoo.config(
        tmp_path / "run",
        zoo.hf(family),
        data={
            "instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("river", answer)])
        },
        chat_template=tiny.TEMPLATE.replace("<|im_end|>", "<|endoftext|>"),
        no_eval=True,
        max_steps=60,
        optim__lr=2e-2,
    )
    name = ollama.create(exported(tmp_path / "out", "ollama", "--checkpoint", run(config)))
    reply = assert_our_answer(ollama, name, tmp_path / "run", "river", 32)
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")


@with_server
def test_a_fine_tuned_smollm2_gives_our_greedy_answer_and_stops(zoo, ollama, tmp_path):
    chat = tiny.chat("Who are you?", "I am Pebble, and I count river stones.")
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", [chat])}
    config = zoo.config(
        tmp_path / "run", tiny.SMOLLM, data=data, no_eval=True, max_steps=12, checkpoint=False
    )
    name = ollama.create(exported(tmp_path / "out", "ollama", "--checkpoint", run(config)))
    assert_our_answer(ollama, name, tmp_path / "run", "Name three colours.", 24)
    reply = assert_our_answer(ollama, name, tmp_path / "run", "Who are you?", 24)
    assert "Pebble" in reply["message"]["content"] and reply["done_reason"] == "stop"
