"""Converts the keys that Axolotl, TRL and LLaMA-Factory share with transformers' Trainer."""

import json
import math
import os
from pathlib import Path
from typing import Any

from finetune.autoconfig.importers import steps
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown

# Maps the name under which LLaMA-Factory or Axolotl logs a metric to our name for it.
_METRICS = {"rouge-1": "f1", "rouge-l": "rouge_l", "chrf": "chrf"}
_COMPUTED_DIFFERENTLY = {
    "f1": "f1 is ROUGE-1 over words that are split in another way, from 0 to 1",
    "rouge_l": "rouge_l is over words that are split in another way, from 0 to 1",
    "chrf": "chrf is the mean over answers, from 0 to 1, and not that of the whole corpus",
}

_ADAMW = {
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    *("adamw_apex_fused", "adamw_hf", "paged_adamw_32bit"),
}
_QUANTISED_ADAMW = {
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"),
    *("adamw_torch_8bit", "adamw_torch_4bit", "ao_adamw_8bit", "ao_adamw_4bit", "ao_adamw_fp8"),
}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
FLOAT32_MOMENTS = "AdamW's moments are held in float32 here"

KNOWN = Known(
    harmless={
        Reason.SPEED: """
            dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
            dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
            torch_compile* torch_empty_cache_steps tf32 use_liger_kernel liger_* use_cache
            gradient_checkpointing_kwargs activation_checkpointing_kwargs activation_offloading
            attn_implementation low_cpu_mem_usage dataset_num_proc remove_unused_columns
            pad_to_multiple_of precompute_ref_* full_determinism skip_memory_metrics
            length_column_name""",
        Reason.LAYOUT: "ddp ddp_* fsdp fsdp_* local_rank",
        Reason.LOGGING: """
            report_to run_name project logging_* log_level* log_on_each_node disable_tqdm debug
            include_num_input_tokens_seen include_tokens_per_second trackio_* use_trackio
            swanlab_* use_swanlab""",
        Reason.SAVING: """
            push_to_hub hub_* save_only_model save_on_each_node save_safetensors
            overwrite_output_dir enable_jit_checkpoint ignore_data_skip
            restore_callback_states_from_checkpoint""",
        Reason.EVALUATING: """
            do_eval per_device_eval_batch_size eval_accumulation_steps eval_on_start eval_delay
            eval_do_concat_batches eval_use_gather_object prediction_loss_only bf16_full_eval
            fp16_full_eval batch_eval_metrics include_for_metrics""",
        Reason.LOADING: "trust_remote_code",
        "`seed` orders the data too": "data_seed",
    },
    unsupported={
        Reason.OPTIMIZERS: "optim_args optim_target_modules loraplus_lr_ratio",
        Reason.OBJECTIVES: "label_smoothing_factor",
        "no noise is added to the embeddings": "neftune_noise_alpha",
        "the batch is never changed to fit": "auto_find_batch_size",
        "this is no training run; see `finetune generate`": "do_predict",
    },
    supported_values={"do_train": (True,), "train_sampling_strategy": ("random",)},
)


def put_model(conversion: Conversion, model: Setting[str], revision: Setting[str]) -> None:
    name = model.value
    if not name:
        name = "YOUR_MODEL"
        conversion.unsupported(model, "no model is named", unless="model_id_or_path")
    elif revision.value not in ("", "main") and not os.path.isdir(name):
        name = f"{name}@{revision.value}"
    conversion.put("model_id_or_path", name, model, revision)


def model_config(conversion: Conversion) -> dict[str, Any]:
    """Reads config.json from a folder or the hub's cache, since the converter fetches nothing."""
    from huggingface_hub import try_to_load_from_cache

    model = str(conversion.value("model_id_or_path"))
    path = Path(model, "config.json")
    try:
        if not path.exists():
            name, _, revision = model.partition("@")
            path = Path(str(try_to_load_from_cache(name, path.name, revision=revision or None)))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def put_run_dir(conversion: Conversion, folder: Setting[str]) -> None:
    """Sets run_dir to the original's output folder, or to one beside it if that is in use."""
    if os.path.isdir(folder.value) and os.listdir(folder.value):
        beside = f"{os.path.abspath(folder.value)}-shardtune"
        conversion.put("run_dir", beside, folder, reason=f"beside {folder.name}, which is in use")
    else:
        conversion.copy("run_dir", folder)


