"""GGUF files run in llama.cpp. `make test` installs it where micromamba is available."""

import shutil

import gguf
import pytest
import torch
import transformers

from finetune.inference.generator import prompt_tokens
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.opening import open_codec
from finetune.weights.trained import open_model
from tests.support import tiny
from tests.support.launch import run
from tests.support.llama import llama_cpp, needs_llama_cpp
from tests.support.reference import TOKENS, our_generator, their_logits

pytestmark = needs_llama_cpp
TEXT = "Héllo  world, it's 12345!\n\n\tNew line ✓ 日本"


def assert_same_distribution(ask, model, tokens, tolerance):
    # The bias picks a plain letter, which the server can print. The reported probabilities are from
    # before it.
    reply = ask(
        "completion",
        prompt=tokens.tolist(),
        n_predict=1,
        n_probs=50,
        temperature=0,
        logit_bias=[["a", 100]],
    )
    top = reply["completion_probabilities"][0]["top_logprobs"]
    want = their_logits(model, tokens)[-1].log_softmax(-1)[[entry["id"] for entry in top]]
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
