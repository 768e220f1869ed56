"""TensorBoard, Weights & Biases and MLflow.

Each works from its own thread, so none can stop or stall training. TensorBoard's files stay in the
run folder. The other two are told only what an export may hold.
"""

import json
import os
import queue
import re
import socket
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from finetune.checkpoint.format import read_record
from finetune.checkpoint.history import BITS_BY_SOURCE, BY_SOURCE, Row
from finetune.checkpoint.provenance import provenance_of
from finetune.config.schema import Config
from finetune.errors import brief, install_command, log, need
from finetune.io.stores import without_credentials
from finetune.weights.provenance import shareable

# A tracker is a generator: it sets itself up, is sent (kind, step, row), and cleans up when closed.
Entry = tuple[str, int, Row]
Tracker = Generator[None, Entry, None]
Outcome = Literal["finished", "stopped", "failed"]
_PATIENCE_SECONDS = 20
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MLFLOW_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_MLFLOW_LONGEST_VALUE = 6000
_NOT_FOR_A_KEY = re.compile(r"[^\w-]+")
_LONGEST_SOURCE = 200  # characters, in a key


@dataclass
class _Launch:
    config: Config
    run_dir: Path
    run_id: str
    first_step: int
    outcome: Outcome = "failed"  # set before the trackers are closed

    def settings(self) -> dict[str, Any]:
        """Returns what a tracker may know of the run: its settings, labels, base and data."""
        shared = shareable(provenance_of(read_record(self.run_dir)))
        return shared["config"] | {
            "labels": shared.get("labels", {}),
            "model_id_or_path": shared["base"].get("name"),
            "data_files": shared.get("data", []),
        }


def _values(row: Row, names_sources: bool = False) -> dict[str, float]:
    """Returns the row's numbers. Sources are numbered by default, since names may be paths."""
    values = {}
    for name, value in row.items():
        if isinstance(value, int | float):  # a reward may log under a name that MLflow refuses
            values["/".join(_NOT_FOR_A_KEY.sub("_", part) for part in name.split("/", 1))] = value
    for number, source in enumerate(row.get(BY_SOURCE, {}), 1):
        name = f"source_{number}"
        if names_sources:
            name = _NOT_FOR_A_KEY.sub("_", source)[-_LONGEST_SOURCE:]
        for figure, key in (("eval_loss", BY_SOURCE), ("bits_per_byte", BITS_BY_SOURCE)):
            if source in row.get(key, {}):
                values[f"{figure}.{name}"] = row[key][source]
    return values


