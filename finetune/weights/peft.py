"""Reads PEFT adapter folders: LoRA and DoRA directly, and other kinds through PEFT's merge."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief, log, need, without_warnings
from finetune.weights import peft_layout, provenance
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.opening import load_in_transformers
from finetune.weights.peft_layout import CONFIG_FILE as CONFIG_FILE
from finetune.weights.peft_layout import (
    SUFFIXES,
    beyond_plain_lora,
    highest_rank_of,
    layout_of,
    rank_of,
    read_config,
    resolve_key,
    scaling_of,
)
from finetune.weights.privacy import read_info
from finetune.weights.processor_files import settings_beside
from finetune.weights.quantized.schemes import is_quantized, refuse_quantized_tensors
from finetune.weights.served import eos_in, templates_in
from finetune.weights.tensors import Lazy, Tensors, open_tensors, times
from model.lora import adapter_name, module_of

_TOLERANCE = 1e-3  # of the logits' standard deviation
_PROBE_TOKENS = 16
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")
_TOWERS = ("vision", "visual", "audio", "multi_modal_projector", "connector")


def is_expert(name: str) -> bool:
    return ".experts." in name


def adaptable_modules(base: BaseModel) -> dict[str, list[str]]:
    """Maps PEFT's name for each adaptable module to the backbone's modules that it holds."""
    ours = [module_of(name) for name, shape in base.backbone.shapes.items() if len(shape) == 2]
    stacked = {projection for stack in base.stacks.values() for projection in stack}
    return layout_of(base).groups([module for module in ours if module not in stacked])


def expert_wrappers(base: BaseModel, is_adapted: Callable[[str], bool]) -> dict[str, str]:
    """Maps each adapted projection of fused experts to PEFT's wrapper, the first innermost."""
    wrappers = {}
    for module, stack in base.stacks.items():
        adapted = list(filter(is_adapted, stack))
        for index, projection in enumerate(adapted):
            wrappers[projection] = module + ".base_layer" * (len(adapted) - 1 - index)
    return wrappers


def _weights_file(folder: Path) -> Path:
    paths = [folder / name for name in ADAPTER_FILES]
    return next((path for path in paths if path.exists()), paths[0])


def tensors_in(folder: Path) -> Tensors:
    return open_tensors(_weights_file(folder))


def info_of(folder: Path) -> AdapterInfo:
    """Returns an adapter's settings. As in PEFT, the config's scaling outranks the metadata's."""
    config = read_config(folder)
    tensors_in(folder)  # raises if they are missing or damaged
    scaling = None if beyond_plain_lora(config) else scaling_of(config)
    if saved := read_info(_weights_file(folder)):
        is_as_saved = scaling and saved.scaling and math.isclose(scaling, saved.scaling)
        return saved if is_as_saved else replace(saved, scaling=scaling)
    templates = templates_in(folder)
    eos = eos_in(folder)
    writes_eos = eos and any("eos_token" in template for template in templates.values())
    return AdapterInfo(
        base=config.get("base_model_name_or_path"),
        scaling=scaling,
        dropout=config.get("lora_dropout", 0.0),
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        chat_template_kwargs={"eos_token": eos} if writes_eos else {},
    )


def _renamed_tensors(folder: Path, base: BaseModel) -> Tensors:
    """Returns the file's tensors, under the names that they would have on this model."""
    layout = layout_of(base)
    theirs = (layout.name(name) for name in (*base.backbone.shapes, base.head))
    modules = {name.rpartition(".")[0] for name in theirs if name.endswith(".weight")}
    modules |= base.stacks.keys()
    return {
        resolve_key(key, modules, base): lazy
        for key, lazy in tensors_in(folder).items()
        if ".original_module." not in key  # PEFT saves it beside the trained one, and never uses it
    }


def table_changes(folder: Path, base: BaseModel) -> dict[str, Any]:
    """Returns what `base.with_embeddings` must change for the adapter. It reads no weights."""
    return peft_layout.embedding_changes(base, read_config(folder), _renamed_tensors(folder, base))


def trains_embeddings(folder: Path, base: BaseModel) -> bool:
    return peft_layout.is_in_modules_to_save(base, read_config(folder))


def targeted_parameters(folder: Path) -> list[str]:
    return read_config(folder).get("target_parameters") or []


def highest_rank(folder: Path, base: BaseModel) -> int:
    """Returns the adapter's highest rank, which doubles if each expert's gate and up get fused."""
    rank = highest_rank_of(read_config(folder))
    projections = [name for stack in base.stacks.values() for name in stack]
    is_fused = any(name.endswith("gate_up_proj") for name in projections)
    if is_fused and any(".experts.0." in key for key in tensors_in(folder)):
        return 2 * rank
    return rank


