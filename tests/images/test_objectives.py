"""The other objectives on images, against plain computations with transformers and PEFT."""

import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

from finetune.errors import UserError
from tests.support import vision
from tests.support.against_peft import load_stock
from tests.support.image_runs import (
    assert_as_in_peft,
    image_config,
    merged_after_step_1,
    records_file,
    records_in,
    stock_loss_of,
)
from tests.support.launch import assert_never_began, metric, newest, run, run_cases
from tests.support.rollouts import (
    assert_same_rollout_run,
    assert_second_gradients_are,
    functions,
    second_step,
)

slow = pytest.mark.slow
BETA = 0.3
REJECTED = vision.record("", "who can say")["messages"][1]
TRAINED = {"lora__vision": True}


class Stock:
    """Runs the shared records through a model's own processor."""

    def __init__(self, zoo, kind):
        self.folder = vision.saved(zoo, kind)
        self.processor = vision.stock_processor(self.folder)
        self.path = records_file(zoo)
        self.records = records_in(self.path)

    def write(self, name, records):
        path = self.path.with_name(name)
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
        return path

    def inputs(self, record, answer=None):
        images = [Image.open(self.path.parent / name) for name in record["images"]]
        return vision.stock_inputs(self.processor, record["messages"][:1], images, answer)

    def answer_log_probs(self, model, record):
        inputs = self.inputs(record, record["messages"][1])
        is_answer = inputs.pop("labels")[0, 1:] >= 0
        return model(**inputs, use_cache=False).logits[0, :-1][is_answer].log_softmax(-1)

    def write_pairs(self):
        pairs = []
        for record in self.records:
            asked, answer = record["messages"]
            sides = dict(prompt=[asked], chosen=[answer], rejected=[REJECTED])
            pairs.append(sides | {"images": record["images"]})
        return self.write("pairs.jsonl", pairs)

    def pair_losses(self, model, record):
        """Returns the losses of each answer's tokens, and of all the text with the chosen one."""
        answers, texts = [], []
        for answer in (record["messages"][1], REJECTED):
            inputs = self.inputs(record, answer)
            is_answer = inputs.pop("labels")[0, 1:] >= 0
            ids = inputs["input_ids"][0, 1:]
            losses = F.cross_entropy(model(**inputs).logits[0, :-1], ids, reduction="none")
            answers.append(losses[is_answer])
            texts.append(losses[ids != model.config.image_token_id])
        return *answers, texts[0]

    def write_prompts(self):
        """Keeps records whose text differs, so that an episode's prompt tells its record."""
        self.records = [self.records[row] for row in (0, 1, 4, 6)]
        prompts = [
            {"prompt": each["messages"][:1], "images": each["images"]} for each in self.records
        ]
        return self.write("prompts.jsonl", prompts)

    def episode_log_probs(self, model, episode):
        prompt = [model.config.image_token_id if token < 0 else token for token in episode.prompt]
        (inputs,) = (
            inputs
            for inputs in map(self.inputs, self.records)
            if inputs["input_ids"][0].tolist() == prompt
        )
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.tensor([prompt + episode.tokens[:-1]])
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, len(episode.tokens) - 1))
        return model(**inputs, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1)


def teacher_like(student, folder):
    """Saves the student with other weights, also in its tower."""
    shutil.copytree(student, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: each * (1 + 0.3 * torch.randn_like(each)) for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "kind, ranks, keys",
    [
        ("gemma3", 1, {}),
        pytest.param("qwen3_vl", 2, TRAINED, marks=slow),
    ],
)
def test_dpo(zoo, tmp_path, kind, ranks, keys):
    stock = Stock(zoo, kind)
    objective = dict(kind="dpo", beta=BETA)
    config = image_config(
        zoo, tmp_path / "run", kind, stock.write_pairs(), objective=objective, **keys
    )
    run_cases(ranks, [config])

    def margins(model):
        sides = [stock.pair_losses(model, record) for record in stock.records]
        return torch.stack([rejected.sum() - chosen.sum() for chosen, rejected, _ in sides])

    reference = margins(load_stock(stock.folder)).detach()
    assert_as_in_peft(
        config, lambda model: -F.logsigmoid(BETA * (margins(model) - reference)).mean()
    )


def test_orpo_trains_on_the_text_of_a_prompt_and_not_on_its_images(zoo, tmp_path):
    stock = Stock(zoo, "idefics3")
    keys = dict(objective=dict(kind="orpo", beta=BETA), data__train_on_prompts=True)
    run(image_config(zoo, tmp_path / "run", data=stock.write_pairs(), num_epochs=1, **keys))
    model = load_stock(stock.folder)
    losses = []
    for record in stock.records:
        *sides, text = stock.pair_losses(model, record)
        chosen, rejected = (-torch.expm1(side.mean()).log() for side in sides)  # log-odds
        losses.append(text.mean() - BETA * F.logsigmoid(chosen - rejected))
    assert metric(tmp_path / "run") == pytest.approx([torch.stack(losses).mean().item()], abs=2e-5)


def divergence(first, second):
    return (first.exp() * (first - second)).sum(-1).mean()


