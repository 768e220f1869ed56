"""An export's work grows in proportion to the tensors. Lines are counted, since time is noisy."""

import sys

import pytest
import torch

from finetune.export.export import export
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.opening import open_base
from finetune.weights.tensors import Lazy
from model.blueprint import Blueprint
from model.lora import LoraArgs
from tests.support.launch import ROOT

OURS = (str(ROOT / "finetune"), str(ROOT / "model"))


def lines_of_an_export(folder, kind, out):
    base = open_base(str(folder))
    shapes = Blueprint(base.backbone, torch.float32, LoraArgs(rank=2, scaling=2.0)).trainable
    tensors = {name: Lazy.of(torch.ones(shape)) for name, shape in shapes.items()}
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    def on_call(frame, event, argument):
        return trace if frame.f_code.co_filename.startswith(OURS) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        export(base, Trained(tensors, AdapterInfo(scaling=2.0)), kind, out)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("kind", ["peft", "hf", "gguf"])
def test_eight_times_the_experts_take_at_most_eight_times_the_work(zoo, tmp_path, kind):
    few, many = (
        lines_of_an_export(zoo.hf("mixtral", num_local_experts=count), kind, tmp_path / str(count))
        for count in (4, 32)
    )
    assert 2 * few < many < 8 * few
