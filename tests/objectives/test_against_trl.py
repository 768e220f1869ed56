"""Each loss and every adapter gradient: against TRL's trainers, or a plain KL over full logits."""

import re
import warnings

import datasets
import pytest
import torch
import trl
from peft import PeftModel

from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from finetune.weights import peft
from finetune.weights.opening import open_base
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import assert_never_began, gradients, metric, newest, run, run_cases
from tests.support.pairs import distill_config, pair_config, pairs
from tests.support.records import ids_and_masks
from tests.support.reference import their_logits
from tests.support.serving import extended

with warnings.catch_warnings(action="ignore"):  # that they are experimental
    from trl.experimental import cpo, orpo

TWO_STEPS = dict(max_steps=2, ckpt_freq=1, optim={"lr": 2e-2, "schedule": "constant"})


def second_step(config):
    """Its samples, and the model that the first step left: the first starts from no difference."""
    run_cases(1, [config])
    parsed = config_from({key: own for key, own in config.items() if key != "pass_size"})
    data = Dataset.prepare(parsed, open_codec(locate(parsed.model_id_or_path)))
    checkpoint = f"{config['run_dir']}/checkpoints/checkpoint_000001/peft"
    base = load_stock(parsed.model_id_or_path)
    model = PeftModel.from_pretrained(base, checkpoint, is_trainable=True)
    packs = list(data.step_packs(1))[1]
    return [own for pack in packs for own in ids_and_masks(pack.samples())], model


