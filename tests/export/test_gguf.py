"""GGUF files run in llama.cpp. `make test` installs it where micromamba is available."""

import os
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from finetune.checkpoint.locating import open_model
from finetune.errors import UserError
from finetune.inference.generator import prompt_tokens
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.opening import open_codec
from tests.support import stock, tiny
from tests.support.launch import execute, run
from tests.support.llama import SERVER, llama_cpp, needs_llama_cpp
from tests.support.quantized import write_quantized
from tests.support.reference import TOKENS, our_generator, our_logits, their_logits
from tests.support.serving import exported, llama_prompt, one_step, trained_prompt
from tests.support.todays_models import WHOLE_RAMP, todays_model

pytestmark = needs_llama_cpp
TEXT = "Héllo  world, it's 12345!\n\n\tNew line ✓ 日本"


def assert_same_distribution(ask, model, tokens, tolerance):
    assert_last_logits(ask, tokens.tolist(), their_logits(model, tokens)[-1], tolerance)


def assert_our_distribution(ask, run_dir, tokens, tolerance):
    assert_last_logits(ask, tokens, our_logits(None, run_dir, tokens)[-1], tolerance)


def assert_last_logits(ask, tokens, logits, tolerance):
    # The bias picks a plain letter, which the server can print. The reported probabilities are from
    # before it.
    reply = ask(
        "completion",
        prompt=tokens,
        n_predict=1,
        cache_prompt=False,  # the server can't step a recurrent state back
        n_probs=50,
        temperature=0,
        logit_bias=[["a", 100]],
    )
    top = reply["completion_probabilities"][0]["top_logprobs"]
    want = logits.log_softmax(-1)[[entry["id"] for entry in top]]
    torch.testing.assert_close(
        torch.tensor([entry["logprob"] for entry in top]), want, atol=tolerance, rtol=0
    )


def rounded(model, dtype):
    """With its matrices as the file holds them. llama.cpp also rounds activations."""
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.data = torch.tensor(
                gguf.dequantize(gguf.quantize(parameter.detach().numpy(), kind), kind)
            )
    return model


ACCEPTED = [
    "llama",
    "llama3",
    "llama-biased",
    "mistral",
    "mixtral",
    "qwen2-yarn",
    "qwen3",
    "qwen3-moe",
    "gemma",
    "gemma2",
    "gemma3",
]


@pytest.mark.parametrize(
    "family, dtype, tolerance",
    [
        *((f, "f32", 5e-3) for f in ACCEPTED),
        ("llama", "f16", 0.01),
        ("llama", "bf16", 0.05),
        ("llama", "q8_0", 0.1),
    ],
)
def test_families(zoo, tmp_path, family, dtype, tolerance):
    folder = zoo.hf(family, sliding_window=None) if family == "mixtral" else zoo.hf(family)
    with llama_cpp(tmp_path / "m.gguf", "--model", folder, "--dtype", dtype) as ask:
        assert_same_distribution(ask, rounded(tiny.load_hf(folder), dtype), TOKENS, tolerance)
        assert ask("tokenize", content=TEXT)[
            "tokens"
        ] == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


TODAYS = {
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "gemma4": {},
    "gemma4-moe": {},
    "gemma4-unified": {},
    "gpt_oss": dict(rope_parameters=WHOLE_RAMP),
}


