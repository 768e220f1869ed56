"""For each family and each kind of tokenizer, every runtime builds the tokens that were trained."""

import base64
import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from finetune.tokenizer.files import from_sentencepiece
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import newest
from tests.support.llama import llama_cpp, needs_llama_cpp
from tests.support.reference import assert_logits, our_logits, their_logits
from tests.support.serving import (
    MESSAGES,
    exported,
    extended,
    in_transformers4,
    llama_prompt,
    needs_transformers4,
    one_step,
    served_prompt,
    trained_prompt,
)

slow = partial(pytest.param, marks=pytest.mark.slow)
LLAMA2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
VARIABLE_TEMPLATE = "<|im_start|>{{ tone }} {{ style.marks[0] }}\n" + tiny.TEMPLATE
VARIABLES = {"tone": 'qui"ck %}\né', "style": {"marks": [7, None, True]}}
ACCENTED = ["Héllo", "Größenplan"]


def native(zoo, folder, file, size):
    source, _ = zoo.mistral(vocab_size=size)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copy(tiny.mistral_file(file), folder)
    return folder


def with_class(folder, name):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": name}))
    return folder


def sentencepiece(zoo, folder):
    """As Llama 2 ships it: transformers 4 and 5 differ on the space after a control token."""
    shutil.copytree(zoo.hf("mistral", vocab_size=32000), folder)
    tokenizer = from_sentencepiece(tiny.mistral_file(tiny.V1))
    tokenizer.chat_template = LLAMA2_TEMPLATE
    tokenizer.save_pretrained(folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["pre_tokenizer"]["prepend_scheme"] = "always"
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return with_class(folder, "LlamaTokenizer")


def metas(zoo, folder):
    tensors, params = tiny.native_tensors(zoo.hf("llama", vocab_size=512))
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    del params["hidden_dim"], params["sliding_window"]
    (folder / "params.json").write_text(
        json.dumps(params | {"multiple_of": 128, "ffn_dim_multiplier": 0.5})
    )
    lines = [f"{base64.b64encode(bytes([n])).decode()} {n}" for n in bytes_to_unicode()]
    ranks = sorted(lines, key=lambda line: int(line.split()[1]))
    ranks[255] = f"{base64.b64encode(b'er').decode()} 255"  # llama.cpp needs a merge
    (folder / "tokenizer.model").write_text("\n".join(ranks) + "\n")
    return folder


def both(zoo, folder):
    """Hugging Face's files, with Mistral's tokenizer beside another."""
    shutil.copytree(zoo.hf("mistral", vocab_size=32768), folder)
    shutil.copy(tiny.mistral_file(tiny.V3), folder / "tokenizer.model.v3")
    return folder


def tekken_beside_a_template(zoo, folder):
    native(zoo, folder, "tekken_240718.json", 131072)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def native_beside_hf(zoo, folder):
    native(zoo, folder, tiny.V3, 32768)
    tiny.tokenizer().save_pretrained(folder)
    return folder


# By kind: what makes the base in a new folder, and the run's keys.
KINDS = {
    "byte-level": (lambda zoo, folder: zoo.hf(), {}),
    "qwen": (lambda zoo, folder: zoo.hf("qwen2-yarn"), {}),
    "variables": (
        lambda zoo, folder: zoo.hf(),
        dict(chat_template=VARIABLE_TEMPLATE, chat_template_kwargs=VARIABLES),
    ),
    "accents": (lambda zoo, folder: extended(zoo.hf(), folder, ACCENTED), {}),
    "qwen-accents": (lambda zoo, folder: extended(zoo.hf("qwen2-yarn"), folder, ACCENTED), {}),
    "v3": (partial(native, file=tiny.V3, size=32768), {}),
    "sentencepiece": (sentencepiece, {}),
    "v1": (partial(native, file=tiny.V1, size=32000), {}),
    "v7": (partial(native, file="mistral_instruct_tokenizer_241114.model.v7", size=32768), {}),
    "v3-without-bos": (
        partial(native, file=tiny.V3, size=32768),
        dict(chat_template=PLAIN_TEMPLATE),
    ),
    "tekken": (tekken_beside_a_template, {}),
    "tiktoken": (metas, dict(chat_template="{{ bos_token }}" + PLAIN_TEMPLATE, seq_len=256)),
    "chosen-mistral": (both, dict(tokenizer="mistral")),
    "chosen-hf": (native_beside_hf, dict(tokenizer="hf")),
}
IN_CI = ["byte-level", "variables", "accents", "qwen-accents", "v3"]
KIND_CASES = [kind if kind in IN_CI else slow(kind) for kind in KINDS]
FAMILIES_IN_CI = ["llama3", "qwen3-moe", "gemma3"]
FAMILY_CASES = [name if name in FAMILIES_IN_CI else slow(name) for name in tiny.FAMILIES]
STOCK_IN_4 = ["gpt_oss", "phi3", "glm4_moe", "deepseek_v3", "lfm2", "olmo3", "smollm3", "granite"]
STOCK_IN_4 += ["gpt2", "phi", "jamba", "llama4", "qwen3_vl"]


class Exports:
    """Each case's run and its hf export, made once."""

    def __init__(self, zoo, root):
        self.zoo = zoo
        self.root = root

    def run(self, case):
        run_dir = self.root / case
        if run_dir.exists():
            return run_dir
        keys = {}
        if case in KINDS:
            make, keys = KINDS[case]
            base = make(self.zoo, self.root / f"{case}-base")
        elif case in tiny.FAMILIES:
            base = self.zoo.hf(case)
        else:
            base = stock.saved(self.zoo, case)
        return one_step(self.zoo, run_dir, base, **keys)

    def hf(self, case):
        out = self.root / f"{case}-hf"
        return out if out.exists() else exported(out, "hf", "--checkpoint", self.run(case))


@pytest.fixture(scope="module")
def exports(zoo, tmp_path_factory):
    return Exports(zoo, tmp_path_factory.mktemp("runtimes"))


@pytest.fixture(scope="module")
def read_by_4(request, exports):
    """One subprocess reads the exports of all the cases that were selected."""
    items = [item for item in request.session.items if "read_by_4" in item.fixturenames]
    cases = [item.callspec.params["case"] for item in items]
    return in_transformers4(exports.root, {case: exports.hf(case) for case in cases}, runs=cases)


@needs_transformers4
@pytest.mark.parametrize("case", [*KIND_CASES, *FAMILY_CASES, *map(slow, STOCK_IN_4)])
@pytest.mark.extended
def test_transformers_4_and_5_give_the_trained_tokens_and_logits(exports, read_by_4, case):
    tokens = trained_prompt(None, exports.run(case))
    logits = our_logits(None, exports.run(case), tokens)[-1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(exports.hf(case))
    assert served_prompt(tokenizer) == tokens
    assert_logits(their_logits(load_stock(exports.hf(case)), tokens)[-1], logits)

    older = read_by_4[case]
    assert older.get("error") is None
    assert older["tokens"] == tokens and older["inputs"] == ["attention_mask", "input_ids"]
    assert MESSAGES[0]["content"] in older["text"]
    assert_logits(torch.tensor(older["logits"]), logits)


@pytest.mark.parametrize("case", KIND_CASES)
def test_an_adapters_tokenizer_gives_the_trained_tokens(exports, tmp_path, case):
    run_dir = exports.run(case)
    adapter = newest(run_dir) / "peft"
    if not adapter.exists():
        adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    assert served_prompt(tokenizer) == trained_prompt(None, run_dir)
    stops = transformers.GenerationConfig.from_pretrained(adapter).eos_token_id
    assert stops == transformers.GenerationConfig.from_pretrained(exports.hf(case)).eos_token_id
    assert stops == json.loads((exports.hf(case) / "config.json").read_text())["eos_token_id"]


@needs_llama_cpp
@pytest.mark.parametrize(
    "case",
    [*KIND_CASES, *map(slow, ["llama3", "mistral", "qwen3", "qwen3-moe", "gemma", "gemma3"])],
)
def test_llama_server_gives_the_trained_tokens(exports, tmp_path, case):
    run_dir = exports.run(case)
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", run_dir) as ask:
        tokens = llama_prompt(ask)
        assert tokens == trained_prompt(None, run_dir)
        assert MESSAGES[0]["content"] in ask("detokenize", tokens=tokens)["content"]


def test_a_request_overrides_the_trained_variables(exports):
    tokenizer = transformers.AutoTokenizer.from_pretrained(exports.hf("variables"))
    assert tokenizer.decode(served_prompt(tokenizer, tone="slow")).startswith(
        "<|im_start|>slow 7\n"
    )


@needs_llama_cpp
def test_llama_server_needs_the_flag_that_export_names_for_thinking(zoo, tmp_path, capsys):
    template = tiny.TEMPLATE + (
        "{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}"
        "<think></think>{% endif %}"
    )
    template = template.replace(
        "\n{{ m.c", "\n{{ '<think></think>' if m.role == 'assistant' }}{{ m.c"
    )
    keys = dict(chat_template=template, chat_template_kwargs={"enable_thinking": False})
    run_dir = one_step(zoo, tmp_path / "run", **keys)
    flags = ["--chat-template-kwargs", '{"enable_thinking": false}']
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", run_dir, flags=flags) as ask:
        assert f"{flags[0]} '{flags[1]}'" in capsys.readouterr().out
        assert llama_prompt(ask) == trained_prompt(None, run_dir)
        thinking = llama_prompt(ask, chat_template_kwargs={"enable_thinking": True})
        assert len(thinking) < len(trained_prompt(None, run_dir))
