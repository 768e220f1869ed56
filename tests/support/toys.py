"""An objective and a backbone that the source knows nothing of."""

import torch
from torch import nn

from finetune.io.hub import locate
from finetune.weights.base import BaseModel
from model.backbone import AttentionShape, Backbone, BlockCost, Network
from model.layers.linear import Linear, Projection
from model.layers.table import Table
from model.objective import Loss, Objective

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
        self.words = Table(vocab_size, DIM)
        self.places = nn.Embedding(128, DIM)
        self.stack = nn.ModuleList(ToyBlock() for _ in range(LAYERS))
        self.lm_head = Table(vocab_size, DIM)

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
        return BlockCost(multiply_adds=4 * DIM * DIM, kept_split=6 * DIM)


def open_toy(name):
    files = locate(name)
    return BaseModel(files, ToyBackbone(files.vocab_size()))


PARTS = {"objective": RootMeanLoss(), "open_base": open_toy}  # by their arguments of train()
