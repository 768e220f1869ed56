"""Reads data that a saved model was not trained on, in the way that its run read its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.checkpoint.locating import Run
from finetune.config.flags import Flags
from finetune.config.parsing import config_of_run, data_config_with
from finetune.config.sections import TEMPLATES, DataConfig, ObjectiveConfig
from finetune.data.column_roles import read_for, settled_sources
from finetune.data.columns import has_column, holds_preference_pairs
from finetune.data.records import prompt_completion
from finetune.data.records.prompt_completion import PROMPT_NAMES
from finetune.data.records.prompts import PromptForm
from finetune.data.sources.mapping import KEY as MAP_KEY
from finetune.data.sources.mapping import RecordMapping
from finetune.data.sources.source import Source, sources_in
from finetune.data.values import clean_name
from finetune.errors import note
from finetune.inference.saved_model import SavedModel
from finetune.io.user_functions import from_folder, require_trusted
from finetune.tokenizer.conversation import Message

_ANSWER_COLUMNS = ("completion", "reasoning", "chosen", "rejected")
_MESSAGE_COLUMNS = ("role", "content")


def recorded_function(run: Run) -> str | None:
    """Returns the run's data.map, with a path that serves from any folder."""
    name = run.record["config"]["data"].get("map")
    return name and from_folder(name, run.record.get("working_folder", Path.cwd()), MAP_KEY)


def function_of(run: Run, given: str | None) -> str | None:
    """Returns the data.map to run: the one that the user gave, or else their own run's."""
    name = recorded_function(run)
    if name and not given:
        require_trusted(run.folder, name, MAP_KEY)
    return given or name


def opening_messages(saved: SavedModel, system: str | None) -> list[Message]:
    """Returns what comes before a typed prompt: `system`, or else the run's constant one."""
    reading = _data_config_of(saved)
    if reading.prompt:
        note(f"A typed prompt is sent as it is. The run made its own as: {reading.prompt!r}")
    _note_tools(saved)
    if system is None:
        system = saved.info.system_prompt
    return [Message("system", system)] if system else []


def _note_tools(saved: SavedModel) -> None:
    if _objective_of(saved).has_tools:
        note(
            "The run had tools or an environment. `finetune evaluate` runs them, and this does not."
        )


def _objective_of(saved: SavedModel) -> ObjectiveConfig:
    return config_of_run(saved.run.record).objective if saved.run else ObjectiveConfig()


def _data_config_of(saved: SavedModel) -> DataConfig:
    return config_of_run(saved.run.record).data if saved.run else DataConfig()


def _remembered_keys(saved: SavedModel, flags: Flags) -> dict[str, Any]:
    """Returns the run's keys for reading, apart from its columns and how its files were saved."""
    config = _data_config_of(saved)
    given = {key.removeprefix("data.") for key, _ in flags}
    keys: dict[str, Any] = {
        "ignore_fields": config.ignore_fields,
        "ignore_files": config.ignore_files,
        "on_error": config.on_error,
        "train_on_prompts": config.train_on_prompts and "columns.chosen" not in given,
        "instruct": {"dynamic_chunk_fn_call": config.instruct.dynamic_chunk_fn_call},
    }
    names_another_form = given & {"columns.messages", "columns.text"}
    for key in TEMPLATES:
        if f"columns.{key}" not in given and (key == "system" or not names_another_form):
            keys[key] = getattr(config, key)
    if saved.run and "map" not in given:
        keys["map"] = function_of(saved.run, given=None)
    return keys


def _remembered_columns(
    saved: SavedModel, sources: list[Source], given: dict[str, str]
) -> dict[str, str]:
    """Returns those of the run's columns that these files have, and the user has not replaced."""
    columns = _data_config_of(saved).columns
    if given.keys() & {"messages", "text"}:
        kept = ("keep", "images", *_MESSAGE_COLUMNS)
        columns = {role: name for role, name in columns.items() if role in kept}
    return {
        role: name
        for role, name in columns.items()
        if name not in given.values() and (role in _MESSAGE_COLUMNS or has_column(sources, name))
    }


def _without_answers(mapping: RecordMapping, run: DataConfig) -> RecordMapping:
    """Returns the mapping with the answers' columns optional, and ignored where they exist."""
    answers = [run.columns[role] for role in _ANSWER_COLUMNS if role in run.columns]
    if "completion" in mapping.templates:
        answers += mapping.parsed["completion"].columns
    templates = {key: text for key, text in mapping.templates.items() if key != "completion"}
    mapping = replace(mapping, templates=templates)
    # An answer may quote a column that the prompt needs.
    prompt_columns = [name for role, name in mapping.columns.items() if role not in _ANSWER_COLUMNS]
    prompt_columns += mapping.template_columns
    if "prompt" not in mapping.templates:
        prompt_columns += [*PROMPT_NAMES, *prompt_completion.INPUTS]
    needed = set(map(clean_name, prompt_columns))
    answers = [name for name in answers if clean_name(name) not in needed]
    return replace(mapping, ignore_fields=(*mapping.ignore_fields, *answers))


def new_sources(
    saved: SavedModel,
    flag: str,
    value: str,
    flags: Flags,
    prompts_only: bool = False,
    sampling: ObjectiveConfig | None = None,
) -> tuple[DataConfig, list[Source]]:
    """Returns how the data is read, and its settled sources. `flags` override the run's keys.

    With `prompts_only`, the records are to be answered, and so need no answers. Otherwise those
    without a system prompt get the run's constant one, as they would from an export's template.
    `sampling` is an objective that answers the records, and says what it needs of them.
    """
    reading = data_config_with(_remembered_keys(saved, flags), flags)
    sources = sources_in(flag, value, reading, evaluates=True, asks=prompts_only)
    columns = _remembered_columns(saved, sources, reading.columns) | reading.columns
    with_columns = []
    for source in sources:
        mapping = replace(source.mapping, columns=columns)
        if prompts_only:
            mapping = _without_answers(mapping, _data_config_of(saved))
        elif "data.system" not in dict(flags):
            mapping = replace(mapping, default_system=saved.info.system_prompt or "")
        with_columns.append(replace(source, mapping=mapping))
    objective = sampling or ObjectiveConfig()
    if holds_preference_pairs(with_columns):
        objective = ObjectiveConfig("dpo")
    elif prompts_only and (form := PromptForm.of(_objective_of(saved))) and form.passes_columns:
        # The columns that only its functions read are no lost text.
        form = replace(form, needs_answers=False, has_environment=False)
        with_columns = [replace(s, mapping=replace(s.mapping, prompts=form)) for s in with_columns]
    if prompts_only:
        _note_tools(saved)
    return reading, settled_sources(read_for(objective, with_columns))
