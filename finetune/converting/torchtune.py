"""A torchtune recipe's config. A `_component_` is only ever compared as text."""

import math

from finetune.converting import adapters, hf_trainer, leftovers, steps, torchtune_data
from finetune.converting.conversion import Conversion
from finetune.converting.leftovers import Known
from finetune.converting.original import Keys, number_in, shown, wrong
from finetune.converting.torchtune_data import COMPONENT, component

_CROSS_ENTROPIES = ("LinearCrossEntropyLoss", "CEWithChunkedOutputLoss", "CrossEntropyLoss")
_QUANTISED_ADAMW = ("AdamW8bit", "PagedAdamW8bit", "AdamW4bit")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

_OWN = Known(
    harmless={
        leftovers.SPEED: """
            compile enable_activation_offloading activation_offloading_use_streams low_cpu_ram
            optimizer_in_bwd optimizer.fused optimizer.foreach loss.num_output_chunks ac_mode
            ac_option cudnn_deterministic_mode dataloader.num_workers dataloader.pin_memory
            dataloader.prefetch_factor dataloader.parallel_method *.split_across_pack""",
        leftovers.LAYOUT: """
            fsdp fsdp_* custom_sharded_layers tensor_parallel_plan
            context_parallel_rotate_method""",
        "shardtune finds the devices by itself": "device",
        leftovers.LOGGING: "metric_logger.* log_level log_peak_memory_stats profiler",
        leftovers.SAVING: """
            save_adapter_weights_only save_last_epoch_only enable_async_checkpointing
            checkpointer.output_dir checkpointer.safe_serialization checkpointer.recipe_checkpoint
            checkpointer.keep_last_n_checkpoints""",
        leftovers.EVALUATING: "batch_size_val dataset_val.packed",
        leftovers.LOADING: """
            checkpointer.checkpoint_files checkpointer.model_type tokenizer._component_
            tokenizer.path tokenizer.merges_file tokenizer.merges_path tokenizer.vocab_path
            *.trust_remote_code""",
    },
    lacking={
        leftovers.IMAGES: """
            *.image_size tokenizer.max_num_tiles model.*_trainable *collate_fn *.image_dir""",
        leftovers.NEW_TOKENS: "tokenizer.special_tokens_path",
        leftovers.SELECTION: "tokenizer.prompt_template *.filter_fn",
        leftovers.OBJECTIVES: "loss.label_smoothing",
        leftovers.OPTIMIZERS: "optimizer.amsgrad optimizer.maximize",
        "the head takes no adapter; lora.train_embeddings trains it": "model.apply_lora_to_output",
        "distillation has no share of cross-entropy here; see objective.teacher": "kd_* teacher_*",
        "training does not simulate quantisation": "quantizer",
        "another trainer's run can't be resumed; see init_from": """
            resume_from_checkpoint checkpointer.adapter_checkpoint""",
    },
    usual={
        "lr_scheduler.num_cycles": (0.5,),
        "tokenizer.truncation_type": ("right",),
        "dataset.add_eos": (True,),
        "loss.ignore_index": (-100,),
    },
)
KNOWN = [_OWN]


def convert(conversion: Conversion, keys: Keys) -> None:
    _put_model(conversion, keys.section("checkpointer"))
    hf_trainer.put_run_dir(conversion, keys.text("output_dir", "runs/torchtune"))
    _put_objective(conversion, keys.section("loss"))
    torchtune_data.put_datasets(conversion, keys)
    _put_steps(conversion, keys)
    _put_adapters(conversion, keys.section("model"))
    _put_optimizer(conversion, keys.section("optimizer"))
    _put_schedule(conversion, keys.section("lr_scheduler"))
    clipping = keys.raw("clip_grad_norm", math.inf)
    conversion.copy("max_norm", clipping)
    conversion.copy_if_given("seed", keys.whole("seed"))
    dtype = keys.text("dtype")
    if dtype.value in _DTYPES:
        conversion.put("dtype", _DTYPES[dtype.value], dtype)
    conversion.copy_if_given("checkpoint", keys.switch("enable_activation_checkpointing"))
    _put_intervals(conversion, keys)
    logger = keys.section("metric_logger")
    if component(logger).value == "WandBLogger":
        conversion.copy("wandb.project", logger.text("project", "torchtune"))
        conversion.copy_if_given("wandb.run_name", logger.text("name"))


