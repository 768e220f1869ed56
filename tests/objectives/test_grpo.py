"""GRPO's loss and every adapter gradient, on the ids that a run sampled: against TRL's trainer."""

import math
import re
import statistics

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from finetune.checkpoint.history import read_rows
from finetune.objectives.grpo import advantages_of
from model.loss import Outputs
from tests.support import user_code
from tests.support.launch import newest, run
from tests.support.rollouts import (
    GROUP_SIZE,
    TEMPERATURE,
    TWO_STEPS,
    answer_logits,
    assert_second_gradients_are,
    functions,
    grpo_config,
    recorded_episodes,
    second_step,
    talker,
)

NONE = math.nan


def trl_step(config, model, episodes, folder):
    """Has GRPOTrainer take a step on the episodes. Leaves its gradients, and returns its log."""
    objective = config["objective"]
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    current = {name: each.detach().clone() for name, each in trained.items()}
    found = {}

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.update({name: each.grad.clone() for name, each in trained.items()})

    def rollout_func(prompts, trainer):
        assert prompts == [episode.item.fields["prompt"] for episode in episodes]
        return {
            "prompt_ids": [episode.prompt for episode in episodes],
            "completion_ids": [episode.tokens for episode in episodes],
            "logprobs": None,
            "env_mask": [list(map(int, episode.is_sampled)) for episode in episodes],
        }

    # The trainer copies its reference from the adapter that it is given.
    if start := config.get("init_from"):
        set_peft_model_state_dict(
            model, load_file(newest(start) / "peft/adapter_model.safetensors")
        )
    else:
        for name in filter(lambda name: "lora_B" in name, trained):
            trained[name].data.zero_()
    arguments = trl.GRPOConfig(
        folder,
        temperature=TEMPERATURE,
        beta=objective.get("beta", 0.0),
        scale_rewards=objective.get("scale_rewards", "group"),
        reward_weights=objective["reward_weights"][:2],
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=len(episodes),
        shuffle_dataset=False,
        router_aux_loss_coef=0.0,
        max_grad_norm=0.0,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = trl.GRPOTrainer(
        model,
        [user_code.mean_id, user_code.length],
        arguments,
        datasets.Dataset.from_list([episode.item.fields for episode in episodes[::GROUP_SIZE]]),
        processing_class=transformers.AutoTokenizer.from_pretrained(config["model_id_or_path"]),
        callbacks=[KeepGradients()],
        rollout_func=rollout_func,
    )
    for name, parameter in trained.items():
        parameter.data.copy_(current[name])
    loss = trainer.train().training_loss
    for name, parameter in trained.items():
        parameter.grad = found[name]
    return trainer.state.log_history[0] | {"loss": loss}


def distinct_prefixes(episodes):
    inputs = [episode.prompt + episode.tokens[:-1] for episode in episodes]
    return len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})


KL = {"objective__beta": 0.3}
STOCK = {"backbone": "transformers"}
# name: model, keys
CASES = {
    "default": ("llama", {}),
    "tools-kl-init_from": ("llama", KL | {"tools": True, "init_from": True, "pass_size": 24}),
    "hybrid-tools": ("qwen3_5", {"tools": True, "objective__scale_rewards": "batch"}),
    "experts-kl": ("qwen3-moe", KL | {"objective__scale_rewards": "none"}),
    "capped": ("gemma2", {"checkpoint": True, "lora__dropout": 0.3}),
    "transformers-tools-kl": ("llama", STOCK | KL | {"tools": True}),
    "transformers-capped": ("gemma2", STOCK),
    "transformers-experts": ("qwen3-moe", STOCK),
    "hybrid-experts-kl-trunks": ("qwen3_5_moe", KL | {"pass_size": 24}),
    "gemma4-kl": ("gemma4-moe", KL),
    "dora-kl-init_from": ("llama", KL | {"lora__dora": True, "init_from": True}),
    "scaled-logits": ("granite", {}),
    "head-with-a-bias": ("phi", KL | {"objective__max_tokens": 3}),
    "a-sample-at-a-time": ("jamba", KL | {"tools": True}),
}
QUICK = ("default", "tools-kl-init_from", "hybrid-tools", "experts-kl", "capped")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_the_loss_and_gradients_are_those_of_trl(zoo, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    kind, keys = CASES[name]
    config = grpo_config(zoo, tmp_path / "run", talker(zoo, kind), **TWO_STEPS, **keys)
    if "init_from" in keys:
        start = zoo.config(tmp_path / "start", talker(zoo), max_steps=1, no_eval=True)
        start |= {"lora": config["lora"], "optim": {"lr": 2e-2, "schedule": "constant"}}
        config["init_from"] = str(run(start))
    episodes, model = second_step(config)
    theirs = trl_step(config, model, episodes, tmp_path / "trl")
    ours = read_rows(tmp_path / "run", "train")[1]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5) and abs(ours["loss"]) > 1e-3
    assert ours["reward"] == pytest.approx(theirs["reward"], abs=1e-5)
    assert ours["sampler_gap"] < 1e-5
    assert_second_gradients_are(model, tmp_path / "run")

    assert {episode.is_cut_off for episode in episodes} == {True, False}
    assert ours["flat_group_share"] == 1 / 4
    if "objective__beta" in keys:
        assert ours["kl"] == pytest.approx(theirs["kl"], abs=1e-5) and ours["kl"] > 0.01
    else:  # only the answers with an advantage are computed, and each prefix once
        trained = [
            episode
            for number, episode in enumerate(episodes)
            if (episode.item.fields["mode"], number % 4) != ("gaps", 3)
            and episode.item.fields["mode"] != "flat"
        ]
        assert ours["computed_tokens"] == distinct_prefixes(trained) < distinct_prefixes(episodes)
    if "tools" in keys:
        tokenizer = transformers.AutoTokenizer.from_pretrained(config["model_id_or_path"])
        results = [
            tokenizer.decode(np.array(episode.tokens)[~np.array(episode.is_sampled)])
            for episode in episodes
        ]
        turns = r"(\n(<\|im_start\|>tool\n[^<]+<\|im_end\|>\n)+<\|im_start\|>assistant\n)*"
        assert all(re.fullmatch(turns, text) for text in results)
        assert any("green north" in text for text in results)


