"""Every command and objective on the second device, on one rank and on two, against the CPU.

To cover a new feature, add a `Case` to `CASES`.
"""

import json
import shutil
from dataclasses import dataclass, field, replace
from itertools import product

import pytest
import yaml

from finetune.checkpoint.history import read_rows
from tests.device.commands import SCRIPT, assert_same_results, record_path, run_script
from tests.device.steps import vision_keys
from tests.support import pairs, rollouts, stock, tiny, vision
from tests.support.launch import execute, torchrun

TRAIN = "train config.yaml"
RESUME = "train config.yaml --max_steps 3"
EVALUATE = "evaluate --checkpoint run --max_tokens 3"
GENERATE = "generate --checkpoint run --prompt river --compare --max_tokens 3 --dtype float32"
SAMPLE = (
    "generate --checkpoint run --input chats.jsonl --output answers.jsonl --temperature 1 "
    "--max_tokens 3 --dtype float32"
)
VERIFY = "verify --checkpoint run --batches 2"
ASK_ABOUT_AN_IMAGE = f"{GENERATE} --image ../images/tall.png"
USE = (TRAIN, RESUME, EVALUATE, GENERATE, SAMPLE, VERIFY)
MODELS = {  # a tiny model's name, and the backbone that runs it
    "dense": ("qwen3", "native"),
    "experts": ("qwen3-moe", "native"),
    "hf-dense": ("qwen3", "transformers"),
    "hf-experts": ("gpt_oss", "transformers"),
    "hybrid": ("qwen3_5", "transformers"),
    "mamba": ("nemotron_h", "transformers"),
    "gemma4": ("gemma4-moe", "transformers"),
}
WITH_IMAGES = {
    "two-way": "gemma3",
    "hf-two-way": "gemma4",
    "qwen-vl": "qwen3_vl",
    "hybrid-vl": "qwen3_5",
}
WITH_EVERY_OBJECTIVE = ("dense", "experts", "hf-dense", "hf-experts", "hybrid")
OBJECTIVES = {"dpo": (TRAIN, EVALUATE), "orpo": (TRAIN,), "simpo": (TRAIN,), "distill": (TRAIN,)}
TOLERANCE = {"float32": 1e-4, "auto": 1e-2}  # of a loss. A gradient gets ten times that.


@dataclass(frozen=True)
class Case:
    """Commands that run in one folder on the second device, and in another on one CPU rank."""

    model: str = "dense"
    objective: str = "sft"
    commands: tuple[str, ...] = (TRAIN,)
    keys: dict = field(default_factory=dict)  # of config.yaml, as `Zoo.config` takes them
    gpu_keys: dict = field(default_factory=dict)  # that the CPU's run does without
    gpu: str = "A100"
    dtype: str = "float32"  # with auto, the CPU's run is still in float32
    ranks: int = 1
    traces: bool = False  # Dynamo and AOTAutograd trace the compiled blocks


