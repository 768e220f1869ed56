"""A LLaMA-Factory config."""

from dataclasses import replace

from finetune.converting import (
    adapters,
    best_step,
    hf_trainer,
    leftovers,
    llama_factory_data,
    steps,
)
from finetune.converting.conversion import Conversion
from finetune.converting.leftovers import Known
from finetune.converting.original import Keys, Setting, shown
from model.args import ALL_LINEAR

_KINDS_BY_LOSS = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_ADAPTER_KEYS = """
    lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora additional_target"""
_GENERATION_METRICS = ["rouge-l", "rouge-1", "rouge-2", "bleu-4"]

_OWN = Known(
    harmless={
        leftovers.SPEED: """
            flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels use_kv_cache
            use_reentrant_gc upcast_layernorm upcast_lmhead_output double_quantization cache_dir
            overwrite_cache preprocessing_* offload_folder quantization_device_map buffer_size
            data_shared_file_system streaming use_kt kt_config kt_cpu_activation""",
        leftovers.LAYOUT: """
            ray_init_kwargs ray_run_name ray_storage_path resources_per_worker placement_strategy
            master_addr master_port""",
        leftovers.LOGGING: """
            plot_loss print_param_status include_effective_tokens_per_second
            enable_torch_profiler profiler_* profile_modules""",
        leftovers.EVALUATING: "compute_accuracy eval_num_beams eval_on_each_dataset",
        leftovers.LOADING: "use_fast_tokenizer",
        "no images, audio or video are read": """
            image_* video_* audio_* media_dir crop_to_patches use_audio_in_video""",
    },
    lacking={
        leftovers.NEW_TOKENS: """
            resize_vocab add_tokens add_special_tokens new_special_tokens* split_special_tokens""",
        leftovers.ADAPTERS: "pissa_* oft_* use_llama_pro create_new_adapter freeze_language_model",
        leftovers.OPTIMIZERS: """
            use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon""",
        leftovers.OBJECTIVES: """
            use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight ld_alpha kto_* ppo_* ref_model*
            reward_model* moe_aux_loss_coef dpo_label_smoothing pref_*""",
        leftovers.SELECTION: """
            mask_history default_system tool_format interleave_probs tokenized_path
            preserve_thinking""",
        "the model is trained as its own files describe it": """
            rope_scaling shift_attn mixture_of_depths train_from_scratch""",
    },
    usual={
        "mix_strategy": ("concat",),
        "quantization_method": ("bnb", "bitsandbytes"),
        "quantization_type": ("nf4",),
        "freeze_vision_tower": (True,),
        "freeze_multi_modal_projector": (True,),
        "ignore_pad_token_for_loss": (True,),
    },
)
KNOWN = [_OWN, hf_trainer.KNOWN]


def convert(conversion: Conversion, keys: Keys) -> None:
    hf_trainer.put_model(conversion, keys.text("model_name_or_path"), keys.text("model_revision"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "trainer_output"))
    _put_objective(conversion, keys)
    llama_factory_data.put_datasets(conversion, keys)
    _put_template(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys)
    hf_trainer.put_optimizer(conversion, keys, "optim", default_lr=5e-5)
    schedule = keys.text("lr_scheduler_type", "linear")
    hf_trainer.put_schedule(conversion, keys, schedule)
    hf_trainer.put_trainer_warm_up(conversion, keys, schedule)
    dtypes = {"bf16": "bfloat16", "pure_bf16": "bfloat16", "fp16": "float16"}
    hf_trainer.put_precision(conversion, dtypes, keys)
    hf_trainer.put_recomputation(conversion, keys)
    keeps = keys.switch("disable_gradient_checkpointing")
    if keeps.is_given:
        conversion.put("checkpoint", not keeps.value, keeps)
    hf_trainer.put_intervals(conversion, keys, default_logging=500)
    steps.put_early_stopping(conversion, keys, "early_stopping_steps")
    generates = keys.switch("predict_with_generate")
    conversion.no_effect(generates, "turned off")
    logged = Setting(generates.path, _GENERATION_METRICS, is_given=True)
    best_step.put_metrics(conversion, keys, logged if generates.value else None)
    hf_trainer.put_the_rest(conversion, keys)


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
    steps.put_batch(
        conversion,
        keys.count("per_device_train_batch_size", 8),
        keys.count("gradient_accumulation_steps"),
        steps.data_ranks(conversion, axes={}, replicas=[keys.whole("ray_num_workers")]),
        neat if neat.value else packing,
    )
    steps.put_length(conversion, keys.number("num_train_epochs", 3), keys.whole("max_steps", -1))
    in_order = keys.switch("disable_shuffling")
    if in_order.is_given:
        conversion.put("data.instruct.shuffle", not in_order.value, in_order)


def _put_adapters(conversion: Conversion, keys: Keys) -> None:
    kind = keys.text("finetuning_type", "lora")
    conversion.put("lora.enable", kind.value != "full", kind)
    if kind.value not in ("lora", "full"):
        conversion.unsupported(kind, "only lora and full are supported")
    bits = keys.whole("quantization_bit")
    if bits.is_given:
        adapters.put_quantization(conversion, bits.value, bits)
    if not conversion.value("lora.enable"):
        adapters.ignore_adapter_keys(conversion, keys)
        return
    start = keys.text("adapter_name_or_path")
    if "," in start.value:
        conversion.unsupported(start, "a run starts from one adapter", unless="init_from")
    elif start.value:
        adapters.put_start(conversion, start, [keys.raw(name) for name in _ADAPTER_KEYS.split()])
        return
    rank = keys.count("lora_rank", 8)
    conversion.copy("lora.rank", rank)
    conversion.copy("lora.alpha", keys.number("lora_alpha", 2 * rank.value))
    adapters.put_dropout(conversion, keys.number("lora_dropout", 0))
    adapters.put_variants(conversion, keys.switch("use_rslora"), keys.switch("use_dora"))
    adapters.put_whole_modules(conversion, keys.names("additional_target"))
    targets = keys.names("lora_target", "all")
    names = [ALL_LINEAR] if targets.value == ["all"] else targets.value
    adapters.put_targets(conversion, names, targets)
