"""From a model and data to a commented config on disk."""

import shlex
from pathlib import Path

from finetune.backends import detection
from finetune.backends.backend import GIB
from finetune.backends.spawning import rank_count
from finetune.choosing import rules
from finetune.choosing.draft import Draft
from finetune.choosing.fitting import Fitting, Machine
from finetune.choosing.survey import survey
from finetune.config.flags import Flags
from finetune.config.parsing import load_config
from finetune.config.schema import Config
from finetune.data.columns import columns_of
from finetune.data.dataset import Dataset
from finetune.data.items import read_items
from finetune.data.problems import Causes
from finetune.data.sources import Source, sources_in
from finetune.errors import UserError, log
from finetune.files import atomic, require_new
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation
from finetune.tokenizer.opening import codec_for
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_base
from finetune.weights.state import RUN_FILE

_COLUMN_FLAG = "--data.columns.{field} {name}"
_SAMPLE_PROMPTS = 3
_LONGEST_SAMPLE_PROMPT = 600  # characters


def _first_draft(model: str, data: str, flags: Flags) -> tuple[Draft, list[Source]]:
    draft = Draft(flags)
    if draft.is_given("model_id_or_path", "data.instruct_data", "data.data"):
        raise UserError(
            "--model and --data take the place of --model_id_or_path, --data.instruct_data and "
            "--data.data. Leave those out."
        )
    sources = sources_in("--data", data)
    first = sources[0]
    named = Path(first.name) if Path(first.name).exists() else first.files[0]
    stem = named.resolve().name.lstrip(".").partition(".")[0]
    draft.choose("model_id_or_path", model)
    draft.choose("run_dir", f"runs/{stem}")
    draft.choose("data.instruct_data", data)
    # These stand in until the data is measured, since the user's keys may need them.
    draft.choose("data.eval_fraction", 0.1)
    draft.choose("eval_freq", 1)
    if not draft.is_given("lora.scaling", "lora.enable"):
        draft.choose("lora.alpha", 1)
    return draft, sources


def _machine(config: Config, devices: int, memory: float | None) -> Machine:
    backend = detection.backend_to_plan_for(config.device, memory_is_given=bool(memory))
    capacity = memory * GIB if memory else detection.typical_capacity(backend, devices)
    return Machine(backend, devices, capacity)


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
        records = set(part.column("record").tolist())
        for item in read_items(part.source.files, data.config.data, Causes()):
            content = item.content
            if item.record not in records or not isinstance(content, Conversation):
                continue
            first = content.messages[0]
            is_whole = first.role == "user" and not content.tools
            if is_whole and len(first.content) <= _LONGEST_SAMPLE_PROMPT:
                prompts.append(first.content)
            if len(prompts) == _SAMPLE_PROMPTS:
                return prompts
    return prompts


def _text_of(draft: Draft, sources: list[Source], devices: int, memory: float | None) -> str:
    config = draft.config
    if not config.data.columns and (columns := columns_of(sources, _COLUMN_FLAG)):
        draft.choose("data.columns", columns, "your names for these fields")
    machine = _machine(config, devices, memory)
    base = open_base(config.model_id_or_path, config.backbone)
    codec = _codec_if_any(config, base)
    data = survey(sources, draft.config.data, codec)

    rules.choose_seq_len(draft, data, base)
    records = data.records(draft.config.seq_len)
    rules.choose_held_out(draft, records)
    rules.choose_steps(draft, records, sources, devices)
    rules.choose_optimizer(draft, base)
    per_rank = rules.adapters_a_rank(draft.config, base)
    rules.choose_adapters(draft, data, per_rank)
    draft, plan = Fitting(base, machine, per_rank).fitted(draft)
    if codec:
        dataset = Dataset.prepare(draft.config, codec)  # which training then finds in the cache
        dataset.check(base.files, base.backbone.vocab_size)
        if data.conversations and (prompts := _held_out_prompts(dataset)):
            draft.choose("sample_prompts", prompts, "held-out rows, answered at each evaluation")
    heading = f"# For {machine}, where it takes about {plan.total / GIB:.1f} GiB of each.\n"
    return heading + draft.as_yaml()


def _write(path: Path, text: str) -> None:
    with atomic(path, new=True) as partial:
        partial.write_text(text, encoding="utf-8")
    log.info(f"Wrote {path}:\n\n{text}")


def write_config(
    path: Path, model: str, data: str, flags: Flags, devices: int | None, memory: float | None
) -> None:
    require_new(path, "--out")
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder. Name a file, such as {path / 'config.yaml'}.")
    devices = devices or detection.gpu_count() or 1
    _write(path, _text_of(*_first_draft(model, data, flags), devices, memory))
    on_devices = f" --devices {devices}" if devices > 1 else ""
    log.info(f"To train: finetune train {shlex.quote(str(path))}{on_devices}")


def config_in_run_folder(
    model: str, data: str, flags: Flags, devices: str | int | None, ranks: int = 1
) -> Path:
    """The one that is there, so that the run resumes, or else a new one.

    `ranks` are those that torchrun has started already.
    """
    draft, sources = _first_draft(model, data, flags)
    wanted = draft.config
    run_dir = Path(wanted.run_dir)
    path = run_dir / "config.yaml"
    if path.exists():
        _require_same_job(path, wanted)
        log.info(f"Using {path}, as it was written before.")
        return path
    if (run_dir / RUN_FILE).exists():
        raise UserError(f"{run_dir} holds a run that has a config of its own. Add --run_dir DIR.")
    if devices:
        ranks = rank_count(devices, wanted.device)
    elif ranks == 1 and (count := detection.gpu_count()) > 1:
        log.info(f"This machine has {count} GPUs. To train on them all, add --devices all.")
    _write(path, _text_of(draft, sources, ranks, memory=None))
    return path


def _require_same_job(path: Path, wanted: Config) -> None:
    earlier = load_config(path)
    pairs = [
        (earlier.model_id_or_path, wanted.model_id_or_path),
        (earlier.data.instruct_data, wanted.data.instruct_data),
    ]
    for old, new in pairs:
        if Path(str(old)).resolve() != Path(str(new)).resolve():
            raise UserError(f"{path} is for {old}, and not for {new}. Add --run_dir DIR.")
    if Path(earlier.run_dir).resolve() != path.parent.resolve():
        raise UserError(f"{path} has run_dir: {earlier.run_dir}. Mend that, or add --run_dir DIR.")
