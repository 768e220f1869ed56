"""The checks. Each runs a tiny model on the device, and compares it with something on the CPU."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import planned
from benchmarks.gpu import fallbacks
from benchmarks.gpu.case import Trial
from benchmarks.gpu.models import has_experts, made_sensitive
from finetune.backends.cpu import CpuRuntime
from finetune.backends.runtime import FullSpeed, Runtime
from finetune.checkpoint import format
from finetune.checkpoint.history import read_rows
from finetune.config.parsing import config_from
from finetune.config.schema import Config
from finetune.engine.engine import Engine
from finetune.engine.loading import build_engine
from finetune.errors import UserError
from finetune.inference import decode_step
from finetune.inference.generator import Generator
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.inference.scheduler import Completion, Request
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.training.steps import StepSource
from finetune.training.trainer import start_engine, train, warm_up
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.kernels.grouped_matmul import grouped_matmul
from model.layers.quantize import dense, quantize
from tests.support import against_peft, pairs, sampling, steps, tiny

RUN_TOLERANCE = 0.03  # of a loss or a gradient's norm
GRADIENT_TOLERANCE = 0.1  # of a tensor's norm, after a step that rounding has already changed
_MOST_ROUNDING = 0.2  # of a tensor's norm
TOKEN_TOLERANCE = 0.2  # of the logits' standard deviation. A wrong token is about 3 behind.
_ROWS = 10  # that decode at once, so that graphs have two sizes
_STEP_TOKENS = 128
_STEPS_BEFORE_COMPILING = 16
_FOUR_STEPS = {"max_steps": 4, "optim": {"lr": 2e-3, "schedule": "constant", "pct_start": 0}}


def judge(trial: Trial, errors: dict[str, tuple[float, float]], problems: list[str]) -> None:
    """Reports the comparison that is nearest its limit. `errors` has each error and its limit."""
    differences = [
        f"{what}: the error is {error:.2g}, and the limit {limit:.2g}."
        for what, (error, limit) in errors.items()
        if not error < limit
    ]
    error, limit = max(errors.values(), key=lambda pair: pair[0] / pair[1])
    trial.note({"error": error, "limit": limit, "problems": differences + problems})
    trial.note({"errors": errors})  # for the JSON file alone


# Single steps


def _fill(engine: Engine, model: dict[str, Any]) -> None:
    steps.fill(engine)
    for name, info in engine.blueprint.parameters.items():
        blank = torch.empty(info.shape, dtype=torch.bfloat16)
        weight = made_sensitive(model, name, blank)
        if weight is not blank and engine.holds(name):
            engine.load_tensor(name, weight)


def _plain_step(
    blueprint: Blueprint, model: dict[str, Any], seeds: Sequence[int]
) -> dict[str, Tensor]:
    """Returns the loss and gradients on the CPU, with nothing fused, shared or compiled."""
    settings = Settings(Layout(), DenseAttention, steps.PACK_SIZE, static_shapes=True)
    engine = build_engine(blueprint, CpuRuntime(), settings)
    _fill(engine, model)
    return steps.step(engine, steps.packed(seeds, share=False))


def check_step(trial: Trial) -> None:
    """Compares every gradient of a compiled step, which is started as a run would start it."""
    case, runtime = trial.case, trial.runtime
    keys = {"seq_len": steps.PACK_SIZE, "compile": True, **trial.case.keys}
    try:
        config, plan = planned(case.model, keys, runtime)
    except UserError as refusal:
        trial.note({"skipped": str(refusal)})
        return
    seeds = range(plan.layout.data * config.num_microbatches)
    keeps_trunks = case.keeps_trunks and plan.blueprint.backbone.keeps_trunks
    with fallbacks.collecting_warnings() as problems:
        engine = start_engine(config, plan, runtime, keeps_trunks)
        trial.note({"ran_with": fallbacks.kernels_of(engine) + ", trunks" * keeps_trunks})
        _fill(engine, case.model)
        warm_up(engine, Supervised(), evaluates=False)
        graphs = fallbacks.graph_count()
        local_seeds = seeds[engine.sharding.data_rank :: plan.layout.data]
        schedule = steps.packed(local_seeds, share=not plan.fixed_length)
        if keeps_trunks:
            schedule = steps.behind_trunks(local_seeds)
        got = steps.step(engine, schedule)
        with profile() as profiler:
            waits = fallbacks.count_waits(engine, lambda: steps.train(engine, schedule))
    if runtime.rank != 0:
        return
    trial.note({"waits": waits})
    names = {event.name for event in profiler.events()}
    problems += fallbacks.silent_fallbacks(engine, case.model, names)
    if runtime.backend.compiles and fallbacks.graph_count() > graphs:
        problems.append("A graph was compiled after the warm-up.")
    # Under the expert axis, the host reads how many rows travel whenever a block runs forward.
    forwards = plan.blueprint.backbone.n_layers + plan.recomputed_blocks
    allowed = forwards * len(schedule.batches) if plan.layout.expert > 1 else 0
    if waits and waits > allowed and has_experts(case.model):
        problems.append("The step waits for the device, as a loop over experts does.")
    limit = steps.TOLERANCE[plan.blueprint.dtype]
    if config.quantize == "fp8" and runtime.device.traits.multiplies_fp8:
        limit = steps.FP8_TOLERANCE
    want = _plain_step(replace(plan.blueprint, dtype=torch.float32), case.model, seeds)
    error = steps.worst_error(got, want)
    if error >= limit:  # a hybrid's gradients lose more than that to bfloat16, on any path
        rounding = steps.worst_error(_plain_step(plan.blueprint, case.model, seeds), want)
        limit = max(limit, min(2 * rounding, _MOST_ROUNDING))
    judge(trial, {"Gradients against plain PyTorch": (error, limit)}, problems)


def check_grouped(trial: Trial) -> None:
    """Multiplies with an idle expert, odd numbers of rows, and a rank that must be padded."""
    counts = [37, 0, 1, 130]
    dtype = trial.runtime.dtype("auto")
    place = trial.runtime.device.torch_device
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(counts), 64, generator=generator).to(dtype).requires_grad_()
    matrices = torch.randn(len(counts), 4, 64, generator=generator).to(dtype).requires_grad_()
    grad = torch.randn(sum(counts), 4, generator=generator).to(dtype)
    ends = torch.tensor(counts).cumsum(0).int()

    def results(out: Tensor) -> dict[str, Tensor]:
        grad_x, grad_matrices = torch.autograd.grad(out, (x, matrices), grad)
        return {"out": out.float(), "x": grad_x.float(), "matrices": grad_matrices.float()}

    got = results(grouped_matmul(x.to(place), matrices.to(place), ends.to(place)).cpu())
    by_expert = zip(x.float().split(counts), matrices.float(), strict=True)
    want = results(torch.cat([rows @ matrix.T for rows, matrix in by_expert]))
    judge(trial, {"Against a loop": (steps.worst_error(got, want), steps.TOLERANCE[dtype])}, [])


# Whole runs


@torch.no_grad()
def write_inputs(trial: Trial, records: list[dict[str, Any]]) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**trial.case.model))
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
        weight.copy_(made_sensitive(trial.case.model, name, weight))
    model.bfloat16().save_pretrained(trial.folder / "model")
    tiny.tokenizer().save_pretrained(trial.folder / "model")
    tiny.write_jsonl(trial.folder / "data.jsonl", records)


def train_on_inputs(
    trial: Trial,
    name: str,
    keys: dict[str, Any],
    runtime: Runtime | None = None,
    source: StepSource | None = None,
) -> Config:
    inputs = {
        "model_id_or_path": str(trial.folder / "model"),
        "run_dir": str(trial.folder / name),
        "data": {"instruct_data": str(trial.folder / "data.jsonl")} | keys.get("data", {}),
        "seq_len": steps.PACK_SIZE,
    }
    config = config_from(trial.case.keys | keys | inputs)
    train(config, runtime or trial.runtime, source=source)
    return config


def in_peft(config: Config, checkpoint: Path) -> Any:
    """Returns the checkpoint's model on the CPU, with the base's weights as the run rounds them."""
    from peft import PeftModel

    stock = against_peft.load_stock(config.model_id_or_path)
    if config.quantize:
        for layer in stock.get_decoder().modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.data = dense(
                    quantize(config.quantize, layer.weight.data), torch.float32
                )
    return PeftModel.from_pretrained(stock, checkpoint / "peft", torch_device="cpu")


@torch.no_grad()
def answer_errors(
    model: Any, answers: Iterable[tuple[Any, Completion]], vocab_size: int | None = None
) -> list[float]:
    """Returns the worst errors of answers to their contexts, in standard deviations of the logits.

    One is how far a token's logit lies below the best, and the other is of its log-probability.
    """
    errors = []
    for context, answer in answers:
        ids = torch.tensor(np.r_[context, answer.tokens], dtype=torch.long)
        logits = model(input_ids=ids[None]).logits[0, len(context) - 1 : -1]
        chosen = logits.gather(1, ids[len(context) :, None])[:, 0]
        behind = logits[:, :vocab_size].amax(1) - chosen
        off = chosen - logits.logsumexp(1) - torch.tensor(answer.log_probs)
        errors.append(torch.stack([behind, off.abs()]) / logits.std(1))
    return torch.cat(errors, 1).amax(1).tolist()


def _generation_error(trial: Trial, config: Config, checkpoint: Path) -> float:
    """Returns how far a greedy token's logit lies below the best one, in PEFT on the CPU."""
    saved = SavedModel(None, checkpoint)
    engine = load_engine(trial.runtime, saved, trial.runtime.dtype(config.dtype))
    prompts = [sample.ids for sample in steps.samples()]
    generator = Generator(engine, saved, Sampling(max_tokens=16))
    answers = [answer for batch in generator.answer_all(prompts) for (answer,) in batch]
    with_prompts = zip(prompts, answers, strict=True)
    return answer_errors(in_peft(config, checkpoint), with_prompts, saved.codec.size)[0]


