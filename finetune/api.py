"""The commands, for Python programs and notebooks. A mistake in their input raises UserError.

Config keys are given as `seq_len=512`, `optim={"lr": 1e-3}` or `**{"optim.lr": 1e-3}`.
A source may also be a list of dicts, a DataFrame or a `datasets.Dataset`.
"""

import json
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from finetune import command
from finetune.autoconfig.importers import convert as converting
from finetune.autoconfig.init import Task, config_in_run_folder, write_config
from finetune.backends.detection import start_on_device, start_runtime, usable_device
from finetune.backends.launch import under_torchrun
from finetune.backends.spawning import rank_count, run_module
from finetune.checkpoint.history import as_shown
from finetune.checkpoint.locating import best_checkpoint, manifests_of_run
from finetune.config.flags import Flags, reading_flags
from finetune.config.parsing import config_with, read_keys
from finetune.config.request import as_arguments, grid
from finetune.config.schema import Config
from finetune.config.schema import keys as config_keys
from finetune.data.sources.entries import holds_records, saved_as_a_file
from finetune.errors import UserError, brief
from finetune.evaluation import evaluator
from finetune.evaluation.options import FUNCTION_KEYS, Options
from finetune.export import export_to
from finetune.inference.answer_file import FileJob, answer_file
from finetune.inference.generator import Context, Generator, prompt_tokens
from finetune.inference.new_data import opening_messages
from finetune.inference.sampling import sampling_from
from finetune.inference.saved_model import (
    GENERATION_MEMORY_ADVICE,
    SavedModel,
    advice_if_out_of_memory,
    default_dtype,
    load_engine,
)
from finetune.inference.typed_prompts import checked_images, typed_message
from finetune.io.image_sources import ImageSource
from finetune.io.user_functions import is_of_this_process, name_of, short_name
from finetune.plan import PlanResult, estimate
from finetune.report.comparison import RunResults, report_on
from finetune.report.verdict import verdict_of
from finetune.sweep import sweep as run_sweep
from finetune.training import trainer
from finetune.training.stopping import StopOnSignal

__all__ = [
    "PlanResult",
    "TrainResult",
    "UserError",
    "convert",
    "evaluate",
    "export",
    "generate",
    "init",
    "plan",
    "report",
    "sweep",
    "train",
]

PathLike = str | os.PathLike[str]
SourceLike = Any  # a PathLike, a list of dicts, a DataFrame or a datasets.Dataset
ImageLike = Any  # a PathLike or a PIL image
MetricLike = str | Callable[..., Any]
ConfigLike = PathLike | Mapping[str, Any]
_SECTIONS = {key.rpartition(".")[0] for key, _ in config_keys()} - {""}
_CALLABLE_KEYS = ("data.map", "metrics", *(f"objective.{key}" for key in FUNCTION_KEYS))
_SOURCE_KEYS = ("data.data", "data.instruct_data", "data.eval_data", "data.eval_instruct_data")


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    checkpoint: Path | None  # the newest
    best_checkpoint: Path | None  # the last, unless an earlier one is shown to be better
    metrics: dict[str, Any]  # the last training row and the last evaluation row, as one
    verdict: str
    history: dict[str, list[dict[str, Any]]] = field(repr=False)  # all rows: train and eval


def train(
    config: ConfigLike | None = None, *, devices: int | str | None = None, **overrides: Any
) -> TrainResult:
    """Trains from a config's path or dict, or from `model` and `data`. A second call resumes."""
    _start()
    if config is None:
        model, data = overrides.pop("model", None), overrides.pop("data", None)
        if not model or data is None:
            raise UserError('Give a config, or train(model="MODEL", data="SOURCE").')
        task = _task(model, data, overrides.pop("general_data", None))
        config = config_in_run_folder(task, _flags(overrides), devices)
    flags = _flags(overrides)
    file, keys, origin = _open_config(config)
    checked = config_with(keys, flags, origin)
    run_dir = Path(checked.run_dir)
    if devices is not None and (ranks := rank_count(devices, checked.device)) > 1:
        _require_importable(checked, f"A run on {ranks} devices")
        file, as_flags = _for_another_process(file, keys)
        arguments = as_arguments([*as_flags, *flags, ("devices", ranks)])
        status, stopped_by = run_module("finetune.train", [str(file), *arguments])
        if status and not stopped_by:
            raise UserError(f"The run on {ranks} devices failed, as its standard error says.")
    else:
        runtime = start_runtime(checked.device)
        result = trainer.train(checked, runtime, config_file=file, stop=StopOnSignal())
        run_dir, stopped_by = result.run_dir, result.stopped_by
    _reraise_signal(stopped_by)
    return _result_of(RunResults.of(run_dir.name, run_dir))


