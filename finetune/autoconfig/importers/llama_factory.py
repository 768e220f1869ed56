"""Imports a LLaMA-Factory config, and the datasets that dataset_info.json describes for it."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.autoconfig.importers import adapters, hf_trainer, images, steps
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown
from finetune.autoconfig.importers.datasets import (
    EVALUATION,
    TRAINING,
    Dataset,
    check_roles,
    column,
    count_records,
    locate,
    name_column,
    put_data,
    put_held_out_share,
    where_filled,
)
from finetune.errors import UserError
from model.lora import ALL_LINEAR

_INDEX = "dataset_info.json"
# An entry with no `columns` reads these. One that has them reads only those that it names.
_USUAL_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_RECORDINGS = ("videos", "audios")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}

_KINDS_BY_LOSS = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_ADAPTER_KEYS = """
    lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora additional_target"""
_MOST_PIXELS = 768 * 768  # unless image_max_pixels is given
# The models whose processors take max_pixels and min_pixels, by their type or their template.
_LIMITS_PIXELS = re.compile(r"qwen\d\w*_vl|qwen3_5")
_GENERATION_METRICS = ["rouge-l", "rouge-1", "rouge-2", "bleu-4"]

KNOWN = Known(
    harmless={
        Reason.SPEED: """
            flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels use_kv_cache
            use_reentrant_gc upcast_layernorm upcast_lmhead_output double_quantization cache_dir
            overwrite_cache preprocessing_* offload_folder quantization_device_map buffer_size
            data_shared_file_system streaming use_kt kt_config kt_cpu_activation""",
        Reason.LAYOUT: """
            ray_init_kwargs ray_run_name ray_storage_path resources_per_worker placement_strategy
            master_addr master_port""",
        Reason.LOGGING: """
            plot_loss print_param_status include_effective_tokens_per_second
            enable_torch_profiler profiler_* profile_modules""",
        Reason.EVALUATING: "compute_accuracy eval_num_beams eval_on_each_dataset",
        Reason.LOADING: "use_fast_tokenizer",
        "no audio or video is read": "video_* audio_* use_audio_in_video",
        "no dataset has images": """
            image_* media_dir crop_to_patches freeze_vision_tower freeze_multi_modal_projector""",
    },
    unsupported={
        Reason.NEW_TOKENS: """
            resize_vocab add_tokens add_special_tokens new_special_tokens* split_special_tokens""",
        Reason.ADAPTERS: "pissa_* oft_* use_llama_pro create_new_adapter freeze_language_model",
        Reason.OPTIMIZERS: """
            use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon""",
        Reason.OBJECTIVES: """
            use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight ld_alpha kto_* ppo_* ref_model*
            reward_model* dpo_label_smoothing pref_*""",
        Reason.SELECTION: """
            mask_history default_system tool_format interleave_probs tokenized_path
            preserve_thinking""",
        "the model is trained as its own files describe it": """
            rope_scaling shift_attn mixture_of_depths train_from_scratch""",
    },
    supported_values={
        "mix_strategy": ("concat",),
        "quantization_method": ("bnb", "bitsandbytes"),
        "quantization_type": ("nf4",),
        "ignore_pad_token_for_loss": (True,),
    },
)


def convert(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_model(conversion, keys.text("model_name_or_path"), keys.text("model_revision"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "trainer_output"))
    _put_objective(conversion, keys)
    datasets = _put_datasets(conversion, keys)
    _put_template(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys)
    balancing = keys.number("moe_aux_loss_coef")
    hf_trainer.put_balancing(conversion, balancing, balancing)
    _put_images(conversion, keys, datasets)
    hf_trainer.put_optimizer(conversion, keys, "optim", default_lr=5e-5)
    schedule = keys.text("lr_scheduler_type", "linear")
    hf_trainer.put_schedule(conversion, keys, schedule)
    hf_trainer.put_trainer_warm_up(conversion, keys, schedule)
    dtypes = {"bf16": "bfloat16", "pure_bf16": "bfloat16", "fp16": "float16"}
    hf_trainer.put_precision(conversion, dtypes, keys)
    hf_trainer.put_gradient_checkpointing(conversion, keys)
    disabled = keys.switch("disable_gradient_checkpointing")
    if disabled.is_given:
        conversion.put("checkpoint", not disabled.value, disabled)
    hf_trainer.put_intervals(conversion, keys, default_logging=500)
    steps.put_early_stopping(conversion, keys, "early_stopping_steps")
    generates = keys.switch("predict_with_generate")
    conversion.no_effect(generates, "turned off")
    logged = Setting(generates.path, _GENERATION_METRICS, is_given=True)
    hf_trainer.put_metrics(conversion, keys, logged if generates.value else None)
    hf_trainer.put_remaining_keys(conversion, keys)


def _put_objective(conversion: Conversion, keys: Keys) -> None:
    stage = keys.text("stage", "sft")
    if stage.value in ("sft", "pt"):
        conversion.put("objective.kind", "sft", stage)
        return
    if stage.value != "dpo":
        conversion.unsupported(stage, f"shardtune has no {shown(stage.value)} objective")
        return
    loss = keys.text("pref_loss", "sigmoid")
    if loss.value not in _KINDS_BY_LOSS:
        conversion.unsupported(loss, f"shardtune has no {shown(loss.value)} loss")
    kind = _KINDS_BY_LOSS.get(loss.value, "dpo")
    conversion.put("objective.kind", kind, stage, loss)
    conversion.copy("objective.beta", keys.number("pref_beta", 0.1))
    if kind == "simpo":
        conversion.copy("objective.margin", keys.number("simpo_gamma", 0.5))
    supervised = keys.number("pref_ftx")
    if kind == "orpo":  # it is added to ORPO's own term
        supervised = replace(supervised, value=1 + supervised.value)
    conversion.copy_if_given("objective.sft_weight", supervised)


def _put_datasets(conversion: Conversion, keys: Keys) -> list[Dataset]:
    training = _datasets(conversion, keys, keys.names("dataset"), TRAINING)
    held_out = _datasets(conversion, keys, keys.names("eval_dataset"), EVALUATION)
    conversion.used(keys.raw("dataset_dir"))
    for key, datasets in ((TRAINING, training), (EVALUATION, held_out)):
        _put_max_samples(conversion, keys.count("max_samples"), datasets, key)
    on_prompts = keys.switch("train_on_prompt")
    conversion.no_effect(on_prompts, "it applies only to supervised tuning on conversations")
    for dataset in training + held_out:
        dataset.train_on_prompts = None if conversion.is_preference_objective else on_prompts
    put_data(conversion, keys.raw("dataset"), training + held_out)
    put_held_out_share(conversion, keys.number("val_size"))
    return training + held_out


def _datasets(
    conversion: Conversion, keys: Keys, names: Setting[list[str]], key: str
) -> list[Dataset]:
    if not names.value:
        return []
    folder = keys.text("dataset_dir", "data").value
    if folder == "ONLINE":
        index = {name: {"hf_hub_url": name} for name in names.value}
    elif os.path.isfile(os.path.join(folder, _INDEX)):
        index = _read_index(Path(folder, _INDEX))
    else:
        reason = f"dataset_dir has no {_INDEX} here; convert in the folder that you trained from"
        conversion.unsupported(names, reason, unless=key)
        return []
    datasets = []
    for name in names.value:
        if not isinstance(index.get(name), dict):
            conversion.unsupported(names, f"{shown(name)} is not in {_INDEX}", unless=key)
            continue
        entry = Keys(index[name], (_INDEX, name))
        dataset = Dataset(names, _sources(conversion, entry, folder, key), key)
        _name_columns(conversion, dataset, entry, is_text=keys.text("stage").value == "pt")
        datasets.append(dataset)
    return datasets


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        index = None
    if not isinstance(index, dict):
        raise UserError(f"{path} is not a JSON object. Fix it, or correct dataset_dir.")
    return index


def _sources(conversion: Conversion, entry: Keys, folder: str, key: str) -> list[Any]:
    for name in ("num_samples", "folder"):
        if entry.has(name):
            conversion.unsupported(entry.raw(name), "a source is read whole", unless=key)
    if entry.has("hf_hub_url"):
        hub_id = entry.text("hf_hub_url")
        split = entry.text("split", "train")
        return locate(conversion, hub_id, split, entry.text("subset"), key=key).sources
    if entry.has("cloud_file_name"):
        return [entry.text("cloud_file_name").value]
    if entry.has("file_name") and not entry.has("script_url", "ms_hub_url", "om_hub_url"):
        return [os.path.join(folder, entry.text("file_name").value)]
    reason = "only files and Hugging Face datasets are read, and no script is run"
    conversion.unsupported(Setting(entry.path, None, is_given=True), reason, unless=key)
    return []


def _name_columns(conversion: Conversion, dataset: Dataset, entry: Keys, is_text: bool) -> None:
    columns = entry.section("columns")
    defaults = {} if entry.has("columns") else _USUAL_COLUMNS

    def named(theirs: str) -> Setting[str]:
        return columns.text(theirs, defaults.get(theirs, ""))

    if is_text:
        name_column(conversion, dataset, "text", named("prompt"))
        return
    ours_by_theirs = {"system": "system", "tools": "tools", "images": "images"}
    if conversion.is_preference_objective:
        ours_by_theirs |= {"chosen": "chosen", "rejected": "rejected"}
    formatting = entry.text("formatting", "alpaca")
    if formatting.value == "alpaca":
        _read_alpaca_prompt(conversion, dataset, named("prompt"), named("query"), named("history"))
        if not conversion.is_preference_objective:
            ours_by_theirs["response"] = "completion"
    else:
        ours_by_theirs["messages"] = "messages"
    if formatting.value == "openai":
        conversion.differs(formatting, "no line about detailed thinking joins the system prompt")
    for theirs, ours in ours_by_theirs.items():
        name_column(conversion, dataset, ours, named(theirs))
    for theirs in _RECORDINGS:
        if named(theirs).value:
            conversion.unsupported(named(theirs), Reason.RECORDINGS, unless=TRAINING)
    tags = entry.section("tags")
    name_column(conversion, dataset, "role", tags.text("role_tag"))
    name_column(conversion, dataset, "content", tags.text("content_tag"))
    for tag, role in _ROLE_TAGS.items():
        check_roles(conversion, role, tags.raw(tag), tags.names(tag).value)


def _read_alpaca_prompt(
    conversion: Conversion,
    dataset: Dataset,
    prompt: Setting[str],
    query: Setting[str],
    history: Setting[str],
) -> None:
    """Builds the user's turn from the prompt and the query, with a line break if there are both."""
    if prompt.value and query.value:
        conversion.used(prompt, query)
        line_break = where_filled(prompt.value, where_filled(query.value, "\n"))
        template = column(prompt.value) + line_break + column(query.value)
        dataset.templates["prompt"] = template
    else:
        name_column(conversion, dataset, "prompt", prompt if prompt.value else query)
    conversion.used(history)
    if history.value == "history":
        dataset.other_fields.add("history")
    elif history.value:
        conversion.unsupported(history, "rename that field to history in the data")