def check_generation(trial: Trial) -> None:
    """Samples with an unmerged adapter: greedily with pauses, and then groups through filters.

    Rows are few, so they are refilled. Each sampler compiles its step part of the way through.
    """
    write_inputs(trial, tiny.chats(64))
    plain = {"dtype": "float32", "compile": False}
    config = train_on_inputs(trial, "run", against_peft.RUN_SETTINGS | plain, CpuRuntime())
    checkpoint = format.checkpoint_path(Path(config.run_dir), 2)
    runtime = trial.runtime
    runtime.backend = replace(runtime.backend, full_speed=FullSpeed(_STEP_TOKENS, rows=_ROWS))
    # The last is long enough for its keys to be split.
    prompts = [*sampling.tree_of_prompts(), [3 + number % 290 for number in range(600)]]
    seeds = [range(3 * number, 3 * number + 3) for number in range(len(prompts))]
    stops = Vocabulary(set(range(0, tiny.VOCAB, 9)))
    with (
        fallbacks.collecting_warnings() as problems,
        mock.patch.object(decode_step, "STEPS_BEFORE_COMPILING", _STEPS_BEFORE_COMPILING),
    ):
        saved = SavedModel(None, checkpoint)
        engine = load_engine(runtime, saved, runtime.dtype("auto"), merge=False)
        greedy = Sampler(engine, sampling.GREEDY, stops)
        turns = sampling.converse(greedy, prompts, turns=2, limit=12)
        filtered = Sampler(engine, Sampling(1, 1.0, top_p=0.9, min_p=0.01), stops)
        drawn = sampling.completions(filtered, map(Request, prompts, [12] * len(prompts), seeds))
    trial.note({"ran_with": fallbacks.decode_path(greedy)})
    problems += dict.fromkeys(fallbacks.of_generation(greedy) + fallbacks.of_generation(filtered))
    model = in_peft(config, checkpoint)
    token_error, greedy_error = answer_errors(model, turns)
    _, drawn_error = answer_errors(model, [(prompts[n // 3], one) for n, one in enumerate(drawn)])
    errors = {
        "Greedy tokens against PEFT": (token_error, TOKEN_TOLERANCE),
        "Their log-probabilities": (greedy_error, TOKEN_TOLERANCE),
        "The log-probabilities of sampled groups": (drawn_error, TOKEN_TOLERANCE),
    }
    judge(trial, errors, problems)


def check_run(trial: Trial) -> None:
    """Trains two steps without compiling, as a short run does, and generates from the result."""
    write_inputs(trial, tiny.chats(64))
    with fallbacks.collecting_warnings() as problems:
        config = train_on_inputs(trial, "run", against_peft.RUN_SETTINGS | {"compile": False})
        checkpoint = format.checkpoint_path(Path(config.run_dir), 1)
        generation_error = _generation_error(trial, config, checkpoint)
    found = against_peft.compare(config, ranks=1)
    errors = {
        "The loss against PEFT": (found.loss, RUN_TOLERANCE),
        "Gradients against PEFT": (found.gradient, GRADIENT_TOLERANCE),
        "Generated tokens against PEFT": (generation_error, TOKEN_TOLERANCE),
    }
    judge(trial, errors, problems)


def check_dpo(trial: Trial) -> None:
    """Compares a run's logged figures with those of the plain path in float32."""
    write_inputs(trial, pairs.pairs(40))
    keys = _FOUR_STEPS | {"objective": {"kind": "dpo"}, "data": {"eval_fraction": 0.2}}
    keys |= {"records_per_step": 8}
    with fallbacks.collecting_warnings() as problems:
        train_on_inputs(trial, "device", keys)
    plain = {"dtype": "float32", "compile": False, "static_shapes": True}
    train_on_inputs(trial, "plain", keys | plain, CpuRuntime())
    errors = {}
    for kind, key in (("train", "loss"), ("train", "grad_norm"), ("eval", "eval_loss")):
        got, want = (
            torch.tensor([row[key] for row in read_rows(trial.folder / name, kind)])
            for name in ("device", "plain")
        )
        error = (got / want - 1).abs().max().item()
        errors[f"{key} against plain PyTorch"] = error, RUN_TOLERANCE
    judge(trial, errors, problems)


def check_resume(trial: Trial) -> None:
    """Compares the last weights and Adam's moments, which keep a trace of every step."""
    write_inputs(trial, tiny.chats(64))
    with fallbacks.collecting_warnings() as problems:
        train_on_inputs(trial, "unbroken", _FOUR_STEPS)
        train_on_inputs(trial, "resumed", _FOUR_STEPS | {"max_steps": 2})
        train_on_inputs(trial, "resumed", _FOUR_STEPS)
    errors = {}
    for part in ("weights", "exp_avg", "exp_avg_sq"):
        states = []
        for run in ("resumed", "unbroken"):
            tensors = format.read_tensors(format.checkpoint_path(trial.folder / run, 4), part)
            states.append({name: lazy.load() for name, lazy in tensors.items()})
        errors[f"{part} against the unbroken run"] = steps.worst_error(*states), RUN_TOLERANCE
    judge(trial, errors, problems)
