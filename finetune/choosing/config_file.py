"""From a model and data to a commented config on disk."""

import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import yaml

from finetune.backends import detection
from finetune.backends.backend import GIB
from finetune.backends.spawning import rank_count
from finetune.choosing import rules
from finetune.choosing.draft import Draft
from finetune.choosing.fitting import Fitting
from finetune.choosing.survey import survey
from finetune.config.flags import Flags
from finetune.config.parsing import config_with, load_config
from finetune.config.schema import Config
from finetune.config.writing import require_new_config, write_new_config
from finetune.data.columns import columns_of
from finetune.data.dataset import Dataset
from finetune.data.entries import Entry, entries_of, entries_of_flag
from finetune.data.folders import Listing
from finetune.data.hub_names import DatasetName
from finetune.data.items import conversations_in
from finetune.data.provenance import records_of_remote
from finetune.data.remote_files import folder_of
from finetune.data.sources import Source, fetched_sources
from finetune.data.urls import lend_credentials
from finetune.errors import UserError, log
from finetune.files import expand_path, read_json, write_text
from finetune.planning.machine import Machine
from finetune.run.remote import RemoteRun, check_place
from finetune.stores import refusals_of, without_credentials
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel
from finetune.weights.lineage import has_untrained_tokens
from finetune.weights.opening import open_base
from finetune.weights.state import RUN_FILE

_COLUMN_FLAG = "--data.columns.{field} {name}"
_MAX_BAD_SHARE = 0.1
_SAMPLE_PROMPTS = 3
_LONGEST_SAMPLE_PROMPT = 600  # characters


@dataclass(frozen=True)
class Task:
    model: str
    data: str
    general_data: str | None = None  # to mix in

    @cached_property
    def entries(self) -> list[Entry]:
        return entries_of_flag("--data", self.data)

    @cached_property
    def general_entries(self) -> list[Entry]:
        return entries_of_flag("--general_data", self.general_data) if self.general_data else []

    @cached_property
    def sources(self) -> list[Source]:
        return fetched_sources(self.entries)

    @cached_property
    def general_sources(self) -> list[Source]:
        return fetched_sources(self.general_entries)


def _usual_run_dir(task: Task) -> str:
    """It needs nothing fetched, so that a run is found again without the network."""
    first = task.entries[0]
    if isinstance(first.place, Listing):
        named = Path(first.name) if Path(first.name).exists() else first.place.files[0]
        name = named.resolve().name
    elif isinstance(first.place, DatasetName):
        name = Path(first.place.dataset).name
    else:
        outermost = without_credentials(first.place).rpartition("::")[2]  # an archive, if any
        name = Path(folder_of(outermost)).name
    return f"runs/{name.lstrip('.').partition('.')[0]}"


def _refuse_other_model_or_data(flags: Flags) -> None:
    if Draft(flags).is_given("model_id_or_path", "data.instruct_data", "data.data"):
        raise UserError(
            "--model and --data take the place of --model_id_or_path, --data.instruct_data and "
            "--data.data. Leave those out."
        )


def _first_draft(task: Task, flags: Flags) -> Draft:
    _refuse_other_model_or_data(flags)
    draft = Draft(flags)
    _ = task.general_entries  # a slip there is told before anything is fetched
    rules.choose_objective(draft, task.sources)
    draft.choose("model_id_or_path", task.model)
    draft.choose("run_dir", _usual_run_dir(task))
    draft.choose("data.instruct_data", task.data)
    draft.choose("data.max_bad_share", _MAX_BAD_SHARE, "stop if more would be skipped")
    # These stand in until the data is measured, since the user's keys may need them.
    draft.choose("data.eval_fraction", 0.1)
    draft.choose("eval_freq", 1)
    if not draft.is_given("lora.scaling", "lora.enable"):
        draft.choose("lora.alpha", 1)
        if {"optim.embedding_lr", "optim.embedding_weight_decay"} & {key for key, _ in flags}:
            draft.choose("lora.train_embeddings", "new", "which your optim keys are for")
    return draft


def _codec_if_any(config: Config, base: BaseModel) -> Codec | None:
    """A folder may hold only a model's config."""
    try:
        return codec_for(config, base.files)
    except UserError as error:
        if config.chat_template or config.chat_template_kwargs or config.tokenizer != "auto":
            raise
        log.warning(f"Lengths are estimated from characters. {error}")
        return None


def _held_out_prompts(data: Dataset) -> list[str]:
    """Only those that are whole without a system prompt, tools or earlier turns."""
    prompts: list[str] = []
    for part in data.evaluation:
        for _, content in conversations_in(part, data.config.data):
            first = content.messages[0]
            is_whole = first.role == "user" and not content.tools
            if is_whole and len(first.content) <= _LONGEST_SAMPLE_PROMPT:
                prompts.append(first.content)
            if len(prompts) == _SAMPLE_PROMPTS:
                return prompts
    return prompts


