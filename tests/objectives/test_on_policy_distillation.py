"""On-policy distillation, on the ids that a run sampled: against a plain KL over full logits."""

import shutil

import pytest
import torch

from finetune.errors import UserError
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import assert_never_began, gradients, metric, run, run_cases
from tests.support.rollouts import (
    TEMPERATURE,
    TEMPLATE,
    TWO_STEPS,
    answer_logits,
    assert_second_gradients_are,
    on_policy_config,
    recorded_episodes,
    second_step,
    talker,
    with_our_tokenizer,
)


def plain_divergence(student, teacher, episodes):
    by_token = []
    for episode in episodes:
        ours, theirs = answer_logits(student, episode), answer_logits(teacher, episode).detach()
        rows = min(ours.shape[1], theirs.shape[1])
        ours, theirs = ((each[:, :rows] / TEMPERATURE).log_softmax(-1) for each in (ours, theirs))
        by_token.append((ours.exp() * (ours - theirs)).sum(-1))
    return torch.cat(by_token).mean()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "student, teacher, keys",
    [
        ("llama", "wider and capped", {"pass_size": 12}),
        ("gemma2", "less padded", {}),
        slow("llama", "less padded", {"backbone": "transformers"}),
        slow("qwen3_5", "wider and capped", {}),
        slow("qwen3-moe", "qwen3_5", {}),
        slow("phi", "jamba", {}),
        slow("llama", "phi", {"static_shapes": True}),
    ],
    ids=str,
)
def test_the_loss_and_gradients(zoo, tmp_path, monkeypatch, student, teacher, keys):
    monkeypatch.setattr("model.kernels.divergence.chunk_rows", lambda *_: 7)
    if teacher == "less padded":
        teacher = with_our_tokenizer(zoo, zoo.hf("qwen3", vocab_size=326))
    elif teacher in stock.MODELS:
        teacher = talker(zoo, teacher)
    else:
        teacher = None
    run_dir = tmp_path / "run"
    config = on_policy_config(zoo, run_dir, talker(zoo, student), teacher, **TWO_STEPS, **keys)
    episodes, model = second_step(config)
    loss = plain_divergence(model, load_stock(config["objective"]["teacher"]), episodes)
    loss.backward()
    assert metric(run_dir)[1] == pytest.approx(loss.item(), abs=1e-5) and loss > 0.01
    assert metric(run_dir, "target_tokens")[1] > 3 * 7
    assert_second_gradients_are(model, run_dir)


def test_a_head_that_trains_and_the_held_out_loss(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("model.kernels.divergence.chunk_rows", lambda *_: 7)
    teacher = with_our_tokenizer(zoo, zoo.hf("qwen3", vocab_size=326))
    config = on_policy_config(zoo, tmp_path / "run", None, teacher, max_steps=1, lora__enable=False)
    with recorded_episodes() as steps, recorded_episodes(of="rollout_evaluator") as evaluations:
        run_cases(1, [config])
    student, teacher = tiny.load_hf(talker(zoo)), tiny.load_hf(teacher)
    held_out = plain_divergence(student, teacher, evaluations[0]).item()
    assert metric(tmp_path / "run", "eval_loss", "eval")[0] == pytest.approx(held_out, abs=1e-5)
    plain_divergence(student, teacher, steps[0]).backward()
    ours = gradients(tmp_path / "run")["1/output.weight"]
    torch.testing.assert_close(ours, student.lm_head.weight.grad, atol=1e-5, rtol=1e-4)


def test_a_teacher_with_another_stop_token_is_refused(zoo, tmp_path):
    teacher = shutil.copytree(talker(zoo), tmp_path / "teacher")
    (teacher / "chat_template.jinja").write_text(TEMPLATE.replace("<|im_end|>", "<|endoftext|>"))
    with pytest.raises(UserError, match=r"ends an answer with <\|endoftext\|>, and the student"):
        run(on_policy_config(zoo, tmp_path / "run", teacher=teacher))
    assert_never_began(tmp_path / "run")


@pytest.mark.slow
def test_a_teacher_with_too_few_positions_is_refused(zoo, tmp_path):
    teacher = with_our_tokenizer(zoo, stock.saved(zoo, "gpt2"))
    config = on_policy_config(zoo, tmp_path / "run", teacher=teacher, objective__max_tokens=90)
    del config["seq_len"]
    with pytest.raises(UserError, match="objective.teacher has positions for 96 tokens"):
        run(config)
    assert_never_began(tmp_path / "run")
