"""Makes a validated Config of a YAML file and flags, or of what a run recorded."""

import copy
import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypedDict

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from finetune.config.flags import KEY_TYPES, Flags, read_flags
from finetune.config.schema import Config, with_values
from finetune.config.secrets import quotable
from finetune.config.sections import COLUMNS, DataConfig
from finetune.config.values import alternatives, describe
from finetune.config.yaml_text import parse_yaml
from finetune.errors import MissingFile, UserError, brief

_MAX_BYTES = 2**20
_VALIDATOR = TypeAdapter(Config)
_TEXT_KEYS = {key for key, kind in KEY_TYPES.items() if str in alternatives(kind)}
_TEXT_KEYS |= {f"data.columns.{name}" for name in COLUMNS}
# An override also replaces the file's other way of saying the same thing.
_REPLACES = {
    "max_steps": "num_epochs",
    "num_epochs": "max_steps",
    "lora.scaling": "alpha",
    "lora.alpha": "scaling",
}
_STEPS_OF_RELEASE_0_1 = 100  # where a config had no length

_MAY_HOLD_A_SECRET = ("wandb", "wandb.key", "mlflow.tracking_uri")
_ONLY_ADAMW = (
    "shardtune has one optimizer, AdamW, which optim.lr, optim.beta1, optim.beta2, optim.epsilon "
    "and optim.weight_decay set. With LoRA its state is small: to save memory, set quantize."
)
_GLOBAL_BATCH_SIZE = (
    "Set records_per_step, the batch size over all devices. shardtune splits it into "
    "micro-batches by itself."
)
# Other trainers' settings, by a pattern of their names, and what we have in their place.
_INSTEAD = {
    r"optim\.(name|type|kind|class|momentum)|(optim\.|use_)?optimi[sz]er.*|optim_args"
    r"|.*(galore|muon|adafactor|lion|sgd|8_?bit_adam|adam_?8_?bit|paged).*": _ONLY_ADAMW,
    r"(optim\.)?learning_rate": "Set optim.lr.",
    r"(optim\.)?(adam_)?(betas|eps)|adam_.*": "Set optim.beta1, optim.beta2 or optim.epsilon.",
    r".*scheduler.*|lr_schedule": "Set optim.schedule: onecycle, cosine, linear or constant.",
    r".*warmup_ratio": "Set optim.pct_start.",
    r"(num_train_)?epochs": "Set num_epochs.",
    r"(per_device_.*|micro_|global_|train_)batch_size|grad(ient)?_accum.*": _GLOBAL_BATCH_SIZE,
    r"max_(seq_)?len(gth)?|sequence_len|cutoff_len": "Set seq_len.",
    r"max_grad_norm|grad(ient)?_clip.*": "Set max_norm.",
    r"(gradient|activation)_checkpointing": "Set checkpoint: true, false or auto.",
    r"load_in_[48]bit|bnb_.*|qlora|quantization.*|bits": "Set quantize: nf4, int8 or fp8.",
    r"bf16|fp16|mixed_precision|precision": "Set dtype: bfloat16, float16 or float32.",
    r"(deepspeed|fsdp|zero_stage).*": "Weights are sharded with FSDP over the ranks that "
    "--devices or torchrun starts. The keys under parallel add other axes.",
    r".*(flash_att|attn_impl|liger|xformers).*": "shardtune chooses its own kernels. Remove it.",
    r"(data\.)?(sample_)?packing": "Samples are always packed, and kept apart. Remove it.",
    r"(data\.)?train_on_inputs?": "Set data.train_on_prompts.",
    r"(objective\.)?num_generations": "Set objective.group_size.",
    r"(objective\.)?max_(completion_length|new_tokens)": "Set objective.max_tokens.",
    r"(objective\.)?reward_(funcs?|functions?)": "Set objective.rewards.",
    r"(objective\.)?max_tool_calling_iterations": "Set objective.max_turns.",
    r"(objective\.)?max_prompt_length": "Set seq_len, which does not count a sampled answer.",
    r"(objective\.)?environment_factory": "Set objective.environment.",
    r"(objective\.)?(top_[pk]|min_p|repetition_penalty)": "Training samples from the whole "
    "distribution, which is the one that its loss sees. Only objective.temperature changes it.",
    r"(objective\.)?(epsilon(_high|_low)?|num_iterations|loss_type)": "objective.kind chooses the "
    "loss. grpo makes one update from each batch of answers, so it has no ratio to clip.",
    r".*vllm.*": "shardtune samples with its own engine, from the weights that train. Remove it.",
    r"(data\.)?((image_)?(max|min)_pixels|image_size|do_image_splitting|max_soft_tokens)": "The "
    "settings of the model's image processor go under processor_kwargs, as in "
    "processor_kwargs.max_pixels.",
    r"freeze_(vision_tower|multi_modal_projector|mm_modules)|finetune_vision_layers": "The vision "
    "tower and its projector are frozen unless lora.vision is true.",
    r"(data\.)?(image|media)_(dir|folder)": "An image's path starts at its data file's folder.",
    r"lora_r|lora\.r": "Set lora.rank.",
    r"(lora[._])?target_modules": "Set lora.targets.",
    r"(lora[._])?modules_to_save": "Set lora.train_embeddings.",
    r".*(loftq|pissa|loraplus|lora_plus|init_lora_weights|rank_pattern|neftune).*": "shardtune "
    "does not have it. Its adapters are LoRA, lora.rslora and lora.dora.",
}
_CLOSE_MATCH = 0.75  # by difflib's ratio
_BOUNDS = {
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "greater_than": "above {gt}",
    "finite_number": "finite",
}


