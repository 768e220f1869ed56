"""Times sampling with an unmerged adapter: in our sampler, in transformers with PEFT, and in vLLM.

Each runs warm, on random weights and prompts that it has not seen. Every answer has the same
length, and a rate is the generated tokens over the whole time, with the prefill.
"""

import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu import fallbacks
from benchmarks.gpu.case import Trial
from benchmarks.gpu.speed import SPREAD, clock, model_to_time, profile_text, random_base
from finetune.backends.runtime import GIB
from finetune.engine.loading import build_engine, load_base
from finetune.inference import decode_step
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.scheduler import Request
from finetune.io.files import write_json
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from model.blueprint import Blueprint
from model.lora import LoraArgs
from tests.support import tiny
from tests.support.sampling import completions


class Workload(NamedTuple):
    prompts: int
    prompt_tokens: int
    answers: int  # to each prompt
    answer_tokens: int


WORKLOADS = {
    "64 prompts": Workload(64, 128, 1, 512),
    "256 prompts": Workload(256, 128, 1, 512),
    "groups of 8 behind 2,048 tokens": Workload(16, 2048, 8, 512),
}
_RANK = 16
_WEIGHTS_SHARE = 0.75  # of the memory, above which a model is not timed
_PEER_WARM_UP_TOKENS = 8


def _workload(trial: Trial) -> Workload:
    work = WORKLOADS[str(trial.case.timed_on)]
    if trial.is_rehearsal:
        return Workload(work.prompts // 8, work.prompt_tokens // 32, work.answers, 8)
    return work


def _prompts(trial: Trial, seed: int) -> list[list[int]]:
    work = _workload(trial)
    shape = work.prompts, work.prompt_tokens
    return (
        np.random.default_rng(seed).integers(3, model_to_time(trial)["vocab_size"], shape).tolist()
    )


def _rate(trial: Trial, generate: Callable[[list[list[int]]], int]) -> float:
    """Times `generate`, which takes prompts and returns how many tokens it drew."""
    work = _workload(trial)
    prompts = _prompts(trial, seed=1)
    start = clock(trial.runtime)
    tokens = generate(prompts)
    seconds = clock(trial.runtime) - start
    assert tokens == work.prompts * work.answers * work.answer_tokens
    return tokens / seconds


def time_generation(trial: Trial) -> None:
    """Times a sampler whose step is compiled, from its opening, and then profiles decoding."""
    began = time.perf_counter()
    runtime, work = trial.runtime, _workload(trial)
    write_json(trial.folder / "config.json", model_to_time(trial))
    base = random_base(runtime, str(trial.folder))
    blueprint = Blueprint(base.backbone, runtime.dtype("auto"), LoraArgs(_RANK, 2.0))
    weight_bytes = sum(info.nbytes for info in blueprint.parameters.values())
    if weight_bytes > _WEIGHTS_SHARE * runtime.capacity():
        trial.note({"skipped": "It does not fit. Give --layers."})
        return
    engine = build_engine(blueprint, runtime, Settings(Layout(), runtime.backend.attention, 1))
    load_base(engine, base.tensors, seed=0)
    sampler = Sampler(engine, Sampling(work.answer_tokens, temperature=1.0), Vocabulary(()))

    def requests(prompts: list[list[int]]) -> list[Request]:
        return [
            Request(prompt, work.answer_tokens, range(n * work.answers, (n + 1) * work.answers))
            for n, prompt in enumerate(prompts)
        ]

    def generate(prompts: list[list[int]]) -> int:
        return sum(len(answer.tokens) for answer in completions(sampler, requests(prompts)))

    with fallbacks.collecting_warnings() as problems:
        with mock.patch.object(decode_step, "STEPS_BEFORE_COMPILING", 1):
            generate(_prompts(trial, seed=0))
        graphs = fallbacks.graph_count()
        trial.note({"start_up": clock(runtime) - began})
        rate = _rate(trial, generate)
        trial.note({"rate": rate, "peak": runtime.memory()[1] / GIB})
        if fallbacks.graph_count() > graphs:
            problems.append("A graph was compiled while it was timed.")
        trial.note({"profile": _profile_decoding(trial, sampler, requests(_prompts(trial, 2)))})
    problems += fallbacks.of_generation(sampler)
    trial.note({"ran_with": fallbacks.decode_path(sampler), "problems": problems})


def _profile_decoding(trial: Trial, sampler: Sampler, requests: list[Request]) -> str:
    """Profiles the steps between two of the host's reads, half way through the answers."""
    with sampler.opened():
        first_row = sampler.add(requests)[0][0]
        while len(first_row.completion.tokens) < _workload(trial).answer_tokens // 2:
            sampler.advance()
        start = clock(trial.runtime)
        sampler.advance()
        seconds = clock(trial.runtime) - start
        with profile() as profiler:
            sampler.advance()
    steps = sampler.steps_per_read
    return f"The tables are for {steps} steps.\n{profile_text(profiler.events(), seconds / steps)}"


def _peft_model(trial: Trial, place: torch.device) -> Any:
    from peft import LoraConfig, get_peft_model

    with place:
        config = AutoConfig.for_model(**model_to_time(trial), initializer_range=SPREAD)
        stock = AutoModelForCausalLM.from_config(config, dtype=trial.runtime.dtype("auto"))
    lora = LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    return get_peft_model(stock, lora, autocast_adapter_dtype=False).eval()


def time_transformers(trial: Trial) -> None:
    """Times `generate` in one batch, or else in the largest halves that fit."""
    work, place = _workload(trial), trial.runtime.device.torch_device
    model = _peft_model(trial, place)
    batch = work.prompts

    def generate(prompts: list[list[int]], length: int = work.answer_tokens) -> int:
        tokens = 0
        for ids in torch.tensor(prompts, device=place).split(batch):
            output = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_k=0,
                num_return_sequences=work.answers,
                min_new_tokens=length,
                max_new_tokens=length,
                pad_token_id=0,
            )
            tokens += output[:, work.prompt_tokens :].numel()
        return tokens

    while batch:
        try:
            generate(_prompts(trial, seed=0)[:batch], _PEER_WARM_UP_TOKENS)
            rate = _rate(trial, generate)
        except torch.OutOfMemoryError:
            batch //= 2
        else:
            trial.note({"rate": rate, "ran_with": f"batches of {batch * work.answers} rows"})
            return
    trial.note({"skipped": "It does not fit. Give --layers."})