def plain_advantages(episodes):
    """Returns those of the reward `id_sum`."""
    rewards = torch.tensor([sum(episode.tokens) / 500 for episode in episodes]).view(-1, GROUP_SIZE)
    centred = rewards - rewards.mean(1, keepdim=True)
    return (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def test_each_token_is_weighted_by_its_capped_ratio_to_the_sampler(zoo, tmp_path):
    noise = np.random.default_rng(0)

    def as_a_poor_sampler(episode):
        episode.log_probs = noise.normal(episode.log_probs, 1).tolist()

    config = grpo_config(zoo, tmp_path / "run", **TWO_STEPS)
    config["objective"] |= {"rewards": functions("id_sum"), "reward_weights": [1]}
    episodes, model = second_step(config, change=as_a_poor_sampler)
    gaps, losses = [], []
    for episode, advantage in zip(episodes, plain_advantages(episodes), strict=True):
        log_probs = (answer_logits(model, episode) / TEMPERATURE).log_softmax(-1)
        log_probs = log_probs[range(len(episode.tokens)), episode.tokens]
        gaps.append(log_probs.detach() - torch.tensor(episode.log_probs))
        losses.append(-advantage * gaps[-1].exp().clamp(max=3) * log_probs)
    torch.cat(losses).mean().backward()
    assert (torch.cat(gaps).exp() > 3).sum() > 3
    gap = read_rows(tmp_path / "run", "train")[1]["sampler_gap"]
    assert gap == pytest.approx(torch.cat(gaps).abs().mean().item(), abs=1e-5)
    assert_second_gradients_are(model, tmp_path / "run")


def test_in_bfloat16_the_gap_is_logged_and_corrected(zoo, tmp_path, monkeypatch):
    passes = []
    log_probs = Outputs.log_probs

    def recording(outputs):
        passes.append((outputs.batch.target_sample, log_probs(outputs)))
        return passes[-1][1]

    monkeypatch.setattr(Outputs, "log_probs", recording)
    config = grpo_config(zoo, tmp_path / "run", dtype="bfloat16", max_steps=1, no_eval=True)
    config["objective"] |= {"rewards": functions("id_sum"), "reward_weights": [1]}
    config["share_prefixes"] = False
    with recorded_episodes() as steps:
        (row,) = read_rows(run(config), "train")
    ((owners, trained),) = passes
    by_sample = [trained[owners == number].detach() for number in owners.unique()]
    gaps, advantages = [], []
    for episode, advantage in zip(steps[0], plain_advantages(steps[0]), strict=True):
        sampled = torch.tensor(episode.log_probs)
        same_length = [each - sampled for each in by_sample if len(each) == len(sampled)]
        gaps.append(min(same_length, key=torch.norm))
        advantages.append(advantage.expand(len(sampled)))
    gaps, advantages = torch.cat(gaps), torch.cat(advantages)
    assert row["sampler_gap"] == pytest.approx(gaps.abs().mean().item(), abs=1e-6)
    assert 1e-3 < row["sampler_gap"] < 0.1
    assert row["loss"] == pytest.approx(-(advantages * gaps.exp()).mean().item(), abs=1e-6)
    assert abs(row["loss"] + advantages.mean()) > 1e-5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize(
    "rewards",
    [
        [[1, 0, 0, 0.5], [3, -2, 7, 7]],
        [[1, NONE, 0, 4], [NONE] * 4, [NONE, 2, NONE, NONE], [5] * 4],
        [[NONE, NONE]],
        [[NONE, 3]],
        [[NONE, 3], [1, NONE]],
        [[0, 0], [0, 0]],
        [[1e-9, 0], [1e9, 1e9 + 1]],
    ],
    ids=str,
)
def test_advantages(rewards, scale):
    def numbers(values):
        return [value for value in values if not math.isnan(value)]

    want = np.zeros_like(rewards, float)
    for row, group in enumerate(rewards):
        if len(set(numbers(group))) > 1:
            among = numbers(group if scale == "group" else np.ravel(rewards).tolist())
            divisor = 1 if scale == "none" else statistics.stdev(among) + 1e-4
            want[row] = np.nan_to_num(np.array(group) - statistics.mean(numbers(group))) / divisor
    np.testing.assert_allclose(advantages_of(np.array(rewards, float), scale), want, rtol=1e-9)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_rewards_that_differ_only_by_rounding_are_flat(scale):
    advantages = advantages_of(np.array([[0.1 + 0.2, 0.3, 0.3], [0.1] * 3, [0, 1, 1]]), scale)
    assert advantages.any(1).tolist() == [False, False, True]