def config_from(raw: Any) -> Config:
    try:
        return _VALIDATOR.validate_python(raw)
    except ValidationError as error:
        raise UserError(_first_mistake(error)) from None


def data_config_with(keys: dict[str, Any], flags: Flags) -> DataConfig:
    """Returns the `data` section that these keys and `data.` flags make, for other commands."""
    raw = {"model_id_or_path": "any", "run_dir": "any", "data": keys | {"instruct_data": "any"}}
    data = overridden(raw, flags)["data"]
    if isinstance(data.get("columns"), dict) and data["columns"].keys() & {"chosen", "rejected"}:
        raw["objective"] = {"kind": "dpo"}
    return config_with(raw, flags, "The settings").data


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    in_file = read_keys(path)
    flags = read_flags(overrides) if isinstance(in_file, dict) else []
    return config_with(in_file, flags, str(path))


def read_keys(path: Path) -> Any:
    """Returns what a config file holds, without validating it."""
    if path.is_dir() or not path.exists():
        raise MissingFile(
            f"{path} is not a file. Give a YAML config; example_configs/ has some to start from."
        )
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise UserError(
            f"{path} is over 1 MiB, which is too large for a config. Is it a data file?"
        )
    in_file = parse_yaml(content, str(path), _TEXT_KEYS)
    return {} if in_file is None else in_file


def overridden(keys: Any, flags: Flags) -> Any:
    """Returns a copy of a config's keys with the flags applied in order."""
    raw = copy.deepcopy(keys)
    for key, value in flags:
        *sections, name = key.split(".")
        entries = raw
        for section in sections:
            if not isinstance(entries.get(section), dict):
                entries[section] = {}
            entries = entries[section]
        entries[name] = copy.deepcopy(value)
        if key in _REPLACES and value is not None:
            entries.pop(_REPLACES[key], None)
    return raw


def config_with(keys: Any, flags: Flags, origin: str) -> Config:
    """Validates the keys with the flags applied. An error names its flag, or else `origin`."""
    try:
        return config_from(overridden(keys, flags))
    except UserError as error:
        mistake = str(error)
    culprit = origin
    if flags and mistake != _mistake_in(keys):
        culprit = _flag_named_in(mistake, [key for key, _ in flags]) or culprit
    raise UserError(f"{culprit}: {mistake}")


def _mistake_in(raw: Any) -> str | None:
    try:
        config_from(raw)
    except UserError as error:
        return str(error)
    return None


def _flag_named_in(mistake: str, flags: list[str]) -> str | None:
    """Returns the last flag that sets a key in the message, a part of it, or its section."""
    named = re.findall(r"\w+(?:\.\w+)*", mistake.partition(". ")[0])
    for key in reversed(flags):
        key = brief(quotable(key), 60)
        related = (f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in named)
        if mistake.startswith(key) or any(related):
            return f"--{key}"
    return None


class RecordedConfig(TypedDict, total=False):
    """The parts of a `RunRecord` that its config is rebuilt from."""

    config: dict[str, Any]
    identity: dict[str, Any]
    data: dict[str, Any]
    data_files: list[dict[str, Any]]


def config_of_run(record: RecordedConfig) -> Config:
    """Returns the config as the run followed it."""
    config = replace(config_from(record["config"]), left_out=frozenset())
    identity = record["identity"]
    # Release 0.1 recorded these three as they were given, and not as it then read them.
    values: dict[str, Any] = {}
    if not config.max_steps and not config.num_epochs:
        values["max_steps"] = _STEPS_OF_RELEASE_0_1
    if config.evaluates and not identity["evaluation data"]:
        values |= {"no_eval": True, "early_stopping": 0}
    if not config.lora.enable and "router_aux_loss_coef" not in identity:
        values["router_aux_loss_coef"] = 0.0  # it began before there was a balancing loss
    warnings = "".join(record.get("data", {}).get("warnings", []))
    if "read as Windows-1252" in warnings:
        values["data.encoding"] = "cp1252"
    return with_values(config, values)


