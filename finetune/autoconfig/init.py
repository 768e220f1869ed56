"""Writes a commented config for a model and its data, for `init` and for `train --model`."""

import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import yaml

from finetune.autoconfig import image_sizes, init_from, rollout_rules, rules
from finetune.autoconfig.draft import Draft, require_new_config, write_new_config
from finetune.autoconfig.fitting import MemoryFitter
from finetune.autoconfig.survey import survey
from finetune.backends import detection
from finetune.backends.runtime import GIB
from finetune.backends.spawning import rank_count
from finetune.checkpoint.format import read_record
from finetune.config.flags import Flags, reading_flags
from finetune.config.parsing import config_with, data_config_with, load_config
from finetune.config.schema import Config
from finetune.data.checks import records_of_remote
from finetune.data.column_roles import read_for, settled_sources
from finetune.data.dataset import Dataset
from finetune.data.formats.folders import Listing
from finetune.data.sources.entries import Entry, entries_of, entries_of_flag
from finetune.data.sources.hub import DatasetName
from finetune.data.sources.source import Source, fetched_sources, sources_of
from finetune.data.sources.urls import export_signed_urls, folder_of
from finetune.errors import UserError, log
from finetune.io.files import expand_path, write_text
from finetune.io.stores import refusals_of, without_credentials
from finetune.io.user_functions import from_folder, require_trusted
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad
from finetune.planning.machine import Machine
from finetune.planning.validation import checked_vision
from finetune.run.mirror.remote import RemoteRun, check_place
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel
from finetune.weights.lineage import has_untrained_tokens

_MAX_BAD_SHARE = 0.1
_HELD_OUT_SAMPLES = 3


@dataclass(frozen=True)
class Task:
    model: str
    data: str
    general_data: str | None = None  # to mix in
    _fetched: list[list[Source]] = field(default_factory=list, init=False, compare=False)

    @cached_property
    def entries(self) -> list[Entry]:
        return entries_of_flag("--data", self.data)

    @cached_property
    def general_entries(self) -> list[Entry]:
        return entries_of_flag("--general_data", self.general_data) if self.general_data else []

    def sources(self, flags: Flags) -> list[list[Source]]:
        """Returns the main sources and the general ones, which are fetched and mapped once."""
        if not self._fetched:
            reading = data_config_with({}, reading_flags(flags))
            for entries in (self.entries, self.general_entries):
                self._fetched.append(fetched_sources(entries, reading))
        return self._fetched


def write_config(
    path: Path, task: Task, flags: Flags, devices: int | None, memory: float | None
) -> None:
    require_new_config(path)
    devices = devices or detection.gpu_count() or 1
    write_new_config(path, _config_text(_first_draft(task, flags), task, devices, memory))
    on_devices = f" --devices {devices}" if devices > 1 else ""
    log.info(f"To train: finetune train {shlex.quote(str(path))}{on_devices}")


def config_in_run_folder(
    task: Task, flags: Flags, devices: str | int | None, ranks: int = 1
) -> Path:
    """Returns the path of the run folder's config, which is written unless the run has one.

    `ranks` is the number that torchrun has started already.
    """
    run_dir = _run_dir(task, flags)
    path = run_dir / "config.yaml"
    places = [entry.place for entry in task.entries + task.general_entries]
    if signed := [
        url for url in places if isinstance(url, str) and without_credentials(url) != url
    ]:
        export_signed_urls(signed)  # a config holds no credentials
    if path.exists():
        earlier = load_config(path)
        _require_same_job(earlier, str(path), task)
        if Path(earlier.run_dir).resolve() != path.parent.resolve():
            raise UserError(
                f"{path} has run_dir: {earlier.run_dir}. Fix that, or add --run_dir DIR."
            )
        _require_trusted_functions(earlier, flags)
        log.info(f"Using {path}, as it was written before.")
        return path
    if "id" in read_record(run_dir):
        raise UserError(f"{run_dir} holds a run that has a config of its own. Add --run_dir DIR.")
    if _fetch_from_mirror(path, task, flags):
        return path
    draft = _first_draft(task, flags)
    if devices:
        ranks = rank_count(devices, draft.config.device)
    elif ranks == 1 and (count := detection.gpu_count()) > 1:
        log.info(f"This machine has {count} GPUs. To train on them all, add --devices all.")
    write_new_config(path, _config_text(draft, task, ranks, memory=None))
    return path


