"""What PEFT, vLLM and SGLang can't load of an adapter."""

import shlex
from pathlib import Path

from finetune.files import read_json
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft
from finetune.weights.formats.served import Served
from model.blueprint import Blueprint
from model.names import parse_adapter_name

_MERGE = "Serve the merged model, from --format hf."
_DORA_ON_EXPERTS = "PEFT can't load DoRA on experts, which transformers 5 holds fused."


def warning_before_training(base: BaseModel, blueprint: Blueprint) -> str | None:
    """Why PEFT would not load the peft/ folders of this run, if it would not."""
    for name in blueprint.trainable:
        module, part = parse_adapter_name(name) or ("", "")
        if part == "magnitude" and peft.is_expert(module) and base.files.format == "hf":
            return (
                f"{_DORA_ON_EXPERTS} For an adapter that it loads, turn lora.dora off, or leave "
                "the experts out of lora.targets. A merged export is not affected."
            )
    return None


def warnings_for(adapter: Path, base: BaseModel, served: Served | None) -> list[str]:
    """`adapter` is a folder that we wrote."""
    config = read_json(adapter / peft.CONFIG_FILE)
    warnings = []
    if config["use_dora"]:
        cause = "vLLM and SGLang refuse DoRA."
        if any(peft.is_expert(key) for key in peft.tensors_in(adapter)):
            cause = f"{_DORA_ON_EXPERTS} {cause}"
        warnings.append(f"{cause} {_MERGE}")
    whole = [key for key in ("modules_to_save", "trainable_token_indices") if config.get(key)]
    if config["bias"] != "none":
        whole.append("bias")
    if whole:
        warnings.append(
            f"This adapter holds trained embeddings or other whole tensors ({', '.join(whole)}). "
            f"vLLM refuses it, and SGLang leaves them out. {_MERGE}"
        )
    targeted = set(config.get("target_parameters", []))
    if any(0 < len(targeted & set(stack)) < len(stack) for stack in base.stacks.values()):
        warnings.append(f"vLLM needs adapters on all of an expert's projections, or none. {_MERGE}")
    if served and served.has_own_template:
        template = shlex.quote(str(adapter / "chat_template.jinja"))
        warnings.append(
            "vLLM and SGLang take the chat template and the stop tokens from the base model. "
            f"Start them with --chat-template {template}, and send "
            f"stop_token_ids {served.stop_tokens}."
        )
    return warnings