def _tensorboard(launch: _Launch) -> Tracker:
    """Writes event files directly: SummaryWriter's thread prints a traceback on a full disk."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder = launch.run_dir / "tb"
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
    with path.open("wb") as file:
        records = RecordWriter(file)

        def write(**fields: Any) -> None:
            records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()  # a kill must not lose steps that a checkpoint holds

        write(file_version="brain.Event:2")
        # This hides what an interrupted launch logged after its last checkpoint.
        write(step=launch.first_step, session_log=SessionLog(status=SessionLog.START))
        while True:
            kind, step, row = yield
            values = _values(row, names_sources=True)
            scalars = [
                Summary.Value(tag=f"{kind}.{name}", simple_value=value)
                for name, value in values.items()
            ]
            write(step=step, summary=Summary(value=scalars))


def _wandb(launch: _Launch) -> Tracker:
    import wandb

    config = launch.config
    if config.wandb.key:
        os.environ["WANDB_API_KEY"] = config.wandb.key
    run = wandb.init(
        project=config.wandb.project,
        name=config.wandb.run_name or launch.run_id,
        id=launch.run_id,
        resume="allow",
        dir=launch.run_dir,
        mode="offline" if config.wandb.offline else None,
        config=launch.settings(),
        # Left alone, it collects the command line, the console, the host, git, code and packages.
        settings=wandb.Settings(
            console="off",
            silent=True,
            host="",
            disable_git=True,
            disable_code=True,
            save_code=False,
            sagemaker_disable=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        ),
    )
    try:
        while True:
            kind, step, row = yield
            run.log({f"{kind}/{name}": value for name, value in _values(row).items()}, step=step)
    finally:
        run.finish(exit_code=int(launch.outcome == "failed"))


def _mlflow(launch: _Launch) -> Tracker:
    # mistral-finetune's configs may name a folder.
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(launch.config.mlflow.tracking_uri)
    run = _open_mlflow_run(client, launch)
    try:
        while True:
            kind, step, row = yield
            last_step_before_resuming = run.data.metrics.get(f"{kind}.step", -1)
            if step <= last_step_before_resuming:
                continue
            now = int(time.time() * 1000)
            metrics = [
                Metric(key=f"{kind}.{name}", value=value, timestamp=now, step=step)
                for name, value in _values(row).items()
            ]
            client.log_batch(run.info.run_id, metrics)
    finally:
        client.set_terminated(run.info.run_id, _MLFLOW_STATUS[launch.outcome])


def _open_mlflow_run(client: Any, launch: _Launch) -> Any:
    """Returns the MLflow run that an earlier launch made, or a new one."""
    from mlflow.entities import Param

    run_id = launch.run_id
    name = str(launch.config.mlflow.experiment_name)
    experiment = client.get_experiment_by_name(name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)

    earlier = client.search_runs([experiment_id], f"tags.shardtune_run = '{run_id}'")
    if earlier:
        client.update_run(earlier[0].info.run_id, "RUNNING")
        return earlier[0]

    run = client.create_run(experiment_id, tags={"shardtune_run": run_id}, run_name=run_id)
    client.update_run(run.info.run_id, "RUNNING")
    params = [Param(key, text) for key, text in _mlflow_params(launch.settings()).items()]
    client.log_batch(run.info.run_id, params=params)
    return run


def _mlflow_params(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Flattens to dotted keys. A value that MLflow would cut continues in KEY.2, KEY.3, ..."""
    params: dict[str, str] = {}
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, dict) and key != "labels":  # whose names MLflow may refuse as keys
            params |= _mlflow_params(value, f"{key}.")
            continue
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        params[key] = text[:_MLFLOW_LONGEST_VALUE]
        later_starts = range(_MLFLOW_LONGEST_VALUE, len(text), _MLFLOW_LONGEST_VALUE)
        for number, start in enumerate(later_starts, 2):
            params[f"{key}.{number}"] = text[start : start + _MLFLOW_LONGEST_VALUE]
    return params


def require_clients(config: Config) -> None:
    """Imports the clients, with their reports to their own makers turned off."""
    if config.wandb.project:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        need("wandb", "wandb.project", "wandb")
    if config.mlflow.tracking_uri:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        need("mlflow", "mlflow.tracking_uri", "mlflow")
        scheme, has_scheme, _ = config.mlflow.tracking_uri.partition("://")
        if has_scheme and scheme.startswith(_MLFLOW_DATABASES):
            for module in ("sqlalchemy", "alembic"):  # which mlflow-skinny leaves out
                need(module, "A database as mlflow.tracking_uri", "mlflow")


class Trackers:
    def __init__(self, config: Config, run_dir: Path, run_id: str, first_step: int) -> None:
        self._launch = _Launch(config, run_dir, run_id, first_step)
        wanted: dict[str, Callable[[_Launch], Tracker]] = {}
        if find_spec("tensorboard"):
            wanted["TensorBoard"] = _tensorboard
        else:
            log.info(f"To have these metrics in TensorBoard, run: {install_command('tensorboard')}")
        if config.wandb.project:
            wanted["Weights & Biases"] = _wandb
        if config.mlflow.tracking_uri:
            wanted["MLflow"] = _mlflow
        self._secret = config.wandb.key
        self._queues: dict[str, queue.SimpleQueue[Entry | None]] = {}
        self._threads: list[threading.Thread] = []
        for name, start in wanted.items():
            arguments = name, start(self._launch)
            thread = threading.Thread(target=self._serve, args=arguments, name=name, daemon=True)
            self._queues[name] = queue.SimpleQueue()
            self._threads.append(thread)
            thread.start()

    def _serve(self, name: str, tracker: Tracker) -> None:
        try:
            next(tracker)
            while entry := self._queues[name].get():
                tracker.send(entry)
            tracker.close()
        except Exception as error:
            del self._queues[name]
            cause = without_credentials(str(error))
            if self._secret:
                cause = cause.replace(self._secret, "...")
            log.warning(f"{name} failed ({brief(cause)}). Training continues without it.")

    def log(self, kind: str, row: Row) -> None:
        for waiting in list(self._queues.values()):
            waiting.put((kind, row["step"], dict(row)))

    def close(self, outcome: Outcome) -> None:
        self._launch.outcome = outcome
        for waiting in list(self._queues.values()):
            waiting.put(None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning(
                    f"{thread.name} does not answer, so it may lack some steps. "
                    "The metrics files have them."
                )