def _first_draft(task: Task, flags: Flags) -> Draft:
    _refuse_other_model_or_data(flags)
    draft = Draft(flags)
    _ = task.general_entries  # a mistake there is reported before anything is fetched
    rules.choose_objective(draft, task.sources(flags)[0])
    draft.choose("model_id_or_path", task.model)
    draft.choose("run_dir", _default_run_dir(task))
    draft.choose("data.instruct_data", task.data)
    draft.choose("data.max_bad_share", _MAX_BAD_SHARE, "stop if more would be skipped")
    # These are placeholders until the data is measured, since the user's keys may need them.
    draft.choose("data.eval_fraction", 0.1)
    draft.choose("eval_freq", 1)
    if not draft.is_given("lora.scaling", "lora.enable"):
        draft.choose("lora.alpha", 1)
        if {"optim.embedding_lr", "optim.embedding_weight_decay"} & {key for key, _ in flags}:
            draft.choose("lora.train_embeddings", "new", "which your optim keys are for")
    return draft


def _config_text(draft: Draft, task: Task, devices: int, memory: float | None) -> str:
    """Measures the data, chooses the remaining keys, fits them to memory, and returns the YAML."""
    inherited = init_from.required_settings(draft.config)
    least_rank = inherited.pop("lora.rank", 0)
    for key, value in inherited.items():
        draft.choose(key, value, init_from.REASON)
    config = draft.config
    main_sources, general = task.sources(draft.given)
    settled = settled_sources(read_for(config.objective, main_sources + general))
    sources, general = settled[: len(main_sources)], settled[len(main_sources) :]
    _choose_columns(draft, settled)
    if folders := rules.folders_to_evaluate(config, task.entries, sources):
        draft.choose("data.eval_instruct_data", folders, "its test and validation files")
    machine = Machine.of(config, devices, memory)
    base = init_from.base_for(config)
    codec = _codec_if_any(config, base)
    enlargement = None
    if codec and codec.image_processor and not config.processor_kwargs:
        enlargement = image_sizes.enlargement(base, sources + general)
    if enlargement:
        log.warning(enlargement.warning())
    data = survey(sources, codec, config.data.on_error)

    rollout_rules.choose_answers(draft, sources, codec, base)
    rules.choose_sources(draft, data, sources, general)
    with_general = survey(general, codec, config.data.on_error) if general else data
    longest = max(data.longest_conversation, with_general.longest_conversation)
    draft.choose(
        "seq_len", *rules.seq_len_for(replace(data, longest_conversation=longest), base, config)
    )
    all_sources = []
    if codec:
        all_sources = sources_of(draft.config.data, not config.no_eval, records_of_remote(settled))
    if codec and not draft.is_given("seq_len"):
        longer = rules.seq_len_for_the_longest(draft.config, all_sources, base, codec)
        if longer:
            draft.choose("seq_len", *longer)

    rules.choose_held_out(draft, rules.records_in_an_epoch(draft.config, data))
    tokenized = Dataset.of(all_sources, draft.config, codec) if codec else None
    images = None
    if codec and tokenized and (tokenized.has_images or config.lora.vision):
        tokenized.check(base.files, base.backbone.vocab_size)
        layout = Layout.of(config, machine.devices)
        if vision := checked_vision(tokenized, base, codec, layout, machine.backend):
            images = ImageLoad.of(tokenized, base, machine.backend.dtype(config.dtype), vision)
    rules.choose_steps(draft, data, tokenized, machine, base)
    rules.choose_optimizer(draft, base, bool(general), machine.devices)
    if has_untrained_tokens(base) and not data.conversations and len(sources + general) == 1:
        log.warning(
            "On this text alone, the model will forget some of what it knew. To keep that, add "
            "--general_data SOURCE, with text in its other languages."
        )
    rules.choose_embedding_rows(draft, base)

    per_rank = rules.adapter_parameters_per_rank(draft.config, base)
    rules.choose_adapters(draft, data, per_rank, least_rank)
    record_tokens = None
    if devices > 1 and not config.objective.generates:
        record_tokens = rules.tokens_per_record(draft.config, data, tokenized, base)
    draft, plan = MemoryFitter(base, machine, per_rank, images, record_tokens).fit(draft)
    if codec:
        # Training then finds it in the cache.
        Dataset.of(all_sources, draft.config, codec).check(base.files, base.backbone.vocab_size)
        shows_answers = draft.is_given("sample_prompts") or config.objective.generates
        if data.conversations and draft.config.evaluates and not shows_answers:
            draft.choose("held_out_samples", _HELD_OUT_SAMPLES, "answered at each evaluation")
    heading = f"# For {machine}, where it takes about {plan.total / GIB:.1f} GiB of each.\n"
    if enlargement:
        heading += enlargement.comment()
    return heading + draft.as_yaml()