def put_optimizer(conversion: Conversion, keys: Keys, name: str, default_lr: float) -> None:
    optimizer = keys.text(name, "adamw_torch")
    conversion.used(optimizer)
    if optimizer.value in _QUANTISED_ADAMW:
        conversion.differs(optimizer, FLOAT32_MOMENTS)
    elif optimizer.value not in _ADAMW:
        conversion.unsupported(optimizer, f"shardtune has only AdamW, not {shown(optimizer.value)}")
    conversion.copy("optim.lr", keys.number("learning_rate", default_lr))
    conversion.copy("optim.weight_decay", keys.number("weight_decay", 0))
    conversion.copy("optim.beta1", keys.number("adam_beta1", 0.9))
    conversion.copy("optim.beta2", keys.number("adam_beta2", 0.999))
    conversion.copy("optim.epsilon", keys.number("adam_epsilon", 1e-8))
    clipping = keys.number("max_grad_norm", 1.0)
    conversion.put("max_norm", clipping.value if clipping.value > 0 else math.inf, clipping)
    conversion.copy("seed", keys.integer("seed", 42))


def put_schedule(conversion: Conversion, keys: Keys, name: Setting[str]) -> None:
    if name.value not in _SCHEDULES:
        reason = f"there is no {shown(name.value)} schedule"
        conversion.unsupported(name, reason, unless="optim.schedule")
    conversion.put("optim.schedule", _SCHEDULES.get(name.value, "cosine"), name)
    if name.value != "cosine_with_min_lr":
        return
    options = keys.section("lr_scheduler_kwargs")
    peak = keys.number("learning_rate", conversion.draft.chosen.get("optim.lr", 0))
    if options.has("min_lr") and peak.value:
        lowest = options.number("min_lr")
        put_min_lr_ratio(conversion, lowest.value / peak.value, lowest)
    else:
        share = options.number("min_lr_rate")
        put_min_lr_ratio(conversion, share.value, share)


def put_min_lr_ratio(conversion: Conversion, share: float, origin: Setting[Any]) -> None:
    if conversion.value("optim.schedule") in ("cosine", "linear"):
        conversion.put("optim.min_lr_ratio", share, origin)
    else:
        conversion.no_effect(origin, "the schedule has no such floor")


def put_warm_up(conversion: Conversion, length: float, *origins: Setting[Any]) -> None:
    is_replaced = conversion.value("optim.schedule") == "onecycle"
    if is_replaced or conversion.draft.is_given("optim.pct_start"):
        for origin in origins:
            conversion.no_effect(origin, "your flags set the warm-up")
    else:
        conversion.put("optim.warmup_steps", length, *origins)


def put_trainer_warm_up(conversion: Conversion, keys: Keys, schedule: Setting[str]) -> None:
    """Converts warmup_steps and warmup_ratio, with the precedence that transformers gives them."""
    length = keys.number("warmup_steps")
    share = keys.number("warmup_ratio")
    if schedule.value == "constant":
        put_warm_up(conversion, 0, schedule)
        for setting in (length, share):
            conversion.no_effect(setting, "transformers' constant schedule has no warm-up")
    elif length.value or not share.value:
        put_warm_up(conversion, length.value, length)
        conversion.no_effect(share, "warmup_steps takes its place")
    else:
        # 1 would be read as one step.
        put_warm_up(conversion, min(share.value, math.nextafter(1, 0)), share, length)


def put_supervised_term(conversion: Conversion, per_device: Setting[int]) -> None:
    """Converts the cross-entropy term of TRL's preference trainers, which Axolotl runs too."""
    is_orpo = conversion.objective_kind == "orpo"
    if is_orpo:
        reason = "the original's supervised term covers the prompt"
        conversion.put("data.train_on_prompts", True, reason=reason)
    if (is_orpo or conversion.value("objective.sft_weight")) and per_device.value > 1:
        reason = "the supervised term is a mean over pairs, and not over a micro-batch's tokens"
        conversion.differs(per_device, reason)


