"""What generation keeps for a model with recurrent layers, and how many rows it takes at once."""

import numpy as np
import pytest
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.inference.generator import Generator, Sampling, state_bytes
from finetune.inference.sampler import generate
from finetune.inference.saved_model import SavedModel, load_engine
from tests.support import stock, tiny


@pytest.fixture(scope="module")
def saved(zoo):
    return SavedModel(str(stock.saved(zoo, "qwen3_5_moe")), None)


@pytest.fixture(scope="module")
def engine(saved):
    return load_engine(CpuRuntime(), saved, torch.float32)


def test_a_rows_state_is_the_size_that_the_config_gives(saved, engine):
    config = tiny.load_hf(saved.base.files.folder).config.get_text_config()
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    convolution = (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
    layers = config.layer_types.count("linear_attention")
    assert state_bytes(engine) == 4 * layers * (convolution + values * config.linear_key_head_dim)


def test_only_the_states_of_unfinished_rows_are_held(engine, monkeypatch):
    row = state_bytes(engine)
    held = []
    next_tokens = engine.next_tokens

    def weighed(batch, cache, *rest):
        tokens = next_tokens(batch, cache, *rest)
        held.append(sum(state.untyped_storage().nbytes() for state in cache.states.values()))
        return tokens

    def pick(logits, prompts):
        return torch.tensor([5 if number == 1 else 0 for number in prompts])

    monkeypatch.setattr(engine, "next_tokens", weighed)
    list(generate(engine, [[3] * 40, [4] * 40, [6] * 40], stop={0}, limit=3, pick=pick))
    assert held == [3 * row, row, row]


def test_states_are_budgeted_from_what_the_weights_leave(saved, engine, monkeypatch):
    weights = sum(parameter.nbytes for parameter in engine.parameters.values())
    taken = engine.runtime.backend.memory.libraries + weights
    room = 3 * 2.9 * state_bytes(engine)  # a third of it holds two rows and their few keys
    monkeypatch.setattr(engine.runtime, "capacity", lambda: taken + room)
    groups = Generator(engine, saved, Sampling(1)).answer_all([np.array([3])] * 5)
    assert [len(group) for group in groups] == [2, 2, 1]