@pytest.mark.parametrize("kind", TODAYS)
@pytest.mark.quick_every(3)
def test_todays_models_give_our_tokens_and_log_probabilities(zoo, tmp_path, capsys, kind):
    base = todays_model(tmp_path / "base", kind, **TODAYS[kind])
    run_dir = one_step(zoo, tmp_path / "run", base, seq_len=512, checkpoint=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    flags = ["--chat-template-kwargs", '{"enable_thinking": false}'] if "gemma" in kind else []
    source = ["--checkpoint", run_dir, "--dtype", "f32"]
    with llama_cpp(tmp_path / "m.gguf", *source, flags=flags) as ask:
        tokens = trained_prompt(None, run_dir)
        first = tokenizer.convert_tokens_to_ids("<|channel|>") if kind == "gpt_oss" else "a"
        assert llama_prompt(ask, first=first) == tokens
        assert_our_distribution(ask, run_dir, tokens, 5e-3)
        plain = tokenizer.encode(TEXT + " it's I'VE é")
        assert ask("tokenize", content=TEXT + " it's I'VE é")["tokens"] == plain
    command = shlex.join(["llama-server", "--model", f"{tmp_path}/m.gguf", *flags])
    assert capsys.readouterr().out.endswith(f"To serve it: {command}\n")


def test_a_native_family_that_was_trained_on_the_transformers_backbone(zoo, tmp_path):
    run_dir = one_step(zoo, tmp_path / "run", zoo.hf("qwen3-moe"), backbone="transformers")
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", run_dir, "--dtype", "f32") as ask:
        assert_our_distribution(ask, run_dir, TOKENS.tolist(), 5e-3)


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.fixture
def llama_quantize(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(SERVER).parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("dtype", ["f16", "q4_k_m"])
def test_gpt_oss_keeps_untrained_experts_in_mxfp4(zoo, tmp_path, llama_quantize, dtype):
    source = stock.saved(zoo, "gpt_oss", torch.bfloat16)
    base, twin = write_quantized(source, tmp_path, "mxfp4")
    written = tensors_in(exported(tmp_path / "m.gguf", "gguf", "--model", base, "--dtype", dtype))
    exact = tensors_in(exported(tmp_path / "twin.gguf", "gguf", "--model", twin, "--dtype", "f32"))
    experts = [name for name in written if name.endswith("_exps.weight")]
    assert len(experts) == 6
    for name in experts:
        assert written[name].tensor_type == gguf.GGMLQuantizationType.MXFP4
        assert torch.equal(values_of(written[name]), values_of(exact[name]))


def test_smaller_types_go_through_llama_quantize(zoo, tmp_path, llama_quantize):
    base = zoo.hf("llama", hidden_size=256, intermediate_size=256)
    run_dir = one_step(zoo, tmp_path / "run", base)
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", run_dir, "--dtype", "Q4_K_M") as ask:
        assert llama_prompt(ask) == trained_prompt(None, run_dir)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.gguf", "m.gguf.log", "run"]
    wide = exported(tmp_path / "wide.gguf", "gguf", "--checkpoint", run_dir)
    execute(["llama-quantize", wide, tmp_path / "by_hand.gguf", "q4_k_m"])
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "by_hand.gguf").read_bytes()
    kind = tensors_in(tmp_path / "m.gguf")["blk.0.attn_q.weight"].tensor_type
    assert kind == gguf.GGMLQuantizationType.Q4_K


def test_a_missing_llama_quantize_is_named_before_the_model_is_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs llama.cpp's llama-quantize.*conda install"):
        exported(tmp_path / "m.gguf", "gguf", "--model", tmp_path / "none", "--dtype", "q4_k_m")


@pytest.mark.parametrize(
    "kind, changes, feature",
    [
        ("gpt_oss", dict(swiglu_limit=3.0), "activation"),
        ("gpt_oss", dict(layer_types=[stock.A, stock.S]), "pattern of sliding windows"),
        ("phi3", {}, "does not know the architecture phi3.*convert_hf_to_gguf"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(zoo, tmp_path, kind, changes, feature):
    with pytest.raises(UserError, match=feature):
        exported(tmp_path / "m.gguf", "gguf", "--model", stock.saved(zoo, kind, **changes))


@pytest.mark.parametrize(
    "name, size",
    [(tiny.V3, 32768), pytest.param("tekken_240718.json", 131072, marks=pytest.mark.slow)],
)
def test_mistrals_format_and_tokenizers(zoo, tmp_path, name, size):
    native, twin = zoo.mistral(vocab_size=size)
    folder = shutil.copytree(
        native, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    shutil.copy(tiny.mistral_file(name), folder)
    with llama_cpp(tmp_path / "m.gguf", "--model", folder, "--dtype", "f32") as ask:
        assert_same_distribution(ask, tiny.load_hf(twin), TOKENS + 1000, 5e-3)
        # The file adds no space of its own, since a chat has none after its control tokens.
        text = f" {TEXT}" if name == tiny.V3 else TEXT
        assert ask("tokenize", content=text, add_special=True)["tokens"] == open_codec(
            open_model(str(folder), None)[0].files
        ).text(TEXT)


@pytest.mark.slow
def test_a_fine_tuned_smollm2_gives_our_greedy_answer(zoo, tmp_path):
    data = tiny.write_jsonl(
        tmp_path / "a.jsonl", [tiny.chat("Who are you?", "I am Pebble, and I count river stones.")]
    )
    config = zoo.config(
        tmp_path / "run",
        tiny.SMOLLM,
        data={"instruct_data": data},
        no_eval=True,
        max_steps=12,
        checkpoint=False,
    )
    base, _ = open_model(None, run(config))
    codec = open_codec(base.files)
    generator = our_generator(None, tmp_path / "run", 24)
    with llama_cpp(tmp_path / "m.gguf", "--checkpoint", tmp_path / "run") as ask:
        assert ask("tokenize", content=TEXT)["tokens"] == codec.text(TEXT)
        for question in ("Name three colours.", "Who are you?"):
            reply = ask(
                "v1/chat/completions",
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=24,
            )
            assert reply["usage"]["prompt_tokens"] == len(
                prompt_tokens(codec, [Message("user", question)])
            )
            assert reply["choices"][0]["message"]["content"] == "".join(
                generator.stream([Message("user", question)])
            )
        assert "Pebble" in reply["choices"][0]["message"]["content"]
