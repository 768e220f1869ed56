"""The config that a run recorded in run.json, which outranks today's defaults."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from finetune.config.parsing import config_from
from finetune.config.schema import Config, with_values

_STEPS_OF_RELEASE_0_1 = 100  # where a config had no length


def config_of_run(run: dict[str, Any]) -> Config:
    """Returns the config as the run followed it. `run` is what run.json holds."""
    config = replace(config_from(run["config"]), left_out=frozenset())
    identity = run["identity"]
    # Release 0.1 recorded these three as they were given, and not as it then read them.
    values: dict[str, Any] = {}
    if not config.max_steps and not config.num_epochs:
        values["max_steps"] = _STEPS_OF_RELEASE_0_1
    if config.evaluates and not identity["evaluation data"]:
        values |= {"no_eval": True, "early_stopping": 0}
    warnings = "".join(run.get("data", {}).get("warnings", []))
    if "read as Windows-1252" in warnings:
        values["data.encoding"] = "cp1252"
    return with_values(config, values)


def _evaluates_its_own_folders(run: dict[str, Any]) -> bool:
    """Whether its evaluation sources are the test files of its training sources."""
    sources = run.get("data_files", [])
    evaluated = {own["source"] for own in sources if own["key"] == "data.eval_instruct_data"}
    trained = {own["source"] for own in sources if not own["key"].startswith("data.eval_")}
    return bool(evaluated) and evaluated <= trained


def with_recorded_values(config: Config, run: dict[str, Any]) -> Config:
    """Returns the config with the run's own value for each key that it leaves out."""
    recorded = config_of_run(run)
    values = {key: attrgetter(key)(recorded) for key in config.left_out}
    if not config.max_steps and not config.num_epochs:
        values |= {"max_steps": recorded.max_steps, "num_epochs": recorded.num_epochs}
    trains_tables = config.lora.train_embeddings
    if config.init_from and trains_tables is None and recorded.lora.train_embeddings is True:
        trains_tables = values["lora.train_embeddings"] = True  # as its start had them
    trains_rows = trains_tables and config.optim.embedding_lr is None
    if trains_rows and "optim.lr" in config.left_out:
        values["optim.embedding_lr"] = recorded.optim.embedding_lr
    if not config.data.eval_instruct_data and _evaluates_its_own_folders(run):
        values["data.eval_instruct_data"] = recorded.data.eval_instruct_data
    if config.no_eval is None and recorded.no_eval:
        values["no_eval"] = True
    return replace(with_values(config, values), left_out=frozenset())
