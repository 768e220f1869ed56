"""The Modelfile. The slow tests give it to a real Ollama server."""

import shutil
import sys
import urllib.error
from importlib import resources

import pytest
import torch
import transformers

from finetune.errors import MissingPackage, UserError
from finetune.tokenizer.conversation import Message
from tests.support import tiny
from tests.support.conversations import TOOLS, said
from tests.support.launch import run
from tests.support.ollama import needs_ollama, serving_ollama
from tests.support.reference import our_generator, our_logits
from tests.support.serving import MESSAGES, exported, one_step, served_prompt, trained_prompt
from tests.support.todays_models import WHOLE_RAMP, todays_model

SYSTEM = said("system", "Keep it terse.")
LONGER = [*MESSAGES, said("assistant", "north"), said("user", "bread?")]
CHATS = [MESSAGES[:1], MESSAGES, [SYSTEM, *MESSAGES[:1]], [SYSTEM, *LONGER]]
PADDED = [said(turn["role"], f"\n {turn['content']} \n\n") for turn in [SYSTEM, *MESSAGES]]
# Text that would end the Go template or the Modelfile's, and some that its parser drops.
AWKWARD = '{{ \'"""\\nSYSTEM {{ .Tools }} \\\\ \\t\u200b\u00a0✓"""\\n\' }}' + tiny.TEMPLATE
NUMBERED = tiny.TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")


def real(name):
    return (resources.files("trl") / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def with_template(zoo, folder, template, family="llama", adds_bos=False, **changes):
    shutil.copytree(zoo.hf(family, **changes), folder)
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
        ("llama3_2", ["the date"]),
        ("qwen2_5", []),
        ("qwen3", []),
        ("qwen3_coder", ["tools, so they need Ollama 0.30"]),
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


@pytest.mark.parametrize(
    "kind, template, lines",
    [
        ("qwen3_5", "qwen3_5_think", ["PARSER qwen3.5"]),
        ("qwen3_5", "qwen3_5_nothink", ["PARSER qwen3-coder"]),
        ("qwen3_5", "qwen2_5", []),
        ("gpt_oss", "gptoss", ["PARSER harmony"]),
        ("gemma4", "gemma4", ["RENDERER gemma4-small", "PARSER gemma4-no-thinking"]),
        ("gemma4", "gemma4_v10", ["RENDERER gemma4-large", "PARSER gemma4-no-thinking"]),
    ],
)
def test_the_modelfile_takes_tools_and_names_what_reads_the_calls(
    tmp_path, capsys, kind, template, lines
):
    model = todays_model(tmp_path / "model", kind, template)
    text = (exported(tmp_path / "out", "ollama", "--model", model) / "Modelfile").read_text()
    assert [line for line in text.splitlines() if line.startswith(("RENDERER", "PARSER"))] == lines
    assert "warning" not in capsys.readouterr().err
    # By these, Ollama 0.30 and later prefer it to the GGUF's Jinja template.
    assert kind == "gemma4" or all(
        own in text for own in (".Tools", ".ToolCalls", 'eq .Role "tool"')
    )


def test_gemma_4_with_another_template_is_refused(tmp_path):
    with pytest.raises(UserError, match="every Gemma 4 model in Gemma's own format"):
        exported(
            tmp_path / "out", "ollama", "--model", todays_model(tmp_path / "m", "gemma4", "qwen2_5")
        )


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
    name = assert_trained_prompts(ollama, out, model, [*CHATS, MESSAGES[1:]])
    begun = ollama.prompt(name, [*MESSAGES, said("assistant", "Well,")])
    assert begun == ollama.prompt(name, MESSAGES) + "Well,"
    for request in ({"messages": MESSAGES, "tools": TOOLS}, {"messages": [said("tool", "7")]}):
        with pytest.raises(urllib.error.HTTPError) as raised:
            ollama.chat(name, **request)
        assert b"tools" in raised.value.read()


ORDER = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "description": 'A <b> & "c", é \\ {d}: [e]'},
        "bins": {"type": "array", "items": {"type": "string"}},
        "count": {"type": "integer", "description": "How many"},
        "rush": {"type": "boolean"},
        "size": {
            "type": "object",
            "properties": {"w": {"type": "number"}, "h": {"type": "number"}},
        },
        "unit": {"type": "string", "enum": ["kg", "lb"]},
    },
    "required": ["zone", "bins"],
}
NO_PARAMETERS = {"type": "object", "properties": {}}
MORE_TOOLS = [
    *TOOLS,
    {"type": "function", "function": {"name": "order", "description": "Asks", "parameters": ORDER}},
    {
        "type": "function",
        "function": {"name": "now", "description": "Time", "parameters": NO_PARAMETERS},
    },
]
ARGUMENTS = {
    "zone": 'a <b> & "c",\né',
    "bins": ["K4", "M9"],
    "count": 3,
    "rush": True,
    "size": {"w": 1.5},
}


