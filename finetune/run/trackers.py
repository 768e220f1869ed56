"""TensorBoard, Weights & Biases and MLflow.

Each works from its own thread, so none can stop or stall training.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from finetune.config.schema import Config
from finetune.config.secrets import public_dict, without_credentials
from finetune.errors import brief, log, need

# Each tracker is a generator: it sets itself up, is sent (kind, step, values),
# and cleans up when closed.
Entry = tuple[str, int, dict[str, float]]
Tracker = Generator[None, Entry, None]
_PATIENCE_SECONDS = 20


def _tensorboard(config: Config, run_id: str, first_step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what an interrupted launch logged after its last checkpoint.
    with SummaryWriter(str(Path(config.run_dir, "tb")), purge_step=first_step) as writer:
        while True:
            kind, step, values = yield
            for name, value in values.items():
                writer.add_scalar(f"{kind}.{name}", value, step)
            writer.flush()  # a kill must not lose steps that a checkpoint holds


def _wandb(config: Config, run_id: str, first_step: int) -> Tracker:
    import wandb

    if config.wandb.key:
        os.environ["WANDB_API_KEY"] = config.wandb.key
    run = wandb.init(
        project=config.wandb.project,
        name=config.wandb.run_name or Path(config.run_dir).name,
        id=run_id,
        resume="allow",
        dir=config.run_dir,
        mode="offline" if config.wandb.offline else None,
        config=public_dict(config),
        # Its metadata records the command line, which may hold a key.
        settings=wandb.Settings(
            console="off", silent=True, x_disable_meta=True, x_disable_stats=True
        ),
    )
    try:
        while True:
            kind, step, values = yield
            run.log({f"{kind}/{name}": value for name, value in values.items()}, step=step)
    finally:
        run.finish()


def _mlflow(config: Config, run_id: str, first_step: int) -> Tracker:
    # mistral-finetune's configs may name a folder.
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(config.mlflow.tracking_uri)
    run = _open_mlflow_run(client, config, run_id)
    try:
        while True:
            kind, step, values = yield
            last_step_before_resuming = run.data.metrics.get(f"{kind}.step", -1)
            if step <= last_step_before_resuming:
                continue
            now = int(time.time() * 1000)
            metrics = [
                Metric(key=f"{kind}.{name}", value=value, timestamp=now, step=step)
                for name, value in values.items()
            ]
            client.log_batch(run.info.run_id, metrics)
    finally:
        client.set_terminated(run.info.run_id)


def _open_mlflow_run(client: Any, config: Config, run_id: str) -> Any:
    """The MLflow run that an earlier launch made, or a new one."""
    from mlflow.entities import Param

    experiment_name = str(config.mlflow.experiment_name)
    experiment = client.get_experiment_by_name(experiment_name)
    if experiment:
        experiment_id = experiment.experiment_id
    else:
        experiment_id = client.create_experiment(experiment_name)

    earlier = client.search_runs([experiment_id], f"tags.shardtune_run = '{run_id}'")
    if earlier:
        client.update_run(earlier[0].info.run_id, "RUNNING")
        return earlier[0]

    run_name = Path(config.run_dir).name
    run = client.create_run(experiment_id, tags={"shardtune_run": run_id}, run_name=run_name)
    client.update_run(run.info.run_id, "RUNNING")
    params = [Param(key, brief(value, 400)) for key, value in public_dict(config).items()]
    client.log_batch(run.info.run_id, params=params)
    return run


def require_clients(config: Config) -> None:
    if config.wandb.project:
        need("wandb", "wandb.project", "wandb")
    if config.mlflow.tracking_uri:
        need("mlflow", "mlflow.tracking_uri", "mlflow")


class Trackers:
    def __init__(self, config: Config, run_id: str, first_step: int) -> None:
        wanted: dict[str, Callable[..., Tracker]] = {"TensorBoard": _tensorboard}
        if config.wandb.project:
            wanted["Weights & Biases"] = _wandb
        if config.mlflow.tracking_uri:
            wanted["MLflow"] = _mlflow
        self._secret = config.wandb.key
        self._queues: dict[str, queue.SimpleQueue[Entry | None]] = {}
        self._threads: list[threading.Thread] = []
        for name, start in wanted.items():
            tracker = start(config, run_id, first_step)
            thread = threading.Thread(
                target=self._serve, args=(name, tracker), name=name, daemon=True
            )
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
            log.warning(f"{name} failed ({brief(cause)}). Training goes on without it.")

    def log(self, kind: str, row: dict[str, Any]) -> None:
        values = {name: value for name, value in row.items() if isinstance(value, int | float)}
        for waiting in list(self._queues.values()):
            waiting.put((kind, row["step"], values))

    def close(self) -> None:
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
