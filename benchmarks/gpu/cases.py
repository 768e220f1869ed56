"""The table of cases, with the most telling first."""

from dataclasses import replace

from benchmarks.common import LLAMA_8B
from benchmarks.gpu.case import Case
from benchmarks.gpu.checks import (
    check_dpo,
    check_generation,
    check_grouped,
    check_resume,
    check_run,
    check_step,
)
from benchmarks.gpu.generation_speed import WORKLOADS, time_generation, time_transformers, time_vllm
from benchmarks.gpu.images import check_images, time_tower
from benchmarks.gpu.models import (
    GEMMA2,
    GEMMA3_VL,
    GEMMA4,
    GPT_OSS,
    GPT_OSS_20B,
    HYBRID,
    LLAMA,
    MIXTRAL,
    QWEN3_5_9B,
    QWEN3_VL,
    QWEN3_VL_8B_TOWER,
    ROUTED_MIXTRAL,
)
from benchmarks.gpu.peer import time_peft
from benchmarks.gpu.rollouts import check_grpo, check_on_policy, time_grpo
from benchmarks.gpu.speed import time_training
from finetune.backends.detection import gpu_count

_RECOMPUTING = {"checkpoint": 1}
_ADAPTED_TOWER = {"lora": {"vision": True}}
_EXPERT = {"expert": 2}
_RESHARDED = {"reshard": True, "reshard_adapters": True}
_TIMED_GRPO = Case(
    time_grpo, "Llama 3.1 8B", LLAMA_8B, seconds=600, timed_on="answers of 512 tokens", samples=True
)


def _timed_generation() -> dict[str, Case]:
    """Returns our case for each workload, and then its two peers'."""
    cases = {}
    for name, work in zip(("64", "256", "groups"), WORKLOADS, strict=True):
        ours = Case(time_generation, "Llama 3.1 8B", LLAMA_8B, timed_on=work, generates=True)
        peer, vllm = f"transformers-{name}", f"vllm-{name}"
        cases[f"speed-generate-{name}"] = replace(ours, peer=peer, vllm=vllm)
        cases[peer] = replace(ours, run=time_transformers, is_ours=False)
        cases[vllm] = replace(ours, run=time_vllm, is_ours=False, seconds=600)
    return cases


