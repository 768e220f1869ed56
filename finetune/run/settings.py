"""The settings that a run must keep in order to resume."""

from typing import Any

from finetune.config.data_schema import DataConfig
from finetune.config.schema import Config
from finetune.weights.standing import STEPS_KEY


def settings_that_matter(config: Config, steps: int, packs_per_step: int) -> dict[str, Any]:
    """Those that change what is learned. Layout, precision, logging and saving may change.

    List a new key even where it has its default, which is what earlier runs are taken to have.
    """
    settings: dict[str, Any] = {
        "seq_len": config.seq_len,
        "records_per_step": config.records_per_step,
        "seed": config.seed,
        "init_from": config.init_from,
        "init_from_step": config.init_from_step or "last",
        "quantize": config.quantize,
        "tokenizer": config.tokenizer,
        "chat_template_kwargs": config.chat_template_kwargs,
        STEPS_KEY: steps,
        "num_epochs": config.num_epochs,
        "max_norm": str(config.max_norm),  # JSON has no infinity
        "lora.enable": config.lora.enable,
        "objective.beta": config.objective.beta,
        "objective.margin": config.objective.margin,
        "objective.label_smoothing": config.objective.label_smoothing,
        "objective.sft_weight": config.objective.supervised_weight,
        # A pair's tokens don't show it, as a conversation's do.
        "data.train_on_prompts": config.objective.has_pairs and bool(config.data.train_on_prompts),
        "objective.temperature": config.objective.temperature,
        "objective.quantize_teacher": config.objective.quantize_teacher,
        "optim.lr": config.optim.lr,
        "optim.weight_decay": config.optim.weight_decay,
        "optim.embedding_lr": config.optim.embedding_lr,
        "optim.embedding_weight_decay": config.optim.embedding_weight_decay,
        "optim.pct_start": config.optim.pct_start,
        "optim.schedule": config.optim.schedule,
        "optim.beta1": config.optim.beta1,
        "optim.beta2": config.optim.beta2,
        "optim.epsilon": config.optim.epsilon,
        "optim.warmup_steps": config.optim.warmup_steps,
        "optim.min_lr_ratio": config.optim.min_lr_ratio,
    }
    if not config.records_per_step:
        settings["batch_size"] = config.batch_size
        settings["packs per step (data-parallel ranks x num_microbatches)"] = packs_per_step
    if config.lora.enable:
        lora = config.lora.args
        settings |= {
            "lora.rank": lora.rank,
            "lora.scaling": lora.scaling,
            "lora.dropout": lora.dropout,
            "lora.dora": lora.dora,
            "lora.targets": list(config.lora.projections),
            "lora.train_embeddings": config.lora.train_embeddings or False,
        }
    return settings


def default_settings() -> dict[str, Any]:
    config = Config(model_id_or_path="any", run_dir="any", data=DataConfig(data="any"))
    return settings_that_matter(config, steps=1, packs_per_step=1)