def _evaluates_its_own_folders(record: RecordedConfig) -> bool:
    """Returns whether the run's validation set is the test files of its training sources."""
    files = record.get("data_files", [])
    evaluated = {file["source"] for file in files if file["key"] == "data.eval_instruct_data"}
    trained = {file["source"] for file in files if not file["key"].startswith("data.eval_")}
    return bool(evaluated) and evaluated <= trained


def with_recorded_values(config: Config, record: RecordedConfig) -> Config:
    """Returns the config with the run's recorded value for each key that it leaves out."""
    recorded = config_of_run(record)
    values = {key: attrgetter(key)(recorded) for key in config.left_out}
    if not config.max_steps and not config.num_epochs:
        values |= {"max_steps": recorded.max_steps, "num_epochs": recorded.num_epochs}
    trains_embeddings = config.lora.train_embeddings
    if config.init_from and trains_embeddings is None and recorded.lora.train_embeddings is True:
        trains_embeddings = values["lora.train_embeddings"] = True  # as init_from had it
    if config.init_from and not config.processor_kwargs:
        values["processor_kwargs"] = recorded.processor_kwargs  # as init_from had them
    trains_rows = trains_embeddings and config.optim.embedding_lr is None
    if trains_rows and "optim.lr" in config.left_out:
        values["optim.embedding_lr"] = recorded.optim.embedding_lr
    if not config.data.eval_instruct_data and _evaluates_its_own_folders(record):
        values["data.eval_instruct_data"] = recorded.data.eval_instruct_data
    if config.no_eval is None and recorded.no_eval:
        values["no_eval"] = True
    return replace(with_values(config, values), left_out=frozenset())


def _first_mistake(error: ValidationError) -> str:
    """Returns the message for pydantic's first error."""
    details = error.errors()
    first = details[0]
    path = _path(first)
    if first["type"] in ("unexpected_keyword_argument", "invalid_key"):
        return f"{path} is not a config key. {_suggestion(first)}"
    if path not in KEY_TYPES:
        message = f"{path or 'The config'} should hold `key: value` lines{_instead_of(first)}."
        if isinstance(first["input"], str) and ":" in first["input"]:
            message += " Put a space after the colon."
        elif path == "optim":
            message += f" {_ONLY_ADAMW}"
        return message
    is_collection = alternatives(KEY_TYPES[path])[0] in (list, dict)
    if is_collection and first["type"] in ("string_type", "string_unicode"):
        return f"{path} should hold only text{_instead_of(first)}. Put each entry in quotes."
    if first["type"] == "not_json":
        return f"{path} should hold only values that JSON can write."
    # A key that accepts several types has an error for each. A broken bound says the most.
    for detail in details:
        if _path(detail) == path and detail["type"] in _BOUNDS:
            rule = _BOUNDS[detail["type"]].format(**detail.get("ctx", {}))
            return f"{path} should be {rule}{_instead_of(detail)}."
    return f"{path} should be {describe(KEY_TYPES[path])}{_instead_of(first)}."


def _path(detail: ErrorDetails) -> str:
    """Returns the dotted key, without the union member or list index that pydantic adds."""
    names = []
    for name in detail["loc"]:
        names.append(brief(quotable(str(name)), 60))
        if ".".join(names) in KEY_TYPES:
            break
    return ".".join(names)


def _instead_of(detail: ErrorDetails) -> str:
    if _path(detail) in _MAY_HOLD_A_SECRET:
        return ""
    value = detail["input"]
    if isinstance(value, list | tuple | dict | set):  # it may be long, or hold a secret
        return f", not a {type(value).__name__}"
    if isinstance(value, str):
        value = quotable(value)
    return f", not {brief(repr(value), 60)}"


def _suggestion(detail: ErrorDetails) -> str:
    path = _path(detail)
    if path in KEY_TYPES:
        return "In a file, write it as nested keys."
    if ":" in path:
        return "A file needs a space after the colon, and a flag a space in place of it."
    for pattern, instead in _INSTEAD.items():
        if re.fullmatch(pattern, path.lower()):
            return instead
    for key in KEY_TYPES:
        if key.split(".")[-1] == path.split(".")[-1]:
            return f"Did you mean {key}?"
    prefix = "".join(f"{section}." for section in detail["loc"][:-1])
    within = [key.removeprefix(prefix) for key in KEY_TYPES if key.startswith(prefix)]
    names = list(dict.fromkeys(key.split(".")[0] for key in within))
    typed = path.removeprefix(prefix).lower().strip()
    if close := difflib.get_close_matches(typed, names, n=1, cutoff=_CLOSE_MATCH):
        return f"Did you mean {prefix}{close[0]}?"
    return f"The keys {f'under {prefix[:-1]}' if prefix else 'at the top'} are: {', '.join(names)}."
