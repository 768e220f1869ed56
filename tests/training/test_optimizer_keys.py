"""AdamW's own keys and the warm-up in steps, against PyTorch and transformers."""

from dataclasses import replace

import pytest
import torch
from transformers import get_scheduler

from finetune.backends.cpu import CpuRuntime
from finetune.config.parsing import config_from
from finetune.config.sections import OptimConfig
from finetune.engine.optimizer import Optimizer
from finetune.errors import UserError
from finetune.parallel.mesh import local
from finetune.training.schedule import rates_at, schedule
from tests.support.engines import ARGS, engine_for


@pytest.mark.parametrize(
    "ours, theirs, floor",
    [
        ("linear", "linear", 0),
        ("cosine", "cosine", 0),
        ("constant", "constant_with_warmup", 0),
        ("cosine", "cosine_with_min_lr", 0.2),
    ],
)
@pytest.mark.parametrize("length, whole", [(0, 0), (1, 1), (7, 7), (0.1, 3), (25, 25), (40, 40)])
def test_a_warm_up_in_steps_is_transformers(ours, theirs, floor, length, whole):
    options = {"min_lr_rate": floor} if floor else None
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    factor = get_scheduler(theirs, optimizer, whole, 25, options).lr_lambdas[0]
    config = OptimConfig(lr=0.5, schedule=ours, warmup_steps=length, min_lr_ratio=floor)
    rates = [schedule(config, done + 1, 25)[0] for done in range(25)]
    assert rates == pytest.approx([0.5 * factor(done) for done in range(25)])


@pytest.mark.parametrize("fused", [True, False])
def test_betas_and_epsilon_are_pytorchs(fused):
    engine = engine_for(ARGS, replace(CpuRuntime.backend, fused_optimizer=fused))
    config = OptimConfig(0.1, 0, schedule="cosine", beta1=0.7, beta2=0.999, epsilon=0.05)
    ours = Optimizer(engine, config, max_norm=float("inf"))
    copies = {name: local(own).detach().clone() for name, own in engine.trainable.items()}
    theirs = torch.optim.AdamW(copies.values(), betas=(0.7, 0.999), eps=0.05, weight_decay=0)
    for step in range(1, 5):
        for name, parameter in engine.trainable.items():
            parameter.grad = torch.randn_like(parameter) / step**2
            copies[name].grad = local(parameter.grad).clone()
        rates = rates_at(config, step, 4)
        theirs.param_groups[0]["lr"] = rates.lr
        theirs.step()
        ours.step(ours.squared_norm().sqrt(), torch.tensor(True), rates)
    trained = {name: local(own).detach() for name, own in engine.trainable.items()}
    torch.testing.assert_close(trained, copies, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "optim, message",
    [
        ({"warmup_steps": 3}, "needs optim.schedule"),
        ({"min_lr_ratio": 0.1, "schedule": "constant"}, "needs optim.schedule"),
        ({"warmup_steps": 3, "pct_start": 0.2, "schedule": "linear"}, "Keep one"),
        ({"warmup_steps": 2.5, "schedule": "linear"}, "whole number"),
        ({"beta2": 1}, "optim.beta2 should be at most"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(optim, message):
    keys = {"model_id_or_path": "m", "run_dir": "r", "data": {"data": "d"}, "optim": optim}
    with pytest.raises(UserError, match=message):
        config_from(keys)
