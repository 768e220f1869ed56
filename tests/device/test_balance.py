"""Counting the experts' loads and adding the balancing loss make no wait, and few launches."""

import pytest

from tests.device.steps import count_step, engine_for, random_samples
from tests.support import steps


def test_the_loads_cost_a_few_launches_for_each_block(zoo):
    engine = engine_for(zoo.hf("mixtral"), recomputed_blocks=2)
    counted = count_step(engine, random_samples(4))
    engine.balance = None
    plain = count_step(engine, random_samples(4))
    assert counted.waits == []
    assert 0 < counted.launches - plain.launches <= 3 * engine.blueprint.backbone.n_layers + 4


@pytest.mark.parametrize("backbone", ["native", "transformers"])
def test_a_step_with_the_balancing_loss_never_waits(zoo, backbone):
    keys = dict(lora=None, aux_loss_coef=0.5, keeps_trunks=True)
    engine = engine_for(zoo.hf("mixtral"), backbone=backbone, **keys)
    assert count_step(engine, steps.samples(), steps.behind_trunks()).waits == []
    assert engine.balance.aux_loss.item() >= 1
