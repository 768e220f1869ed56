"""Reads PEFT adapter folders."""

from collections.abc import Callable
from pathlib import Path

from finetune.files import read_json
from finetune.weights import provenance
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft_experts, peft_tables
from finetune.weights.formats.chat_templates import template_in
from finetune.weights.formats.metadata import read_info
from finetune.weights.formats.peft_names import (
    SUFFIXES,
    layout_of,
    modernised,
)
from finetune.weights.formats.peft_refusals import refuse_unclaimed, scaling_of
from finetune.weights.formats.served import eos_in
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.quantized.schemes import refuse_quantized_tensors
from finetune.weights.tensors import Tensors, open_tensors
from model.names import adapter_name, module_of

CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")


def is_expert(name: str) -> bool:
    return ".experts." in name


def adaptable_modules(base: BaseModel) -> dict[str, list[str]]:
    """PEFT's name for each module that can have an adapter, with ours that it stands for."""
    ours = [module_of(name) for name, shape in base.backbone.shapes.items() if len(shape) == 2]
    stacked = {projection for stack in base.stacks.values() for projection in stack}
    return layout_of(base).groups([module for module in ours if module not in stacked])


def expert_wrappers(base: BaseModel, is_adapted: Callable[[str], bool]) -> dict[str, str]:
    wrappers: dict[str, str] = {}
    for module, stack in base.stacks.items():
        wrappers |= peft_experts.wrappers(module, list(filter(is_adapted, stack)))
    return wrappers


def _weights_file(folder: Path) -> Path:
    paths = [folder / name for name in ADAPTER_FILES]
    return next((path for path in paths if path.exists()), paths[0])


def tensors_in(folder: Path) -> Tensors:
    return open_tensors(_weights_file(folder))


def info_of(folder: Path) -> AdapterInfo:
    config = read_json(folder / CONFIG_FILE)
    tensors_in(folder)  # raises if they are missing or damaged
    if saved := read_info(_weights_file(folder)):
        return saved
    template = template_in(folder)
    eos = eos_in(folder)
    writes_eos = template and eos and "eos_token" in template
    return AdapterInfo(
        base=config.get("base_model_name_or_path"),
        scaling=scaling_of(config, folder / CONFIG_FILE),
        dropout=config.get("lora_dropout", 0.0),
        chat_template=template,
        chat_template_kwargs={"eos_token": eos} if writes_eos else {},
    )


def read_adapter(folder: Path, base: BaseModel) -> Trained:
    info = info_of(folder)
    in_file = tensors_in(folder)
    refuse_quantized_tensors(in_file, str(folder))
    layout = layout_of(base)
    theirs = {name: layout.name(name) for name in (*base.tensors, base.head)}
    modules = {name.rpartition(".")[0] for name in theirs.values() if name.endswith(".weight")}
    modules |= base.stacks.keys()
    unclaimed = {modernised(key, modules): lazy for key, lazy in in_file.items()}

    config = read_json(folder / CONFIG_FILE)
    is_ours = info.fingerprint is not None
    tensors = peft_tables.claim_tables(folder, base, config, unclaimed, is_ours)
    tensors |= _claim_adapters(base, unclaimed)
    tensors |= _claim_experts(base, unclaimed, targeted_parameters(folder))
    for name in base.tensors.keys() - base.transposed:
        if theirs[name] in unclaimed:
            tensors[name] = unclaimed.pop(theirs[name])
    refuse_unclaimed(folder, base, unclaimed)
    made_by = provenance.in_file(_weights_file(folder)) or provenance.in_folder(folder)
    return Trained(tensors, info, origin=folder, provenance=made_by)


def _claim_adapters(base: BaseModel, unclaimed: Tensors) -> Tensors:
    """Takes the adapters out of `unclaimed`, and returns them under our names."""
    tensors = {}
    for theirs, ours in adaptable_modules(base).items():
        for part, suffix in SUFFIXES.items():
            lazy = unclaimed.pop(f"{theirs}.{suffix}", None)
            if lazy is None and theirs in base.adapter_keys:
                lazy = unclaimed.pop(f"{base.adapter_keys[theirs]}.{suffix}", None)
            if lazy is None:
                continue
            # The modules of a joined projection share its A, and each has rows of the rest.
            is_split = len(ours) > 1 and part != "A"
            for module in ours:
                own = base.adapter_layout.split(lazy, module) if is_split else lazy
                tensors[adapter_name(module, part)] = own
    return tensors


def targeted_parameters(folder: Path) -> list[str]:
    return read_json(folder / CONFIG_FILE).get("target_parameters") or []


def _claim_experts(base: BaseModel, unclaimed: Tensors, targets: list[str]) -> Tensors:
    endings = set(targets)

    def is_adapted(module: str) -> bool:
        parts = module.split(".")
        return any(".".join(parts[start:]) in endings for start in range(len(parts)))

    tensors = {}
    for module, wrapper in expert_wrappers(base, is_adapted).items():
        a = unclaimed.pop(f"{wrapper}.{SUFFIXES['A']}", None)
        b = unclaimed.pop(f"{wrapper}.{SUFFIXES['B']}", None)
        if a:
            tensors[adapter_name(module, "A")] = a
        if b:
            experts = base.backbone.expert_counts[module]
            tensors[adapter_name(module, "B")] = peft_experts.b_from_peft(b, experts)
    return tensors
