"""Logits and losses, from our model and from transformers'."""

import json

import numpy as np
import torch

from finetune.inference.generator import load_model
from finetune.weights.trained import open_model
from model.batch import forest
from model.kernels.segments import SegmentAttention

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(3, 300, 41)  # longer than every window


@torch.no_grad()
def our_logits(model, checkpoint=None, tokens=TOKENS, merge=False):
    batch = forest([(np.append(tokens, 0), np.ones(len(tokens) + 1, bool))])
    network = load_model(*open_model(model and str(model), checkpoint), CPU, torch.float32, merge)
    return network(batch, SegmentAttention(batch, CPU), None, True)


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    return model(input_ids=torch.tensor(tokens)[None]).logits[0]


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def their_eval_loss(model, path, tokenizer):
    total = count = 0
    for line in open(path):  # noqa: SIM115
        messages = json.loads(line)["messages"]
        context = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)[
            "input_ids"
        ]
        tokens = tokenizer.apply_chat_template(messages)["input_ids"][
            :-1
        ]  # without the last newline
        logits = their_logits(model, tokens)[len(context) - 1 : -1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens[len(context) :]), reduction="sum"
        ).item()
        count += len(logits)
    return total / count
