"""The toys of support/toys.py, against plain PyTorch and transformers."""

import itertools
import json
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from finetune.backends.cpu import CpuRuntime
from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.parallel.layout import Layout
from finetune.planning.validation import refuse_what_cannot_run
from finetune.tokenizer.opening import open_codec
from finetune.training.stopping import StopRequest
from finetune.training.trainer import train
from tests.support import tiny, toys
from tests.support.launch import (
    assert_same_run,
    assert_same_tensors,
    gradients,
    metric,
    newest,
    run_cases,
    weights,
)

PACKS = 4  # in a step
BOTH = ["objective", "open_base"]
TRAINED_HEAD = {"lora__train_embeddings": True, "optim__lr": 3e-4, "epsilon": 1e-6}
# The toy objective on the native backbone: the number of data-parallel ranks, and other keys.
LAYOUTS = {
    "tensor": (1, {"parallel__tensor": 2, **TRAINED_HEAD}),
    "context": (1, {"parallel__context": 2, **TRAINED_HEAD}),
    "context-static": (1, {"parallel__context": 2, "static_shapes": True, **TRAINED_HEAD}),
    "pipeline": (1, {"parallel__pipeline": 2, **TRAINED_HEAD}),
    "fsdp": (2, TRAINED_HEAD),
}


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    generator = torch.Generator().manual_seed(0)
    shapes = toys.ToyBackbone(tiny.VOCAB).shapes
    tensors = {name: torch.randn(size, generator=generator) * 0.3 for name, size in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"vocab_size": tiny.VOCAB}))
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def runs(zoo, toy_model, tmp_path_factory):
    """All on two ranks, in one launch."""
    root = tmp_path_factory.mktemp("seams")

    def toy(name, **keys):
        keys |= {"num_microbatches": PACKS // 2, "lora__train_embeddings": True, "toys": BOTH}
        return zoo.config(root / name, toy_model, **keys)

    cases = [toy("two-steps", stop_after=2), toy("resumed", copy_of=str(root / "two-steps"))]
    for name, (ranks, keys) in LAYOUTS.items():
        microbatches = PACKS // ranks
        cases.append(
            zoo.config(root / name, num_microbatches=microbatches, toys=["objective"], **keys)
        )
    sampling = {"records_per_step": 4, "no_eval": True, "toys": ["reinforce"], **TRAINED_HEAD}
    cases.append(zoo.config(root / "reinforce", **sampling))
    run_cases(2, cases)
    run_cases(1, [zoo.config(root / "reinforce-alone", **sampling)])
    alone = zoo.config(root / "alone", num_microbatches=PACKS, toys=["objective"], **TRAINED_HEAD)
    run_cases(1, [alone])
    return root


def samples_of(run_dir, step=None):
    """Of a step, or of the evaluation."""
    config = config_from(json.loads(Path(run_dir, "run.json").read_text())["config"])
    data = Dataset.prepare(config, open_codec(locate(config.model_id_or_path)))
    packs = data.eval_packs()
    if step:
        packs = itertools.islice(data.packs(), (step - 1) * PACKS, step * PACKS)
    return [sample for pack in packs for sample in pack.samples()]


def root_mean_loss(logits_of, samples):
    losses = []
    for sample in samples:
        ids, is_target = torch.tensor(sample.ids), sample.loss_mask
        mean = F.cross_entropy(logits_of(ids[:-1])[is_target[1:]], ids[1:][is_target[1:]])
        losses.append((1 + mean).sqrt())
    return torch.stack(losses).mean()


def toy_logits(tensors, ids):
    """One sample alone, with whole logits, and with none of the product's code."""

    def linear(name, x):
        update = 1.5 * tensors[f"{name}.lora.B"] @ tensors[f"{name}.lora.A"]
        return F.linear(x, tensors[f"{name}.weight"] + update, tensors.get(f"{name}.bias"))

    x = tensors["words.weight"][ids] + tensors["places.weight"][: len(ids)]
    for layer in range(toys.LAYERS):
        joined = linear(f"stack.{layer}.mix", x)
        q, k, v = joined.view(len(ids), 3, toys.HEADS, -1).permute(1, 2, 0, 3)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
        x = x + linear(f"stack.{layer}.out", out.transpose(0, 1).flatten(1)).tanh()
    return x @ tensors["lm_head.weight"].T


def test_the_toys_train_and_resume_on_two_ranks(runs, toy_model):
    trained = {name: t.requires_grad_() for name, t in weights(runs / "two-steps").items()}
    tensors = load_file(toy_model / "model.safetensors") | trained
    samples = samples_of(runs / "resumed", step=3)
    loss = root_mean_loss(lambda ids: toy_logits(tensors, ids), samples)
    loss.backward()

    assert metric(runs / "resumed")[2] == pytest.approx(loss.item(), abs=1e-5)
    want = {f"3/{name}": tensor.grad for name, tensor in trained.items()}
    assert_same_tensors(gradients(runs / "resumed"), want, 1e-6)
    assert "lm_head.weight" in trained and min(grad.abs().max() for grad in want.values()) > 1e-5
    mean_length = sum(sample.loss_mask.sum() for sample in samples) / len(samples)
    assert metric(runs / "resumed", "length")[2] == pytest.approx(mean_length)
    assert metric(runs / "resumed", "computed_tokens")[2] < sum(len(own) - 1 for own in samples)


def test_the_toys_are_evaluated_and_saved(runs, toy_model):
    run_dir = runs / "resumed"
    trained = weights(run_dir)
    tensors = load_file(toy_model / "model.safetensors") | trained
    samples = samples_of(run_dir)
    loss = root_mean_loss(lambda ids: toy_logits(tensors, ids), samples)
    assert metric(run_dir, "eval_loss", "eval")[-1] == pytest.approx(loss.item(), abs=1e-5)
    mean_length = sum(sample.loss_mask.sum() for sample in samples) / len(samples)
    assert metric(run_dir, "eval_length", "eval")[-1] == pytest.approx(mean_length)
    saved = load_file(newest(run_dir) / "peft/adapter_model.safetensors")
    assert torch.equal(
        saved["base_model.model.stack.1.mix.lora_B.weight"], trained["stack.1.mix.lora.B"]
    )


def test_the_toy_objective_matches_transformers(zoo, runs):
    model = tiny.load_hf(zoo.hf())
    loss = root_mean_loss(lambda ids: model(ids[None]).logits[0], samples_of(runs / "alone", 1))
    loss.backward()
    assert metric(runs / "alone")[0] == pytest.approx(loss.item(), abs=1e-5)
    ours = gradients(runs / "alone")
    torch.testing.assert_close(ours["1/output.weight"], model.lm_head.weight.grad)
    torch.testing.assert_close(
        ours["1/tok_embeddings.weight"], model.model.embed_tokens.weight.grad
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_toy_objective_needs_no_word_of_the_layout(runs, name):
    assert_same_run(runs / name, runs / "alone", 2e-6)
    assert metric(runs / name, "length") == metric(runs / "alone", "length")


def answers_of(run_dir, step):
    return json.loads(Path(f"{run_dir}.answers{step}").read_text())


def test_reinforce_on_two_ranks_matches_transformers_and_one_process(zoo, runs):
    answers = answers_of(runs / "reinforce", step=1)
    rewards = (torch.tensor(answers) % 2 == 0).float().mean(1)
    model = tiny.load_hf(zoo.hf())
    loss = 0
    for prompt, answer, reward in zip(toys.Rollouts.PROMPTS, answers, rewards, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        loss += (reward - rewards.mean()) * F.cross_entropy(logits, torch.tensor(answer))
    (loss / len(answers)).backward()

    assert metric(runs / "reinforce")[0] == pytest.approx(loss.item() / len(answers), abs=1e-5)
    ours = gradients(runs / "reinforce")
    assert model.lm_head.weight.grad.abs().max() > 1e-3
    torch.testing.assert_close(ours["1/output.weight"], model.lm_head.weight.grad)
    assert answers_of(runs / "reinforce", 3) == answers_of(runs / "reinforce-alone", 3)
    assert_same_run(runs / "reinforce", runs / "reinforce-alone", 2e-6)
    assert (
        metric(runs / "reinforce", "computed_tokens")[0]
        < metric(runs / "reinforce", "tokens")[0] - 64
    )


def test_reinforce_samples_from_the_weights_that_it_trains(zoo, tmp_path):
    keys = {"max_steps": 20, "optim__lr": 2e-2, "lora__train_embeddings": True, "no_eval": True}
    run_cases(1, [zoo.config(tmp_path / "run", toys=["reinforce"], quiet=True, **keys)])
    first, last = (torch.tensor(answers_of(tmp_path / "run", step)) for step in (1, 20))
    assert (first % 2 == 0).float().mean() < 0.65 and (last % 2 == 0).float().mean() > 0.85


def test_an_objective_is_not_given_zeros_for_a_value_that_its_samples_lack(zoo, tmp_path):
    config = config_from(zoo.config(tmp_path / "run"))
    with pytest.raises(ValueError, match="lacks .*advantage"):
        train(config, CpuRuntime(), objective=toys.Reinforce())


def test_an_axis_that_a_backbone_lacks_is_refused_by_name(zoo):
    config = config_from(zoo.config("unused", parallel__tensor=2))
    with pytest.raises(UserError, match="this model has no parallel.tensor.*FSDP alone"):
        refuse_what_cannot_run(
            config, Layout.of(config, 2), toys.ToyBackbone(tiny.VOCAB), CpuRuntime.backend
        )


def test_train_works_off_the_main_thread_and_can_be_asked_to_stop(zoo, tmp_path):
    config = config_from(zoo.config(tmp_path / "run"))
    stop = StopRequest()
    stop.request()
    results = []

    def stop_and_resume():
        results.append(train(config, CpuRuntime(), stop=stop))
        results.append(train(config, CpuRuntime()))

    thread = threading.Thread(target=stop_and_resume)
    thread.start()
    thread.join()
    assert [(result.step, bool(result.stopped_by)) for result in results] == [(1, True), (3, False)]
    assert metric(results[1].run_dir, "step") == [1, 2, 3]


def test_a_run_does_not_resume_under_another_objective(zoo, tmp_path):
    config = zoo.config(tmp_path / "run")
    run_cases(1, [config | {"stop_after": 1}])
    with pytest.raises(UserError, match="objective was sft, and is now root-mean"):
        train(config_from(config), CpuRuntime(), objective=toys.RootMeanLoss())
    with pytest.raises(UserError, match="step source was data, and is now rollouts"):
        train(config_from(config), CpuRuntime(), source=toys.Rollouts())


def test_a_buffer_that_nothing_fills_is_not_trained_with():
    network = toys.ToyNetwork(tiny.VOCAB, torch.float32)
    network.fill_buffers()
    network.stack[1].register_buffer("inv_freq", torch.empty(4))
    with pytest.raises(NotImplementedError, match="stack.1.inv_freq"):
        network.fill_buffers()