def put_balancing(conversion: Conversion, switch: Setting[Any], weight: Setting[float]) -> None:
    """Converts the experts' load-balancing loss, after lora.enable is set.

    The original adds it if `switch` is on, or else if config.json's output_router_logits is.
    """
    config = model_config(conversion)
    text = config.get("text_config") or config
    is_on = switch.value or (not switch.is_given and text.get("output_router_logits"))
    is_on = is_on and not (weight.is_given and weight.value == 0)
    if not is_on:
        conversion.no_effect(switch, "turned off")
        conversion.no_effect(weight, "there is no load-balancing loss")
        put_no_balancing(conversion)
    elif conversion.value("lora.enable"):
        reason = "LoRA leaves the routers frozen, so no load-balancing loss is added"
        for setting in (switch, weight):
            if setting.is_given:
                conversion.unsupported(setting, reason)
        if text.get("router_aux_loss_coef"):
            conversion.differs(weight, reason)
    else:
        conversion.used(switch)
        conversion.copy_if_given("router_aux_loss_coef", weight)
        if weight.is_given or text.get("router_aux_loss_coef"):
            reason = "the load-balancing loss is over a whole step, and not each micro-batch"
            conversion.differs(weight, reason)


def put_no_balancing(conversion: Conversion) -> None:
    """Turns the load-balancing loss off, unless the model is known to have no experts."""
    config = model_config(conversion)
    may_have_experts = not config or "expert" in json.dumps(config)
    if may_have_experts and not conversion.value("lora.enable"):
        conversion.put("router_aux_loss_coef", 0, reason="the original adds no load-balancing loss")


def put_precision(conversion: Conversion, names: dict[str, str], keys: Keys) -> None:
    """Sets dtype from the first switch that is on. `names` maps each switch to our dtype."""
    for name, dtype in names.items():
        if keys.raw(name).value == "auto":
            conversion.no_effect(keys.raw(name), "dtype: auto chooses as well")
        elif not (switch := keys.switch(name)).value:
            conversion.no_effect(switch, "turned off")
        elif "dtype" in conversion.draft.chosen:
            conversion.no_effect(switch, "another key sets the precision")
        else:
            conversion.put("dtype", dtype, switch)


def put_gradient_checkpointing(conversion: Conversion, keys: Keys) -> None:
    asked = keys.raw(keys.first_given("activation_checkpointing", "gradient_checkpointing"))
    if isinstance(asked.value, bool):
        conversion.copy("checkpoint", asked)
    else:
        conversion.no_effect(asked, Reason.SPEED)


def put_interval(
    conversion: Conversion, key: str, strategy: Setting[str], interval: Setting[float]
) -> None:
    if strategy.value == "steps":
        steps.put_interval(conversion, key, interval.value, strategy, interval)
        return
    conversion.no_effect(interval, f"{strategy.name} is not steps")
    if strategy.value == "epoch":
        steps.put_interval(conversion, key, steps.steps_in_an_epoch(conversion), strategy)
    else:
        conversion.no_effect(strategy, "a run still saves, and evaluates on any held-out data")


def strategy(keys: Keys, name: str, default: str) -> Setting[str]:
    """Reads an interval strategy, allowing for YAML reading a bare `no` as false."""
    found = keys.raw(name)
    if found.value is False:
        return Setting(found.path, "no", is_given=True)
    return keys.text(name, default)


def evaluation_strategy(keys: Keys) -> Setting[str]:
    return strategy(keys, keys.first_given("eval_strategy", "evaluation_strategy"), "no")


def put_intervals(conversion: Conversion, keys: Keys, default_logging: int) -> None:
    logging = keys.number("logging_steps", default_logging)
    steps.put_interval(conversion, "log_freq", logging.value, logging)
    evaluating = keys.number("eval_steps", logging.value)
    put_interval(conversion, "eval_freq", evaluation_strategy(keys), evaluating)
    saving = keys.number("save_steps", 500)
    put_interval(conversion, "ckpt_freq", strategy(keys, "save_strategy", "steps"), saving)


