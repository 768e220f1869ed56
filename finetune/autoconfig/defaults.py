"""Fills in the keys that a config leaves out, by the rules that `init` follows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.autoconfig import init_from, rollout_rules, rules
from finetune.autoconfig.survey import survey
from finetune.backends import detection
from finetune.backends.runtime import Backend
from finetune.config.schema import Config, with_values
from finetune.data.column_roles import read_for, settled_sources
from finetune.data.dataset import Dataset
from finetune.data.record_steps import count_records
from finetune.data.sources.entries import entries_of
from finetune.data.sources.source import Source, sources_of
from finetune.errors import log
from finetune.tokenizer.codec import Codec
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_for


def with_init_from_settings(config: Config) -> Config:
    """Returns a new run's config with what its init_from needs, for the keys that it leaves out."""
    needed = init_from.required_settings(config)
    if needed.get("lora.rank", 0) <= config.lora.rank:
        needed.pop("lora.rank", None)
    unset = set(config.left_out)
    if config.lora.train_embeddings is None:
        unset.add("lora.train_embeddings")
    if not config.processor_kwargs:
        unset.add("processor_kwargs")
    values = {key: value for key, value in needed.items() if key in unset}
    if values:
        listed = "; ".join(f"{key}: {value}" for key, value in values.items())
        log.info(f"For keys that the config leaves out: {listed} ({init_from.REASON})")
    return with_values(config, values)


def opened_as_a_run(config: Config) -> tuple[Config, BaseModel]:
    """Opens the model as a new run would, for a command that only plans or checks one.

    An init_from that is not there yet, such as the result of an earlier stage, is left aside.
    """
    if not config.init_from or not Path(config.init_from).exists():
        return config, open_for(config)
    config = with_init_from_settings(config)
    return config, init_from.base_for(config)


def data_with_defaults(
    config: Config,
    base: BaseModel,
    codec: Codec,
    data_ranks: int,
    strict: bool = True,
    sources: list[Source] | None = None,
    backend: Backend | None = None,
) -> Dataset:
    """Returns a new run's data, whose `config` has a value for every key.

    `strict` is as for `Dataset.prepare`. `sources` are the config's, if they are fetched already.
    `backend` is this machine's, unless it is given.
    """
    with_eval = not config.no_eval or not strict
    sources = sources or sources_of(config.data, with_eval)
    reasons: dict[str, str] = {}  # by key, since a later choice replaces an earlier one

    def choose(key: str, value: Any, reason: str) -> None:
        nonlocal config
        config = with_values(config, {key: value})
        reasons[key] = f"{key}: {value} ({reason})"

    folders = rules.folders_to_evaluate(config, entries_of(config.data, with_eval=False), sources)
    if folders:
        config = with_values(config, {"data.eval_instruct_data": folders})
        sources = sources_of(config.data, with_eval)
    if "seq_len" in config.left_out:
        settled = settled_sources(read_for(config.objective, sources))
        choose("seq_len", *rules.seq_len_for(survey(settled, codec), base, config))
        if longer := rules.seq_len_for_the_longest(config, sources, base, codec, strict):
            choose("seq_len", *longer)
    if "optim.lr" in config.left_out:
        choose("optim.lr", *rules.learning_rate_for(config, base, has_general_data=False))
        rule = rules.embedding_rate_for(config, base)
        if rule and config.optim.embedding_lr is None:
            choose("optim.embedding_lr", *rule)

    data = Dataset.of(sources, config, codec, strict)
    repeats = rules.repeats_for(data)
    if config.objective.generates:
        backend = backend or detection.backend_to_plan_for(config.device, memory_is_given=False)
        if "records_per_step" in config.left_out:
            choose("records_per_step", *rollout_rules.step_size_for(config, backend, data_ranks))
        if not config.max_steps and not config.num_epochs:
            prompts = sum(map(count_records, data.train))
            choose("max_steps", *rollout_rules.steps_for(config, backend, prompts))
    elif "records_per_step" in config.left_out:
        records = sum(map(count_records, data.train))
        choose("records_per_step", *rules.step_size_for(records, repeats, data_ranks, base))
    if not config.max_steps and not config.num_epochs:
        one_epoch = replace(data, config=with_values(config, {"num_epochs": 1}))
        in_an_epoch = one_epoch.steps(data_ranks * config.num_microbatches)
        choose("num_epochs", *rules.epochs_for(config, max(in_an_epoch, 1), repeats))
    if reasons:
        log.info(f"For keys that the config leaves out: {'; '.join(reasons.values())}")
    return replace(data, config=replace(config, left_out=frozenset()))