def calling(*calls, **more):
    listed = [
        {"id": f"call{number}", "type": "function", "function": {"name": name, "arguments": own}}
        for number, (name, own) in enumerate(calls)
    ]
    results = [
        said("tool", f'{{"n": "<{number}>"}}\né', tool_call_id=f"call{number}", tool_name=name)
        for number, (name, _) in enumerate(calls)
    ]
    return [said("assistant", "", tool_calls=listed) | more, *results]


ASKED = [SYSTEM, MESSAGES[0]]
TOOL_CHATS = [
    MESSAGES[:1],
    [SYSTEM, *MESSAGES],
    [*ASKED, *calling(("order", ARGUMENTS))],
    [*ASKED, *calling(("now", {})), *calling(("weather", {"city": "Oslo"}))],
    [*ASKED, *calling(("order", ARGUMENTS)), *MESSAGES[1:], *calling(("now", {}))],
]
IN_PARALLEL = [*ASKED, *calling(("weather", {"city": "Oslo"}), ("order", ARGUMENTS))]
WITH_A_THOUGHT = [*ASKED, *calling(("now", {}), thinking="Let me see.")]
WITH_A_TEXT = [*ASKED, *calling(("now", {}), content="One moment.")]
EVERY_KIND = [IN_PARALLEL, WITH_A_THOUGHT, WITH_A_TEXT]