def init(
    model: PathLike,
    data: SourceLike,
    out: PathLike = "config.yaml",
    *,
    general_data: SourceLike | None = None,
    devices: int | None = None,
    memory: float | None = None,
    **overrides: Any,
) -> Path:
    """Writes a commented config for a model and its data, and returns its path."""
    _start()
    task = _task(model, data, general_data)
    write_config(Path(out), task, _flags(overrides), devices, memory)
    return Path(out)


def convert(
    original: PathLike,
    out: PathLike = "config.yaml",
    *,
    devices: int | None = None,
    **overrides: Any,
) -> converting.Converted:
    """Converts another trainer's config, as `init --from` does. `devices` are those it ran on."""
    _start()
    return converting.convert(Path(original), Path(out), _flags(overrides), devices)


def sweep(
    config: ConfigLike,
    values: Mapping[str, Sequence[Any]],
    *,
    devices: int | str | None = None,
    **overrides: Any,
) -> list[TrainResult]:
    """Trains a grid of runs, and returns them in order. `values` has a list for each dotted key."""
    _start()
    file, keys, origin = _open_config(config)
    axes = [(key, [value]) for key, value in _flags(overrides)]
    for key, choices in _flags(values):
        if not isinstance(choices, list) or not choices:
            raise UserError(f"{key} needs a list of values to sweep.")
        axes.append((key, choices))
    folder, points = grid(keys, axes, origin)
    for point in points:
        _require_importable(point.config, "A sweep")
    on_devices = None if devices is None else str(devices)
    result = run_sweep(*_for_another_process(file, keys), folder, points, on_devices)
    _reraise_signal(result.stopped_by)
    return [_result_of(run) for run in result.runs]


