"""What a merge in bfloat16 keeps of a run's training, on the run's held-out rows, in transformers.

The change is that of the answers' summed log-probability. For pairs, the rejected ones count
against it.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.encoding import REJECTED
from finetune.data.packing import Part
from finetune.evaluation.trained_rows import data_of, in_working_folder
from finetune.export.hf import file_tensors
from finetune.inference.saved_model import SavedModel
from finetune.weights.merge import merged
from finetune.weights.opening import load_in_transformers
from finetune.weights.tensors import Tensors


@torch.no_grad()
def _log_probs(model: Any, tensors: Tensors, parts: list[Part]) -> tuple[float, Tensor]:
    """Returns the signed sum over the targets, and each target's whole distribution."""
    model.load_state_dict({name: lazy.load() for name, lazy in tensors.items()}, strict=False)
    total = 0.0
    rows = []
    for part in parts:
        signs = np.where(part.column("side") == REJECTED, -1, 1)
        for sample, sign in zip(part.samples(), signs, strict=True):
            tokens, is_target = sample.ids, sample.loss_mask
            logits = model(torch.from_numpy(tokens[None, :-1])).logits[0]
            rows.append(logits[is_target[1:]].log_softmax(-1))
            targets = torch.from_numpy(tokens[is_target])
            total += sign * rows[-1].gather(1, targets[:, None]).sum().item()
    return total, torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    saved = SavedModel(None, parser.parse_args().run_dir, "last")
    assert saved.run
    with in_working_folder(saved.run):
        parts = data_of(saved.run, saved.codec, None).evaluation
    base = saved.base
    model = load_in_transformers(base, torch.float32)
    exact = merged(base, saved.trained, torch.float32)
    before, _ = _log_probs(model, file_tensors(base, base.tensors), parts)
    after, wanted = _log_probs(model, file_tensors(base, exact), parts)
    merges = {
        "nearest": {name: lazy.to(torch.bfloat16) for name, lazy in exact.items()},
        "stochastic": merged(base, saved.trained, torch.bfloat16),
    }
    for name, tensors in merges.items():
        total, got = _log_probs(model, file_tensors(base, tensors), parts)
        divergence = (wanted.exp() * (wanted - got)).sum(-1).mean()
        print(f"{name}: keeps {(total - before) / (after - before):.1%}, KL {divergence:.5f}")


if __name__ == "__main__":
    main()