ADD_TOKENS = (
    "extend-model-vocab --original_model_ckpt model --extended_model_ckpt extended "
    "--add_tokens tokens.txt"
)
FEATURES = {
    "bfloat16": Case(dtype="auto", gpu="H100", gpu_keys={"compile": True}),
    "float16": Case(dtype="auto", gpu="T4"),
    "nf4": Case(commands=(TRAIN, EVALUATE), keys={"quantize": "nf4", "checkpoint": True}),
    "int8-dora": Case(keys={"quantize": "int8", "lora__dora": True}),
    "fp8-experts": Case("experts", keys={"quantize": "fp8"}),
    "full": Case(keys={"lora__enable": False}),
    "embeddings": Case(keys={"lora__train_embeddings": True}),
    "offload": Case(keys={"checkpoint": True}, gpu_keys={"offload_activations": True}),
    "static-shapes": Case(keys={"static_shapes": True}),
    "sample-prompts": Case(keys={"sample_prompts": ["green lamp", "slow"], "sample_max_tokens": 3}),
    "traced": Case(dtype="auto", gpu_keys={"compile": True}, traces=True),
}
ON_ONE_RANK = {
    "export": Case(
        commands=(
            TRAIN,
            "export --checkpoint run --format hf --out exported",
            f"{VERIFY} --baseline exported",
            "merge-lora --initial_model_ckpt model --lora_ckpt run --dump_ckpt merged",
            "generate --model merged --prompt river --max_tokens 3 --dtype float32",
        )
    ),
    "new-tokens": Case(commands=(ADD_TOKENS, TRAIN), keys={"model_id_or_path": "extended"}),
    # With equal shapes, the two devices draw the same masks.
    "dropout": Case(keys={"lora__dropout": 0.3, "static_shapes": True, "checkpoint": True}),
    "sweep": Case(commands=("sweep config.yaml --optim.lr 1e-3,3e-3",)),
    "init": Case(
        commands=(
            "init --model model --data chats.jsonl --out new.yaml --run_dir run --max_steps 2 "
            "--dtype float32 --optim.epsilon 0.01",
            "validate-data --train_yaml new.yaml",
            "plan new.yaml",
            "train new.yaml",
        )
    ),
}
LAYOUTS = {
    "reshard": {"reshard": True},
    "replicate": {"replicate": 2},
    "tensor": {"tensor": 2},
    "context": {"context": 2},
    "pipeline": {"pipeline": 2},
}
# A large rate and a third step make any graph that read an earlier step's adapters draw otherwise.
ON_POLICY = {"max_steps": 3, "optim__lr": 0.05, "records_per_step": 2}
WITH_KL = ON_POLICY | {"objective__beta": 0.5}
SAMPLING = {
    "grpo": Case(objective="grpo", keys=WITH_KL),
    "tools": Case(objective="tools", keys=WITH_KL | {"objective__max_tokens": 32}),
    "on-policy": Case(objective="on-policy", keys=ON_POLICY),
    "hybrid-tools": Case("hybrid", "tools", keys=WITH_KL),
    "experts-grpo": Case("experts", "grpo", keys=WITH_KL),
    "nf4-grpo": Case(objective="grpo", keys=WITH_KL | {"quantize": "nf4", "lora__dora": True}),
    "full-grpo": Case(
        objective="grpo", keys=ON_POLICY | {"lora__enable": False, "optim__lr": 3e-3}
    ),
    "flat-step": Case(
        objective="grpo",
        keys=ON_POLICY
        | {
            "objective__rewards": rollouts.functions("flat_in_step_2"),
            "objective__reward_weights": [1],
        },
        gpu_keys={"compile": True},
    ),
}
SAMPLING_LAYOUTS = {
    "reshard": "tools",
    "pipeline": "tools",
    "context": "grpo",
    "tensor": "on-policy",
}

EXPERT, CONTEXT = {"parallel": {"expert": 2}}, {"parallel": LAYOUTS["context"]}
ADAPTERS = {"parallel": {"reshard_adapters": True, "reshard": True}}
BOTH = {"parallel": EXPERT["parallel"] | ADAPTERS["parallel"]}
ON_TWO_RANKS = {
    "expert-sft": Case("experts", commands=(TRAIN, RESUME), gpu_keys=EXPERT),
    "expert-hf": Case("hf-experts", gpu_keys=BOTH | {"checkpoint": True}),
    "expert-nf4": Case("hf-experts", keys={"quantize": "nf4"}, gpu_keys=EXPERT),
    "expert-full": Case("hf-experts", keys={"lora__enable": False}, gpu_keys=EXPERT),
    "expert-dpo": Case("experts", "dpo", OBJECTIVES["dpo"], gpu_keys=BOTH),
    "expert-grpo": replace(SAMPLING["experts-grpo"], gpu_keys=EXPERT),
    "adapters": Case(gpu_keys=ADAPTERS),
    "context-hybrid": Case("hybrid", gpu_keys=CONTEXT),
    "context-gemma4": Case("gemma4", gpu_keys=CONTEXT | {"checkpoint": True}),
}
EXPERT_BLOCKS = 2  # of the models above that have the expert axis


