"""The keys of GRPO and on-policy distillation."""

import re

import pytest
import yaml

from finetune.config.parsing import load_config
from finetune.config.request import as_arguments, read_request
from finetune.config.secrets import public_dict
from finetune.errors import UserError


def loaded(tmp_path, flags):
    path = tmp_path / "config.yaml"
    path.write_text("model_id_or_path: m\nrun_dir: r\ndata: {instruct_data: x}\n")
    return load_config(path, flags.replace("@", "--objective.").split())


@pytest.mark.parametrize(
    "flags, wanted",
    [
        ("@rewards f1,a.py:b @reward_weights 1,0.5 @answer_regex [0-9]+", ("grpo", 0, 8)),
        ("@environment a.py:B @beta 0.1 @max_turns 3 @timeout 5", ("grpo", 0.1, 8)),
        ("@on_policy true @teacher t", ("distill", 0.1, 1)),
        ("@on_policy true @teacher t @group_size 8", ("distill", 0.1, 8)),
    ],
)
def test_the_keys_choose_the_kind_and_a_saved_config_loads_unchanged(tmp_path, flags, wanted):
    config = loaded(tmp_path, flags)
    assert (config.objective.kind, config.objective.beta, config.objective.group_size) == wanted
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(public_dict(config)))
    assert public_dict(load_config(tmp_path / "args.yaml")) == public_dict(config)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("@kind grpo", "grpo needs objective.rewards"),
        ("@tools a.py:b", "objective.tools needs objective.rewards"),
        ("@rewards exactmatch", "Did you mean exact_match?"),
        ("@rewards f1,f1", "lists a name twice"),
        ("@rewards f1 @tools add", "objective.tools should be file.py:name"),
        ("@rewards f1 @reward_weights 1,2", "has 2 number(s) for 1 reward(s)"),
        ("@rewards f1 @reward_weights 0", "are all 0"),
        ("@rewards f1 @group_size 1", "should be at least 2"),
        ("@rewards f1 @max_turns 2", "needs objective.tools"),
        ("@rewards a.py:b @answer_regex x", "is for built-in rewards"),
        ("@rewards f1 @num_generations 4", "Set objective.group_size"),
        ("@rewards f1 @top_p 0.9", "Only objective.temperature"),
        ("@rewards f1 @beta 0.1 --lora.enable false", "a second copy"),
        ("@rewards f1 --data.too_long truncate", "Set it to skip"),
        ("@rewards f1 --data.train_on_prompts true", "does not go with objective.kind: grpo"),
        ("@rewards f1 --data.columns.text t", "Set data.columns.prompt"),
        ("@rewards f1 @on_policy true @teacher t", "Keep one of the two"),
        ("@on_policy true", "objective.on_policy needs objective.teacher"),
        ("@kind distill @teacher t @max_tokens 9", "needs objective.on_policy"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        loaded(tmp_path, flags)


def test_a_second_flag_never_drops_the_first_ones_reward():
    with pytest.raises(UserError, match="given twice. Give it once, with commas"):
        read_request(["--objective.rewards", "f1", "--objective.rewards", "a.py:b"])
    overridden = [("objective.rewards", ["f1"]), ("seed", 1), ("objective.rewards", ["chrf"])]
    assert read_request(as_arguments(overridden)).flags == overridden[1:]