def evaluate(
    checkpoint: PathLike | TrainResult | Sequence[PathLike | TrainResult] = (),
    data: SourceLike | None = None,
    *,
    model: PathLike | None = None,
    step: str | int | None = None,
    columns: Mapping[str, str] | None = None,
    seq_len: int | None = None,
    answer_regex: str | None = None,
    metric: MetricLike | Sequence[MetricLike] = (),
    no_base: bool = False,
    max_tokens: int | None = None,
    loss_only: bool = False,
    out: PathLike | None = None,
    device: str = "auto",
    dtype: str | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Returns what `finetune evaluate` writes.

    `keys` are those for reading, such as `data.prompt`, `processor_kwargs`, and a GRPO run's
    `objective.rewards`, `objective.tools` and `objective.environment`.
    """
    _start(step)
    processor_kwargs = _take_processor_kwargs(keys)
    reading = dict(_flags(keys))
    functions = {}
    for key in FUNCTION_KEYS:
        if names := reading.pop(f"objective.{key}", None):
            functions[key] = names if isinstance(names, list) else [names]
    if isinstance(checkpoint, str | os.PathLike | TrainResult):
        checkpoint = [checkpoint]
    metrics = [metric] if isinstance(metric, str) or callable(metric) else metric
    options = Options(
        model=_text(model),
        checkpoints=[_path(path) for path in checkpoint],
        step=step,
        data=None if data is None else _source(data, "data"),
        reading=_reading(columns, reading),
        seq_len=seq_len,
        answer_regex=answer_regex,
        metrics=[name_of(each) if callable(each) else each for each in metrics],
        functions=functions,
        no_base=no_base,
        max_tokens=max_tokens,
        loss_only=loss_only,
        out=None if out is None else Path(out),
        dtype=dtype,
        processor_kwargs=processor_kwargs,
    )
    return evaluator.evaluate(start_on_device(usable_device(device)), options)


@advice_if_out_of_memory(GENERATION_MEMORY_ADVICE)
def generate(
    checkpoint: PathLike | TrainResult | None = None,
    prompts: str | Sequence[str] = (),
    *,
    model: PathLike | None = None,
    step: str | int | None = None,
    input: SourceLike | None = None,
    output: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    images: ImageLike | Sequence[ImageLike] | Sequence[Sequence[ImageLike]] | None = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    stop: str | Sequence[str] | None = None,
    n: int = 1,
    seed: int = 0,
    quantize: str | None = None,
    device: str = "auto",
    dtype: str | None = None,
    **reading: Any,
) -> list[str]:
    """Returns `n` answers to each prompt in turn, or the `completion` of each row of `output`.

    Every prompt gets all the `images`, unless those are a list for each prompt.
    """
    _start(step)
    processor_kwargs = _take_processor_kwargs(reading)
    flags = _reading(columns, reading)
    has_input = input is not None
    if bool(prompts) == has_input or has_input != bool(output) or (flags and not has_input):
        raise UserError("Give either prompts, or input and output. columns needs those.")
    if has_input and images is not None:
        raise UserError("images go with prompts. Records name their own.")
    texts = [prompts] if isinstance(prompts, str) else prompts
    messages = list(map(typed_message, texts, _images_of_each(len(texts), images)))
    filters = {"top_p": top_p, "top_k": top_k, "min_p": min_p}
    sampling = sampling_from(
        stop, max_tokens=max_tokens, temperature=temperature, seed=seed, n=n, **filters
    )
    runtime = start_on_device(usable_device(device))
    place = None if checkpoint is None else _path(checkpoint)
    saved = SavedModel(_text(model), place, step, quantize, processor_kwargs)
    if output:
        job = FileJob(_source(input, "input"), Path(output), flags, system)
        answer_file(runtime, saved, job, sampling, dtype)
        return [json.loads(row)["completion"] for row in job.output.read_bytes().splitlines()]
    opening = opening_messages(saved, system)
    context = Context.of_saved(saved)
    context.require_room_for(max_tokens, "max_tokens")
    if any(message.images for message in messages):
        saved.require_vision()
    tokens = [np.array(prompt_tokens(saved.codec, [*opening, each], context)) for each in messages]
    engine = load_engine(runtime, saved, default_dtype(runtime, saved, dtype))
    generator = Generator(engine, saved, sampling)
    batches = generator.answer_all(tokens)
    return [generator.text(answer) for batch in batches for group in batch for answer in group]


def export(
    checkpoint: PathLike | TrainResult | None = None,
    out: PathLike | None = None,
    format: str = "hf",
    *,
    model: PathLike | None = None,
    step: str | int | None = None,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path | None:
    """Exports a checkpoint, and returns `out`, which is optional with `push`."""
    _start(step)
    if out is None and push is None:
        raise UserError("Give out: a new folder, or for gguf a new file.")
    place = None if checkpoint is None else _path(checkpoint)
    path = None if out is None else Path(out)
    export_to(path, format, _text(model), place, step, dtype, push, public)
    return path


def plan(
    config: ConfigLike,
    *,
    devices: int | None = None,
    memory: float | None = None,
    gpu: str | None = None,
    price: float | None = None,
    **overrides: Any,
) -> PlanResult:
    """Estimates a run without training. `memory` is one device's in GiB, and `price` an hour's."""
    _start()
    _, keys, origin = _open_config(config)
    checked = config_with(keys, _flags(overrides), origin)
    return estimate(checked, devices, memory, gpu, price).result()


def report(*runs: PathLike | TrainResult, out: PathLike | None = None) -> Path:
    """Writes the HTML report of a run, or the comparison of several, and returns its path."""
    _start()
    if not runs:
        raise UserError("Give a run folder, or several to compare.")
    return report_on([_path(run) for run in runs], None if out is None else Path(out))


def _start(step: str | int | None = None) -> None:
    """Sets up logging. Refuses torchrun, and a `step` argument that can name no checkpoint."""
    if under_torchrun():
        raise UserError("finetune.api runs in one process. Start it without torchrun: see devices.")
    command.prepare_logging()
    if step not in (None, "best", "last") and type(step) is not int:
        raise UserError(f'step should be "best", "last" or a number, not {brief(step, 40)}.')


def _open_config(config: ConfigLike) -> tuple[Path | None, Any, str]:
    """Returns the config's file, its keys, and what a message calls it."""
    if isinstance(config, Mapping):
        return None, _plain(config), "The config"
    return Path(config), read_keys(Path(config)), os.fspath(config)


def _flags(keys: Mapping[str, Any], prefix: str = "") -> Flags:
    """Returns dotted keys. A section is flattened, so that the keys that it omits are kept."""
    flags: list[tuple[str, Any]] = []
    for name, value in keys.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, Mapping):
            flags += _flags(value, f"{key}.")
        else:
            flags.append((key, _plain(value, key)))
    return flags


