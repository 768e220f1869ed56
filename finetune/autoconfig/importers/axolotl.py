"""Imports an Axolotl config."""

import math
from dataclasses import replace

from finetune.autoconfig.importers import adapters, axolotl_data, grpo, hf_trainer, images, steps
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown
from finetune.errors import UserError
from model.lora import ALL_LINEAR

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
    axolotl_data.put_datasets(conversion, keys)
    axolotl_data.put_template(conversion, keys)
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
