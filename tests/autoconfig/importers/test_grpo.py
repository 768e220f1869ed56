"""`init --from`, on GRPO configs."""

from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from finetune import api
from finetune.io.user_functions import load_function
from tests.autoconfig.importers.originals import AXOLOTL, OUT, converted, write_original
from tests.support import tiny
from tests.support.launch import metric

pytestmark = pytest.mark.usefixtures("originals_folder", "prompts")

GRPO = {
    "reward_funcs": ["think_format_reward", "my.rewards.length"],
    "reward_weights": [1, 0.5],
    "num_generations": 3,
    "max_completion_length": 7,
    "beta": 0.04,
    "temperature": 0.7,
    "scale_rewards": False,
    "use_vllm": True,
    "epsilon": 0.3,
}
TRL = {"model_name_or_path": "owner/model", "dataset_name": "prompts.jsonl", "use_peft": True}
TRL |= GRPO | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
AXOLOTL_GRPO = AXOLOTL | {"rl": "grpo", "trl": GRPO, "datasets": [{"path": "prompts.jsonl"}]}


@pytest.fixture
def prompts(originals_folder):
    rows = [
        {"prompt": word, "context": f"{word} is what only a reward reads"} for word in tiny.WORDS
    ]
    tiny.write_jsonl(Path("prompts.jsonl"), rows)


@pytest.mark.parametrize("original", [TRL, AXOLOTL_GRPO | {"vllm": {"port": 1}}])
def test_the_objective_and_the_batch_in_prompts(original):
    config = converted(original, "--devices", 2)
    expected = {"kind": "grpo", "group_size": 3, "max_tokens": 7, "beta": 0.04}
    expected |= {"temperature": 0.7, "scale_rewards": "none", "reward_weights": [1, 0.5]}
    assert {key: getattr(config.objective, key) for key in expected} == expected
    assert config.records_per_step == 4 and config.data.ignore_fields == ["context"]
    assert config.objective.rewards[1] == "my.rewards:length"
    assert load_function(config.objective.rewards[0], "key").__name__ == "think_format_reward"


@pytest.mark.parametrize(
    "keys",
    [
        {"top_p": 0.9},
        {"num_iterations": 2},
        {"loss_type": "grpo"},
        {"mask_truncated_completions": True},
        {"vllm_structured_outputs_regex": "a+"},
        {"num_generations": 4},
        {"reward_funcs": ["accuracy", "owner/reward-model-0.5B"]},
    ],
)
def test_what_would_learn_something_else_is_listed(keys):
    for original, prefix in ((TRL | keys, ""), (AXOLOTL_GRPO | {"trl": GRPO | keys}, "trl.")):
        result = api.convert(write_original(original), f"{prefix}out.yaml")
        assert list(result.unsupported) == [prefix + key for key in keys]


def test_a_transform_of_axolotl_and_another_online_trainer_are_listed():
    original = AXOLOTL_GRPO | {"datasets": [{"path": "prompts.jsonl", "type": "my.transform"}]}
    assert list(api.convert(write_original(original), "a.yaml").unsupported) == ["datasets[0].type"]
    result = api.convert(write_original(TRL | {"output_dir": "rloo"}), "b.yaml")
    assert "rloo" in result.unsupported["loss_type"]


def test_the_defaults_are_those_of_trl():
    from trl import GRPOConfig

    defaults = {field.name: field.default for field in fields(GRPOConfig)}
    original = {key: TRL[key] for key in ("model_name_or_path", "dataset_name")}
    config = converted(original | {"reward_funcs": ["a.b"]})
    ours = {"num_generations": "objective.group_size", "learning_rate": "optim.lr"}
    ours |= {"max_completion_length": "objective.max_tokens"}
    ours |= {key: f"objective.{key}" for key in ("beta", "temperature", "scale_rewards")}
    assert {key: attrgetter(ours[key])(config) for key in ours} == {k: defaults[k] for k in ours}
    assert config.records_per_step == 1


def test_a_converted_config_trains(zoo):
    Path("mine.py").write_text("def size(context, **_):\n    return list(map(len, context))\n")
    keys = {"model_name_or_path": str(zoo.hf()), "reward_funcs": ["mine.size"], "max_steps": 1}
    converted(
        TRL | keys | {"reward_weights": None, "bf16": False}, "--objective.rewards", "mine.py:size"
    )
    assert "unsupported" not in yaml.safe_load(OUT.read_text())
    assert metric(api.train(OUT).run_dir, "reward")[0] > len(" is what only a reward reads")