def _plain(value: Any, key: str = "") -> Any:
    """Returns the value of a dotted key as YAML would give it."""
    if key in _SOURCE_KEYS and holds_records(value):
        return [saved_as_a_file(value, key)]
    if key in _CALLABLE_KEYS and callable(value):
        return name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_item(item, key) for item in value]
    return value


def _item(item: Any, key: str) -> Any:
    """Returns a list's item as YAML would give it. A list of sources may hold a DataFrame."""
    if key in _SOURCE_KEYS and not isinstance(item, list) and holds_records(item):
        return saved_as_a_file(item, key)
    return _plain(item, key)


def _reading(columns: Mapping[str, str] | None, keys: Mapping[str, Any]) -> Flags:
    """Returns the keys that say how records are read, and refuses any other."""
    flags = [(f"data.columns.{ours}", name) for ours, name in (columns or {}).items()]
    flags += _flags(keys)
    for key, _ in flags:
        if not reading_flags([(key, None)]):
            raise UserError(f"{brief(key, 60)} is no argument, and no `data.` key for reading.")
    return flags


def _take_processor_kwargs(keys: dict[str, Any]) -> dict[str, Any]:
    """Removes `processor_kwargs` and its dotted keys, and returns their settings."""
    kwargs = _plain(keys.pop("processor_kwargs", None) or {})
    if not isinstance(kwargs, dict):
        raise UserError('processor_kwargs should be a dict, such as {"max_pixels": 200704}.')
    for key in [key for key in keys if key.startswith("processor_kwargs.")]:
        _, *sections, name = key.split(".")
        section = kwargs
        for outer in sections:
            section = section.setdefault(outer, {})
        section[name] = _plain(keys.pop(key))
    return kwargs


def _images_of_each(prompts: int, images: Any) -> list[list[ImageSource]]:
    if not isinstance(images, list | tuple):
        images = [] if images is None else [images]
    if not images or not all(isinstance(each, list | tuple) for each in images):
        return [checked_images(images, "images")] * prompts
    if len(images) != prompts:
        raise UserError(f"images has {len(images)} list(s) for {prompts} prompt(s). Give one each.")
    return [checked_images(each, "images") for each in images]


def _require_importable(config: Config, what: str) -> None:
    for key, name in config.functions:
        if is_of_this_process(name):
            raise UserError(
                f"{what} starts other processes, which can't load {short_name(name)} for {key}. "
                "Define it at the top of a file of its own, and import it from there."
            )


def _for_another_process(file: Path | None, keys: Any) -> tuple[Path, Flags]:
    """Returns a config file and flags. A dict goes as flags, since a file could keep a secret."""
    return (file, []) if file else (Path(os.devnull), _flags(keys))


def _task(model: PathLike, data: SourceLike, general_data: SourceLike | None) -> Task:
    general = None if general_data is None else _source(general_data, "general_data")
    return Task(os.fspath(model), _source(data, "data"), general)


def _source(value: SourceLike, name: str) -> str:
    if holds_records(value):
        return saved_as_a_file(value, name)
    if not isinstance(value, str | os.PathLike):
        raise UserError(
            f"{name} should be a path, a list of dicts that is not empty, a DataFrame or a "
            f"datasets.Dataset, not a {type(value).__name__}."
        )
    return os.fspath(value)


def _path(path: "PathLike | TrainResult") -> Path:
    return path.run_dir if isinstance(path, TrainResult) else Path(path)


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _result_of(run: RunResults) -> TrainResult:
    manifests = manifests_of_run(run.folder, run.record["id"])
    evaluations = list(map(as_shown, run.evaluations))
    last_rows = [rows[-1] for rows in (evaluations, run.train) if rows]
    is_finished = run.record.get("finished")
    return TrainResult(
        run.folder,
        checkpoint=next(iter(manifests), None),
        best_checkpoint=best_checkpoint(run.folder, run.record["id"], manifests),
        metrics={name: value for row in last_rows for name, value in row.items()},
        verdict=verdict_of(run.folder, run.record).text if is_finished else run.outcome,
        history={"train": run.train, "eval": evaluations},
    )


def _reraise_signal(stopped_by: int) -> None:
    """Raises the signal that stopped the run, now that it has saved, so that Ctrl-C raises."""
    if stopped_by:
        signal.raise_signal(stopped_by)
