"""Imports a config for `trl sft`, `dpo` or `grpo`, or a recipe of the alignment handbook."""

import math
import os
import re
from dataclasses import replace
from typing import Any

from finetune.autoconfig.importers import adapters, grpo, hf_trainer, images, steps
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown
from finetune.autoconfig.importers.datasets import (
    EVALUATION,
    TRAINING,
    Dataset,
    locate,
    name_column,
    put_data,
    put_held_out_share,
    sample_of,
)
from finetune.data.records.prompt_completion import TURNS

_KINDS_BY_LOSS = {
    "nll": "sft",
    "chunked_nll": "sft",
    "sigmoid": "dpo",
    "robust": "dpo",
    "simpo": "simpo",
}
# TRL refuses a key that its trainer does not have. So each of these leaves only some trainers.
_TRAINERS_BY_KEYS = {
    """packing packing_strategy eval_packing assistant_only_loss completion_only_loss eos_token
    dataset_text_field dataset_kwargs shuffle_dataset max_seq_length""": {"sft"},
    """precompute_ref_log_probs precompute_ref_batch_size sync_ref_model f_divergence_type
    use_weighting loss_weights ld_alpha rpo_alpha""": {"dpo"},
    "beta max_prompt_length": {"dpo", "orpo"},
}
_OTHER_TRAINERS = {"cpo", "simpo", "kto", "grpo", "rloo", "ppo", "reward"}

_TURNS = {"messages", "conversations"}
_TEMPLATE_FIELDS = {"tools", "chat_template_kwargs", *images.FIELDS}

# The model types in which PEFT adapts the queries and the values, unless it is told otherwise.
_QUERY_VALUE_MODELS = {
    *("llama", "llama4", "mistral", "mixtral", "qwen2", "qwen3", "stablelm", "opt"),
    *("gemma", "gemma2", "gemma3_text", "gemma4", "gptj", "gpt_neo"),
}
# Mixtures of experts for which PEFT has no default, so that it adapts only the named parameters.
_WITHOUT_A_DEFAULT = {
    *("gpt_oss", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "olmoe", "granitemoe", "llama4_text"),
}

KNOWN = Known(
    harmless={
        Reason.SPEED: """
            padding_free pad_token dataset_streaming streaming use_bnb_nested_quant
            bnb_4bit_quant_storage use_flash_attention_2 preprocessing_num_workers
            model_init_kwargs.attn_implementation model_init_kwargs.use_cache""",
        Reason.LAYOUT: "ignore_bias_buffers model_init_kwargs.device_map",
        Reason.EVALUATING: "eval_packing",
        Reason.LOADING: "model_init_kwargs.trust_remote_code",
        "`seed` orders the data too": "shuffle_dataset dataset_mixture.seed",
        "environment variables are not copied": "env",
        "your flag names other data": "*datasets.columns",
    },
    unsupported={
        Reason.OBJECTIVES: """
            ld_alpha use_weighting sync_ref_model loss_weights reference_free
            desirable_weight undesirable_weight teacher_model_name_or_path""",
        Reason.SELECTION: """
            datasets.fraction dataset_kwargs.skip_prepare_dataset max_completion_length
            dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token""",
    },
    supported_values={
        "truncation_mode": ("keep_start",),
        "lora_task_type": ("CAUSAL_LM",),
        "bnb_4bit_quant_type": ("nf4",),
        "f_divergence_type": ("reverse_kl",),
        "disable_dropout": (True,),
        "accelerator_config.split_batches": (False,),
    },
)


