"""Imports a torchtune config. A `_component_` is only compared as text, and no resolver is run."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.autoconfig.importers import adapters, hf_trainer, images, steps
from finetune.autoconfig.importers.conversion import (
    Conversion,
    KeyPath,
    Keys,
    Known,
    Reason,
    Setting,
    invalid,
    key_name,
    number_in,
    shown,
)
from finetune.autoconfig.importers.datasets import (
    EVALUATION,
    TRAINING,
    Dataset,
    alpaca,
    constant,
    local_files_of,
    locate,
    name_column,
    put_data,
)
from finetune.config.sections import TARGET_NAMES
from finetune.errors import UserError
from finetune.tokenizer.conversation import IMAGE_MARK

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET = re.compile(r"(^|[_.])(token|key|secret|password)$")
_MAX_DEPTH = 8
_MAX_LENGTH = 2**16  # characters

COMPONENT = "_component_"

_ALPACA = {"output": ("completion", "output")}
_INSTRUCT = {"input": ("prompt", "input"), "output": ("completion", "output")}
_IMAGE = {"image": ("images", "image")}
_CONVERSATIONS = {"conversations": ("messages", "conversations")}
_PREFERENCES = {"chosen": ("chosen", "chosen"), "rejected": ("rejected", "rejected")}
_STACK_EXCHANGE = {
    "prompt": ("prompt", "question"),
    "chosen": ("chosen", "response_j"),
    "rejected": ("rejected", "response_k"),
}

_CROSS_ENTROPIES = ("LinearCrossEntropyLoss", "CEWithChunkedOutputLoss", "CrossEntropyLoss")
_QUANTISED_ADAMW = ("AdamW8bit", "PagedAdamW8bit", "AdamW4bit")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

KNOWN = Known(
    harmless={
        Reason.SPEED: """
            compile enable_activation_offloading activation_offloading_use_streams low_cpu_ram
            optimizer_in_bwd optimizer.fused optimizer.foreach loss.num_output_chunks ac_mode
            ac_option cudnn_deterministic_mode dataloader.num_workers dataloader.pin_memory
            dataloader.prefetch_factor dataloader.parallel_method *.split_across_pack""",
        Reason.LAYOUT: """
            fsdp fsdp_* custom_sharded_layers tensor_parallel_plan
            context_parallel_rotate_method""",
        "shardtune finds the devices by itself": "device",
        Reason.LOGGING: "metric_logger.* log_level log_peak_memory_stats profiler",
        Reason.SAVING: """
            save_adapter_weights_only save_last_epoch_only enable_async_checkpointing
            checkpointer.output_dir checkpointer.safe_serialization checkpointer.recipe_checkpoint
            checkpointer.keep_last_n_checkpoints""",
        Reason.EVALUATING: "batch_size_val dataset_val.packed",
        Reason.LOADING: """
            checkpointer.checkpoint_files checkpointer.model_type tokenizer._component_
            tokenizer.path tokenizer.merges_file tokenizer.merges_path tokenizer.vocab_path
            *.trust_remote_code model.image_size tokenizer.image_size""",
    },
    unsupported={
        f"{Reason.RESIZING}; see processor_kwargs": "tokenizer.max_num_tiles",
        Reason.NEW_TOKENS: "tokenizer.special_tokens_path",
        Reason.SELECTION: "tokenizer.prompt_template *.filter_fn",
        Reason.OBJECTIVES: "loss.label_smoothing",
        Reason.OPTIMIZERS: "optimizer.amsgrad optimizer.maximize",
        "the head takes no adapter; lora.train_embeddings trains it": "model.apply_lora_to_output",
        "distillation has no share of cross-entropy here; see objective.teacher": "kd_* teacher_*",
        "training does not simulate quantisation": "quantizer",
        "another trainer's run can't be resumed; see init_from": """
            resume_from_checkpoint checkpointer.adapter_checkpoint""",
    },
    supported_values={
        "lr_scheduler.num_cycles": (0.5,),
        "tokenizer.truncation_type": ("right",),
        "dataset.add_eos": (True,),
        "loss.ignore_index": (-100,),
        "collate_fn": (
            "torchtune.data.padded_collate_sft",
            "torchtune.data.padded_collate_tiled_images_and_mask",
        ),
        "dataset.image_tag": (IMAGE_MARK,),
        "dataset_val.image_tag": (IMAGE_MARK,),
    },
)


class _Builder(NamedTuple):
    """One of torchtune's dataset builders, with its defaults."""

    columns: dict[str, tuple[str, str]]  # our field and its usual column, by column_map's key
    source: str = ""
    data_dir: str = ""
    is_alpaca: bool = False
    data_files: str = ""
    image_dir: str = ""


