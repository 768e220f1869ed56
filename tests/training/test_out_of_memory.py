"""A run whose plan was wrong."""

import pytest
import torch

from finetune.engine.engine import Engine
from finetune.errors import UserError
from tests.support.launch import assert_same_run, run, run_cases

DEEP = "llama-tied-deep"  # of five blocks


def fit_only_with(monkeypatch, blocks):
    """With fewer recomputed, a step fails after it has left its gradients."""
    stock = Engine.train
    tried = []

    def train(engine, *args):
        tried.append(engine.settings.recomputed_blocks)
        rows = stock(engine, *args)
        if tried[-1] < blocks:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return rows

    monkeypatch.setattr(Engine, "train", train)
    return tried


def test_it_recomputes_more_and_learns_the_same(zoo, tmp_path, monkeypatch, capsys):
    keys = dict(model=zoo.hf(DEEP), checkpoint="auto", lora__dropout=0.1)
    run_cases(1, [zoo.config(tmp_path / "roomy", **keys)])
    tried = fit_only_with(monkeypatch, blocks=4)
    run_cases(1, [zoo.config(tmp_path / "tight", **keys)])
    assert tried == [0, 3, 4, 4, 4]
    assert "0 of 5 blocks recomputed. Retrying with 3" in "".join(capsys.readouterr())
    assert_same_run(tmp_path / "tight", tmp_path / "roomy")


@pytest.mark.parametrize("checkpoint, tries", [("auto", [0, 3, 4, 5]), (2, [2])])
def test_it_gives_advice_when_it_may_do_no_more(zoo, tmp_path, monkeypatch, checkpoint, tries):
    tried = fit_only_with(monkeypatch, blocks=6)
    with pytest.raises(UserError, match="Out of memory, in a run estimated at"):
        run(zoo.config(tmp_path / "run", zoo.hf(DEEP), checkpoint=checkpoint))
    assert tried == tries