def put_remaining_keys(conversion: Conversion, keys: Keys) -> None:
    """Converts the Trainer's keys for keeping checkpoints, resuming, DeepSpeed and batching."""
    kept = keys.integer("save_total_limit")
    if kept.is_given:
        conversion.put("num_ckpt_keep", kept.value if kept.value > 0 else None, kept)
    resuming = keys.raw("resume_from_checkpoint")
    if isinstance(resuming.value, bool):
        conversion.no_effect(resuming, "a run always resumes from its own run_dir")
    elif resuming.value:
        reason = "another trainer's run can't be resumed, but its adapter can be a start"
        conversion.unsupported(resuming, reason, unless="init_from")
    if keys.raw("deepspeed").value:
        reason = "its file is not read, so any optimizer, schedule or clipping there is not used"
        conversion.differs(keys.raw("deepspeed"), reason)
    differences = {
        "dataloader_drop_last": "an epoch's last, short step is trained too",
        "group_by_length": "a step's records are not chosen by their length",
    }
    for name, reason in differences.items():
        conversion.no_effect(keys.switch(name), "turned off")
        if keys.switch(name).value:
            conversion.differs(keys.switch(name), reason)
    over_devices = keys.switch("average_tokens_across_devices", True)
    conversion.no_effect(over_devices, "shardtune does so anyway")
    if not over_devices.value:
        conversion.differs(over_devices, "the loss is the mean over all devices' targets")


def put_metrics(conversion: Conversion, keys: Keys, logged: Setting[list[str]] | None) -> None:
    """Converts how the best step is chosen. `logged` are the original's generation metrics."""
    deciding = keys.text("metric_for_best_model", "loss")
    direction = keys.switch("greater_is_better", default=not deciding.value.endswith("loss"))
    loads_best = keys.switch("load_best_model_at_end")
    settings: list[Setting[Any]] = [deciding, direction, loads_best]
    if logged:
        settings.append(logged)
    if not steps.evaluates(conversion):
        for setting in settings:
            conversion.no_effect(setting, "there is no evaluation data")
        return
    conversion.used(*settings)
    if loads_best.value:
        reason = "an earlier step stands for the run only if a test shows it better than the last"
        conversion.differs(loads_best, reason)

    name = deciding.value.removeprefix("eval_")
    has_answers = not conversion.is_preference_objective and not conversion.value(
        "data.columns.text"
    )
    stops_early = bool(conversion.value("early_stopping"))
    chooses_a_step = deciding.is_given or loads_best.value or stops_early
    if conversion.objective_kind == "grpo":
        if chooses_a_step and not (name == "reward" and direction.value):
            conversion.differs(deciding, "the held-out reward picks the best step")
    elif name in _METRICS and direction.value and has_answers:
        _put_scores(conversion, deciding, [name, *(logged.value if logged else [])])
    elif not chooses_a_step:
        if logged and has_answers:
            _put_scores(conversion, logged, logged.value)
        elif logged:
            conversion.differs(logged, "plain text and preference pairs have no answers to score")
    elif name == "loss" and not direction.value:
        if logged:
            conversion.differs(logged, "it is left out, since metrics would choose the best step")
        if has_answers:
            reason = "where the answers are short, JSON or tool calls, their score is used for"
            conversion.differs(deciding, f"{reason} the best step and early stopping, not the loss")
    else:
        extreme = "highest" if direction.value else "lowest"
        reason = f"the best step can't be that of the {extreme} {shown(name)}"
        if stops_early:
            conversion.unsupported(deciding, f"{reason}, so it would stop elsewhere", "metrics")
        else:
            conversion.differs(deciding, f"{reason}; see the metrics key")


def _put_scores(conversion: Conversion, origin: Setting[Any], names: list[str]) -> None:
    metrics = list(dict.fromkeys(_METRICS[name] for name in names if name in _METRICS))
    if metrics:
        conversion.put("metrics", metrics, origin)
    for metric in metrics:
        conversion.differs(origin, _COMPUTED_DIFFERENTLY[metric])
    if missing := [shown(name) for name in names if name not in (*_METRICS, "perplexity")]:
        conversion.differs(origin, f"there is no built-in {' or '.join(missing)}")