def all_cases():
    cases = dict(FEATURES)
    for model in MODELS:
        cases[f"{model}-sft"] = Case(model, commands=USE)
    for model, tower in product(WITH_IMAGES, ("frozen", "adapted")):
        commands = TRAIN, EVALUATE, ASK_ABOUT_AN_IMAGE
        cases[f"{model}-{tower}"] = Case(
            model, commands=commands, keys={"lora__vision": tower == "adapted"}
        )
    for model, objective in product(WITH_EVERY_OBJECTIVE, OBJECTIVES):
        cases[f"{model}-{objective}"] = Case(model, objective, OBJECTIVES[objective])
    cases |= {f"2-{name}": replace(case, ranks=2) for name, case in cases.items()}
    for (name, layout), objective in product(LAYOUTS.items(), ("sft", "dpo", "distill")):
        case = Case(objective=objective, gpu_keys={"parallel": layout}, ranks=2)
        cases[f"2-{name}-{objective}"] = case
    for name in ("grpo", "on-policy", "hybrid-tools", "full-grpo"):
        cases[f"2-{name}"] = replace(SAMPLING[name], ranks=2)
    for layout, name in SAMPLING_LAYOUTS.items():
        keys = {"parallel": LAYOUTS[layout]}
        cases[f"2-{layout}-{name}"] = replace(SAMPLING[name], gpu_keys=keys, ranks=2)
    cases |= {f"2-{name}": replace(case, ranks=2) for name, case in ON_TWO_RANKS.items()}
    return cases | SAMPLING | ON_ONE_RANK


CASES = all_cases()
# `make test-device` runs these, and `make test-slow` the rest.
QUICK = {
    *("dense-sft", "hybrid-sft", "experts-dpo", "hf-dense-orpo", "hf-experts-distill"),
    *("dense-simpo", "bfloat16", "float16", "offload", "nf4", "export", "sweep", "init"),
    *("2-dense-sft", "2-experts-dpo", "2-hybrid-orpo", "2-hf-experts-distill"),
    *("2-tensor-sft", "2-pipeline-sft", "2-context-sft", "new-tokens"),
    *("tools", "on-policy", "two-way-frozen", "qwen-vl-adapted"),
    *("2-expert-hf", "2-context-hybrid"),
}
assert CASES.keys() >= QUICK


