"""Converts the keys of TRL's GRPOConfig, which Axolotl has under `trl`."""

from finetune.autoconfig.importers import images
from finetune.autoconfig.importers.conversion import Conversion, Keys, Known, Reason, Setting, shown
from finetune.autoconfig.importers.datasets import Dataset, sample_of
from finetune.data.records.prompt_completion import ALL_ANSWERS

_REWARDS = "objective.rewards"
# The rewards that `trl grpo` knows by name, and the modules that define them.
_TRL_REWARDS = {
    "accuracy_reward": "trl.rewards.accuracy_rewards",
    "reasoning_accuracy_reward": "trl.rewards.accuracy_rewards",
    "think_format_reward": "trl.rewards.format_rewards",
}
_HARMLESS = {
    "shardtune samples with its own engine, from the weights that train": """
        use_vllm vllm_* use_transformers_* transformers_continuous_batching_config
        cache_implementation ds3_gather_for_generation cast_lm_head_to_fp32""",
    "each batch of answers makes one update, so nothing is clipped": "epsilon epsilon_high delta",
    "a sample of the answers is kept in rollouts.jsonl": """
        log_completions* num_completions_to_print log_unique_prompts log_multimodal""",
    Reason.EVALUATING: "num_generations_eval",
}
_UNSUPPORTED = {
    "answers are sampled from the whole distribution": """
        top_k min_p generation_kwargs vllm_*_regex""",
    "a reward is a function here; load the model in one": "reward_model_name_or_path",
    "cut-off answers are scored and trained": "mask_truncated_completions",
    Reason.OBJECTIVES: "entropy_coef use_adaptive_entropy off_policy_mask_threshold sync_ref_model",
}
_SUPPORTED_VALUES = {
    "top_p": (1,),
    "repetition_penalty": (1,),
    "num_iterations": (1,),
    "top_entropy_quantile": (1,),
    "importance_sampling_level": ("token",),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "use_bias_correction_kl": (True,),
}


def known(prefix: str = "") -> Known:
    """Returns the keys that are not read, for a config that has them after `prefix`."""

    def prefixed(table: dict[str, str]) -> dict[str, str]:
        return {why: " ".join(prefix + key for key in table[why].split()) for why in table}

    values = {prefix + key: supported for key, supported in _SUPPORTED_VALUES.items()}
    return Known(prefixed(_HARMLESS), prefixed(_UNSUPPORTED), values)


def put_objective(conversion: Conversion, keys: Keys) -> None:
    """Sets the keys under `objective`, apart from its kind."""
    conversion.copy("objective.group_size", keys.count("num_generations", 8))
    conversion.copy("objective.max_tokens", keys.count("max_completion_length", 512))
    conversion.copy_if_given("objective.beta", keys.number("beta"))
    conversion.copy_if_given("objective.temperature", keys.number("temperature", 1))
    scaling = keys.raw("scale_rewards", "group")
    name = {"True": "group", "False": "none"}.get(str(scaling.value), scaling.value)
    conversion.put("objective.scale_rewards", name, scaling)
    loss = keys.text("loss_type", "dapo")
    conversion.used(loss)
    if loss.value in ("bnpo", "dr_grpo"):
        conversion.differs(loss, "the loss is divided by the whole step's tokens, as with dapo")
    elif loss.value != "dapo":
        conversion.unsupported(loss, f"shardtune has TRL's dapo loss, and not {shown(loss.value)}")
    _put_rewards(conversion, keys.names("reward_funcs"))
    conversion.copy_if_given("objective.reward_weights", keys.raw("reward_weights"))


def _put_rewards(conversion: Conversion, functions: Setting[list[str]]) -> None:
    names: list[str] = []
    for function in functions.value:
        module, _, name = function.rpartition(".")
        module = module or _TRL_REWARDS.get(name, "")
        if not module or "/" in function:  # a model, or a name that only some script knows
            module, name = "YOUR_FILE.py", f"reward_{len(names) + 1}"
            reason = f"{shown(function)} is no function's import path"
            conversion.unsupported(functions, reason, unless=_REWARDS)
        names.append(f"{module}:{name}")
    if not names:
        conversion.unsupported(functions, "no reward function is named", unless=_REWARDS)
    conversion.put(_REWARDS, names or ["YOUR_FILE.py:reward"], functions)


def read_prompts(conversion: Conversion, dataset: Dataset) -> None:
    """Reads only `prompt`, as TRL does. The rewards get an ignored field too."""
    dataset.other_fields = {"prompt", "chat_template_kwargs", *images.FIELDS, *ALL_ANSWERS}
    records = [record for _, record in sample_of(conversion, dataset) if isinstance(record, dict)]
    if not records or not isinstance(records[0].get("prompt"), list):
        reason = "a prompt that is text goes through any chat template here"
        conversion.differs(dataset.origin, reason)


def put_batch(
    conversion: Conversion,
    keys: Keys,
    per_device: Setting[int],
    accumulation: Setting[int],
    ranks: int,
) -> None:
    """Sets the batch in prompts, from the original's in answers."""
    answers = per_device.value * accumulation.value * ranks
    group = keys.count("num_generations", 8)
    reason = f"prompts: {answers} answers a step, in groups of {group.value}"
    prompts = max(answers // group.value, 1)
    conversion.put("records_per_step", prompts, per_device, accumulation, reason=reason)
    if answers % group.value:
        reason = f"a step's {answers} answers are no whole number of groups; check --devices"
        conversion.unsupported(group, reason, unless="records_per_step")
    in_one_step = {"generation_batch_size": answers, "steps_per_generation": accumulation.value}
    for name, usual in in_one_step.items():
        setting = keys.count(name, usual)
        conversion.used(setting)
        if setting.value != usual:
            conversion.differs(setting, "each step samples its own answers, with its own weights")