_BUILDERS = {
    "alpaca_dataset": _Builder(_ALPACA, "tatsu-lab/alpaca", is_alpaca=True),
    "alpaca_cleaned_dataset": _Builder(_ALPACA, "yahma/alpaca-cleaned", is_alpaca=True),
    "instruct_dataset": _Builder(_INSTRUCT),
    "chat_dataset": _Builder({}),
    "slimorca_dataset": _Builder(_CONVERSATIONS, "Open-Orca/SlimOrca-Dedup"),
    "vqa_dataset": _Builder(_INSTRUCT | _IMAGE),
    "multimodal_chat_dataset": _Builder(_CONVERSATIONS | _IMAGE),
    "llava_instruct_dataset": _Builder(
        _CONVERSATIONS | _IMAGE,
        "liuhaotian/LLaVA-Instruct-150K",
        data_files="llava_instruct_150k.json",
        image_dir="coco/train2017/",
    ),
    "text_completion_dataset": _Builder({}),
    "preference_dataset": _Builder(_PREFERENCES),
    "hh_rlhf_helpful_dataset": _Builder(_PREFERENCES, "RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": _Builder(
        _STACK_EXCHANGE, "lvwerra/stack-exchange-paired", data_dir="data/rl"
    ),
}


class Interpolation:
    """Fills in OmegaConf's `${key}` references, and remembers which keys they name."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self.referred_to: set[KeyPath] = set()
        self.unresolved: list[KeyPath] = []  # keys that call a resolver

    def filled(self, value: Any, path: KeyPath = (), depth: int = 0) -> Any:
        if isinstance(value, dict):
            return {name: self.filled(item, (*path, name), depth) for name, item in value.items()}
        if isinstance(value, list):
            return [self.filled(item, (*path, at), depth) for at, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        if entire_entry := _REFERENCE.fullmatch(value):
            return self._look_up(entire_entry[1], path, depth)
        if "${" in _REFERENCE.sub("", _VARIABLE.sub("", value)):
            self.unresolved.append(path)
        found = {name: self._look_up(name, path, depth) for name in _REFERENCE.findall(value)}
        text = _REFERENCE.sub(lambda match: str(found[match[1]]), value)
        if found and len(text) > _MAX_LENGTH:
            raise UserError(f"{key_name(path)} grows too long. Write its value out.")
        return _VARIABLE.sub(r"${\1}", text)  # A run expands ${NAME} in its paths.

    def _look_up(self, name: str, path: KeyPath, depth: int) -> Any:
        if _SECRET.search(name):
            return "SECRET"
        if depth > _MAX_DEPTH:
            raise UserError(f"{key_name(path)} refers to itself. Write its value out.")
        found: Any = self._values
        for part in name.split("."):
            if not isinstance(found, dict) or part not in found:
                raise UserError(
                    f"{key_name(path)} refers to {shown(name)}, which is not set. Add it."
                )
            found = found[part]
        self.referred_to.add(tuple(name.split(".")))
        return self.filled(found, path, depth + 1)


def _component(keys: Keys) -> Setting[str]:
    """Returns the last part of the dotted name in `_component_`."""
    found = keys.text(COMPONENT)
    return replace(found, value=found.value.rpartition(".")[2])


def convert(conversion: Conversion, keys: Keys) -> None:
    _put_model(conversion, keys.section("checkpointer"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "runs/torchtune"))
    _put_objective(conversion, keys.section("loss"))
    _put_datasets(conversion, keys)
    builders = [_BUILDERS.get(_component(entry).value) for entry in keys.sections("dataset")]
    has_images = any(builder and "image" in builder.columns for builder in builders)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys.section("model"))
    _put_trained_parts(conversion, keys.section("model"), has_images)
    hf_trainer.put_no_balancing(conversion)
    _put_optimizer(conversion, keys.section("optimizer"))
    _put_schedule(conversion, keys.section("lr_scheduler"))
    conversion.copy("max_norm", keys.raw("clip_grad_norm", math.inf))
    conversion.copy_if_given("seed", keys.integer("seed"))
    dtype = keys.text("dtype")
    if dtype.value in _DTYPES:
        conversion.put("dtype", _DTYPES[dtype.value], dtype)
    conversion.copy_if_given("checkpoint", keys.switch("enable_activation_checkpointing"))
    _put_intervals(conversion, keys)
    logger = keys.section("metric_logger")
    if _component(logger).value == "WandBLogger":
        conversion.copy("wandb.project", logger.text("project", "torchtune"))
        conversion.copy_if_given("wandb.run_name", logger.text("name"))


def _put_model(conversion: Conversion, checkpointer: Keys) -> None:
    hf_trainer.put_model(conversion, checkpointer.text("checkpoint_dir"), Keys({}).text("revision"))
    reader = _component(checkpointer)
    conversion.used(reader)
    if reader.is_given and reader.value != "FullModelHFCheckpointer":
        reason = "the weights must be in Hugging Face's format"
        conversion.unsupported(reader, reason, unless="model_id_or_path")


def _put_objective(conversion: Conversion, loss: Keys) -> None:
    kind = _component(loss)
    if kind.value == "DPOLoss":
        conversion.put("objective.kind", "dpo", kind)
        conversion.copy("objective.beta", loss.number("beta", 0.1))
    elif kind.value in _CROSS_ENTROPIES or not kind.is_given:
        conversion.put("objective.kind", "sft", kind)
    else:
        conversion.unsupported(kind, f"shardtune has no {shown(kind.value)}")


def _put_datasets(conversion: Conversion, keys: Keys) -> None:
    datasets = [_dataset(conversion, entry, TRAINING) for entry in keys.sections("dataset")]
    if keys.has("run_val_every_n_steps"):
        datasets += [
            _dataset(conversion, entry, EVALUATION) for entry in keys.sections("dataset_val")
        ]
    else:
        conversion.no_effect(keys.raw("dataset_val"), "run_val_every_n_steps is not set")
    put_data(conversion, keys.raw("dataset"), datasets)
    has_turns = any("text" not in dataset.columns for dataset in datasets)
    if has_turns and not conversion.value("chat_template"):
        conversion.differs(
            _component(keys.section("tokenizer")),
            "turns are written by the model's chat template, with any default system prompt, or "
            "joined plainly if it has none. For torchtune's own format, set chat_template",
        )


def _dataset(conversion: Conversion, entry: Keys, key: str) -> Dataset:
    kind = _component(entry)
    builder = _BUILDERS.get(kind.value)
    if builder is None:
        entire_entry = Setting(entry.path, None, is_given=True)
        conversion.unsupported(
            entire_entry, f"{shown(kind.value)} is not known, and is not run", key
        )
        return Dataset(kind, [], key)
    conversion.used(kind)
    source = entry.text("source", builder.source)
    if not source.value:
        source = entry.required_text("source")
    split = entry.text("split", "train")
    place = entry
    if builder.data_dir:
        place = replace(entry, values=entry.values | {"data_dir": builder.data_dir})
    if builder.data_files and not entry.has("data_files"):
        place = replace(entry, values=entry.values | {"data_files": builder.data_files})
    dataset = locate(conversion, source, split, entry.text("name"), place, key)
    if not source.is_given:
        dataset.origin = kind
    if kind.value == "text_completion_dataset":
        name_column(conversion, dataset, "text", entry.text("column", "text"))
    else:
        _read_turns(conversion, dataset, entry, builder)
    if "image" in builder.columns:
        folder = entry.text("image_dir", builder.image_dir)
        images.check_folder(conversion, dataset, folder)
        if folder.value and not local_files_of(conversion, dataset):
            reason = "an image's path starts at its data file here, so put that file beside them"
            conversion.unsupported(folder, reason, unless=key)
    return dataset


def _read_turns(conversion: Conversion, dataset: Dataset, entry: Keys, builder: _Builder) -> None:
    column_map = entry.section("column_map")
    for theirs, (ours, usual) in builder.columns.items():
        name_column(conversion, dataset, ours, column_map.text(theirs, usual))
    name_column(conversion, dataset, "messages", entry.text("conversation_column"))
    conversion.no_effect(entry.raw("conversation_style"), "the records' form is recognised")
    if builder.is_alpaca:
        instruction, context = (column_map.text(name, name) for name in ("instruction", "input"))
        conversion.used(instruction, context)
        dataset.templates["prompt"] = alpaca(instruction.value, context.value)

    system = entry.text("new_system_prompt")
    conversion.used(system)
    if system.value:
        dataset.templates["system"] = constant(system.value)
        if "prompt" not in dataset.columns:
            conversion.differs(system, "a record with another system prompt is bad, not rewritten")

    on_input = entry.switch("train_on_input", default=builder.is_alpaca)
    conversion.used(on_input)
    if not conversion.is_preference_objective:
        dataset.train_on_prompts = on_input
        if on_input.value and (system.value or "messages" in dataset.columns):
            conversion.differs(on_input, "a system prompt is trained too")
    elif on_input.value:
        conversion.unsupported(on_input, "DPO compares only the answers here")


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    axes = {
        "tensor": keys.count("tensor_parallel_dim"),
        "context": keys.count("context_parallel_dim"),
    }
    replicas = [
        keys.integer("data_parallel_shard_dim"),
        keys.integer("data_parallel_replicate_dim"),
    ]
    per_device = keys.count("batch_size")
    accumulation = keys.count("gradient_accumulation_steps")
    ranks = steps.data_ranks(conversion, axes, replicas)
    packed = [entry.switch("packed") for entry in keys.sections("dataset")]
    conversion.used(*packed)
    packing = next((switch for switch in packed if switch.value), Keys({}).switch("packed"))
    steps.put_batch(conversion, per_device, accumulation, ranks, packing)
    limit = keys.section("tokenizer").count("max_seq_len")
    if limit.is_given:
        steps.put_length_limit(conversion, limit)
    else:
        steps.put_unlimited_length(conversion, limit)
    conversion.copy_if_given("data.instruct.shuffle", keys.switch("shuffle"))

    epochs = keys.count("epochs")
    cap = keys.count("max_steps_per_epoch")
    size = conversion.value("records_per_step")
    full_steps = None
    if conversion.records and steps.steps_in_an_epoch(conversion):
        full_steps = conversion.records // size
    if conversion.draft.is_given("max_steps", "num_epochs"):
        conversion.no_effect(epochs, "your flag sets the length")
        conversion.no_effect(cap, "your flag sets the length")
    elif cap.is_given:
        in_an_epoch = min(cap.value, full_steps or cap.value)
        conversion.put("max_steps", epochs.value * in_an_epoch, epochs, cap)
        if not full_steps:
            conversion.differs(cap, "the data is taken to last for that many steps of each epoch")
    else:
        conversion.copy("num_epochs", epochs)
        if full_steps is None or full_steps != steps.steps_in_an_epoch(conversion):
            conversion.differs(epochs, "an epoch's last, short step is trained too")


def _put_adapters(conversion: Conversion, model: Keys) -> None:
    builder = _component(model)
    is_adapted = builder.value.startswith(("lora_", "qlora_"))
    conversion.put("lora.enable", is_adapted, builder)
    if not model.text(COMPONENT).value.startswith("torchtune.models."):
        conversion.unsupported(builder, "a model of your own is not built; its code is never run")
    quantised = model.switch("quantize_base", default=builder.value.startswith("qlora_"))
    if quantised.value:
        adapters.put_quantization(conversion, 4, quantised if quantised.is_given else builder)
    else:
        conversion.no_effect(quantised, "turned off")
    if not is_adapted:
        return
    conversion.copy("lora.rank", model.count("lora_rank", 8))
    conversion.copy("lora.alpha", model.number("lora_alpha", 16))
    dropout = model.number("lora_dropout", 0)
    conversion.copy("lora.dropout", dropout)
    if dropout.value and conversion.objective_kind == "dpo":
        conversion.differs(dropout, "DPO has no dropout here")
    conversion.copy_if_given("lora.dora", model.switch("use_dora"))

    attention = model.names("lora_attn_modules")
    in_mlp = model.switch("apply_lora_to_mlp")
    our_names = TARGET_NAMES | {"output_proj": (adapters.OUTPUT,)}
    names = [our_names.get(name, (name,))[0] for name in attention.value]
    if in_mlp.value:
        names += [adapters.GATE, adapters.DOWN, adapters.UP]
    if not names:
        conversion.unsupported(attention, "no module is named", unless="lora.targets")
    adapters.put_targets(conversion, names, attention, in_mlp)


def _put_trained_parts(conversion: Conversion, model: Keys, has_images: bool) -> None:
    """Converts which of a vision model's decoder, encoder and fusion layers train, and how."""
    is_adapted = conversion.value("lora.enable")

    def way(part: str) -> Setting[str]:
        found = model.raw(f"{part}_trainable")
        conversion.used(found)
        text = str(found.value).lower()
        return replace(found, value={"true": "full", "false": "frozen"}.get(text, text))

    decoder, *others = way("decoder"), way("encoder"), way("fusion")
    if decoder.is_given and decoder.value != ("lora" if is_adapted else "full"):
        conversion.unsupported(decoder, "the language model always trains, as lora.enable says")
    for part in others if has_images else ():  # or no gradient reaches them
        if part.value == "lora":
            conversion.put("lora.vision", True, part)
            conversion.differs(part, images.WHOLE_TOWER)
        elif part.value == "full":
            conversion.unsupported(part, images.NEVER_IN_FULL, unless="lora.vision")
        elif not part.is_given and not conversion.draft.is_given("lora.vision"):
            conversion.differs(
                part, "it stays frozen unless it is lora, whatever the builder's default"
            )


def _put_optimizer(conversion: Conversion, optimizer: Keys) -> None:
    kind = _component(optimizer)
    conversion.used(kind)
    if kind.value in _QUANTISED_ADAMW:
        conversion.differs(kind, hf_trainer.FLOAT32_MOMENTS)
    elif kind.value not in ("AdamW", "PagedAdamW", "PagedAdamW32bit"):
        conversion.unsupported(kind, "shardtune has only AdamW")
    conversion.copy("optim.lr", optimizer.number("lr", 1e-3))
    conversion.copy("optim.weight_decay", optimizer.number("weight_decay", 0.01))
    conversion.copy("optim.epsilon", optimizer.number("eps", 1e-8))
    betas = optimizer.raw("betas", [0.9, 0.999])
    if not isinstance(betas.value, list) or len(betas.value) != 2:
        raise invalid(betas, "a list of two numbers")
    conversion.put("optim.beta1", number_in(betas, betas.value[0]), betas)
    conversion.put("optim.beta2", number_in(betas, betas.value[1]), betas)


def _put_schedule(conversion: Conversion, scheduler: Keys) -> None:
    kind = _component(scheduler)
    conversion.put("optim.schedule", "cosine" if kind.is_given else "constant", kind)
    if kind.is_given and kind.value != "get_cosine_schedule_with_warmup":
        conversion.unsupported(kind, "there is no such schedule", unless="optim.schedule")
    warm_up = scheduler.integer("num_warmup_steps")
    hf_trainer.put_warm_up(conversion, warm_up.value, warm_up)


def _put_intervals(conversion: Conversion, keys: Keys) -> None:
    intervals = {
        "log_freq": "log_every_n_steps",
        "eval_freq": "run_val_every_n_steps",
        "ckpt_freq": "save_every_n_steps",
    }
    for ours, theirs in intervals.items():
        interval = keys.count(theirs)
        if interval.is_given:
            steps.put_interval(conversion, ours, interval.value, interval)