def read_adapter(folder: Path, base: BaseModel) -> Trained:
    """Reads an adapter. `base` must already have the changes that `table_changes` returns."""
    config = read_config(folder)
    info = replace(info_of(folder), table_changes=base.table_changes)
    if info.fingerprint is None:
        info = replace(info, processor_kwargs=settings_beside(folder, base.files))
    made_by = provenance.in_file(_weights_file(folder)) or provenance.in_folder(folder)
    refuse_quantized_tensors(tensors_in(folder), str(folder))
    feature = beyond_plain_lora(config)
    if feature is None:
        is_ours = info.fingerprint is not None
        unclaimed = _renamed_tensors(folder, base)
        if is_ours:
            unclaimed = _still_configured(config, unclaimed)
        tensors = _claim_all(folder, base, config, unclaimed, is_ours)
        feature = _feature_of_unclaimed(folder, base, unclaimed)
        if feature is None:
            return _at_one_scaling(Trained(tensors, info, folder, made_by), base, config)
    tensors, towers = _merged_by_peft(folder, base, feature)
    return Trained(tensors, replace(info, scaling=None), folder, made_by, towers)


def _still_configured(config: dict[str, Any], tensors: Tensors) -> Tensors:
    """Leaves out what a user's edit of our adapter_config.json has turned off, as PEFT does."""
    if not config.get("use_dora"):
        tensors = {key: lazy for key, lazy in tensors.items() if SUFFIXES["magnitude"] not in key}
    targets = config.get("target_modules")
    if not isinstance(targets, list):
        return tensors
    endings = tuple(f".{target}" for target in targets)

    def is_targeted(key: str) -> bool:
        module, is_lora, _ = key.partition(".lora_")
        return not is_lora or is_expert(f"{module}.") or f".{module}".endswith(endings)

    return {key: lazy for key, lazy in tensors.items() if is_targeted(key)}


def _claim_all(
    folder: Path, base: BaseModel, config: dict[str, Any], unclaimed: Tensors, is_ours: bool
) -> Tensors:
    tensors = peft_layout.claim_embeddings(folder, base, config, unclaimed, is_ours)
    tensors |= _claim_adapters(base, unclaimed)
    tensors |= _claim_experts(base, unclaimed, config, is_old=_is_from_an_old_peft(folder, config))
    layout = layout_of(base)
    for name in base.tensors.keys() - base.transposed:
        if layout.name(name) in unclaimed:
            tensors[name] = unclaimed.pop(layout.name(name))
    return tensors


def _feature_of_unclaimed(folder: Path, base: BaseModel, unclaimed: Tensors) -> str | None:
    """Says why the tensors that are left need PEFT. Returns None if they change nothing."""
    layout = layout_of(base)
    modules = {layout.name(name).rpartition(".")[0] for name in (*base.tensors, base.head)}
    feature = None
    for key in sorted(unclaimed):
        if _is_no_op(key, unclaimed):
            continue
        if any(word in key for word in _TOWERS):
            feature = "a trained vision or audio tower"
        elif key.partition(".lora_")[0] in modules or key.rpartition(".")[0] in modules:
            feature = f"a tensor of its own kind ({brief(key)})"
        else:
            raise UserError(
                f"{folder}: {brief(key)} does not fit {base.files.name}. "
                "Give the model it was trained on."
            )
    return feature


def _is_no_op(key: str, tensors: Tensors) -> bool:
    """Says whether the key's adapter still has a B of zeros, as on a tower that saw no image."""
    module, is_lora, part = key.partition(".lora_")
    first_zero = tensors.get(f"{module}.lora_B.weight") or tensors.get(f"{module}.lora_embedding_A")
    has_bias = part == "B.bias"
    return bool(is_lora and first_zero and not has_bias and not first_zero.load().any())


def _at_one_scaling(trained: Trained, base: BaseModel, config: dict[str, Any]) -> Trained:
    """Folds into B what rank_pattern and alpha_pattern make of a module's scaling."""
    layout = layout_of(base)
    tensors = dict(trained.tensors)
    for module in trained.adapted:
        theirs = module_of(layout.name(f"{module}.weight"))
        b = trained.adapter(module).get("B")
        if b is None:
            continue  # `check_base` names it
        if not is_expert(f"{module}.") and b.shape[1] != rank_of(config, theirs):
            raise UserError(
                f"{trained.origin}: {brief(theirs)} has rank {b.shape[1]}, and {CONFIG_FILE} "
                f"says {rank_of(config, theirs)}. Put the rank back there."
            )
        factor = scaling_of(config, theirs) / scaling_of(config)
        if not math.isclose(factor, 1):
            tensors[adapter_name(module, "B")] = times(b, factor)
    return replace(trained, tensors=tensors)


