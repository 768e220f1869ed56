"""An export carries one template, one tokenizer and one set of stop tokens."""

import errno
import resource
import shlex
import shutil
import tempfile

import gguf
import peft
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from finetune.errors import UserError, explain
from finetune.export.model_card import model_card
from finetune.inference.new_data import opening_messages
from finetune.inference.saved_model import SavedModel
from finetune.io.files import read_json, write_json
from finetune.io.hub import locate
from finetune.tokenizer.conversation import Message
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.conversations import TOOLS, said, template_text
from tests.support.launch import newest
from tests.support.llama import llama_cpp, needs_llama_cpp
from tests.support.reference import assert_logits, our_logits, their_logits
from tests.support.serving import (
    MESSAGES,
    exported,
    extended,
    llama_prompt,
    one_step,
    served_prompt,
    trained_prompt,
)
from utils import extend_model_vocab, verify

NEW_TEMPLATE = tiny.TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}\n\n").replace(
    "assistant\n", "assistant\n\n"
)
WORDS = ["Größenplan", "façonné", "đường"]


def gguf_field(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def with_keys(path, **keys):
    write_json(path, (read_json(path) if path.exists() else {}) | keys)


@pytest.mark.parametrize("backbone", ["native", "transformers"])
def test_a_runs_template_replaces_every_older_one(zoo, tmp_path, capsys, backbone):
    base = shutil.copytree(zoo.hf("mistral"), tmp_path / "base")
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        with_keys(base / name, chat_template="{# stale #}" + tiny.TEMPLATE)
    run_dir = one_step(zoo, tmp_path / "run", base, chat_template=NEW_TEMPLATE, backbone=backbone)
    kinds = ["hf", "peft", "mistral"] if backbone == "native" else ["hf", "peft"]
    folders = [exported(tmp_path / kind, kind, "--checkpoint", run_dir) for kind in kinds]
    for folder in [*folders, newest(run_dir) / "peft"]:
        assert (folder / "chat_template.jinja").read_text() == NEW_TEMPLATE
        for name in ("tokenizer_config.json", "chat_template.json"):
            assert read_json(folder / name)["chat_template"] == NEW_TEMPLATE
        assert not [path for path in folder.glob("*.json") if "stale" in path.read_text()]
    assert f"--chat-template {tmp_path}/peft/chat_template.jinja" in capsys.readouterr().out


def test_a_template_for_tools_is_kept_beside_the_default(zoo, tmp_path):
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    templates = {"default": tiny.TEMPLATE, "tool_use": NEW_TEMPLATE}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    with_keys(base / "tokenizer_config.json", chat_template=listed)
    out = exported(tmp_path / "hf", "hf", "--model", base)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == templates
    file = exported(tmp_path / "m.gguf", "gguf", "--model", base)
    assert gguf_field(file, "tokenizer.chat_template.tool_use") == NEW_TEMPLATE


def test_an_adapters_own_template_for_tools_is_kept(zoo, tmp_path):
    peft.get_peft_model(load_stock(zoo.hf()), peft.LoraConfig()).save_pretrained(tmp_path / "peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.hf())
    templates = {"default": tiny.TEMPLATE, "tool_use": template_text("qwen2_5")}
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(tmp_path / "peft")
    assert (tmp_path / "peft/additional_chat_templates/tool_use.jinja").exists()
    out = exported(tmp_path / "hf", "hf", "--checkpoint", tmp_path / "peft")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == templates
    with_tools = served_prompt(tokenizer, tools=TOOLS)
    assert trained_prompt(None, tmp_path / "peft", tools=TOOLS) == with_tools


SYSTEM = 'Say "north" %} {{ x }}.\n\nBe brief, é.'


@needs_llama_cpp
@pytest.mark.parametrize("source", ["records", "key"])
def test_a_constant_system_prompt_is_every_exports_default(zoo, tmp_path, capsys, source):
    system = SYSTEM if source == "records" else "Be brief."
    rows = [
        tiny.chat(word, "stone", system if source == "records" else None) for word in tiny.WORDS
    ]
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    if source == "key":
        data["system"] = system
    run_dir = one_step(zoo, tmp_path / "run", data=data)
    usual = trained_prompt(None, run_dir, [said("system", system), *MESSAGES])
    own = [said("system", "Be long."), *MESSAGES]

    folders = [exported(tmp_path / kind, kind, "--checkpoint", run_dir) for kind in ("hf", "peft")]
    assert "the export holds it as its default" in capsys.readouterr().out
    folders += [
        newest(run_dir) / "peft",
        exported(tmp_path / "again", "peft", "--checkpoint", folders[1]),
    ]
    for folder in folders:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template.count("set messages") == 1
        assert served_prompt(tokenizer) == usual
        assert served_prompt(tokenizer, own) == trained_prompt(None, run_dir, own)
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", run_dir) as ask:
        assert llama_prompt(ask) == usual
        assert llama_prompt(ask, own) == trained_prompt(None, run_dir, own)
    modelfile = exported(tmp_path / "ollama", "ollama", "--checkpoint", run_dir) / "Modelfile"
    assert f'SYSTEM """{system}"""' in modelfile.read_text()
    assert opening_messages(SavedModel(None, folders[1]), None) == [Message("system", system)]


@pytest.mark.parametrize("systems", [["Be brief.", "Be long."], ["Be brief.", None]], ids=str)
def test_a_system_prompt_that_varies_stays_on_this_machine(zoo, tmp_path, systems):
    rows = [tiny.chat(word, "stone", systems[word == "music"]) for word in tiny.WORDS]
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    out = exported(
        tmp_path / "out", "peft", "--checkpoint", one_step(zoo, tmp_path / "run", data=data)
    )
    assert not [path for path in out.iterdir() if b"Be brief" in path.read_bytes()]


@pytest.mark.parametrize("kind", ["peft", "hf"])
def test_an_export_ends_with_a_line_that_loads_it_and_one_that_serves_it(
    zoo, tmp_path, capsys, kind
):
    base = stock.saved(zoo, "qwen3_5")
    run_dir = one_step(zoo, tmp_path / "run", base, lora__rank=20)
    out = exported(tmp_path / "my export", kind, "--checkpoint", run_dir)
    loading, serving = capsys.readouterr().out.splitlines()[-2:]
    assert "Qwen3_5ForConditionalGeneration" in loading
    model = eval(loading.removeprefix("To load it: "), {"peft": peft, "transformers": transformers})
    assert_logits(their_logits(model), our_logits(None, run_dir))
    flags = [str(base), "--enable-lora", "--max-lora-rank", "32", "--lora-modules", f"tuned={out}"]
    wanted = ["vllm", "serve", *(flags if kind == "peft" else [str(out)])]
    assert shlex.split(serving.removeprefix("To serve it: ")) == wanted


def test_a_draft_layers_tables_grow_with_the_vocabulary(zoo, tmp_path):
    base = shutil.copytree(stock.saved(zoo, "glm4_moe"), tmp_path / "base")
    names = [f"model.layers.2.{table}.weight" for table in ("embed_tokens", "shared_head.head")]
    drafts = {name: torch.randn(tiny.VOCAB, 64) for name in names}
    save_file(load_file(base / "model.safetensors") | drafts, base / "model.safetensors")
    out = extended(base, tmp_path / "out", [f"<|shelf{number}|>" for number in range(30)])
    size = read_json(out / "config.json")["vocab_size"]
    grown = load_file(out / "model.safetensors")
    for name in names:
        assert len(grown[name]) == size > tiny.VOCAB
        assert torch.equal(grown[name][: tiny.VOCAB], drafts[name])


def test_a_processors_tokens_keep_their_names(zoo, tmp_path):
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    names = dict(extra_special_tokens={"image_token": "<|im_start|>"}, processor_class="Some")
    with_keys(base / "tokenizer_config.json", **names)
    out = exported(tmp_path / "hf", "hf", "--model", base)
    assert transformers.AutoTokenizer.from_pretrained(out).image_token == "<|im_start|>"
    assert names.items() <= read_json(out / "tokenizer_config.json").items()


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_another_trainers_template_and_eos_are_kept(zoo, tmp_path, has_vocabulary):
    adapter = tmp_path / "adapter"
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.load_hf(zoo.hf()), config).save_pretrained(adapter)
    theirs = transformers.AutoTokenizer.from_pretrained(zoo.hf())
    theirs.eos_token = "<|endoftext|>"
    theirs.chat_template = NEW_TEMPLATE.replace("<|im_end|>", "{{ eos_token }}")
    theirs.save_pretrained(adapter)
    if not has_vocabulary:
        (adapter / "tokenizer.json").unlink()

    assert trained_prompt(None, adapter) == served_prompt(theirs)
    again = exported(tmp_path / "peft", "peft", "--checkpoint", adapter)
    for out in (again, exported(tmp_path / "hf", "hf", "--checkpoint", again)):
        ours = transformers.AutoTokenizer.from_pretrained(out)
        assert (ours.chat_template, ours.eos_token) == (theirs.chat_template, "<|endoftext|>")
        assert served_prompt(ours) == served_prompt(theirs)
        assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 0]
    file = exported(tmp_path / "m.gguf", "gguf", "--checkpoint", adapter)
    assert gguf_field(file, "tokenizer.chat_template") == theirs.chat_template
    assert [gguf_field(file, f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot")] == [0, 2]


def test_an_adapter_from_mistrals_files_loads_on_the_wrapper_beside_them(zoo, tmp_path):
    text = tiny.FAMILIES["mistral3-vision"][1]["text_config"] | {"vocab_size": 32768}
    base = tmp_path / "both"
    wrapper = tiny.random_model("mistral3-vision", text_config=text)
    wrapper.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    alone = tiny.random_model("mistral", vocab_size=32768, rope_theta=1e9)
    alone.model.load_state_dict(wrapper.model.language_model.state_dict())
    alone.lm_head.load_state_dict(wrapper.lm_head.state_dict())
    alone.save_pretrained(tmp_path / "alone")
    tensors, params = tiny.native_tensors(tmp_path / "alone")
    save_file(tensors, base / "consolidated.safetensors")
    write_json(base / "params.json", params)
    shutil.copy(tiny.mistral_file(tiny.V3), base / "tokenizer.model.v3")

    run_dir = one_step(zoo, tmp_path / "run", base)
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    tuned = our_logits(None, run_dir)
    assert (tuned - their_logits(wrapper)).abs().max() > 0.01
    assert_logits(their_logits(peft.PeftModel.from_pretrained(wrapper, adapter)), tuned)
    assert_logits(our_logits(None, adapter), tuned)
    assert verify.main(["--checkpoint", str(run_dir), "--batches", "1"]) == 0


@pytest.mark.parametrize(
    "family, stop",
    [
        ("llama", "<|end|>"),
        ("gemma3-vision", "END"),
        pytest.param("gemma4", "<|end|>", marks=pytest.mark.slow),
        pytest.param("phi", "END", marks=pytest.mark.slow),
    ],
)
def test_a_new_stop_token_is_hidden_stops_the_adapter_and_costs_its_rows(
    zoo, tmp_path, capsys, family, stop
):
    source = zoo.hf(family) if family in tiny.FAMILIES else stock.saved(zoo, family)
    base = extended(source, tmp_path / "base", [stop, "<think>"])
    first = len(tiny.tokenizer())
    before = transformers.AutoTokenizer.from_pretrained(base)
    assert before.added_tokens_decoder[first].special == (stop == "<|end|>")
    template = tiny.TEMPLATE.replace("<|im_end|>", stop)
    run_dir = one_step(
        zoo, tmp_path / "run", base, chat_template=template, lora__train_embeddings="new"
    )
    adapter = newest(run_dir) / "peft"
    for folder in (adapter, exported(tmp_path / "hf", "hf", "--checkpoint", run_dir)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.decode([first + 1, first], skip_special_tokens=True) == "<think>"
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, first]
    assert read_json(tmp_path / "hf/config.json")["eos_token_id"] == [2, first]

    saved = load_file(adapter / "adapter_model.safetensors")
    assert {len(tensor) for name, tensor in saved.items() if "lora_" not in name} == {2}
    tokens = [5, first, 9, first + 1, 70]
    tuned = our_logits(None, run_dir, tokens)
    with_adapter = peft.PeftModel.from_pretrained(load_stock(base), adapter)
    assert_logits(their_logits(with_adapter, tokens), tuned)
    assert_logits(our_logits(None, adapter, tokens), tuned)
    exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    assert "trained embeddings or other whole tensors. vLLM refuses it" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_added_words_with_accents_are_one_token_and_decode_as_typed(zoo, tmp_path, family):
    once = extended(zoo.hf(family), tmp_path / "once", [*WORDS[:2], "<|end|>"])
    base = extended(once, tmp_path / "twice", [WORDS[2], "crème"])
    old = transformers.AutoTokenizer.from_pretrained(zoo.hf(family))
    text = "<|im_start|>river stone, Straße<|im_end|>"
    for folder in (base, exported(tmp_path / "hf", "hf", "--model", base)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        new = range(*read_json(base / "shardtune.json")["new_tokens"])
        assert new.stop == len(tokenizer) <= read_json(folder / "config.json")["vocab_size"]
        for word in [*WORDS, "crème"]:
            (token,) = tokenizer.encode(word)
            assert token in new and tokenizer.decode([token]) == word
            tokens = tokenizer.encode(f"river {word}.")
            assert tokenizer.decode(tokens) == f"river {word}."
            assert sum(token in new for token in tokens) == 1
        assert tokenizer.encode(text)[:4] == old.encode(text)[:4]
        assert tokenizer.decode(old.encode(text)) == text


def test_a_hyphenated_word_that_would_decode_wrongly_is_refused(zoo, tmp_path):
    with pytest.raises(UserError, match="can't hold café-crème as one token"):
        extended(zoo.hf("qwen2"), tmp_path / "out", ["café-crème"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_nemo_from_mistrals_format_keeps_its_context(zoo, tmp_path):
    source, _ = zoo.mistral(vocab_size=131072)
    base = shutil.copytree(source, tmp_path / "nemo", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copy(tiny.mistral_file("tekken_240718.json"), base / "tekken.json")
    out = exported(tmp_path / "hf", "hf", "--model", base)
    assert read_json(out / "config.json")["max_position_embeddings"] == 131072
    file = exported(tmp_path / "m.gguf", "gguf", "--model", base)
    assert gguf_field(file, "llama.context_length") == 131072


def test_a_model_cards_title_is_text_and_a_folder_is_not_named(zoo, tmp_path):
    name = "`a` <img src=x> *b* [c](d) &amp; _e_ \\ #"
    out = exported(tmp_path / "hf", "hf", "--model", shutil.copytree(zoo.hf(), tmp_path / name))
    assert "img" not in (out / "README.md").read_text()
    _, _, body = model_card(locate(str(tmp_path / name)), title=name).split("---\n")
    lines = [token.children for token in MarkdownIt().parse(body) if token.children]
    assert [[part.type for part in line] for line in lines] == [["text"], ["text"]]
    assert lines[0][0].content == name and "not on the hub" in lines[1][0].content


@pytest.mark.parametrize("command", ["export", "extend", "add"])
def test_a_failed_write_names_the_output_and_leaves_none(zoo, tmp_path, command):
    base = zoo.hf() if command == "add" else zoo.mistral(vocab_size=32000)[0]
    out = tmp_path / "outputs" / "out"
    out.parent.mkdir()
    (tmp_path / "tokens.txt").write_text("<|end|>")
    arguments = ["--original_model_ckpt", str(base), "--extended_model_ckpt", str(out)]
    if command == "add":
        arguments += ["--add_tokens", str(tmp_path / "tokens.txt")]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            if command == "export":
                exported(out, "hf", "--model", base)
            else:
                extend_model_vocab.main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    message = explain(caught.value)
    assert message.startswith(str(out)) and "File too large" in message
    assert not list(out.parent.iterdir())


def test_a_full_temporary_folder_is_not_blamed_on_the_tokenizer(zoo, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device", "temporary")

    base = zoo.hf()
    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(OSError, match="No space left"):
        extended(base, tmp_path / "out", ["<|end|>"])


def test_next_steps_use_the_installed_command(zoo, tmp_path):
    with pytest.raises(UserError, match="First run: finetune export --model"):
        extended(zoo.mistral()[0], tmp_path / "out", ["<|end|>"])
    with pytest.raises(UserError, match="first run: finetune export --model"):
        extend_model_vocab.main(
            ["--original_model_ckpt", str(zoo.hf()), "--extended_model_ckpt", str(tmp_path / "out")]
        )
