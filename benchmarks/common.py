"""Launching, random models and random batches."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from finetune.backends.runtime import Runtime
from finetune.config.parsing import config_from
from finetune.config.schema import Config
from finetune.files import write_json
from finetune.parallel.mesh import local
from finetune.parallel.layout import Layout
from finetune.parallel.optimizer import Optimizer
from finetune.planning.memory import Plan
from finetune.planning.plan import make_plan
from finetune.run.metrics import Row, read_rows
from finetune.training.trainer import build_engine
from finetune.weights.families import read_hf_config
from finetune.weights.formats import hf
from finetune.weights.layout import HfLayout
from finetune.weights.tensors import Lazy
from model.batch import Batch, forest
from model.blueprint import Blueprint
from model.native.transformer import tensor_shapes

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB, MIB = 2**30, 2**20
_MARK = "figures: "  # TRL prints dictionaries of its own


def shape(
    dim: int, hidden: int, layers: int, heads: int, kv_heads: int, vocab: int, **more: Any
) -> dict[str, Any]:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    sizes = dict(zip(names, (dim, hidden, layers, heads, kv_heads), strict=True))
    return {"model_type": "llama", "rope_theta": 5e5, "vocab_size": vocab, **sizes, **more}


LLAMA_8B = shape(4096, 14336, 32, 32, 8, 128256)


def python(*arguments: object, ranks: int = 1) -> str:
    """Runs a module in its own process, or under torchrun, and returns what it printed."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [sys.executable, *(launcher if ranks > 1 else []), "-m", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-4000:]}")
    return result.stdout


def reports(output: str) -> list[dict[str, Any]]:
    return [json.loads(line.partition(_MARK)[2]) for line in output.splitlines() if _MARK in line]


def report(**figures: object) -> None:
    sys.stdout.write(
        _MARK + json.dumps(figures) + "\n"
    )  # in one write, so that ranks don't interleave
    sys.stdout.flush()


def train(run_dir: Path, ranks: int = 1, **config: Any) -> list[Row]:
    path = run_dir.with_suffix(".yaml")
    path.write_text(yaml.safe_dump({"run_dir": str(run_dir), **config}))
    python("finetune.train", path, ranks=ranks)
    return read_rows(run_dir, "train")


def _random(size: tuple[int, ...]) -> torch.Tensor:
    return (torch.randn(size) * 0.02 + (len(size) == 1)).bfloat16()


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    """In bf16, with a tokenizer that has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(
        models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    write_json(folder / "config.json", config)
    family, args = read_hf_config(config, folder)
    tensors = {
        name: Lazy(size, torch.bfloat16, partial(_random, size))
        for name, size in tensor_shapes(args).items()
    }
    hf.write_weights(folder, HfLayout(family, args).to_file(tensors))


def planned(
    model: dict[str, Any], keys: dict[str, Any], runtime: Runtime, device: str = ""
) -> tuple[Config, Plan]:
    config = config_from(
        {"model_id_or_path": "random", "run_dir": "none", "data": {"data": "random"}, **keys}
    )
    args, layout = read_hf_config(model, Path("random"))[1], Layout.of(config, runtime.world)
    layout.check(config, args, runtime.name)
    blueprint = Blueprint(
        args, runtime.dtype(config.dtype), config.lora.args, quantize=config.quantize
    )
    return config, make_plan(config, blueprint, layout, device or runtime.name, runtime.capacity())


class RandomRun:
    """The real engine and optimizer, on random weights and on full packs in which every token is a target."""

    def __init__(self, config: Config, plan: Plan, runtime: Runtime) -> None:
        self.config, self.engine = config, build_engine(config, plan, runtime)
        for parameter in self.engine.parameters.values():
            own = local(parameter).detach()
            own.normal_(float(own.ndim == 1), 0.02) if own.is_floating_point() else own.zero_()
        self.optimizer = Optimizer(self.engine, 0.1, 1.0)

    def batch(self) -> Batch:
        rows = np.random.randint(
            0, self.engine.blueprint.args.vocab_size, (self.config.batch_size, self.config.seq_len)
        )
        return forest([(tokens, tokens >= 0) for tokens in rows])

    def step(self) -> torch.Tensor:
        batches = [self.batch() for _ in range(self.config.num_microbatches)]
        losses = self.engine.train(batches, self.optimizer.loss_scale / self.config.pack_size)
        norm = self.engine.runtime.sum(self.optimizer.squared_norm()).sqrt()
        self.optimizer.step(norm, norm.isfinite(), 1e-4, 0.9)
        return losses.sum() / len(batches) / self.config.pack_size
