"""Objectives, a step source and a backbone that the source knows nothing of."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.scheduler import Request
from finetune.io.hub import locate
from finetune.objectives.objective import Objective
from finetune.training.steps import Step, StepSource
from finetune.weights.base import BaseModel
from model.backbone import AttentionShape, Backbone, BlockCost, Network
from model.layers.embedding import Embedding
from model.layers.linear import Linear, Projection
from model.loss import Loss
from model.sample import Sample
from tests.support.sampling import completions

DIM, HEADS, LAYERS = 24, 2, 2


class RootMeanLoss(Objective):
    """The square root of each sample's mean cross-entropy: not linear in the samples' sums."""

    name = "root-mean"
    metric_names = ("length",)

    def loss(self, outputs):
        log_probs = outputs.log_probs()
        lengths = outputs.sum_by_sample(torch.ones_like(log_probs))
        means = -outputs.sum_by_sample(log_probs) / lengths.clamp_min(1)
        losses = (1 + means).sqrt() * outputs.batch.sample_weight
        return Loss(losses.sum(), {"length": lengths.sum()})

    def normaliser(self, counts):
        return counts.samples


class Reinforce(Objective):
    name = "reinforce"
    splits_samples = True
    target_values = ("advantage",)

    def loss(self, outputs):
        weighted = outputs.log_probs() * outputs.batch.target_values["advantage"]
        return Loss(-outputs.sum_by_sample(weighted).sum())

    def normaliser(self, counts):
        return counts.targets


class Rollouts(StepSource):
    """Samples answers with the weights being trained, and rewards their even tokens."""

    name = "rollouts"
    longest_sample = 16
    PROMPTS = [[5, 6, 7, 8, 9, 10]] * 8 + [[5, 6, 7, 11]] * 8

    def steps(self, job, engine, objective, done):
        sampler = Sampler(engine, Sampling(temperature=1.0), Vocabulary(()))
        for number in range(done + 1, job.steps + 1):
            seeds = itertools.count(100 * number)
            requests = [Request(prompt, 6, [next(seeds)]) for prompt in self.PROMPTS]
            answers = [completion.tokens for completion in completions(sampler, requests)]
            rewards = (np.array(answers) % 2 == 0).mean(1)
            samples = []
            for prompt, answer, reward in zip(self.PROMPTS, answers, rewards, strict=True):
                ids = np.array(prompt + answer)
                advantages = {"advantage": np.full(len(ids), reward - rewards.mean())}
                mask = np.arange(len(ids)) >= len(prompt)
                samples.append(Sample(ids, mask, token_values=advantages))
            if engine.runtime.rank == 0:
                Path(f"{job.data.config.run_dir}.answers{number}").write_text(json.dumps(answers))
            yield Step.of(number, samples, job, engine, objective)


class ToyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = Linear(DIM, 3 * DIM, projection=Projection("mix"))
        self.out = Linear(DIM, DIM, bias=True, projection=Projection("out"))

    def forward(self, x, attend):
        q, k, v = self.mix(x).unflatten(1, (3, HEADS, -1)).unbind(1)
        return x + self.out(attend(q, k, v, 0.3, None).flatten(1)).tanh()


class ToyNetwork(Network):
    """Learned positions, joined q, k and v, and no norm: nothing like the native Transformer."""

    def __init__(self, vocab_size, dtype):
        super().__init__()
        self.dtype = dtype
        self.words = Embedding(vocab_size, DIM)
        self.places = nn.Embedding(128, DIM)
        self.stack = nn.ModuleList(ToyBlock() for _ in range(LAYERS))
        self.lm_head = Embedding(vocab_size, DIM)

    def forward(self, batch, attention, hidden):
        x = (self.words(batch.tokens) + self.places(batch.positions)).to(self.dtype)
        for layer, block in self.blocks().items():
            x = block(x, attention.attend(layer, None))
        return x[batch.target_index]

    def blocks(self):
        return dict(enumerate(self.stack))

    def head(self):
        return self.lm_head.as_head()


class ToyBackbone(Backbone):
    def __init__(self, vocab_size):
        self.dim, self.n_layers, self.vocab_size = DIM, LAYERS, vocab_size

    def build(self, dtype, options):
        return ToyNetwork(self.vocab_size, dtype)

    def attention_shape(self, layer):
        return AttentionShape(HEADS, HEADS, DIM // HEADS)

    def block_cost(self, layer, lora, static_shapes):
        return BlockCost(multiply_adds=4 * DIM * DIM, saved_sharded=6 * DIM)


def open_toy(name):
    files = locate(name)
    return BaseModel(files, ToyBackbone(files.vocab_size()))


# Arguments of train(), by a name for the tests.
PARTS = {
    "objective": {"objective": RootMeanLoss()},
    "open_base": {"open_base": open_toy},
    "reinforce": {"objective": Reinforce(), "source": Rollouts()},
}