def _put_max_samples(
    conversion: Conversion, limit: Setting[int], datasets: list[Dataset], key: str
) -> None:
    """Limits each hub dataset to its first records. A file with more records is unsupported."""
    if not limit.is_given:
        return
    conversion.no_effect(limit, "no source has more records")
    listed = [source for dataset in datasets for source in dataset.sources]
    if conversion.draft.is_given(key):
        listed = [conversion.value(key)]
    is_text = any("text" in dataset.columns for dataset in datasets)
    for source in listed:
        if isinstance(source, dict) and "[" not in source["split"]:
            source["split"] += f"[:{limit.value}]"
            conversion.used(limit)
            continue
        count = count_records(source, splits_lines=is_text)
        if count is None or count > limit.value:
            conversion.unsupported(limit, "a file is read whole, so cut it to that many records")


def _put_template(conversion: Conversion, keys: Keys) -> None:
    template = keys.text("template")
    if keys.text("stage").value == "pt":
        conversion.no_effect(template, "plain text has no template")
    elif template.value:
        reason = "the model's own chat template is used, with its own default system prompt"
        conversion.differs(template, f"{reason}. If that is another format, set chat_template")
    thinking = keys.switch("enable_thinking")
    if thinking.is_given:
        conversion.put("chat_template_kwargs", {"enable_thinking": thinking.value}, thinking)


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    steps.put_length_limit(conversion, keys.count("cutoff_len", 2048))
    packing = keys.switch("packing", default=keys.text("stage").value == "pt")
    neat = keys.switch("neat_packing")
    conversion.used(packing, neat)
    per_device = keys.count("per_device_train_batch_size", 8)
    accumulation = keys.count("gradient_accumulation_steps")
    ranks = steps.data_ranks(conversion, axes={}, replicas=[keys.integer("ray_num_workers")])
    steps.put_batch(conversion, per_device, accumulation, ranks, neat if neat.value else packing)
    steps.put_length(conversion, keys.number("num_train_epochs", 3), keys.integer("max_steps", -1))
    in_order = keys.switch("disable_shuffling")
    if in_order.is_given:
        conversion.put("data.instruct.shuffle", not in_order.value, in_order)


