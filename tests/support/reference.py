"""Logits and losses, from our model and from transformers'."""

import json

import numpy as np
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.inference.generator import Generator
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, load_engine
from model.batch import forest
from model.loss import Outputs
from model.sample import Sample

TOKENS = np.random.default_rng(0).integers(3, 300, 41)  # longer than every window


def our_logits(model, checkpoint=None, tokens=TOKENS, merge=False):
    batch = forest([Sample(np.append(tokens, 0), np.ones(len(tokens) + 1, bool))])
    saved = SavedModel(model and str(model), checkpoint)
    engine = load_engine(
        CpuRuntime(), saved, torch.float32, merge=merge, longest_microbatch=len(tokens)
    )
    return engine.infer(engine.inputs(batch), Outputs.logits)


def our_generator(model, checkpoint, max_tokens):
    saved = SavedModel(model and str(model), checkpoint)
    return Generator(load_engine(CpuRuntime(), saved, torch.float32), saved, Sampling(max_tokens))


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    return model(input_ids=torch.tensor(tokens)[None]).logits[0]


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def their_eval_loss(model, path, tokenizer):
    total = count = 0
    for line in open(path):  # noqa: SIM115
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        context = prompt["input_ids"]
        tokens = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # less the last newline
        logits = their_logits(model, tokens)[len(context) - 1 : -1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens[len(context) :]), reduction="sum"
        ).item()
        count += len(logits)
    return total / count


def their_answer(model, tokenizer, messages, limit):
    """Greedy."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(inputs["input_ids"], max_new_tokens=limit, do_sample=False)
    answer = tokens[0, inputs["input_ids"].shape[1] :].tolist()
    if answer[-1] == tokenizer.eos_token_id:
        answer.pop()
    return tokenizer.decode([token for token in answer if token < len(tokenizer)])