def _choose_columns(draft: Draft, sources: list[Source]) -> None:
    """Writes down the columns that their names settle, where all sources agree on them."""
    found = sources[0].mapping.found_columns
    if found and all(source.mapping.found_columns == found for source in sources):
        draft.choose("data.columns", found, "your names for these fields")


def _codec_if_any(config: Config, base: BaseModel) -> Codec | None:
    """Returns the model's codec, or None if its folder has no usable tokenizer."""
    try:
        return codec_for(config, base.files)
    except UserError as error:
        has_keys = config.chat_template or config.chat_template_kwargs or config.processor_kwargs
        if has_keys or config.tokenizer != "auto":
            raise
        log.warning(f"Lengths are estimated from characters. {error}")
        return None


def _run_dir(task: Task, flags: Flags) -> Path:
    _refuse_other_model_or_data(flags)
    keys = {
        "model_id_or_path": task.model,
        "run_dir": _default_run_dir(task),
        "data": {"data": task.data},
    }
    given = [(key, value) for key, value in flags if key == "run_dir"]
    return Path(config_with(keys, given, "The settings").run_dir)


def _default_run_dir(task: Task) -> str:
    """Names the run folder without fetching anything, so that a run is found again offline."""
    first = task.entries[0]
    if isinstance(first.place, Listing):
        named = Path(first.name) if Path(first.name).exists() else first.place.files[0]
        name = named.resolve().name
    elif isinstance(first.place, DatasetName):
        name = Path(first.place.dataset).name
    else:
        outermost = without_credentials(first.place).rpartition("::")[2]  # an archive, if any
        name = Path(folder_of(outermost)).name
    stem = name.lstrip(".").partition(".")[0]
    return f"runs/{stem.replace('$', '_')}"  # in a path, $NAME would be a variable


def _fetch_from_mirror(path: Path, task: Task, flags: Flags) -> bool:
    """Writes the mirrored run's config, if any: this machine might choose other settings."""
    url = dict(flags).get("mirror")
    if not url:
        return False
    if "://" not in url:
        url = expand_path(url, "--mirror")
    check_place(url, path.parent)
    remote = RemoteRun(url)
    with refusals_of(remote.name, "mirror"):
        record = remote.record()
        if not remote.complete_checkpoints(record.get("id")):
            return False
    keys = record["config"] | {"run_dir": str(path.parent)}
    earlier = config_with(keys, [], remote.name)
    _require_same_job(earlier, remote.name, task)
    _require_trusted_functions(earlier, flags)
    write_text(path, yaml.safe_dump(keys, sort_keys=False, allow_unicode=True))
    log.info(f"Using the config of the run in {remote.name}")
    return True


def _refuse_other_model_or_data(flags: Flags) -> None:
    if Draft(flags).is_given("model_id_or_path", "data.instruct_data", "data.data"):
        raise UserError(
            "--model and --data take the place of --model_id_or_path, --data.instruct_data and "
            "--data.data. Leave those out."
        )


def _require_same_job(earlier: Config, origin: str, task: Task) -> None:
    if Path(earlier.model_id_or_path).resolve() != Path(task.model).expanduser().resolve():
        raise UserError(
            f"{origin} is for {earlier.model_id_or_path}, and not for {task.model}. "
            "Add --run_dir DIR."
        )
    old = entries_of(earlier.data, with_eval=False)
    new = task.entries + task.general_entries
    if [Path(each.name).resolve() for each in old] != [Path(each.name).resolve() for each in new]:
        old_names, new_names = (", ".join(each.name for each in both) for both in (old, new))
        raise UserError(f"{origin} is for {old_names}, and not for {new_names}. Add --run_dir DIR.")


def _require_trusted_functions(earlier: Config, flags: Flags) -> None:
    """Refuses untrusted functions in a config that the user didn't name, which may be anyone's."""
    run_dir = Path(earlier.run_dir)
    for key, name in earlier.functions:
        if key not in dict(flags):
            value = attrgetter(key)(earlier)
            listed = value if isinstance(value, list) else ()
            require_trusted(run_dir, from_folder(name, Path.cwd(), key), key, listed)