class Folders:
    """Prepares each case's folders, and runs their commands once."""

    def __init__(self, zoo, root, selected):
        self.zoo = zoo
        self.root = root
        self.selected = selected
        self.cpu_folders = {}

    def on_the_cpu(self, case):
        case = replace(case, gpu_keys={}, gpu=None, dtype="float32", ranks=1, traces=False)
        if repr(case) not in self.cpu_folders:
            folder = self._prepare(f"cpu-{len(list(self.root.iterdir()))}", case)
            run_script(folder)
            self.cpu_folders[repr(case)] = folder
        return self.cpu_folders[repr(case)]

    def on_the_device(self, name):
        folder = self._prepare(name, CASES[name])
        if CASES[name].ranks == 1:
            run_script(folder)
        elif not record_path(folder).exists():
            # One launch also runs the cases that follow, as far as the first that fails.
            later = self.selected[self.selected.index(name) :]
            folders = [self._prepare(each, CASES[each]) for each in later if CASES[each].ranks == 2]
            command = [*torchrun(2), "-m", "tests.device.commands", *folders]
            result = execute(command, check=False, timeout=300 + 30 * len(folders))
            assert record_path(folder).exists(), result.stderr[-6000:]
        return folder

    def _prepare(self, name, case):
        folder = self.root / name
        if record_path(folder).exists():
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if case.model in WITH_IMAGES:
            model, backbone = vision.saved(self.zoo, WITH_IMAGES[case.model]), "auto"
        else:
            kind, backbone = MODELS[case.model]
            model = self.zoo.hf(kind) if kind in tiny.FAMILIES else stock.saved(self.zoo, kind)
        if case.objective in ("grpo", "tools", "on-policy"):
            model = rollouts.talker(self.zoo, kind)
        (folder / "model").symlink_to(model)
        tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(6, seed=2))
        (folder / "tokens.txt").write_text("green lamp\nnorth window\n")
        keys = dict(backbone=backbone, device="auto", dtype=case.dtype, checkpoint=False)
        # With a small epsilon, Adam would make a whole step of a rounding error's sign.
        keys |= dict(max_steps=2, records_per_step=5, optim__epsilon=0.01)
        if case.model in WITH_IMAGES:
            (self.root / "images").mkdir(exist_ok=True)
            keys |= vision_keys(self.root / "images")
        keys |= case.keys | case.gpu_keys
        if case.objective == "sft":
            config = self.zoo.config("run", model, **keys)
        elif case.objective == "distill":
            config = pairs.distill_config(self.zoo, "run", model, **keys)
        elif case.objective == "on-policy":
            config = rollouts.on_policy_config(self.zoo, "run", model, **keys)
        elif case.objective in ("grpo", "tools"):
            config = rollouts.grpo_config(self.zoo, "run", model, case.objective == "tools", **keys)
        else:
            config = pairs.pair_config(self.zoo, "run", model, case.objective, **keys)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        script = {"gpu": case.gpu, "traces": case.traces, "commands": case.commands}
        (folder / SCRIPT).write_text(json.dumps(script))
        return folder


@pytest.fixture(scope="module")
def folders(request, zoo, tmp_path_factory):
    tests = [item for item in request.session.items if item.module is request.module]
    selected = [test.callspec.params["name"] for test in tests]
    return Folders(zoo, tmp_path_factory.mktemp("cases"), selected)


def assert_one_wait_for_each_block(case, folder, waits):
    """The host reads how many rows travel, once in each forward pass. A step here has one."""
    steps = read_rows(folder / "run", "train")[-1]["step"]
    reads = [stack for _, stack in waits if "rows_by_rank" in stack]
    recomputed = [stack for stack in reads if any("recompute_fn" in name for name in stack)]
    forward = [stack for stack in reads if "Engine.train" in stack and stack not in recomputed]
    assert sum("Stepper.train" in stack for stack in forward) == steps * EXPERT_BLOCKS
    assert len(recomputed) == len(forward) * case.gpu_keys.get("checkpoint", False)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_the_device_gives_the_cpus_results(folders, name):
    case = CASES[name]
    got, want = folders.on_the_device(name), folders.on_the_cpu(case)
    assert_same_results(got, want, TOLERANCE[case.dtype])

    on_the_cpu = json.loads(record_path(want).read_text())
    assert on_the_cpu["launches"] == 0
    for rank in range(case.ranks):
        record = json.loads(record_path(got, rank).read_text())
        assert record["launches"] > 100
        assert (record["graphs"] > 0) == case.traces
        # A start-up check that fails, even of a mixed-up device, only warns.
        warnings = {line for line in record["warnings"] if "pip install" not in line}
        assert warnings <= set(on_the_cpu["warnings"])
        in_a_step = [(line, stack) for line, stack in record["waits"] if "Stepper.train" in stack]
        if case.model in WITH_IMAGES:
            continue  # test_images.py counts their waits
        if "expert" in case.gpu_keys.get("parallel", {}):
            assert_one_wait_for_each_block(case, got, record["waits"])
            in_a_step = [(line, stack) for line, stack in in_a_step if "rows_by_rank" not in stack]
        # A KL term reads its reference's log-probabilities. test_rollouts.py counts those waits.
        assert {line for line, stack in in_a_step if "Grpo.before_step" not in stack} == set()
    if case.objective == "tools":
        assert all(row["tool_calls"] for row in read_rows(got / "run", "train"))
