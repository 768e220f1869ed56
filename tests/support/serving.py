"""Exports, and what other programs make of them."""

import json
import sys

import pytest

from finetune.inference.saved_model import SavedModel
from finetune.tokenizer.conversation import Conversation, Message
from tests.support.launch import ROOT, execute, run
from tests.support.records import parse_record
from utils import export, extend_model_vocab

TRANSFORMERS4 = ROOT / ".tools/transformers4"
needs_transformers4 = pytest.mark.skipif(
    not TRANSFORMERS4.exists(),
    reason="needs make .tools/transformers4",
)
MESSAGES = [
    {"role": "user", "content": "Héllo,  river stone: it's 12345!"},
    {"role": "assistant", "content": "green lamp ✓"},
    {"role": "user", "content": "slow\n\nmusic under the north window"},
]


def one_step(zoo, run_dir, model=None, **keys):
    keys = {"max_steps": 1, "no_eval": True, "optim__lr": 2e-2} | keys
    return run(zoo.config(run_dir, model, **keys))


def exported(out, kind, *source):
    export.main([*map(str, source), "--format", kind, "--out", str(out)])
    return out


def extended(base, out, words):
    tokens = out.with_suffix(".txt")
    tokens.write_text("\n".join(words), encoding="utf-8")
    arguments = [
        "--original_model_ckpt",
        base,
        "--extended_model_ckpt",
        out,
        "--add_tokens",
        tokens,
    ]
    extend_model_vocab.main(list(map(str, arguments)))
    return out


def trained_prompt(model, checkpoint, messages=MESSAGES, tools=None):
    """The tokens after which training would put the next answer."""
    codec = SavedModel(model and str(model), checkpoint).codec
    if not tools:
        turns = [Message(turn["role"], turn["content"]) for turn in messages]
        return codec.prompt(Conversation(turns))
    answer = {"role": "assistant", "content": "x"}
    read = parse_record({"messages": [*messages, answer], "tools": tools}, {})
    return codec.prompt(Conversation(read.messages[:-1], read.tools))


def served_prompt(tokenizer, messages=MESSAGES, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)[
        "input_ids"
    ]


def llama_prompt(ask, messages=MESSAGES, first="a", **more):
    """Checked against the count of a real chat request, which does not return its tokens."""
    text = ask("apply-template", messages=messages, **more)["prompt"]
    tokens = ask("tokenize", content=text, add_special=True)["tokens"]
    bias = [[first, 100]]  # an answer that the server can print, and parse
    reply = ask("v1/chat/completions", messages=messages, max_tokens=1, logit_bias=bias, **more)
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    return tokens


def in_transformers4(scratch, folders, messages=MESSAGES, runs=()):
    """By name, what it makes of each folder. Those named in `runs` get their logits too."""
    cases = {
        name: {"folder": str(folder), "messages": messages, "runs": name in runs}
        for name, folder in folders.items()
    }
    path = scratch / "transformers4.json"
    path.write_text(json.dumps(cases))
    script = ROOT / "tests/support/older_transformers.py"
    execute([sys.executable, "-P", script, path], env={"PYTHONPATH": str(TRANSFORMERS4)})
    return json.loads(path.read_text())
