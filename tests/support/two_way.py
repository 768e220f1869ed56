"""Trees with images, and their attention in float64 by a mask that is made from each sample."""

from dataclasses import dataclass

import numpy as np
import torch

from model.batch import forest
from model.sample import Sample

SCALE = 0.3


def text(first, count):
    return list(range(first, first + count))


def image(number, count):
    """Images differ only in bits that int32 lacks."""
    return [-number * 2**40] * count


@dataclass(frozen=True)
class Tree:
    stem: list
    branches: list

    def __len__(self):
        return len(self.stem) + sum(map(len, self.branches))

    def batch(self):
        """Has the stem and then the branches, in their order, which must be that of sorting."""
        ids = [np.array([*self.stem, *branch, 0]) for branch in self.branches]
        batch = forest([Sample(each, each >= 0) for each in ids], share=True)
        assert batch.tokens.tolist() == sum(self.branches, self.stem)
        return batch

    def mask(self, window):
        """A token sees those before it and the rest of its image, as far back as the window."""
        mask = np.zeros((len(self), len(self)), bool)
        first = len(self.stem)
        for branch in self.branches:
            ids = self.stem + branch
            rows = [*range(len(self.stem)), *range(first, first + len(branch))]
            for query, token in enumerate(ids):
                stop = query + 1
                while token < 0 and stop < len(ids) and ids[stop] == token:
                    stop += 1
                oldest = max(query - window + 1, 0) if window else 0
                mask[rows[query], rows[oldest:stop]] = True
            first += len(branch)
        return torch.from_numpy(mask)

    def attention(self, window, q, k, v):
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
        weights = scores.masked_fill(~self.mask(window), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v)


TREES = {
    "long images": Tree(
        text(1, 5) + image(1, 300) + text(1, 3), [text(1, 90), text(2, 1) + image(2, 140) + [7]]
    ),
    "a fork after an image": Tree(
        text(1, 20) + image(1, 108), [image(2, 129) + text(1, 4), text(1, 10)]
    ),
    "a fork before images": Tree(
        text(1, 127), [image(2, 40) + text(1, 89), image(1, 40) + text(1, 5)]
    ),
    "adjacent images": Tree(
        image(1, 60) + image(2, 70) + image(3, 1), [[1, *image(1, 60)], [2, *image(1, 60)]]
    ),
    # One ends with the image that the next begins with.
    "separate samples": Tree([], [image(2, 9) + text(1, 100) + image(1, 50), image(1, 50) + [1]]),
}


def worst_error(tree, window, attend, tokens, heads=(4, 2), dtype=torch.float32):
    """Returns the largest relative error of `attend`, in the tree's outputs and gradients.

    `attend` takes q, k and v of so many `tokens`, of which those after the tree are padding.
    """
    inputs = [torch.randn(tokens, count, 16).to(dtype) for count in (*heads, heads[1])]
    inputs = [x.requires_grad_() for x in inputs]
    out = attend(*inputs)
    assert out.isfinite().all()
    outs = out[: len(tree)], tree.attention(window, *(x[: len(tree)] for x in inputs))
    grad = torch.randn(outs[0].shape).to(dtype)
    got, want = ([each, *torch.autograd.grad(each, inputs, grad.to(each.dtype))] for each in outs)
    pairs = zip(got, want, strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()
