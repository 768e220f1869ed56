"""Activations that wait in host memory."""

import weakref
from dataclasses import replace

import pytest
import torch

from finetune.errors import UserError
from model.batch import forest
from tests.support.engines import ARGS, engine_for, loss_and_gradients, random_samples
from tests.support.launch import assert_same_tensors, run

DEEP = replace(ARGS, n_layers=6)


def step_with_live_inputs(offload):
    """Also returns how many blocks' inputs are still held when the forward pass ends."""
    engine = engine_for(DEEP, recomputed_blocks=6, offload=offload)
    network = engine.roots[0].stage.network
    inputs = []
    live = []
    for block in network.blocks().values():
        block.register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
    network.register_forward_hook(lambda *_: live.append(sum(x() is not None for x in inputs)))
    batch = forest(random_samples(0), share=True)
    loss_and_gradients(engine, batch)
    inputs.clear()
    return loss_and_gradients(engine, batch), live[-1]


def test_inputs_leave_the_device_and_the_gradients_stay_the_same():
    want, all_inputs = step_with_live_inputs(offload=False)
    got, few_inputs = step_with_live_inputs(offload=True)
    assert all_inputs == 6 and few_inputs <= 2
    assert_same_tensors(got, want, tolerance=0)
    assert all(torch.any(gradient) for gradient in want.values())


def test_a_device_with_no_memory_of_its_own_refuses(zoo, tmp_path):
    with pytest.raises(UserError, match="offload_activations does not work on device: cpu"):
        run(zoo.config(tmp_path / "run", offload_activations=True))