def assert_same_gradients(config, model, scratch):
    """Saved as an adapter, theirs get our names."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    model.save_pretrained(scratch, selected_adapters=["default"])
    base = open_base(config["model_id_or_path"], config.get("backbone", "auto"))
    theirs = peft.read_adapter(scratch, base).tensors
    ours = {n[2:]: own for n, own in gradients(config["run_dir"]).items() if n.startswith("2/")}
    assert ours.keys() == theirs.keys() and min(own.abs().max() for own in ours.values()) > 1e-5
    for name, gradient in ours.items():
        torch.testing.assert_close(gradient, theirs[name].load(), atol=1e-5, rtol=1e-4)


def trainer_of(kind, model, folder, base, **settings):
    common = dict(use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False)
    shared = dict(train_dataset=datasets.Dataset.from_list(pairs(1)))
    shared |= dict(processing_class=tiny.tokenizer())
    if kind == "dpo":
        config = trl.DPOConfig(folder, **common, **settings)
        return trl.DPOTrainer(model, tiny.load_hf(base), args=config, **shared)
    common |= dict(max_length=96, remove_unused_columns=False)
    if kind == "simpo":
        config = cpo.CPOConfig(folder, loss_type="simpo", **common, **settings)
        return cpo.CPOTrainer(model, args=config, **shared)
    return orpo.ORPOTrainer(model, args=orpo.ORPOConfig(folder, **common, **settings), **shared)


def their_figures(trainer, model, chosen, rejected, trains_prompts):
    """Of one pair: its loss, its margin, and whether that is above 0."""
    if isinstance(trainer, trl.DPOTrainer):
        example = {
            "prompt_ids": chosen[0][~chosen[1]].tolist(),
            "chosen_ids": chosen[0][chosen[1]].tolist(),
            "rejected_ids": rejected[0][rejected[1]].tolist(),
        }
        loss = trainer.compute_loss(model, trainer.data_collator([example]))
        (seen,) = [own for own in trainer._metrics.values() if own]
        return loss, seen["rewards/margins"][-1], seen["rewards/accuracies"][-1]
    batch = {}
    for side, (ids, is_target) in dict(chosen=chosen, rejected=rejected).items():
        ids = torch.tensor(ids)[None]
        batch[f"{side}_input_ids"] = ids
        batch[f"{side}_attention_mask"] = torch.ones_like(ids)
        batch[f"{side}_labels"] = ids.masked_fill(torch.tensor(~is_target), -100)
    loss, seen = trainer.get_batch_loss_metrics(model, batch)
    if isinstance(trainer, orpo.ORPOTrainer) and not trains_prompts:  # as its own term does
        chosen_mean, rejected_mean, _, _, with_prompt = trainer.concatenated_forward(model, batch)
        loss = loss - with_prompt - chosen_mean[0]
    return loss, seen["rewards/margins"], seen["rewards/accuracies"]


@pytest.mark.parametrize(
    "kind, ours, theirs, other",
    [
        ("dpo", {}, {}, {}),
        (
            "dpo",
            dict(beta=0.3, label_smoothing=0.2, sft_weight=0.7),
            dict(beta=0.3, label_smoothing=0.2, loss_type=["robust", "sft"], loss_weights=[1, 0.7]),
            dict(backbone="transformers", records_per_step=None, batch_size=2),
        ),
        ("simpo", {}, dict(cpo_alpha=0), dict(share_prefixes=False)),
        (
            "simpo",
            dict(beta=2, margin=1.2, label_smoothing=0.1, sft_weight=0.4),
            dict(beta=2, simpo_gamma=1.2, label_smoothing=0.1, cpo_alpha=0.4),
            dict(static_shapes=True),
        ),
        ("orpo", {}, {}, {}),
        ("orpo", dict(beta=0.6), dict(beta=0.6), dict(static_shapes=True, seq_len=47)),
        ("orpo", {}, {}, dict(data__train_on_prompts=True)),
        ("orpo", {}, {}, dict(data__train_on_prompts=True, static_shapes=True, seq_len=47)),
    ],
)
def test_preference_losses(zoo, tmp_path, kind, ours, theirs, other):
    config = pair_config(zoo, tmp_path / "run", kind=kind, **TWO_STEPS, **other)
    config["objective"] |= ours
    samples, model = second_step(config)
    trainer = trainer_of(kind, model, tmp_path / "trl", zoo.hf(), **theirs)
    both = zip(samples[::2], samples[1::2], strict=True)
    trains_prompts = "data__train_on_prompts" in other
    losses, margins, right = zip(
        *(their_figures(trainer, model, *own, trains_prompts) for own in both), strict=True
    )
    loss = torch.stack(losses).mean()
    loss.backward()
    want = [loss.item(), sum(margins) / len(losses), sum(right) / len(losses)]
    got = [
        metric(config["run_dir"], key)[1] for key in ("loss", "reward_margin", "reward_accuracy")
    ]
    assert len(losses) > 2 and got == pytest.approx(want, abs=1e-5)
    assert_same_gradients(config, model, tmp_path / "gradients")


def plain_divergence(student, teacher, samples, temperature, tokens=None):
    total = 0
    for ids, is_target in samples:
        ours = student(input_ids=torch.tensor(ids[:-1])[None]).logits[0, is_target[1:]]
        theirs = their_logits(teacher, ids[:-1])[is_target[1:]]
        rows = tokens or min(ours.shape[1], theirs.shape[1])
        ours, theirs = ((own[:, :rows] / temperature).log_softmax(-1) for own in (ours, theirs))
        total += torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="sum")
    return total / sum(is_target.sum() for _, is_target in samples)


@pytest.mark.parametrize("case", ["capped teacher", "capped student", "checkpoint", "trunks"])
def test_distillation(zoo, tmp_path, case, monkeypatch):
    monkeypatch.setattr("model.kernels.divergence.chunk_rows", lambda *_: 7)
    config = distill_config(zoo, tmp_path / "run", **TWO_STEPS)
    teacher = tiny.load_hf(config["objective"]["teacher"])
    if case == "capped student":
        config["model_id_or_path"] = config["objective"]["teacher"]
        config["objective"]["teacher"] = str(zoo.hf())
        config["lora"]["train_embeddings"] = True
        teacher = tiny.load_hf(zoo.hf())
    if case == "checkpoint":
        tuned = run(zoo.config(tmp_path / "teacher", optim__lr=5e-2, backbone="transformers"))
        config["objective"]["teacher"] = str(tuned)
        teacher = PeftModel.from_pretrained(tiny.load_hf(zoo.hf()), newest(tuned) / "peft")
    if case == "trunks":
        path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.branching_chats(20))
        config["data"]["instruct_data"] = path
        config |= {"pass_size": 16, "records_per_step": 10}
    samples, model = second_step(config)
    loss = plain_divergence(model, teacher, samples, temperature=1.7)
    loss.backward()
    assert metric(config["run_dir"])[1] == pytest.approx(loss.item(), abs=1e-5) and loss > 0.01
    if case == "capped student":  # PEFT saves whole tables under other names
        rows = model.get_input_embeddings().weight.grad
        (ours,) = [
            own for name, own in gradients(config["run_dir"]).items() if re.match("2/.*embed", name)
        ]
        torch.testing.assert_close(ours, rows, atol=1e-5, rtol=1e-4)
    else:
        assert_same_gradients(config, model, tmp_path / "gradients")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "jamba", "granite"])
def test_distillation_between_the_backbones(zoo, tmp_path, kind):
    """With recurrent layers, a sample at a time, and a head that scales its logits."""
    other = stock.saved(zoo, kind)
    for name, student, teacher in (("from", zoo.hf(), other), ("into", other, zoo.hf())):
        config = distill_config(zoo, tmp_path / name, student, teacher, **TWO_STEPS)
        samples, model = second_step(config)
        loss = plain_divergence(model, load_stock(teacher), samples, temperature=1.7)
        loss.backward()
        assert metric(config["run_dir"])[1] == pytest.approx(loss.item(), abs=1e-5)
        assert_same_gradients(config, model, tmp_path / f"{name}-gradients")


def test_a_teacher_with_more_tokens_teaches_those_of_the_student(zoo, tmp_path):
    """Its own lie where the student's table has rows that only pad it."""
    teacher = extended(zoo.hf("qwen3"), tmp_path / "teacher", ["zorblax", "quixel"])
    config = distill_config(zoo, tmp_path / "run", teacher=teacher, **TWO_STEPS)
    samples, model = second_step(config)
    loss = plain_divergence(model, load_stock(teacher), samples, 1.7, len(tiny.tokenizer()))
    loss.backward()
    assert metric(config["run_dir"])[1] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(config, model, tmp_path / "gradients")


def test_a_teacher_with_another_tokenizer_is_refused(zoo, tmp_path):
    student = extended(zoo.hf(), tmp_path / "student", ["zorblax"])
    other = extended(zoo.hf(), tmp_path / "teacher", ["quixel", "zorblax"])
    for teacher, count in ((zoo.hf(), 323), (other, 325)):
        with pytest.raises(UserError, match=f"another tokenizer .* {count} tokens against 324"):
            run(distill_config(zoo, tmp_path / "run", student, teacher))
    with pytest.raises(UserError, match="objective.teacher: .*nowhere does not exist"):
        run(distill_config(zoo, tmp_path / "run", teacher=tmp_path / "nowhere"))
    assert_never_began(tmp_path / "run")
