"""Imports an Axolotl config, with its datasets and its chat template."""

import math
from dataclasses import replace

from finetune.autoconfig.importers import adapters, grpo, hf_trainer, images, steps
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown
from finetune.autoconfig.importers.datasets import (
    EVALUATION,
    TRAINING,
    Dataset,
    alpaca,
    check_roles,
    column,
    constant,
    from_format,
    locate,
    name_column,
    put_data,
    put_held_out_share,
    where_empty,
    where_filled,
)
from finetune.errors import UserError
from model.lora import ALL_LINEAR

_CHAT_TYPES = ("chat_template", "chat_template.default", "chat_template.argilla_chat")
_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_thinking": "reasoning",
    "message_field_role": "role",
    "message_field_content": "content",
}
_PREFERENCE_FIELDS = {"field_chosen": "chosen", "field_rejected": "rejected"}
_IN_A_CHAT = "the prompt has the same words, but is a user's turn if the model has a chat template"

_HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "swanlab", "expert_parallel")
_DTYPES = {
    "bf16": "bfloat16",
    "bfloat16": "bfloat16",
    "fp16": "float16",
    "float16": "float16",
    "float32": "float32",
}
_ADAPTER_KEYS = """
    lora_r lora_alpha lora_dropout peft_use_rslora peft_use_dora lora_modules_to_save
    lora_target_modules lora_target_parameters lora_target_linear"""
_GENERATION_METRICS = "sacrebleu,comet,ter,chrf,perplexity"
_WARM_UP_SHARE = 0.03
_LONGEST_DEFAULT_WARM_UP = 100

KNOWN = Known(
    harmless={
        Reason.SPEED: """
            flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention
            flex_attention flex_attn_* eager_attention sdpa_varlen fused_attn_kernel
            gemma4_hybrid_attn_impl lora_*_kernel cut_cross_entropy chunked_cross_entropy*
            use_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation
            tiled_mlp* llama4_linearized_experts pad_to_sequence_len batch_flattening
            sample_packing_* multipack_real_batches dataset_prepared_path dataset_processes
            dataset_keep_in_memory skip_prepare_dataset gc_steps gc_collect_steps layer_offloading
            selective_checkpointing experimental_skip_move_to_device torchdistx_path lora_on_cpu
            qlora_sharded_model_loading gpu_memory_limit max_memory embeddings_skip_upcast
            bnb_config_kwargs.bnb_4bit_use_double_quant bnb_config_kwargs.bnb_4bit_quant_storage
            special_tokens.pad_token dpo_use_liger_kernel dpo_padding_free torch_dtype
            quantize_moe_experts""",
        Reason.LAYOUT: """
            device device_map world_size use_ray ray_run_name resources_per_worker
            expert_parallel_* ring_attn_func heads_k_stride deepcompile""",
        Reason.LOGGING: """
            wandb_* use_wandb use_tensorboard use_mlflow mlflow_* hf_mlflow_* comet_* use_comet
            use_otel_metrics otel_* profiler_* include_tkps strict gradio_*""",
        Reason.SAVING: """
            save_first_step auto_resume_from_checkpoints push_dataset_to_hub dynamic_checkpoint""",
        Reason.EVALUATING: """
            eval_batch_size eval_sample_packing eval_table_size eval_max_new_tokens
            do_bench_eval bench_* eval_sequence_len
            generate_samples generation_* num_generation_samples""",
        Reason.LOADING: """
            model_type tokenizer_type tokenizer_use_fast tokenizer_legacy is_*_derived_model
            lora_fan_in_fan_out *datasets.trust_remote_code *datasets.ds_type
            *datasets.template_thinking_key model_quantization_config_kwargs.dequantize""",
        "the chat template shows how a turn ends": "eot_tokens",
        "shardtune samples with its own engine, from the weights that train": "vllm",
        "no image is read": "freeze_mm_modules processor_kwargs image_size",
        Reason.RESIZING: "image_resize_algorithm",
        "a run stops only when its loss is not finite": "loss_watchdog_*",
    },
    unsupported={
        Reason.NEW_TOKENS: """
            tokens special_tokens.additional_special_tokens added_tokens_overrides
            resize_token_embeddings_to_32x fix_untrained_tokens""",
        Reason.ADAPTERS: """
            peft peft_layers_* peft_layer_replication peft_trainable_token_indices relora*
            jagged_restart_* lora_rank_pattern lora_alpha_pattern lora_exclude_modules
            unfrozen_parameters lisa_*""",
        Reason.OPTIMIZERS: """
            lr_groups lr_quadratic_warmup cosine_constant_lr_ratio embedding_lr_scale""",
        Reason.OBJECTIVES: """
            ebft kto_* rl_beta reward_model process_reward_model dpo_use_weighting
            dpo_loss_weights dpo_label_smoothing use_eaft""",
        Reason.SELECTION: """
            dataset_exact_deduplication min_sample_len default_system_message pretraining_dataset
            *datasets.drop_system_message *datasets.shards* *datasets.input_transform
            *datasets.split_thinking *datasets.message_field_training*""",
        "training does not simulate or read this quantisation": "gptq* qat fp8 nvfp4_* dsv4_fp4_*",
    },
    supported_values={
        "peft_init_lora_weights": (True,),
        "dpo_loss_type": ("sigmoid", ["sigmoid"]),
        "shuffle_merged_datasets": (True,),
        "model_quantization_config": ("Mxfp4Config",),
        "bnb_config_kwargs.bnb_4bit_quant_type": ("nf4",),
        "datasets.roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"]),
        "datasets.train_on_eos": ("turn",),
        "datasets.train_on_eot": ("turn",),
    },
)