def _put_adapters(conversion: Conversion, keys: Keys) -> None:
    kind = keys.text("finetuning_type", "lora")
    conversion.put("lora.enable", kind.value != "full", kind)
    if kind.value not in ("lora", "full"):
        conversion.unsupported(kind, "only lora and full are supported")
    bits = keys.integer("quantization_bit")
    if bits.is_given:
        adapters.put_quantization(conversion, bits.value, bits)
    if not conversion.value("lora.enable"):
        adapters.ignore_adapter_keys(conversion, keys)
        return
    start = keys.text("adapter_name_or_path")
    if "," in start.value:
        conversion.unsupported(start, "a run starts from one adapter", unless="init_from")
    elif start.value:
        adapters.put_initial_adapter(conversion, start, map(keys.raw, _ADAPTER_KEYS.split()))
        return
    rank = keys.count("lora_rank", 8)
    conversion.copy("lora.rank", rank)
    conversion.copy("lora.alpha", keys.number("lora_alpha", 2 * rank.value))
    adapters.put_options(conversion, keys, "additional_target")
    targets = keys.names("lora_target", "all")
    names = [ALL_LINEAR] if targets.value == ["all"] else targets.value
    adapters.put_targets(conversion, names, targets)


def _put_images(conversion: Conversion, keys: Keys, datasets: list[Dataset]) -> None:
    with_images = [
        dataset
        for dataset in datasets
        if "images" in dataset.columns or dataset.other_fields & set(images.FIELDS)
    ]
    if not with_images:
        return
    folder = keys.text("media_dir", keys.text("dataset_dir", "data").value)
    for dataset in with_images:
        images.check_folder(conversion, dataset, folder)
    _put_pixel_limits(conversion, keys)
    switches = {"image_do_pan_and_scan": "do_pan_and_scan", "crop_to_patches": "crop_to_patches"}
    is_internvl = keys.text("template").value.startswith("intern")  # which crops by default here
    for theirs, ours in switches.items():
        switch = keys.switch(theirs)
        if switch.value or (is_internvl and ours == "crop_to_patches"):
            conversion.copy(f"processor_kwargs.{ours}", switch)
        else:
            conversion.no_effect(switch, "turned off")

    tower = keys.switch("freeze_vision_tower", default=True)
    projector = keys.switch("freeze_multi_modal_projector", default=True)
    conversion.used(tower, projector)
    if tower.value and projector.value:
        return
    unfrozen = projector if tower.value else tower
    if not conversion.value("lora.enable"):
        conversion.unsupported(unfrozen, images.NEVER_IN_FULL)
    elif tower.value:
        reason = "the projector takes adapters only together with the tower"
        conversion.unsupported(projector, reason, unless="lora.vision")
    else:
        conversion.put("lora.vision", True, tower)
        conversion.differs(tower, images.WHOLE_TOWER)


def _put_pixel_limits(conversion: Conversion, keys: Keys) -> None:
    """Converts the limits to which LLaMA-Factory scales an image before the processor sees it."""
    most = keys.count("image_max_pixels", _MOST_PIXELS)
    fewest = keys.count("image_min_pixels")
    kind = hf_trainer.model_config(conversion).get("model_type") or keys.text("template").value
    if _LIMITS_PIXELS.match(str(kind)):
        conversion.copy("processor_kwargs.max_pixels", most)
        conversion.copy_if_given("processor_kwargs.min_pixels", fewest)
        if fewest.is_given:
            conversion.differs(fewest, "it replaces the processor's own minimum, even a higher one")
        return
    for limit in (most, fewest):
        if limit.is_given:
            conversion.unsupported(limit, Reason.RESIZING, unless="processor_kwargs")
    if not most.is_given:
        reason = f"no image is first scaled down to {_MOST_PIXELS:,} pixels; see processor_kwargs"
        conversion.differs(most, reason)