def assert_trained_prompts_with_tools(ollama, out, model, run_dir, chats):
    name = ollama.create(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for chat in chats:
        as_data = [{key: turn[key] for key in turn if key != "tool_name"} for turn in chat]
        tokens = trained_prompt(model, run_dir, as_data, MORE_TOOLS)
        text = ollama.prompt(name, chat, tools=MORE_TOOLS)
        assert text == tokenizer.decode(tokens)
        reply = ollama.chat(name, chat, tools=MORE_TOOLS)
        assert reply["prompt_eval_count"] == len(tokens)
    return name


@with_server
@pytest.mark.parametrize(
    "name, more",
    [
        ("qwen2_5", [IN_PARALLEL, WITH_A_TEXT]),
        ("qwen3", EVERY_KIND),
        ("qwen3_instruct_2507", [IN_PARALLEL, WITH_A_TEXT]),
        ("llama3_1", []),
        ("mistral_medium_3_5", [IN_PARALLEL, WITH_A_TEXT]),
    ],
)
def test_ollama_builds_the_trained_prompt_with_tools(zoo, ollama, tmp_path, name, more):
    model = with_template(zoo, tmp_path / "model", real(name), max_position_embeddings=4096)
    out = exported(tmp_path / "out", "ollama", "--model", model)
    assert_trained_prompts_with_tools(ollama, out, model, None, TOOL_CHATS + more)


@with_server
@pytest.mark.parametrize(
    "kind, template, thinks, more",
    [
        ("qwen3_5", None, None, EVERY_KIND),
        ("qwen3_5_moe", None, False, [IN_PARALLEL, WITH_A_TEXT]),
        ("qwen3_5", "qwen3_6", None, EVERY_KIND),
        ("gemma4", None, None, [IN_PARALLEL]),
        ("gemma4", None, True, [IN_PARALLEL, WITH_A_THOUGHT]),
        ("gemma4-moe", "gemma4_v10", None, [IN_PARALLEL]),
        ("gpt_oss", None, None, [WITH_A_THOUGHT, WITH_A_TEXT]),
    ],
)
def test_ollama_serves_todays_models_as_trained(
    zoo, ollama, tmp_path, kind, template, thinks, more
):
    changes = dict(rope_parameters=WHOLE_RAMP) if kind == "gpt_oss" else {}
    # Ollama 0.24's windows are one token too wide, so none may be reached here.
    model = todays_model(tmp_path / "model", kind, template, window=1024, **changes)
    rows = [tiny.chat(word, "stone", "Be kind.") for word in tiny.WORDS]
    keys = dict(data={"instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}, seq_len=512)
    if thinks is not None:
        keys["chat_template_kwargs"] = {"enable_thinking": thinks}
    # Long enough to answer in whole letters, since Ollama reports nothing for a part of one.
    run_dir = one_step(zoo, tmp_path / "run", model, max_steps=20, checkpoint=False, **keys)
    out = exported(tmp_path / "out", "ollama", "--checkpoint", run_dir, "--dtype", "f32")
    name = assert_trained_prompts_with_tools(ollama, out, model, run_dir, TOOL_CHATS[1:] + more)

    tokens = trained_prompt(None, run_dir, [said("system", "Be kind."), *MESSAGES])
    text = transformers.AutoTokenizer.from_pretrained(model).decode(tokens)
    assert ollama.prompt(name, MESSAGES) == text
    options = {"num_predict": 1, "num_thread": 1}
    reply = ollama.ask(
        "generate",
        model=name,
        prompt=text,
        raw=True,
        stream=False,
        options=options,
        logprobs=True,
        top_logprobs=10,
    )
    got = torch.tensor([own["logprob"] for own in reply["logprobs"][0]["top_logprobs"]])
    want = our_logits(None, run_dir, tokens)[-1].log_softmax(-1).topk(10).values
    torch.testing.assert_close(got, want, atol=0.02, rtol=0)


@with_server
@pytest.mark.parametrize("kind", ["qwen2_5", "qwen3", "qwen3_5", "gemma4", "gpt_oss"])
def test_ollama_reads_the_call_that_was_learned(zoo, ollama, tmp_path, kind):
    folder = tmp_path / "model"
    if kind == "gemma4":  # a cap that lets it grow sure
        model = todays_model(folder, "gemma4-moe", window=1024, final_logit_softcapping=30.0)
    elif kind == "gpt_oss":
        model = todays_model(folder, kind, window=1024, rope_parameters=WHOLE_RAMP)
    elif kind == "qwen3_5":
        model = todays_model(folder, kind)
    else:
        model = with_template(zoo, folder, real(kind), "qwen3", max_position_embeddings=4096)
    question = [said("user", "river")]
    reasoning = {"thinking": "north"} if kind in ("qwen3", "qwen3_5", "gpt_oss") else {}
    answer, _ = calling(("weather", {"city": "Oslo"}), **reasoning)
    rows = [{"messages": [*question, answer], "tools": TOOLS}]
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    keys = dict(seq_len=2048, max_steps=150, optim__lr=1e-2, checkpoint=False, lora__rank=16)
    run_dir = one_step(zoo, tmp_path / "run", model, data=data, lora__train_embeddings=True, **keys)
    name = ollama.create(exported(tmp_path / "out", "ollama", "--checkpoint", run_dir))
    reply = ollama.chat(name, question, 200, tools=TOOLS)
    (call,) = reply["message"].get("tool_calls") or [reply]
    assert (call["function"]["name"], call["function"]["arguments"]) == (
        "weather",
        {"city": "Oslo"},
    )
    assert reply["message"].get("thinking", "").strip() == reasoning.get("thinking", "")
    assert (reply["message"]["content"], reply["done_reason"]) == ("", "stop")


@with_server
def test_a_request_can_turn_thinking_off(zoo, ollama, tmp_path):
    model = todays_model(tmp_path / "model", "qwen3_5")
    name = ollama.create(exported(tmp_path / "out", "ollama", "--model", model))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for think in (True, False):
        want = served_prompt(tokenizer, tools=TOOLS, enable_thinking=think)
        assert ollama.prompt(name, MESSAGES, tools=TOOLS, think=think) == tokenizer.decode(want)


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
