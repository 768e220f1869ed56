"""Runs episodes without a model: the tests write its answers."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np

from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.data.items import conversations_in
from finetune.evaluation.metrics import TrainerState
from finetune.evaluation.rewards import open_episodes
from finetune.inference.scheduler import Completion
from finetune.io.user_functions import name_of
from tests.support.conversations import byte_codec, template_text
from tests.support.tiny import write_jsonl


@cache
def qwen():
    return byte_codec(template_text("qwen2_5"))


def config_for(source, objective, data=None, **keys):
    """A callable among the objective's values is given as `finetune.api` gives it."""

    def named(value):
        if isinstance(value, list):
            return list(map(named, value))
        return name_of(value) if callable(value) else value

    return config_from(
        {
            "model_id_or_path": "any",
            "run_dir": "any",
            "records_per_step": 1,
            "max_steps": 10,
            "objective": {key: named(value) for key, value in objective.items()},
            "data": {"instruct_data": str(source), **(data or {})},
            **keys,
        }
    )


def items_in(parts):
    return [item for part in parts for item, _ in conversations_in(part)]


def call_text(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Scripted:
    """Begins `answers` episodes for each record."""

    def __init__(
        self, folder, records, answers=1, positions=None, seq_len=4096, codec=None, **objective
    ):
        source = write_jsonl(folder / "prompts.jsonl", records)
        config = config_for(source, objective, seq_len=seq_len)
        self.codec = codec or qwen()
        backbone = SimpleNamespace(max_positions=positions)
        self.runner, self.rewards = open_episodes(
            config, config.objective, self.codec, backbone, {}
        )
        self.items = items_in(Dataset.prepare(config, self.codec).train)
        self.runner.begin(self.items, np.zeros((len(self.items), answers), np.uint64))
        self.episodes = self.runner.episodes

    def tokens(self, text):
        return [*self.codec.encode(text), self.codec.stop_token]

    def say(self, *texts):
        """Gives each episode its next turn, or none for None. Returns the orders that follow."""
        finished = {}
        for number, text in enumerate(texts):
            if text is not None:
                tokens = self.tokens(text)
                finished[number] = Completion(tokens, [-1.0] * len(tokens), "stop", True)
        orders, self.is_over = self.runner.orders(finished)
        return orders

    def results(self, number=0):
        return [turn.content for turn in self.episodes[number].turns if turn.role == "tool"]

    def score(self, step=0):
        return self.rewards.score(self.episodes, TrainerState(step, 10))
