"""Trains a tiny model of each of transformers' causal types, and compares it with PEFT.

Prints the table in docs/models.md. Exits 1 if any type trains wrongly.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.common import write_byte_tokenizer
from finetune.backends.cpu import CpuRuntime
from finetune.config.parsing import config_from
from finetune.errors import UserError, brief, start_logging
from finetune.training.trainer import train
from finetune.weights.opening import open_base
from model.hf import shrinking, stock
from tests.support.against_peft import RUN_SETTINGS, compare

TREES = "Exact, with prefix trees"
PACKS = "Exact, in packs"
ALONE = "Exact, a sample at a time"
REFUSED = "Refused at start-up"
UNTRIED = "Not tried: the sweep can make no tiny model of it"
WRONG = "WRONG"

_LAYERS = 4
_VOCABULARY = 272  # a token for each byte, and a few more
_MOST_PARAMETERS = 10**8
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = 5e-4
_HEAD = {"head_dim": 16}
# What a type's default config leaves unset, or sets so that it is no decoder.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1, 3]},
}


def _default_settings(kind: str) -> list[stock.Settings]:
    """With few layers, and for a type that won't have that, with all."""
    config_class = transformers.CONFIG_MAPPING[kind]
    few = {"num_hidden_layers": _LAYERS}
    if "text_config" in config_class.sub_configs:
        few = {"text_config": few}  # type: ignore[dict-item]
    found = []
    for depth in (few, {}):
        try:
            found.append(config_class(**depth | _COMPLETIONS.get(kind, {})).to_dict())
        except Exception:  # a config refuses sizes in any way that it likes
            continue
    return found


def _with_tiny_towers(settings: stock.Settings) -> stock.Settings:
    for key, section in settings.items():
        if stock.is_wrapper(settings) and key != "text_config" and isinstance(section, dict):
            for name in section.keys() & {"depth", "num_hidden_layers"}:
                section[name] = 1
            for name in section.keys() & {"intermediate_size", "out_hidden_size"}:
                section[name] = min(section[name], 64)
    return settings


@torch.no_grad()
def _random_model(settings: stock.Settings) -> Any:
    text = shrinking.text_settings(settings)
    for key in text:
        if "vocab_size" in key and text[key] in range(100, shrinking.VOCABULARY + 1):
            text[key] += _VOCABULARY - shrinking.VOCABULARY
    empty = stock.full_model(_with_tiny_towers(settings), torch.float32)
    if sum(parameter.numel() for parameter in empty.parameters()) > _MOST_PARAMETERS:
        raise ValueError("too large")
    torch.manual_seed(1)
    model = type(empty)._from_config(empty.config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
        elif name.endswith("q_norm.weight"):
            parameter *= 0.2  # sharp attention would multiply every rounding
        else:
            parameter += 0.1 * torch.randn_like(parameter)
    model(input_ids=torch.arange(3, 23)[None], use_cache=False)
    return model


def _write_model(kind: str, folder: Path) -> bool:
    for default in _default_settings(kind):
        for settings in shrinking.shrunken(default):
            try:
                _random_model(settings).save_pretrained(folder)
            except Exception:  # the next sizes may suit it
                continue
            write_byte_tokenizer(folder)
            return True
    return False


def _write_data(path: Path) -> None:
    """Texts that share one of two openings, and are longer than a tiny model's windows."""
    random = np.random.default_rng(0)
    lines = []
    for number in range(16):
        rest = "".join(random.choice(list("abcdefgh"), random.integers(5, 16)))
        opening = ("one opening ", "the other start ")[number % 3 == 0]
        lines.append(f'{{"text": "{opening}{rest}"}}\n')
    path.write_text("".join(lines))


def outcome(kind: str, scratch: Path) -> tuple[str, str]:
    """And the detail behind it."""
    folder = scratch / "model"
    if not _write_model(kind, folder):
        return UNTRIED, ""
    _write_data(scratch / "texts.jsonl")
    keys = {
        "model_id_or_path": str(folder),
        "backbone": "transformers",
        "run_dir": str(scratch / "run"),
        "data": {"data": str(scratch / "texts.jsonl")},
        "device": "cpu",
        "seq_len": 48,
        "batch_size": 2,
        "lora": {"rank": 2, "scaling": 1.5},
    }
    config = config_from(keys | RUN_SETTINGS)
    try:
        backbone = open_base(str(folder), "transformers").backbone
        train(config, CpuRuntime())
        errors = compare(config, ranks=1)
    except UserError as error:
        return REFUSED, str(error).removeprefix(str(folder))
    except Exception as error:
        return WRONG, f"{type(error).__name__}: {error}"
    loss_error = max(errors.loss, errors.merged_loss)
    if not (loss_error < _LOSS_TOLERANCE and errors.gradient < _GRADIENT_TOLERANCE):
        return WRONG, str(errors)
    detail = f"loss {loss_error:.0e}, gradient {errors.gradient:.0e}"
    if backbone.shares_prefixes:
        return TREES, detail
    return (PACKS if backbone.packs_samples else ALONE), detail


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    start_logging(speak=False)
    transformers.logging.disable_progress_bar()
    by_outcome = defaultdict(list)
    for kind in parser.parse_args().types:
        with tempfile.TemporaryDirectory() as scratch, stock.quietly():
            result, detail = outcome(kind, Path(scratch))
        print(f"{kind:26}{result}  {brief(detail, 300)}", file=sys.stderr, flush=True)
        by_outcome[result].append(kind)
    print("| Result | Count | Types |\n|---|---|---|")
    for result in (TREES, PACKS, ALONE, REFUSED, UNTRIED, WRONG):
        if kinds := by_outcome[result]:
            print(f"| {result} | {len(kinds)} | {' '.join(f'`{kind}`' for kind in kinds)} |")
    return 1 if by_outcome[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