def time_vllm(trial: Trial) -> None:
    """Times vLLM with its defaults, which include CUDA graphs and prefix caching."""
    if trial.is_rehearsal or not find_spec("vllm"):
        trial.note({"skipped": "It needs a GPU, and vLLM in this environment."})
        return
    work, folder = _workload(trial), trial.folder
    model = _peft_model(trial, torch.device("meta"))
    adapter = {
        name: SPREAD * torch.randn(weight.shape, dtype=weight.dtype)
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    model.save_pretrained(folder / "adapter", state_dict=adapter, save_embedding_layers=False)
    length = work.prompt_tokens + work.answer_tokens + 1
    model.config.update({"architectures": ["LlamaForCausalLM"], "max_position_embeddings": length})
    model.config.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")

    vllm = import_module("vllm")
    engine = vllm.LLM(
        str(folder / "model"),
        load_format="dummy",
        dtype=str(trial.runtime.dtype("auto")).removeprefix("torch."),
        skip_tokenizer_init=True,
        enable_lora=True,
        max_lora_rank=_RANK,
        gpu_memory_utilization=0.85,
    )
    lora = import_module("vllm.lora.request").LoRARequest("adapter", 1, str(folder / "adapter"))
    options = vllm.SamplingParams(
        n=work.answers, max_tokens=work.answer_tokens, ignore_eos=True, detokenize=False
    )

    def generate(prompts: list[list[int]]) -> int:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(inputs, options, lora_request=lora, use_tqdm=False)
        return sum(len(answer.token_ids) for result in results for answer in result.outputs)

    generate(_prompts(trial, seed=0))
    trial.note({"rate": _rate(trial, generate), "ran_with": f"vLLM {vllm.__version__}"})
