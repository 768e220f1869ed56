"""Compares a short run with stock transformers and PEFT, which take each sample alone.

The run needs RUN_SETTINGS. Its second step starts from an adapter that is no longer zero, and its
gradient can be read from Adam's first moment in the two checkpoints.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor

from finetune.checkpoint import format
from finetune.checkpoint.history import read_rows
from finetune.checkpoint.locating import open_model
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.export.export import export
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from finetune.weights import peft as peft_format
from finetune.weights.tensors import Lazy
from model.sample import Sample

RUN_SETTINGS = {
    "max_steps": 2,
    "ckpt_freq": 1,
    "max_norm": float("inf"),
    "optim": {"lr": 2e-2, "schedule": "constant", "pct_start": 0},
}
_BETA1 = 0.9


@dataclass(frozen=True)
class Errors:
    loss: float  # of the second step, against PEFT with the adapter that it started from
    gradient: float  # the largest of any adapter tensor, as a share of its norm
    merged_loss: float  # against transformers with the merged export of that adapter
    adapter_effect: float  # on the loss: the others mean nothing unless they are far below this


def load_stock(folder: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    """As the class that saved it, and only if its files have every tensor and no other."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, loading = getattr(transformers, config.architectures[0]).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(loading.values()), loading
    return model.eval()


def mean_loss(model: Any, samples: list[Sample]) -> Tensor:
    losses = []
    for sample in samples:
        ids, is_target = torch.tensor(sample.ids, dtype=torch.long), sample.loss_mask
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0].float()
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[is_target[1:].copy()])
    return torch.cat(losses).mean()


def samples_of_step(step: int, config: Config, ranks: int) -> list[Sample]:
    data = Dataset.prepare(config, open_codec(locate(config.model_id_or_path), None))
    packs = itertools.islice(data.packs(), (step - 1) * ranks, step * ranks)
    return [sample for pack in packs for sample in pack.samples()]


def _second_gradient(run_dir: Path) -> dict[str, Lazy]:
    first = format.read_tensors(format.checkpoint_path(run_dir, 1), "exp_avg")
    second = format.read_tensors(format.checkpoint_path(run_dir, 2), "exp_avg")
    return {
        name: Lazy.of((second[name].load() - _BETA1 * first[name].load()) / (1 - _BETA1))
        for name in first
    }


def _gradient_error(model: Any, ours_as_adapter: Path) -> float:
    """PEFT reads our gradients as it would an adapter, and so puts each in its place."""
    from peft import set_peft_model_state_dict

    trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
    theirs = {}
    for name, parameter in trained.items():
        theirs[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.data.fill_(torch.nan)
    in_file = load_file(ours_as_adapter / peft_format.ADAPTER_FILE)
    assert len(in_file) == len(trained)
    set_peft_model_state_dict(model, in_file)
    ours = {name: parameter.data for name, parameter in trained.items()}
    negligible = 1e-3 * torch.stack([gradient.norm() for gradient in theirs.values()]).median()
    errors = [
        (ours[name] - want).norm() / (want.norm() + negligible) for name, want in theirs.items()
    ]
    return torch.stack(errors).max().item()


def compare(config: Config, ranks: int, loss_of: Callable[[Any], Tensor] | None = None) -> Errors:
    """`loss_of` gives a stock model's loss on the second step, if that is not `mean_loss`."""
    from peft import PeftModel

    run_dir = Path(config.run_dir)
    checkpoint = format.checkpoint_path(run_dir, 1)
    base, trained = open_model(None, checkpoint)
    assert trained
    export(base, trained, "hf", run_dir / "merged")
    as_adapter = replace(trained, tensors=_second_gradient(run_dir))
    export(base, as_adapter, "peft", run_dir / "gradient")
    loss_of = loss_of or partial(mean_loss, samples=samples_of_step(2, config, ranks))
    our_loss = read_rows(run_dir, "train")[1]["loss"]

    stock = load_stock(config.model_id_or_path)
    with torch.no_grad():
        base_loss = loss_of(stock).item()
        merged_loss = loss_of(load_stock(run_dir / "merged")).item()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = PeftModel.from_pretrained(
            stock, checkpoint / "peft", is_trainable=True, torch_device="cpu"
        ).eval()
    loss = loss_of(adapted)
    loss.backward()
    return Errors(
        loss=abs(loss.item() - our_loss),
        gradient=_gradient_error(adapted, run_dir / "gradient"),
        merged_loss=abs(merged_loss - our_loss),
        adapter_effect=abs(base_loss - our_loss),
    )