def convert(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_model(conversion, keys.text("model_name_or_path"), keys.text("model_revision"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "trainer_output"))
    datasets = _datasets_of(conversion, keys)
    fields = _fields_of(conversion, keys, datasets[0]) if datasets else set()
    is_supervised = _put_objective(conversion, keys, fields) == "sft"
    _put_datasets(conversion, keys, datasets)
    _put_template(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys)
    # TRL's ORPO and SimPO trainers leave it to config.json, and its others add it by default.
    balances = Keys({}).switch("aux_loss", conversion.objective_kind not in ("orpo", "simpo"))
    hf_trainer.put_balancing(conversion, balances, keys.number("router_aux_loss_coef"))
    _put_images(conversion, keys, datasets)
    _put_precision(conversion, keys)
    hf_trainer.put_optimizer(conversion, keys, "optim", 2e-5 if is_supervised else 1e-6)
    schedule = keys.text("lr_scheduler_type", "linear")
    hf_trainer.put_schedule(conversion, keys, schedule)
    hf_trainer.put_trainer_warm_up(conversion, keys, schedule)
    hf_trainer.put_gradient_checkpointing(conversion, keys)
    hf_trainer.put_intervals(conversion, keys, default_logging=10)
    hf_trainer.put_metrics(conversion, keys, logged=None)
    hf_trainer.put_remaining_keys(conversion, keys)


def _is_for_grpo(conversion: Conversion, keys: Keys) -> bool:
    if conversion.draft.is_given("objective.kind"):
        return conversion.objective_kind == "grpo"
    names = f"{conversion.file.stem} {os.path.basename(keys.text('output_dir').value.rstrip('/'))}"
    words = set(re.split("[^a-z]+", names.lower()))
    if not keys.has("reward_funcs", "num_generations"):
        return words & {"sft", "dpo", "orpo", *_OTHER_TRAINERS} == {"grpo"}
    if others := words & {"rloo", "ppo", "dpo"}:  # their online trainers have these keys too
        reason = f"its name says that it is for {min(others)}, and it is converted as grpo"
        conversion.unsupported(keys.raw("loss_type"), reason)
    return True


def _put_objective(conversion: Conversion, keys: Keys, fields: set[str]) -> str:
    """Sets the objective and returns its kind. `fields` are the training data's, if known."""
    if _is_for_grpo(conversion, keys):
        conversion.put("objective.kind", "grpo", reason="as its keys or its name show")
        grpo.put_objective(conversion, keys)
        conversion.copy_if_given("chat_template_kwargs", keys.raw("chat_template_kwargs"))
        return "grpo"
    losses = keys.names("loss_type")
    loss = "+".join(losses.value)
    if loss in _KINDS_BY_LOSS:
        conversion.put("objective.kind", _KINDS_BY_LOSS[loss], losses)
    elif loss:
        conversion.put("objective.kind", "dpo" if keys.has("beta") else "sft", losses)
        conversion.unsupported(losses, f"shardtune has no {shown(loss)} loss")
    elif not conversion.draft.is_given("objective.kind"):
        _put_inferred_kind(conversion, keys, fields)

    kind = conversion.objective_kind
    if conversion.is_preference_objective:
        conversion.copy("objective.beta", keys.number("beta", 0.1))
    if kind == "simpo":
        conversion.copy("objective.margin", keys.number("simpo_gamma", 0.5))
        conversion.copy("objective.sft_weight", keys.number("cpo_alpha", 1.0))
    if kind == "dpo":
        conversion.copy_if_given("objective.sft_weight", keys.number("rpo_alpha"))
    hf_trainer.put_supervised_term(conversion, keys.count("per_device_train_batch_size", 8))
    smoothing = keys.number("label_smoothing")
    if kind == "simpo" or (kind == "dpo" and loss == "robust"):
        conversion.copy_if_given("objective.label_smoothing", smoothing)
    elif smoothing.value:
        conversion.unsupported(smoothing, "DPO is smoothed only as with loss_type: robust")
    else:
        conversion.no_effect(smoothing, "turned off")
    return kind


def _put_inferred_kind(conversion: Conversion, keys: Keys, fields: set[str]) -> None:
    """Infers the trainer from the keys and the data, or else from a file's or folder's name."""
    possible = {"sft", "dpo", "orpo"}
    for names, trainers in _TRAINERS_BY_KEYS.items():
        if keys.has(*names.split()) and possible & trainers:
            possible &= trainers
    if fields and len(possible) > 1:
        if "rejected" not in fields and "sft" in possible:
            possible = {"sft"}
        elif fields.isdisjoint((*TURNS, "text", "completion")):
            possible -= {"sft"}
    if len(possible) == 1:
        conversion.put("objective.kind", min(possible), reason="as its keys or its data show")
        return

    origin = keys.raw("loss_type")
    file = conversion.file
    names_by_place = {
        "the file's name": file.stem,
        "its folder's name": file.parent.name,
        "output_dir": os.path.basename(keys.text("output_dir").value.rstrip("/")),
    }
    for place, name in names_by_place.items():
        named = set(re.split("[^a-z]+", name.lower())) & {"sft", "dpo", "orpo", *_OTHER_TRAINERS}
        if len(named) == 1 and named <= possible:
            (kind,) = named
            conversion.put("objective.kind", kind, reason=f"as {place} says")
            reason = f"only {place} says that it is for {kind}"
            conversion.differs(origin, f"{reason}. If not, convert it with --objective.kind")
            return
        if named:
            break
    conversion.put("objective.kind", "sft" if "sft" in possible else "dpo", reason="a guess")
    conversion.unsupported(
        origin,
        f"nothing says whether the file is for {' or '.join(sorted(possible))}, and the defaults "
        "depend on it. Convert it again with --objective.kind",
    )


def _mixture(keys: Keys) -> Keys:
    return keys.section("dataset_mixture") if keys.has("dataset_mixture") else keys


def _datasets_of(conversion: Conversion, keys: Keys) -> list[Dataset]:
    """Returns the training datasets, and then the validation datasets."""
    evaluates = hf_trainer.evaluation_strategy(keys).value != "no"
    training_split = keys.text("dataset_train_split", "train")
    test_split = keys.text("dataset_test_split", "test")
    name = keys.text("dataset_name")
    config = keys.text("dataset_config")
    mixture = _mixture(keys)
    training = []
    held_out = []
    if mixture.has("datasets"):
        training = [_entry(conversion, entry) for entry in mixture.sections("datasets")]
    elif keys.has("dataset_mixer"):
        training = _mixer(conversion, keys, "train")
        held_out = _mixer(conversion, keys, "test")
    elif name.value:
        training = [locate(conversion, name, training_split, config)]
        if evaluates:
            held_out = [locate(conversion, name, test_split, config, key=EVALUATION)]
    for setting in (name, config, training_split, test_split):
        conversion.no_effect(setting, "TRL does not read it either, beside the other keys")
    return training + held_out


def _entry(conversion: Conversion, entry: Keys) -> Dataset:
    """Reads an entry of a mixture. The handbook has `id` and `config` for `path` and `name`."""
    path = entry.required_text(entry.first_given("path", "id"))
    config = entry.text(entry.first_given("name", "config"))
    split = _sliced_split(conversion, entry.text("split", "train"), entry.number("weight", 1))
    return locate(conversion, path, split, config, entry)


def _mixer(conversion: Conversion, keys: Keys, purpose: str) -> list[Dataset]:
    """Reads the handbook's `dataset_mixer`: a share for each dataset, and splits for them all."""
    shares = keys.section("dataset_mixer")
    splits = keys.names("dataset_splits", "train,test")
    datasets = []
    for name in shares.values:
        share = shares.number(name, 1)
        for split_name in splits.value:
            if purpose not in split_name:
                continue
            split = Setting(splits.path, split_name, splits.is_given)
            if purpose == "train":
                split = _sliced_split(conversion, split, share)
            path = Setting(share.path, str(name), is_given=True)
            key = TRAINING if purpose == "train" else EVALUATION
            config = Keys({}).text("config")
            datasets.append(locate(conversion, path, split, config, key=key))
    return datasets


def _sliced_split(
    conversion: Conversion, split: Setting[str], share: Setting[float]
) -> Setting[str]:
    """Slices a split by the handbook's weight, which is the share of the dataset that is kept."""
    conversion.used(share)
    if share.value == 1:
        return split
    percent = round(100 * share.value)
    if "[" in split.value or not 0 < percent < 100 or not math.isclose(percent, 100 * share.value):
        conversion.unsupported(share, "only whole percents of a split can be kept", unless=TRAINING)
        return split
    conversion.differs(share, "the first records are kept, and not a random choice")
    return replace(split, value=f"{split.value}[:{percent}%]")


def _first_record(conversion: Conversion, dataset: Dataset) -> dict[str, Any]:
    """Returns the record by which TRL decides the dataset's form, if it can be read here."""
    records = [record for _, record in sample_of(conversion, dataset)]
    return records[0] if records and isinstance(records[0], dict) else {}


def _selected_columns(conversion: Conversion, keys: Keys, dataset: Dataset) -> set[str]:
    """Returns the only columns that a mixture keeps of the dataset, if it lists them."""
    for entry in _mixture(keys).sections("datasets"):
        if entry.path == dataset.origin.path[:-1] and not conversion.draft.is_given(dataset.key):
            conversion.used(entry.names("columns"))
            return set(entry.names("columns").value)
    return set()


def _fields_of(conversion: Conversion, keys: Keys, dataset: Dataset) -> set[str]:
    """Returns the fields that TRL's trainer gets. It is empty where they are not known."""
    return _selected_columns(conversion, keys, dataset) or set(_first_record(conversion, dataset))


def _put_datasets(conversion: Conversion, keys: Keys, datasets: list[Dataset]) -> None:
    for dataset in datasets:
        fields = _fields_of(conversion, keys, dataset)
        if conversion.objective_kind == "grpo":
            grpo.read_prompts(conversion, dataset)
            continue
        if conversion.is_preference_objective:
            dataset.other_fields = {"prompt", "chosen", "rejected", *_TEMPLATE_FIELDS}
        else:
            _read_supervised(conversion, keys, dataset, fields)
        if selected := _selected_columns(conversion, keys, dataset):
            dataset.other_fields &= selected
        answer = "chosen" if conversion.is_preference_objective else "completion"
        is_a_list = isinstance(_first_record(conversion, dataset).get(answer), list)
        if answer in dataset.other_fields and not is_a_list:
            reason = "a prompt and an answer that are text go through any chat template here"
            conversion.differs(dataset.origin, reason)
    put_data(conversion, keys.raw("dataset_name"), datasets)
    put_held_out_share(conversion, _mixture(keys).number("test_split_size"))


def _read_supervised(
    conversion: Conversion, keys: Keys, dataset: Dataset, fields: set[str]
) -> None:
    """Chooses the fields as SFTTrainer does: prompt and completion, else messages, else text."""
    answers_only = keys.switch("assistant_only_loss")
    completion_only = keys.switch("completion_only_loss", default=True)
    text = keys.text("dataset_text_field", "text")
    for setting in (answers_only, completion_only, text):
        conversion.no_effect(setting, "it is not for records of this form")

    if {"prompt", "completion"} <= fields:
        dataset.columns = {"prompt": "prompt", "completion": "completion"}
        dataset.other_fields = {"completion", *_TEMPLATE_FIELDS}
    elif fields & _TURNS:
        dataset.other_fields = _TURNS | _TEMPLATE_FIELDS
    elif fields or (text.is_given and text.value not in _TURNS and not answers_only.value):
        name_column(conversion, dataset, "text", text)
        return
    else:
        dataset.other_fields = {"prompt", "completion", "text", *_TURNS, *_TEMPLATE_FIELDS}
        reason = "if the data is plain text, a longer one is split, and all its pieces are trained"
        conversion.differs(keys.raw(keys.first_given("max_length", "max_seq_length")), reason)

    if answers_only.value:
        dataset.train_on_prompts = replace(answers_only, value=False)
    elif not completion_only.value:
        dataset.train_on_prompts = replace(completion_only, value=True)
    else:
        conversion.used(completion_only)
        dataset.train_on_prompts = Setting(answers_only.path, "messages", answers_only.is_given)


def _put_template(conversion: Conversion, keys: Keys) -> None:
    template = keys.text(keys.first_given("chat_template_path", "chat_template"))
    conversion.copy_if_given("chat_template", template)
    if keys.has("eos_token"):
        conversion.differs(keys.raw("eos_token"), "a turn ends as the chat template ends it")


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    per_device = keys.count("per_device_train_batch_size", 8)
    accumulation = keys.count("gradient_accumulation_steps")
    ranks = steps.data_ranks(conversion, axes={}, replicas=[])
    is_grpo = conversion.objective_kind == "grpo"
    if keys.has("max_prompt_length"):
        reason = "no prompt is cut" if is_grpo else "only a sample's end is cut, at seq_len"
        conversion.differs(keys.raw("max_prompt_length"), reason)
    if is_grpo:
        grpo.put_batch(conversion, keys, per_device, accumulation, ranks)
    else:
        conversion.no_effect(keys.raw("packing_strategy"), "samples are always packed whole")
        steps.put_batch(conversion, per_device, accumulation, ranks, keys.switch("packing"))
        limit = keys.count(keys.first_given("max_length", "max_seq_length"), 1024)
        if "max_length" in keys.values and not limit.is_given:
            steps.put_unlimited_length(conversion, limit)
        else:
            steps.put_length_limit(conversion, limit)
    steps.put_length(conversion, keys.number("num_train_epochs", 3), keys.integer("max_steps", -1))


def _put_adapters(conversion: Conversion, keys: Keys) -> None:
    uses_peft = keys.switch("use_peft")
    conversion.copy("lora.enable", uses_peft)
    adapters.put_bitsandbytes(conversion, keys)
    if not conversion.value("lora.enable"):
        adapters.ignore_adapter_keys(conversion, keys)
        return
    conversion.copy("lora.rank", keys.count("lora_r", 16))
    conversion.copy("lora.alpha", keys.number("lora_alpha", 32))
    adapters.put_options(conversion, keys, "lora_modules_to_save", default_dropout=0.05)
    modules = adapters.module_names(conversion, keys, "lora_target_modules")
    experts = keys.names("lora_target_parameters")
    if modules.is_given:
        adapters.put_targets(conversion, modules.value + experts.value, modules, experts)
    else:
        _put_default_targets(conversion, modules, experts)


def _put_images(conversion: Conversion, keys: Keys, datasets: list[Dataset]) -> None:
    """Converts what TRL does where the records have images, which no key of its config shows."""
    targets = keys.raw("lora_target_modules")
    with_images = [dataset for dataset in datasets if images.has_images(conversion, dataset)]
    for dataset in with_images:
        images.check_folder(conversion, dataset, Keys({}).text("folder"))
    if conversion.value("lora.enable") and adapters.spares_the_tower(targets):
        return
    if with_images:
        images.put_tower(conversion, keys.raw("use_peft"), targets)
        return
    unread = [dataset for dataset in datasets if not sample_of(conversion, dataset)]
    is_settled = conversion.draft.is_given("lora.vision")
    if unread and not is_settled and "vision_config" in hf_trainer.model_config(conversion):
        reason = f"if it has images, the original may train the tower too; {images.WHOLE_TOWER}"
        conversion.differs(unread[0].origin, reason)


def _put_default_targets(
    conversion: Conversion, modules: Setting[list[str]], experts: Setting[list[str]]
) -> None:
    """Sets PEFT's default targets for the model's type, beside any named parameters."""
    model_type = hf_trainer.model_config(conversion).get("model_type")
    model_type = model_type and str(model_type)
    if experts.value and model_type in _WITHOUT_A_DEFAULT:
        adapters.put_targets(conversion, experts.value, experts)
        return
    names = [adapters.QUERY, adapters.VALUE, *experts.value]
    adapters.put_targets(conversion, names, modules, experts)
    if conversion.draft.is_given("lora.targets"):
        return
    if model_type is None:
        reason = "PEFT's default is taken to be the queries and values, as in Llama, Qwen and Gemma"
        if experts.value:
            reason += ". For gpt-oss and Qwen's mixtures it has none, so remove those two"
        conversion.differs(modules, reason)
    elif model_type not in _QUERY_VALUE_MODELS:
        reason = f"PEFT's default for {shown(model_type)} is not known here"
        conversion.unsupported(modules, reason, unless="lora.targets")


def _put_precision(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_precision(conversion, {"bf16": "bfloat16", "fp16": "float16"}, keys)
    loading = keys.section("model_init_kwargs")
    holder = loading if loading.has("dtype", "torch_dtype") else keys
    stored = holder.text(holder.first_given("dtype", "torch_dtype"), "float32")
    mixed = keys.switch("bf16", default=True)
    if mixed.value or keys.switch("fp16").value:
        conversion.no_effect(stored, "frozen weights stay as they are stored")
    else:
        conversion.put("dtype", stored.value, mixed, stored)