# The first twelve run side by side, and tell whether the GPU trains correctly at all.
CASES = {
    "dense": Case(check_step, "LoRA", LLAMA | {"head_dim": 128}, _RECOMPUTING, is_traced=True),
    "hybrid": Case(check_step, "Qwen3.5", HYBRID, _RECOMPUTING, keeps_trunks=True, is_traced=True),
    "gpt-oss": Case(check_step, "Sinks, experts", GPT_OSS, _RECOMPUTING, is_traced=True),
    "gemma4": Case(check_step, "Heads of 256 and 512, shared keys", GEMMA4, is_traced=True),
    "fp8": Case(check_step, "FP8 weights", LLAMA, {"quantize": "fp8"}),
    "grouped": Case(check_grouped, "The grouped matmul, with an idle expert"),
    "run-dense": Case(check_run, "A run and generation, against PEFT", LLAMA),
    "run-hybrid": Case(check_run, "A run and generation, against PEFT", HYBRID),
    "run-gpt-oss": Case(check_run, "A run and generation, against PEFT", GPT_OSS),
    "run-gemma4": Case(check_run, "A run and generation, against PEFT", GEMMA4),
    "dpo": Case(check_dpo, "A compiled DPO run that evaluates", LLAMA, {"compile": True}),
    "resume": Case(check_resume, "A resumed run, against one that never stopped", LLAMA),
    # Speed
    "speed-dense": Case(
        time_training, "Llama 3.1 8B", LLAMA_8B, timed_on="documents", goal=15000, peer="peft-dense"
    ),
    "speed-hybrid": Case(
        time_training, "Qwen3.5-9B", QWEN3_5_9B, timed_on="chats", goal=12000, peer="peft-hybrid"
    ),
    "speed-gpt-oss": Case(
        time_training,
        "gpt-oss-20b",
        GPT_OSS_20B,
        timed_on="documents",
        goal=20000,
        peer="peft-gpt-oss",
    ),
    "speed-fp8": Case(
        time_training,
        "Llama 3.1 8B in FP8",
        LLAMA_8B,
        {"quantize": "fp8"},
        timed_on="documents",
        goal=19000,
        peer="peft-dense",
    ),
    "peft-dense": Case(time_peft, "Llama 3.1 8B", LLAMA_8B, timed_on="documents", is_ours=False),
    "peft-hybrid": Case(time_peft, "Qwen3.5-9B", QWEN3_5_9B, timed_on="chats", is_ours=False),
    "peft-gpt-oss": Case(
        time_peft, "gpt-oss-20b", GPT_OSS_20B, timed_on="documents", is_ours=False
    ),
    # Generation
    "generate-dense": Case(check_generation, "The sampler", LLAMA | {"head_dim": 128}),
    "generate-hybrid": Case(check_generation, "The sampler, with states", HYBRID),
    "generate-gpt-oss": Case(check_generation, "The sampler, with experts and sinks", GPT_OSS),
    "generate-nf4": Case(check_generation, "The sampler, QLoRA", LLAMA, {"quantize": "nf4"}),
    **_timed_generation(),
    # Training on sampled answers
    "grpo-dense": Case(
        check_grpo, "GRPO learns a toy task", LLAMA | {"head_dim": 128}, seconds=600
    ),
    "grpo-hybrid": Case(check_grpo, "GRPO, with states", HYBRID, seconds=600),
    "on-policy": Case(check_on_policy, "On-policy distillation lowers the KL", LLAMA, seconds=600),
    "speed-grpo": _TIMED_GRPO,
    # Images
    "images-two-way": Case(check_images, "Gemma 3, against PEFT", GEMMA3_VL, seconds=600),
    "images-qwen": Case(check_images, "Qwen3-VL, against PEFT", QWEN3_VL, seconds=600),
    "images-two-way-tower": Case(
        check_images, "Gemma 3, with its tower adapted", GEMMA3_VL, _ADAPTED_TOWER, seconds=600
    ),
    "images-qwen-tower": Case(
        check_images, "Qwen3-VL, with its tower adapted", QWEN3_VL, _ADAPTED_TOWER, seconds=600
    ),
    "speed-tower": Case(
        time_tower,
        "Qwen3-VL-8B's tower",
        QWEN3_VL_8B_TOWER,
        timed_on="photos of 1,024 x 1,024 pixels",
    ),
    # The other fast paths
    "trunk": Case(check_step, "Trunks and windows", GEMMA2, _RECOMPUTING, keeps_trunks=True),
    "nf4": Case(check_step, "QLoRA", LLAMA, {"quantize": "nf4"}),
    "int8": Case(check_step, "int8 weights", LLAMA, {"quantize": "int8"}),
    "mixtral": Case(check_step, "Experts on the native backbone", MIXTRAL),
    "float16": Case(
        check_step, "DoRA, a soft cap", GEMMA2, {"dtype": "float16", "lora": {"dora": True}}
    ),
    "full": Case(
        check_step,
        "Every weight, heads of 256",
        LLAMA | {"head_dim": 256},
        {"lora": {"enable": False}},
    ),
    "offload": Case(
        check_step,
        "Offloaded activations",
        LLAMA | {"num_hidden_layers": 4},
        {"offload_activations": True},
    ),
    # Several GPUs
    "fsdp": Case(check_step, "FSDP", LLAMA, {"parallel": {"reshard": True}}, 2, keeps_trunks=True),
    "replicate": Case(check_step, "Replicas", LLAMA, {"parallel": {"replicate": 2}}, 2),
    "tensor": Case(check_step, "Tensor parallelism", LLAMA, {"parallel": {"tensor": 2}}, 2),
    "context": Case(check_step, "Context parallelism", LLAMA, {"parallel": {"context": 2}}, 2),
    "pipeline": Case(
        check_step, "A pipeline", LLAMA, {"parallel": {"pipeline": 2}, "num_microbatches": 2}, 2
    ),
    "expert": Case(
        check_step, "Expert parallelism", GPT_OSS, _RECOMPUTING | {"parallel": _EXPERT}, 2
    ),
    "expert-routed": Case(
        check_step,
        "Expert parallelism, with unequal all-to-alls",
        ROUTED_MIXTRAL,
        {"parallel": _EXPERT, "dtype": "float32"},
        2,
        keeps_trunks=True,
    ),
    "expert-fsdp": Case(
        check_step,
        "Expert parallelism, with FSDP and resharded adapters",
        MIXTRAL,
        _RECOMPUTING | {"parallel": _EXPERT | _RESHARDED},
        4,
    ),
    "reshard-adapters": Case(
        check_step, "Resharded adapters", LLAMA, {"parallel": _RESHARDED}, 2, keeps_trunks=True
    ),
    "context-hybrid": Case(
        check_step,
        "Context parallelism, with states",
        HYBRID,
        _RECOMPUTING | {"parallel": {"context": 2}},
        2,
        keeps_trunks=True,
    ),
    "grpo-fsdp": Case(
        check_grpo, "GRPO, with FSDP", LLAMA, {"parallel": {"reshard": True}}, 2, seconds=600
    ),
    "speed-grpo-fsdp": replace(
        _TIMED_GRPO, about="Llama 3.1 8B on every GPU", ranks=max(gpu_count(), 2)
    ),
    "speed-fsdp": Case(
        time_training,
        "Llama 3.1 8B on every GPU",
        LLAMA_8B,
        ranks=max(gpu_count(), 2),
        timed_on="documents",
    ),
    "speed-nf4": Case(
        time_training, "Llama 3.1 8B, QLoRA", LLAMA_8B, {"quantize": "nf4"}, timed_on="documents"
    ),
}