def _text_of(draft: Draft, task: Task, devices: int, memory: float | None) -> str:
    config = draft.config
    sources = task.sources
    general = task.general_sources
    if not config.data.columns and (columns := columns_of(sources + general, _COLUMN_FLAG)):
        draft.choose("data.columns", columns, "your names for these fields")
    machine = Machine.of(config, devices, memory)
    base = open_base(config.model_id_or_path, config.backbone)
    codec = _codec_if_any(config, base)
    data = survey(sources, draft.config.data, codec, config.objective.has_pairs)

    rules.choose_sources(draft, data, sources, general)
    with_general = (
        survey(general, draft.config.data, codec, config.objective.has_pairs) if general else data
    )
    longest = max(data.longest_conversation, with_general.longest_conversation)
    rules.choose_seq_len(draft, replace(data, longest_conversation=longest), base)
    records = rules.records_in_an_epoch(draft.config, data)
    rules.choose_held_out(draft, records)
    rules.choose_steps(draft, records, devices, base)
    rules.choose_optimizer(draft, base, has_general_data=bool(general))
    if has_untrained_tokens(base) and not data.conversations and len(sources + general) == 1:
        log.warning(
            "On this text alone, the model will forget some of what it knew. To keep that, add "
            "--general_data SOURCE, with text in its other languages."
        )
    rules.choose_rows(draft, base)
    per_rank = rules.adapters_a_rank(draft.config, base)
    rules.choose_adapters(draft, data, per_rank)
    draft, plan = Fitting(base, machine, per_rank).fitted(draft)
    if codec:
        # Training then finds it in the cache.
        recorded = records_of_remote(sources + general)
        dataset = Dataset.prepare(draft.config, codec, recorded=recorded)
        dataset.check(base.files, base.backbone.vocab_size)
        if data.conversations and (prompts := _held_out_prompts(dataset)):
            draft.choose("sample_prompts", prompts, "held-out rows, answered at each evaluation")
    heading = f"# For {machine}, where it takes about {plan.total / GIB:.1f} GiB of each.\n"
    return heading + draft.as_yaml()


def write_config(
    path: Path, task: Task, flags: Flags, devices: int | None, memory: float | None
) -> None:
    require_new_config(path)
    devices = devices or detection.gpu_count() or 1
    write_new_config(path, _text_of(_first_draft(task, flags), task, devices, memory))
    on_devices = f" --devices {devices}" if devices > 1 else ""
    log.info(f"To train: finetune train {shlex.quote(str(path))}{on_devices}")


def _run_dir(task: Task, flags: Flags) -> Path:
    _refuse_other_model_or_data(flags)
    keys = {
        "model_id_or_path": task.model,
        "run_dir": _usual_run_dir(task),
        "data": {"data": task.data},
    }
    given = [(key, value) for key, value in flags if key == "run_dir"]
    return Path(config_with(keys, given, "The settings").run_dir)


def _lend_credentials(task: Task) -> None:
    entries = task.entries + task.general_entries
    urls = [entry.place for entry in entries if isinstance(entry.place, str)]
    if signed := [url for url in urls if without_credentials(url) != url]:
        lend_credentials(signed)


def config_in_run_folder(
    task: Task, flags: Flags, devices: str | int | None, ranks: int = 1
) -> Path:
    """The one that is there, so that the run resumes, or else a new one.

    `ranks` are those that torchrun has started already.
    """
    run_dir = _run_dir(task, flags)
    path = run_dir / "config.yaml"
    _lend_credentials(task)
    if path.exists():
        earlier = load_config(path)
        _require_same_job(earlier, str(path), task)
        if Path(earlier.run_dir).resolve() != path.parent.resolve():
            raise UserError(
                f"{path} has run_dir: {earlier.run_dir}. Mend that, or add --run_dir DIR."
            )
        log.info(f"Using {path}, as it was written before.")
        return path
    if (run_dir / RUN_FILE).exists() and "id" in read_json(run_dir / RUN_FILE):
        raise UserError(f"{run_dir} holds a run that has a config of its own. Add --run_dir DIR.")
    if _fetch_from_mirror(path, task, flags):
        return path
    draft = _first_draft(task, flags)
    if devices:
        ranks = rank_count(devices, draft.config.device)
    elif ranks == 1 and (count := detection.gpu_count()) > 1:
        log.info(f"This machine has {count} GPUs. To train on them all, add --devices all.")
    write_new_config(path, _text_of(draft, task, ranks, memory=None))
    return path


def _fetch_from_mirror(path: Path, task: Task, flags: Flags) -> bool:
    """The config of a run that began on another machine, where the choices may have differed."""
    url = dict(flags).get("mirror")
    if not url:
        return False
    if "://" not in url:
        url = expand_path(url, "--mirror")
    check_place(url, path.parent)
    remote = RemoteRun(url)
    with refusals_of(remote.name, "mirror"):
        run = remote.run()
        if not remote.whole_checkpoints(run.get("id")):
            return False
    keys = run["config"] | {"run_dir": str(path.parent)}
    _require_same_job(config_with(keys, [], remote.name), remote.name, task)
    write_text(path, yaml.safe_dump(keys, sort_keys=False, allow_unicode=True))
    log.info(f"Using the config of the run in {remote.name}")
    return True


def _require_same_job(earlier: Config, origin: str, task: Task) -> None:
    if Path(earlier.model_id_or_path).resolve() != Path(task.model).expanduser().resolve():
        raise UserError(
            f"{origin} is for {earlier.model_id_or_path}, and not for {task.model}. "
            "Add --run_dir DIR."
        )
    old = entries_of(earlier.data, with_eval=False)
    new = task.entries + task.general_entries
    if [Path(own.name).resolve() for own in old] != [Path(own.name).resolve() for own in new]:
        old_names, new_names = (", ".join(own.name for own in both) for both in (old, new))
        raise UserError(f"{origin} is for {old_names}, and not for {new_names}. Add --run_dir DIR.")
