"""A config for `trl sft` or `trl dpo`, or a recipe of the alignment handbook."""

import json
from pathlib import Path

from finetune.converting import adapters, best_step, hf_trainer, leftovers, steps, trl_data
from finetune.converting.conversion import Conversion
from finetune.converting.leftovers import Known
from finetune.converting.original import Keys, Setting, shown
from finetune.converting.trl_objective import put_objective

# The model types in which PEFT adapts the queries and the values, unless it is told otherwise.
_ADAPTED_ALIKE = {
    *("llama", "llama4", "mistral", "mixtral", "qwen2", "qwen3", "stablelm", "opt"),
    *("gemma", "gemma2", "gemma3_text", "gemma4", "gptj", "gpt_neo"),
}
# Mixtures of experts for which PEFT has no default, so that it adapts only the named parameters.
_WITHOUT_A_DEFAULT = {
    *("gpt_oss", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "olmoe", "granitemoe", "llama4_text"),
}

_OWN = Known(
    harmless={
        leftovers.SPEED: """
            padding_free pad_token dataset_streaming streaming use_bnb_nested_quant
            bnb_4bit_quant_storage use_flash_attention_2 preprocessing_num_workers
            model_init_kwargs.attn_implementation model_init_kwargs.use_cache""",
        leftovers.LAYOUT: "ignore_bias_buffers model_init_kwargs.device_map",
        leftovers.EVALUATING: "eval_packing",
        leftovers.LOADING: "model_init_kwargs.trust_remote_code",
        "`seed` orders the data too": "shuffle_dataset dataset_mixture.seed",
        "environment variables are not copied": "env",
        "your flag names other data": "*datasets.columns",
    },
    lacking={
        leftovers.OBJECTIVES: """
            ld_alpha use_weighting sync_ref_model loss_weights reference_free reward_funcs
            num_generations desirable_weight undesirable_weight teacher_model_name_or_path""",
        leftovers.SELECTION: """
            datasets.fraction dataset_kwargs.skip_prepare_dataset max_completion_length
            dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token""",
    },
    usual={
        "truncation_mode": ("keep_start",),
        "lora_task_type": ("CAUSAL_LM",),
        "bnb_4bit_quant_type": ("nf4",),
        "f_divergence_type": ("reverse_kl",),
        "disable_dropout": (True,),
        "accelerator_config.split_batches": (False,),
    },
)
KNOWN = [_OWN, hf_trainer.KNOWN]


def convert(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_model(conversion, keys.text("model_name_or_path"), keys.text("model_revision"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "trainer_output"))
    datasets = trl_data.datasets_of(conversion, keys)
    fields = trl_data.fields_of(conversion, keys, datasets[0]) if datasets else set()
    is_supervised = put_objective(conversion, keys, fields) == "sft"
    trl_data.put_datasets(conversion, keys, datasets)
    _put_template(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys)
    _put_precision(conversion, keys)
    hf_trainer.put_optimizer(conversion, keys, "optim", 2e-5 if is_supervised else 1e-6)
    schedule = keys.text("lr_scheduler_type", "linear")
    hf_trainer.put_schedule(conversion, keys, schedule)
    hf_trainer.put_trainer_warm_up(conversion, keys, schedule)
    hf_trainer.put_recomputation(conversion, keys)
    hf_trainer.put_intervals(conversion, keys, default_logging=10)
    best_step.put_metrics(conversion, keys, logged=None)
    hf_trainer.put_the_rest(conversion, keys)


def _put_template(conversion: Conversion, keys: Keys) -> None:
    template = keys.text(keys.spelling("chat_template_path", "chat_template"))
    conversion.copy_if_given("chat_template", template)
    if keys.has("eos_token"):
        conversion.differs(keys.raw("eos_token"), "a turn ends as the chat template ends it")


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    if keys.has("max_prompt_length"):
        conversion.differs(keys.raw("max_prompt_length"), "only a sample's end is cut, at seq_len")
    conversion.no_effect(keys.raw("packing_strategy"), "samples are always packed whole")
    steps.put_batch(
        conversion,
        keys.count("per_device_train_batch_size", 8),
        keys.count("gradient_accumulation_steps"),
        steps.data_ranks(conversion, axes={}, replicas=[]),
        keys.switch("packing"),
    )
    limit = keys.count(keys.spelling("max_length", "max_seq_length"), 1024)
    if "max_length" in keys.values and not limit.is_given:
        steps.put_unlimited_length(conversion, limit)
    else:
        steps.put_length_limit(conversion, limit)
    steps.put_length(conversion, keys.number("num_train_epochs", 3), keys.whole("max_steps", -1))


def _put_adapters(conversion: Conversion, keys: Keys) -> None:
    uses_peft = keys.switch("use_peft")
    conversion.copy("lora.enable", uses_peft)
    adapters.put_bitsandbytes(conversion, keys)
    if not conversion.value("lora.enable"):
        adapters.ignore_adapter_keys(conversion, keys)
        return
    conversion.copy("lora.rank", keys.count("lora_r", 16))
    conversion.copy("lora.alpha", keys.number("lora_alpha", 32))
    adapters.put_dropout(conversion, keys.number("lora_dropout", 0.05))
    adapters.put_variants(conversion, keys.switch("use_rslora"), keys.switch("use_dora"))
    adapters.put_whole_modules(conversion, keys.names("lora_modules_to_save"))
    modules = adapters.module_names(conversion, keys, "lora_target_modules")
    experts = keys.names("lora_target_parameters")
    if modules.is_given:
        adapters.put_targets(conversion, modules.value + experts.value, modules, experts)
    else:
        _put_default_targets(conversion, modules, experts)


def _put_default_targets(
    conversion: Conversion, modules: Setting[list[str]], experts: Setting[list[str]]
) -> None:
    """PEFT adapts its default modules for the model's type, beside any named parameters."""
    model_type = _model_type(str(conversion.value("model_id_or_path")))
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
    elif model_type not in _ADAPTED_ALIKE:
        reason = f"PEFT's default for {shown(model_type)} is not known here"
        conversion.unsupported(modules, reason, unless="lora.targets")


def _model_type(model: str) -> str | None:
    """Reads it from a folder or from the hub's cache, since the converter fetches nothing."""
    from huggingface_hub import try_to_load_from_cache

    path = Path(model, "config.json")
    try:
        if not path.exists():
            name, _, revision = model.partition("@")
            path = Path(str(try_to_load_from_cache(name, path.name, revision=revision or None)))
        return str(json.loads(path.read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _put_precision(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_precision(conversion, {"bf16": "bfloat16", "fp16": "float16"}, keys)
    loading = keys.section("model_init_kwargs")
    holder = loading if loading.has("dtype", "torch_dtype") else keys
    stored = holder.text(holder.spelling("dtype", "torch_dtype"), "float32")
    mixed = keys.switch("bf16", default=True)
    if mixed.value or keys.switch("fp16").value:
        conversion.no_effect(stored, "frozen weights stay as they are stored")
    else:
        conversion.put("dtype", stored.value, mixed, stored)