def convert(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_model(conversion, keys.text("base_model"), keys.text("revision_of_model"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "./model-out"))
    _put_objective(conversion, keys)
    _put_datasets(conversion, keys)
    _put_template(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys)
    overrides = keys.section(keys.first_given("model_config", "overrides_of_model_config"))
    hf_trainer.put_balancing(
        conversion,
        overrides.switch("output_router_logits"),
        overrides.number("router_aux_loss_coef"),
    )
    _put_images(conversion, keys)
    _put_optimizer(conversion, keys)
    hf_trainer.put_precision(conversion, _DTYPES, keys)
    hf_trainer.put_gradient_checkpointing(conversion, keys)
    _put_intervals(conversion, keys)
    _put_metrics(conversion, keys)
    _put_trackers(conversion, keys)
    _check_plugins(conversion, keys.names("plugins"))
    hf_trainer.put_remaining_keys(conversion, keys)


def _put_objective(conversion: Conversion, keys: Keys) -> None:
    method = keys.text("rl")
    if not method.value:
        return
    if method.value == "grpo":
        conversion.copy("objective.kind", method)
        conversion.copy_if_given("objective.beta", keys.number("rl_beta"))
        grpo.put_objective(conversion, keys.section("trl"))  # whose beta comes first
        return
    if method.value not in ("dpo", "orpo", "simpo"):
        conversion.unsupported(method, f"shardtune has no {shown(method.value)} objective")
        return
    conversion.copy("objective.kind", method)
    beta = keys.number(keys.first_given("rl_beta", "dpo_beta", "orpo_alpha"), 0.1)
    conversion.copy("objective.beta", beta)
    if method.value == "simpo":
        conversion.copy("objective.margin", keys.number("simpo_gamma", 0.5))
        conversion.copy("objective.sft_weight", keys.number("cpo_alpha", 1.0))
    hf_trainer.put_supervised_term(conversion, keys.count("micro_batch_size"))


def _put_datasets(conversion: Conversion, keys: Keys) -> None:
    on_inputs = keys.switch("train_on_inputs")
    conversion.no_effect(on_inputs, "it applies only to supervised tuning on conversations")
    datasets = []
    for name, key in (("datasets", TRAINING), ("test_datasets", EVALUATION)):
        for entry in keys.sections(name):
            dataset = _dataset(conversion, entry, key)
            datasets.append(dataset)
            if keys.has("processor_type") and dataset.fields_read:
                dataset.other_fields.update(images.FIELDS)
                images.check_folder(conversion, dataset, Keys({}).text("folder"))
            if conversion.is_preference_objective or conversion.objective_kind == "grpo":
                continue
            dataset.train_on_prompts = on_inputs
            if on_inputs.value and entry.raw("type").value in _CHAT_TYPES:
                conversion.differs(on_inputs, "the turns' headers are trained too")
    put_data(conversion, keys.raw("datasets"), datasets)
    put_held_out_share(conversion, keys.number("val_set_size"))
    in_order = keys.switch("curriculum_sampling")
    if in_order.is_given:
        conversion.put("data.instruct.shuffle", not in_order.value, in_order)


def _dataset(conversion: Conversion, entry: Keys, key: str) -> Dataset:
    path = entry.required_text("path")
    split = entry.text("split", "train" if key == TRAINING else "test")
    place = Keys(entry.values | {"data_dir": None}, entry.path)  # Axolotl has no data_dir.
    dataset = locate(conversion, path, split, entry.text("name"), place, key)
    if conversion.objective_kind == "grpo":
        if (kind := entry.raw("type")).value:
            reason = "its transform is not run; write it as a function of one record"
            conversion.unsupported(kind, reason, unless="data.map")
        else:
            grpo.read_prompts(conversion, dataset)
        return dataset
    fields = _FIELDS | (_PREFERENCE_FIELDS if conversion.is_preference_objective else {})
    for theirs, ours in fields.items():
        name_column(conversion, dataset, ours, entry.text(theirs))
    in_a_message = entry.section("message_property_mappings")
    for name in ("role", "content"):
        name_column(conversion, dataset, name, in_a_message.text(name))
    roles = entry.section("roles")
    for role in ("system", "user", "assistant", "tool"):
        check_roles(conversion, role, roles.raw(role), roles.names(role).value)
    _check_template_name(conversion, entry)

    if not isinstance(entry.raw("type").value, dict):
        _read_named_type(conversion, dataset, entry)
        return dataset
    if conversion.is_preference_objective:
        _read_custom_preferences(conversion, dataset, entry.section("type"))
    else:
        _read_custom_type(conversion, dataset, entry.section("type"))
    # The note is the path's, since one for the whole type would hide any unknown key in it.
    conversion.differs(path, _IN_A_CHAT)
    return dataset


def _read_named_type(conversion: Conversion, dataset: Dataset, entry: Keys) -> None:
    kind = entry.text("type")
    conversion.used(kind)
    is_orpo = conversion.objective_kind == "orpo"
    if kind.value in _CHAT_TYPES or (is_orpo and kind.value == "chat_template.argilla"):
        usual = {"messages", "tools", "system", "chat_template_kwargs"}
        if conversion.is_preference_objective:
            usual = {"messages", "chosen", "rejected", *(("prompt", "system") if is_orpo else ())}
        dataset.other_fields |= usual - dataset.columns.keys()
    elif kind.value == "completion":
        name_column(conversion, dataset, "text", entry.text("field", "text"))
    elif kind.value.partition(":")[0] == "alpaca":
        dataset.templates["prompt"] = alpaca("instruction", "input")
        dataset.columns["completion"] = "output"
        has_the_usual_style = kind.value in ("alpaca", "alpaca:instruct")
        other_style = "the prompt is in Alpaca's usual words, and in any chat template of the model"
        conversion.differs(kind, _IN_A_CHAT if has_the_usual_style else other_style)
    elif kind.value:
        conversion.unsupported(kind, f"{shown(kind.value)} is not known; {Reason.SELECTION}")
    else:
        conversion.unsupported(kind, "without it the data is tokens, and shardtune reads text")


def _custom_columns(conversion: Conversion, custom: Keys, *fields: str) -> dict[str, str]:
    """Returns the column for each field of a format, which has the field's name unless given."""
    settings = {field: custom.text(f"field_{field}", field) for field in fields}
    conversion.used(*settings.values())
    return {field: setting.value for field, setting in settings.items()}


def _read_custom_type(conversion: Conversion, dataset: Dataset, custom: Keys) -> None:
    """Builds the prompt's template: the system prompt, then the format with or without input."""
    columns = _custom_columns(conversion, custom, "instruction", "input")
    system = _custom_columns(conversion, custom, "system")
    system_format = custom.text("system_format", "{system}")
    usual_system = custom.text("system_prompt")
    with_input = custom.text("format", "{instruction} {input} ")
    without_input = custom.text("no_input_format", "{instruction} ")
    conversion.used(system_format, usual_system, with_input, without_input)

    prompt = where_filled(system["system"], from_format(system_format, system))
    if usual_system.value:
        text = system_format.value.format(system=usual_system.value)
        prompt += where_empty(system["system"], constant(text))
    prompt += where_filled(columns["input"], from_format(with_input, columns))
    instruction = {"instruction": columns["instruction"]}
    prompt += where_empty(columns["input"], from_format(without_input, instruction))
    dataset.templates["prompt"] = prompt
    name_column(conversion, dataset, "completion", custom.text("field_output", "output"))


def _read_custom_preferences(conversion: Conversion, dataset: Dataset, custom: Keys) -> None:
    columns = _custom_columns(conversion, custom, "prompt", "system")
    prompt_format = custom.text("prompt_format", "{prompt}")
    conversion.used(prompt_format)
    dataset.templates["prompt"] = from_format(prompt_format, columns)
    for side in ("chosen", "rejected"):
        name_column(conversion, dataset, side, custom.text(f"field_{side}", side))
        side_format = custom.text(f"{side}_format", column(side))
        conversion.used(side_format)
        if side_format.value != column(side):
            conversion.unsupported(side_format, "no text is added to an answer; put it in the data")


def _put_template(conversion: Conversion, keys: Keys) -> None:
    conversion.copy_if_given("chat_template", keys.text("chat_template_jinja"))
    conversion.copy_if_given("chat_template_kwargs", keys.raw("chat_template_kwargs"))
    _check_template_name(conversion, keys)
    uses_mistral = keys.switch("tokenizer_use_mistral_common")
    if uses_mistral.is_given:
        conversion.put("tokenizer", "mistral" if uses_mistral.value else "hf", uses_mistral)
    for name in ("bos_token", "eos_token", "unk_token"):
        token = keys.section("special_tokens").raw(name)
        if token.is_given:
            conversion.differs(token, "the tokenizer's own special tokens are used")


def _check_template_name(conversion: Conversion, keys: Keys) -> None:
    name = keys.text("chat_template", "tokenizer_default")
    if name.value in ("tokenizer_default", "jinja") or conversion.value("chat_template"):
        conversion.used(name)
    else:
        reason = f"the model's own template is used. If that is not {shown(name.value)}"
        conversion.differs(name, f"{reason}, set chat_template")


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    is_grpo = conversion.objective_kind == "grpo"
    limit = keys.count("sequence_len", 512)
    excess = keys.text("excess_length_strategy", "drop")
    is_unlimited = keys.has("processor_type") and keys.switch("skip_prepare_dataset").value
    if is_unlimited:
        for setting in (limit, excess):
            conversion.no_effect(setting, "Axolotl cuts and drops no sample with a processor")
    else:
        conversion.copy("seq_len", limit)
        too_long = {"drop": "skip", "raise": "stop"}.get(excess.value, excess.value)
        if is_grpo and too_long == "truncate":
            too_long = "skip"
            reason = "a longer prompt is left out, since it can't be answered cut"
            conversion.differs(excess, reason)
        conversion.put("data.too_long", too_long, excess)

    per_device = keys.count("micro_batch_size")
    accumulation = keys.count("gradient_accumulation_steps")
    batch_size = keys.count("batch_size")
    if batch_size.is_given and not accumulation.is_given:
        accumulation = replace(batch_size, value=max(batch_size.value // per_device.value, 1))
    conversion.no_effect(batch_size, "gradient_accumulation_steps takes its place")
    context = keys.count(keys.first_given("context_parallel_size", "sequence_parallel_degree"))
    axes = {"tensor": keys.count("tensor_parallel_size"), "context": context}
    replicas = [keys.integer("dp_shard_size"), keys.integer("dp_replicate_size")]
    if keys.switch("use_ray").value and not keys.has("dp_shard_size", "dp_replicate_size"):
        replicas = [keys.integer("ray_num_workers")]
    conversion.no_effect(keys.raw("ray_num_workers"), Reason.LAYOUT)
    ranks = steps.data_ranks(conversion, axes, replicas)
    if is_grpo:
        grpo.put_batch(conversion, keys.section("trl"), per_device, accumulation, ranks)
        conversion.no_effect(keys.raw("sample_packing"), "samples are always packed whole")
    else:
        steps.put_batch(conversion, per_device, accumulation, ranks, keys.switch("sample_packing"))
    if is_unlimited:
        steps.put_unlimited_length(conversion, limit)
    if ranks > 1 and not conversion.is_preference_objective and not is_grpo:
        reason = "the loss is the mean over all devices' targets, and not of each device's own mean"
        conversion.differs(keys.raw("average_tokens_across_devices"), reason)
    steps.put_length(conversion, keys.number("num_epochs", 1), keys.integer("max_steps"))


def _put_adapters(conversion: Conversion, keys: Keys) -> None:
    kind = keys.text("adapter")
    conversion.put("lora.enable", bool(kind.value), kind)
    if kind.value not in ("", "lora", "qlora"):
        conversion.unsupported(kind, Reason.ADAPTERS)
    adapters.put_bitsandbytes(conversion, keys)
    if not conversion.value("lora.enable"):
        adapters.ignore_adapter_keys(conversion, keys)
        return
    start = keys.text("lora_model_dir")
    if start.value:
        adapters.put_initial_adapter(conversion, start, map(keys.raw, _ADAPTER_KEYS.split()))
        return
    for ours, theirs in (("lora.rank", "lora_r"), ("lora.alpha", "lora_alpha")):
        conversion.copy_if_given(ours, keys.number(theirs))
        if not keys.has(theirs):
            conversion.unsupported(keys.raw(theirs), "it is missing, and has no default", ours)
    adapters.put_options(conversion, keys, "lora_modules_to_save", prefix="peft_")

    modules = adapters.module_names(conversion, keys, "lora_target_modules")
    experts = keys.names("lora_target_parameters")
    every_layer = keys.switch("lora_target_linear")
    names = modules.value + experts.value
    if every_layer.value:
        names.append(ALL_LINEAR)
    if not names and not modules.is_given:
        conversion.unsupported(modules, "no module is named", unless="lora.targets")
    conversion.used(experts, every_layer)
    adapters.put_targets(conversion, names, modules, experts, every_layer)


def _put_images(conversion: Conversion, keys: Keys) -> None:
    processor = keys.text("processor_type")
    if not processor.value:
        return
    conversion.no_effect(processor, Reason.LOADING)
    if processor.value == "VoxtralProcessor":
        conversion.unsupported(processor, Reason.RECORDINGS)
    conversion.copy_if_given("processor_kwargs", keys.raw("processor_kwargs"))
    if keys.has("image_size"):
        conversion.unsupported(keys.raw("image_size"), Reason.RESIZING, unless="processor_kwargs")
    frozen = keys.switch("freeze_mm_modules")
    conversion.used(frozen)
    targets = keys.raw("lora_target_modules")
    is_spared = adapters.spares_the_tower(targets) and not keys.switch("lora_target_linear").value
    if not frozen.value and not (is_spared and conversion.value("lora.enable")):
        images.put_tower(conversion, frozen, targets)


def _put_optimizer(conversion: Conversion, keys: Keys) -> None:
    if not keys.has("learning_rate") and not conversion.draft.is_given("optim.lr"):
        raise UserError("learning_rate is missing, and has no default. Add it, or give --optim.lr.")
    hf_trainer.put_optimizer(conversion, keys, "optimizer", default_lr=0)
    if conversion.value("lora.train_embeddings") or not conversion.value("lora.enable"):
        conversion.copy_if_given("optim.embedding_lr", keys.number("embedding_lr"))
    conversion.no_effect(keys.raw("embedding_lr"), "the embedding is not trained")
    schedule = keys.text("lr_scheduler", "cosine")
    hf_trainer.put_schedule(conversion, keys, schedule)
    floor = keys.number("cosine_min_lr_ratio")
    if floor.is_given and schedule.value == "cosine":
        hf_trainer.put_min_lr_ratio(conversion, floor.value, floor)
    if schedule.value == "constant":
        hf_trainer.put_trainer_warm_up(conversion, keys, schedule)
    else:
        _put_warm_up(conversion, keys)


def _steps_for_warm_up(conversion: Conversion, keys: Keys) -> int | None:
    """Returns the number of steps of which Axolotl's warm-up is a share, if it is known.

    They are the steps of num_epochs, even in a run that continues to a larger max_steps.
    """
    size = conversion.value("records_per_step")
    has_length_flag = conversion.draft.is_given("max_steps", "num_epochs")
    if has_length_flag or not conversion.records or not isinstance(size, int) or size < 1:
        return steps.total_steps(conversion)
    epochs = keys.number("num_epochs", 1).value
    total = math.ceil(conversion.records * epochs / size)
    most = keys.integer("max_steps").value
    return min(total, most) if most > 0 and not conversion.is_preference_objective else total


def _put_warm_up(conversion: Conversion, keys: Keys) -> None:
    count = keys.number("warmup_steps")
    share = keys.number("warmup_ratio", _WARM_UP_SHARE)
    total = _steps_for_warm_up(conversion, keys)
    if count.is_given:
        length = count.value
        conversion.no_effect(share, "warmup_steps takes its place")
    elif total:
        length = int(share.value * total)
        if not share.is_given:
            length = min(length, _LONGEST_DEFAULT_WARM_UP)
        if not steps.steps_in_an_epoch(conversion):
            reason = "the warm-up is a share of max_steps; Axolotl's is shorter if num_epochs is"
            conversion.differs(share, reason)
    else:
        length = share.value
        if not share.is_given:
            conversion.differs(share, "Axolotl's default also ends after 100 steps at most")
    if length == 1:
        length = 2  # as Axolotl makes it
    hf_trainer.put_warm_up(conversion, length, count if count.is_given else share)


def _put_intervals(conversion: Conversion, keys: Keys) -> None:
    if keys.has("logging_steps"):
        logging = keys.number("logging_steps")
        steps.put_interval(conversion, "log_freq", logging.value, logging)
    in_an_epoch = steps.steps_in_an_epoch(conversion)
    for key, action in (("eval_freq", "eval"), ("ckpt_freq", "save")):
        times = keys.number(f"{action}s_per_epoch")
        interval = keys.number(f"{action}_steps")
        strategy = hf_trainer.strategy(keys, f"{action}_strategy", "epoch")
        if times.value > 0:
            apart = max(round(in_an_epoch / times.value), 1) if in_an_epoch else None
            steps.put_interval(conversion, key, apart, times, interval, strategy)
        elif interval.value:
            steps.put_interval(conversion, key, interval.value, interval, strategy)
        else:
            hf_trainer.put_interval(conversion, key, strategy, interval)
        conversion.no_effect(times, "turned off")
    steps.put_early_stopping(conversion, keys, "early_stopping_patience")


def _put_metrics(conversion: Conversion, keys: Keys) -> None:
    generates = keys.switch("do_causal_lm_eval")
    names = keys.names("eval_causal_lm_metrics", _GENERATION_METRICS)
    conversion.used(generates)
    conversion.no_effect(names, "do_causal_lm_eval is off")
    hf_trainer.put_metrics(conversion, keys, names if generates.value else None)


def _put_trackers(conversion: Conversion, keys: Keys) -> None:
    project = keys.text("wandb_project")
    mode = keys.text("wandb_mode")
    if project.value and mode.value != "disabled":
        conversion.copy("wandb.project", project)
        conversion.copy_if_given("wandb.run_name", keys.text("wandb_name"))
        if mode.value == "offline":
            conversion.put("wandb.offline", True, mode)
    if keys.has("mlflow_tracking_uri") and keys.has("mlflow_experiment_name"):
        conversion.copy("mlflow.tracking_uri", keys.text("mlflow_tracking_uri"))
        conversion.copy("mlflow.experiment_name", keys.text("mlflow_experiment_name"))


def _check_plugins(conversion: Conversion, plugins: Setting[list[str]]) -> None:
    conversion.no_effect(plugins, Reason.SPEED)
    harmless = tuple(f"axolotl.integrations.{name}." for name in _HARMLESS_PLUGINS)
    for plugin in plugins.value:
        if not plugin.startswith(harmless):
            conversion.unsupported(plugins, f"{shown(plugin)} is not run")