@slow
@pytest.mark.parametrize("kind, ranks, has_adapter", [("qwen3_vl", 2, False), ("gemma3", 1, True)])
def test_distillation_uses_the_teachers_own_tower(zoo, tmp_path, kind, ranks, has_adapter):
    stock = Stock(zoo, kind)
    teacher = teacher_like(stock.folder, tmp_path / "teacher")
    model = load_stock(teacher)
    if has_adapter:
        from peft import PeftModel

        teacher = run(image_config(zoo, tmp_path / "tuned", model=teacher, **TRAINED))
        model = PeftModel.from_pretrained(model, newest(teacher) / "peft")
    objective = dict(kind="distill", teacher=str(teacher), temperature=1.0)
    config = image_config(zoo, tmp_path / "run", kind, objective=objective, pass_size=12)
    run_cases(ranks, [config])

    def log_probs(model):
        return torch.cat([stock.answer_log_probs(model, each) for each in stock.records])

    taught = log_probs(model).detach()
    assert_as_in_peft(config, lambda student: divergence(taught, log_probs(student)))


@slow
def test_a_teacher_that_sees_otherwise_is_refused(zoo, tmp_path):
    student = vision.saved(zoo, "qwen3_vl")
    blind, coarse = (shutil.copytree(student, tmp_path / name) for name in ("blind", "coarse"))
    for path in blind.glob("*processor_config.json"):
        path.unlink()
    path = coarse / "preprocessor_config.json"
    size = dict(shortest_edge=64, longest_edge=128)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": size}))
    for teacher, cause in ((blind, "takes no images"), (coarse, "makes other tokens of an image")):
        run_dir = tmp_path / f"run-{teacher.name}"
        with pytest.raises(UserError, match=f"objective.teacher: .*{cause}"):
            run(
                image_config(
                    zoo, run_dir, "qwen3_vl", objective=dict(kind="distill", teacher=str(teacher))
                )
            )
        assert_never_began(run_dir)


def sampling_config(zoo, run_dir, kind, data, objective, **keys):
    objective = dict(group_size=3, max_tokens=5, temperature=1.0) | objective
    return image_config(zoo, run_dir, kind, data, objective=objective, epsilon=1e-6, **keys)


@slow
def test_on_policy_distillation(zoo, tmp_path):
    stock = Stock(zoo, "qwen3_vl")
    teacher = teacher_like(stock.folder, tmp_path / "teacher")
    objective = dict(teacher=str(teacher), on_policy=True)
    config = sampling_config(zoo, tmp_path / "run", "qwen3_vl", stock.write_prompts(), objective)
    episodes, student = second_step(config)
    ours, theirs = (
        torch.cat([stock.episode_log_probs(model, episode) for episode in episodes])
        for model in (student, load_stock(teacher).requires_grad_(False))
    )
    loss = divergence(ours, theirs)
    loss.backward()
    assert metric(tmp_path / "run")[1] == pytest.approx(loss.item(), abs=2e-5)
    assert_second_gradients_are(student, tmp_path / "run")


GRPO = dict(rewards=functions("id_sum", "checksum"), beta=BETA)


@pytest.mark.parametrize(
    "kind, keys", [("qwen3_vl", TRAINED), pytest.param("gemma3", {}, marks=slow)]
)
def test_grpo_samples_what_it_trains_and_keeps_its_reference(zoo, tmp_path, kind, keys):
    stock = Stock(zoo, kind)
    run_dir = tmp_path / "run"
    episodes, model = second_step(
        sampling_config(zoo, run_dir, kind, stock.write_prompts(), GRPO, **keys)
    )
    assert max(metric(run_dir, "sampler_gap")) < 1e-5

    def sampled(model, episode):
        return stock.episode_log_probs(model, episode)[range(len(episode.tokens)), episode.tokens]

    with torch.no_grad():
        ours, reference = (
            torch.cat(list(map(partial(sampled, each), episodes)))
            for each in (model, load_stock(stock.folder))
        )
    k3 = ((reference - ours).exp() - (reference - ours) - 1).mean().item()
    assert k3 > 1e-3
    assert metric(run_dir, "kl") == pytest.approx([0, k3], abs=1e-5)


@slow
def test_grpo_on_two_ranks_is_as_on_one(zoo, tmp_path):
    data = Stock(zoo, "gemma3").write_prompts()
    cases = {"qwen3_5": TRAINED | {"parallel": {"reshard": True}}, "gemma3": {}}
    for ranks, own in ((1, {"share_prefixes": False}), (2, {"pass_size": 12})):
        configs = [
            sampling_config(zoo, tmp_path / f"{kind}-{ranks}", kind, data, GRPO, **keys | own)
            for kind, keys in cases.items()
        ]
        run_cases(ranks, configs)
    for kind in cases:
        assert_same_rollout_run(tmp_path / f"{kind}-2", tmp_path / f"{kind}-1")
        assert max(metric(tmp_path / f"{kind}-2", "sampler_gap")) < 1e-5


@slow
def test_a_second_stage_starts_from_a_trained_tower(zoo, tmp_path):
    from peft import PeftModel

    first = image_config(zoo, tmp_path / "first", "gemma3", **TRAINED)
    adapter = newest(run(first)) / "peft"
    model = PeftModel.from_pretrained(load_stock(first["model_id_or_path"]), adapter)
    want = stock_loss_of(first)(model).item()
    for trains in (True, False):
        keys = dict(init_from=first["run_dir"], lora__vision=trains)
        second = image_config(zoo, tmp_path / f"second-{trains}", "gemma3", **keys)
        assert metric(run(second))[0] == pytest.approx(want, abs=2e-5)
        merged = stock_loss_of(second)(merged_after_step_1(second)).item()
        assert metric(second["run_dir"])[1] == pytest.approx(merged, abs=2e-5)