def _put_model(conversion: Conversion, checkpointer: Keys) -> None:
    hf_trainer.put_model(conversion, checkpointer.text("checkpoint_dir"), Keys({}).text("revision"))
    reader = component(checkpointer)
    conversion.used(reader)
    if reader.is_given and reader.value != "FullModelHFCheckpointer":
        reason = "the weights must be in Hugging Face's format"
        conversion.unsupported(reader, reason, unless="model_id_or_path")


def _put_objective(conversion: Conversion, loss: Keys) -> None:
    kind = component(loss)
    if kind.value == "DPOLoss":
        conversion.put("objective.kind", "dpo", kind)
        conversion.copy("objective.beta", loss.number("beta", 0.1))
    elif kind.value in _CROSS_ENTROPIES or not kind.is_given:
        conversion.put("objective.kind", "sft", kind)
    else:
        conversion.unsupported(kind, f"shardtune has no {shown(kind.value)}")


def _put_steps(conversion: Conversion, keys: Keys) -> None:
    axes = {
        "tensor": keys.count("tensor_parallel_dim"),
        "context": keys.count("context_parallel_dim"),
    }
    replicas = [keys.whole("data_parallel_shard_dim"), keys.whole("data_parallel_replicate_dim")]
    steps.put_batch(
        conversion,
        keys.count("batch_size"),
        keys.count("gradient_accumulation_steps"),
        steps.data_ranks(conversion, axes, replicas),
        torchtune_data.packing(conversion, keys),
    )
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
    builder = component(model)
    is_adapted = builder.value.startswith(("lora_", "qlora_"))
    conversion.put("lora.enable", is_adapted, builder)
    if not model.text(COMPONENT).value.startswith("torchtune.models."):
        conversion.unsupported(builder, "a model of your own is not built; its code is never run")
    quantised = model.switch("quantize_base", default=builder.value.startswith("qlora_"))
    conversion.no_effect(quantised, "turned off")
    if quantised.value:
        adapters.put_quantization(conversion, 4, quantised if quantised.is_given else builder)
    if not is_adapted:
        return
    conversion.copy("lora.rank", model.count("lora_rank", 8))
    conversion.copy("lora.alpha", model.number("lora_alpha", 16))
    dropout = model.number("lora_dropout", 0)
    conversion.copy("lora.dropout", dropout)
    if dropout.value and conversion.value("objective.kind") == "dpo":
        conversion.differs(dropout, "DPO has no dropout here")
    conversion.copy_if_given("lora.dora", model.switch("use_dora"))

    attention = model.names("lora_attn_modules")
    in_mlp = model.switch("apply_lora_to_mlp")
    names = [adapters.short_name(name) for name in attention.value]
    if in_mlp.value:
        names += [adapters.GATE, adapters.DOWN, adapters.UP]
    if not names:
        conversion.unsupported(attention, "no module is named", unless="lora.targets")
    adapters.put_targets(conversion, names, attention, in_mlp)


def _put_optimizer(conversion: Conversion, optimizer: Keys) -> None:
    kind = component(optimizer)
    conversion.used(kind)
    if kind.value in _QUANTISED_ADAMW:
        conversion.differs(kind, hf_trainer.FULL_MOMENTS)
    elif kind.value not in ("AdamW", "PagedAdamW", "PagedAdamW32bit"):
        conversion.unsupported(kind, "shardtune has only AdamW")
    conversion.copy("optim.lr", optimizer.number("lr", 1e-3))
    conversion.copy("optim.weight_decay", optimizer.number("weight_decay", 0.01))
    conversion.copy("optim.epsilon", optimizer.number("eps", 1e-8))
    betas = optimizer.raw("betas", [0.9, 0.999])
    if not isinstance(betas.value, list) or len(betas.value) != 2:
        raise wrong(betas, "a list of two numbers")
    conversion.put("optim.beta1", number_in(betas, betas.value[0]), betas)
    conversion.put("optim.beta2", number_in(betas, betas.value[1]), betas)


def _put_schedule(conversion: Conversion, scheduler: Keys) -> None:
    kind = component(scheduler)
    conversion.put("optim.schedule", "cosine" if kind.is_given else "constant", kind)
    if kind.is_given and kind.value != "get_cosine_schedule_with_warmup":
        conversion.unsupported(kind, "there is no such schedule", unless="optim.schedule")
    warm_up = scheduler.whole("num_warmup_steps")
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