def _claim_adapters(base: BaseModel, unclaimed: Tensors) -> Tensors:
    """Takes the adapters out of `unclaimed`, and returns them under our names."""
    tensors = {}
    for theirs, ours in adaptable_modules(base).items():
        if module_of(base.embedding) in ours:
            continue  # `claim_embeddings` has taken what it can
        for part, suffix in SUFFIXES.items():
            lazy = unclaimed.pop(f"{theirs}.{suffix}", None)
            if lazy is None and theirs in base.adapter_keys:
                lazy = unclaimed.pop(f"{base.adapter_keys[theirs]}.{suffix}", None)
            if lazy is None:
                continue
            # The modules of a fused projection share its A, and each has rows of the rest.
            is_split = len(ours) > 1 and part != "A"
            for module in ours:
                value = base.adapter_layout.split(lazy, module) if is_split else lazy
                tensors[adapter_name(module, part)] = value
    return tensors


def _is_from_an_old_peft(folder: Path, config: dict[str, Any]) -> bool:
    """Says whether a PEFT before 0.19 wrote it. Only 0.18 and later record a version."""
    if read_info(_weights_file(folder)):
        return False
    return str(config.get("peft_version", "0.18.")).startswith("0.18.")


def _claim_experts(
    base: BaseModel, unclaimed: Tensors, config: dict[str, Any], is_old: bool
) -> Tensors:
    endings = set(config.get("target_parameters") or [])

    def is_adapted(module: str) -> bool:
        parts = module.split(".")
        return any(".".join(parts[start:]) in endings for start in range(len(parts)))

    adapters = {}
    for module, wrapper in expert_wrappers(base, is_adapted).items():
        a = unclaimed.pop(f"{wrapper}.{SUFFIXES['A']}", None)
        b = unclaimed.pop(f"{wrapper}.{SUFFIXES['B']}", None)
        if a and b:
            adapters[module] = peft_layout.from_peft(base, module, a, b, is_old)
        elif lone := a or b:
            adapters[module] = {"A" if a else "B": lone}  # `check_base` names it
    for stack in base.stacks.values():
        for module in stack:
            if fused := peft_layout.claim_each_expert(base, module, unclaimed, config):
                adapters[module] = fused
    return {
        adapter_name(module, part): lazy
        for module, adapter in adapters.items()
        for part, lazy in adapter.items()
    }


def _merged_by_peft(folder: Path, base: BaseModel, feature: str) -> tuple[Tensors, Tensors]:
    """Merges with PEFT, and returns the changed tensors: the backbone's, and then its towers'.

    `feature` says why PEFT is needed. The full model is in memory, in float32.
    """
    library = need("peft", f"{folder} has {feature}, so it", "verify")
    if base.files.format != "hf" or is_quantized(base.config):
        raise UserError(
            f"{folder} has {feature}, which PEFT merges only into an unquantised model in Hugging "
            "Face's format. Make one with `finetune export --format hf`, and give it as --model."
        )
    log.info(f"{folder} has {feature}, so PEFT merges it, with the whole model in memory.")
    try:
        with without_warnings():
            model = _merged_model(library, folder, base)
    except UserError:
        raise
    except (RuntimeError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{folder} has {feature}, and PEFT can't merge it into {base.files.name} "
            f"({brief(error)}). If that is its base, run it with PEFT itself."
        ) from error

    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight and base.tied:
        state.pop("lm_head.weight", None)  # the files have it once
    in_file = revert_weight_conversion(model, state)
    try:
        stored = base.stored_in({name: Lazy.of(tensor) for name, tensor in in_file.items()})
        fits = stored.vision.keys() <= base.stored.vision.keys()
    except UserError:
        fits = False
    if not fits:
        raise UserError(
            f"{folder} has {feature}, which gives {base.files.name} other tensors. Save what "
            "PEFT's merge_and_unload returns, and give that folder as the model."
        )
    return _changed(stored.tensors, base.tensors), _changed(stored.vision, base.stored.vision)


def _merged_model(library: Any, folder: Path, base: BaseModel) -> Any:
    model = load_in_transformers(base, torch.float32)
    if "vocab_size" in base.table_changes:
        model.resize_token_embeddings(base.backbone.vocab_size, mean_resizing=False)
    config = library.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    adapted = library.PeftModel(model, config)
    if left_over := adapted.load_adapter(folder, "default").unexpected_keys:
        raise ValueError(f"the model has no place for {left_over[0]}")
    wanted = _logits(adapted.eval())
    merged = adapted.merge_and_unload()
    if not (_logits(merged) - wanted).abs().mean() <= _TOLERANCE * wanted.std():
        raise ValueError("the merged model gives other logits than the adapter")
    return merged


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    return model(input_ids=torch.arange(_PROBE_TOKENS)[None], use_cache=False).logits


def _changed(merged: Tensors, base: Tensors) -> Tensors:
    return {
        name: lazy
        for name, lazy in merged.items()
        if not torch.equal(lazy.load().float(), base[name].load().float())
    }
