"""Launching, random models and random batches."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.distributed import Store

from finetune.backends.detection import start_runtime
from finetune.backends.launch import on_every_rank
from finetune.backends.runtime import Runtime
from finetune.batching.scheduler import BatchSchedule
from finetune.checkpoint.history import Row, read_rows
from finetune.config.parsing import config_from
from finetune.config.schema import Config
from finetune.config.sections import OptimConfig
from finetune.engine.engine import Engine
from finetune.engine.optimizer import Optimizer, Rates
from finetune.errors import need
from finetune.export import hf
from finetune.io.files import write_json
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import local
from finetune.planning.plan import Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.validation import refuse_what_cannot_run
from finetune.training.trainer import start_engine
from finetune.weights.config_json import read_hf_config
from finetune.weights.families import HfLayout
from finetune.weights.opening import open_base
from finetune.weights.tensors import Lazy
from model.batch import Batch, forest
from model.layers.linear import Linear
from model.layers.quantize import quantize
from model.native.backbone import NativeBackbone
from model.sample import Sample

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
_MARK = "figures: "  # TRL prints dictionaries of its own
_SPREAD = 0.02  # of random weights
_RANDOM_ROWS = 256  # quantised at once


def shape(
    *, dim: int, hidden: int, layers: int, heads: int, kv_heads: int, vocab: int, **more: Any
) -> dict[str, Any]:
    """A config.json, which is Llama's unless `more` says otherwise."""
    return {
        "model_type": "llama",
        "rope_theta": 5e5,
        "vocab_size": vocab,
        "hidden_size": dim,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


LLAMA_8B = shape(dim=4096, hidden=14336, layers=32, heads=32, kv_heads=8, vocab=128256)


def python(*arguments: object, ranks: int = 1, interpreter: str = sys.executable) -> str:
    """Runs a module in its own process, or under torchrun, and returns what it printed."""
    command = [interpreter]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command.append(f"--nproc-per-node={ranks}")
    command += ["-m", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-4000:]}")
    return result.stdout


def on_each_rank(measure: Callable[[Runtime], None], device: str = "cpu") -> None:
    """A rank that exits with its process group still open may abort."""

    def run(store: Store | None) -> int:
        runtime = start_runtime(device, store)
        measure(runtime)
        runtime.barrier()
        runtime.close()
        return 0

    on_every_rank(run)


def reports(output: str) -> list[dict[str, Any]]:
    return [json.loads(line.partition(_MARK)[2]) for line in output.splitlines() if _MARK in line]


def report(**figures: object) -> None:
    # In one write, so that ranks don't interleave.
    sys.stdout.write(_MARK + json.dumps(figures) + "\n")
    sys.stdout.flush()


def train(run_dir: Path, ranks: int = 1, **config: Any) -> list[Row]:
    path = run_dir.with_suffix(".yaml")
    path.write_text(yaml.safe_dump({"run_dir": str(run_dir), **config}))
    python("finetune.train", path, ranks=ranks)
    return read_rows(run_dir, "train")


def _mean_weight(axes: int) -> float:
    """A tensor with one axis is a norm's gain."""
    return 1.0 if axes == 1 else 0.0


def _random(size: tuple[int, ...]) -> Tensor:
    return (torch.randn(size) * _SPREAD + _mean_weight(len(size))).bfloat16()


def write_byte_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    """In bf16, with a tokenizer that has a token for each byte."""
    write_byte_tokenizer(folder)
    write_json(folder / "config.json", config)
    family, args = read_hf_config(config, folder)
    tensors = {}
    for name, size in NativeBackbone(args).shapes.items():
        tensors[name] = Lazy(size, torch.bfloat16, partial(_random, size))
    hf.write_weights(folder, HfLayout(family, args).to_file(tensors))


def planned(model: dict[str, Any], keys: dict[str, Any], runtime: Runtime) -> tuple[Config, Plan]:
    required = {"model_id_or_path": "random", "run_dir": "none", "data": {"data": "random"}}
    config = config_from(required | keys)
    if config.quantize == "nf4":
        need("torchao", "quantize: nf4", "nf4")
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), model)
        base = open_base(folder, config.backbone)
        blueprint = blueprint_for(config, base, runtime.dtype(config.dtype))
    layout = Layout.of(config, runtime.world)
    refuse_what_cannot_run(config, layout, base.backbone, runtime.backend)
    plan = make_plan(config, blueprint, layout, runtime.backend, runtime.capacity())
    return config, plan


@torch.no_grad()
def _fill_codes(engine: Engine) -> None:
    """With real ones, since a GPU multiplies zeros faster."""
    for root in engine.roots:
        for linear in root.modules():
            if not isinstance(linear, Linear) or linear.quantization is None:
                continue
            assert linear.scales is not None
            all_codes = local(linear.weight)
            columns = all_codes.shape[1] * (2 if linear.quantization == "nf4" else 1)
            stretches = all_codes.split(_RANDOM_ROWS), local(linear.scales).split(_RANDOM_ROWS)
            for codes, scales in zip(*stretches, strict=True):
                matrix = torch.randn(len(codes), columns, device=codes.device) * _SPREAD
                weight = quantize(linear.quantization, matrix)
                assert weight.scales is not None
                codes.copy_(weight.values)
                scales.copy_(weight.scales)


class RandomRun:
    """The real engine and optimizer, on random weights and on full packs of nothing but targets."""

    def __init__(self, config: Config, plan: Plan, runtime: Runtime) -> None:
        self.config = config
        self.engine = start_engine(config, plan, runtime)
        for parameter in self.engine.parameters.values():
            own = local(parameter).detach()
            if own.is_floating_point():
                own.normal_(_mean_weight(own.ndim), _SPREAD)
        _fill_codes(self.engine)
        self.optimizer = Optimizer(self.engine, OptimConfig(), max_norm=1.0)

    def batch(self) -> Batch:
        vocab_size = self.engine.blueprint.backbone.vocab_size
        rows = np.random.randint(0, vocab_size, (self.config.batch_size, self.config.seq_len))
        is_target = np.ones(self.config.seq_len, dtype=bool)
        return forest([Sample(tokens, is_target) for tokens in rows])

    def step(self) -> Tensor:
        """Returns this rank's mean loss."""
        batches = [self.batch() for _ in range(self.config.num_microbatches)]
        scale = self.optimizer.loss_scale / self.config.pack_size
        by_pass = self.engine.train(BatchSchedule(batches), Supervised(), scale)
        norm = self.engine.runtime.sum_over_ranks(self.optimizer.squared_norm()).sqrt()
        self.optimizer.step(norm, norm.isfinite(), Rates(lr=1e-4, embedding_lr=1e-4, beta1=0.9))
        losses = by_pass[:, 0]
        return losses.sum() / len(batches) / self.config.pack_size
