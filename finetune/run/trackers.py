"""TensorBoard, Weights & Biases and MLflow. Each works from its own thread, so none can stop or stall training."""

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

# Each tracker is a generator: it sets itself up, is sent (kind, step, values), and cleans up when closed.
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
    os.environ.setdefault(
        "MLFLOW_ALLOW_FILE_STORE", "true"
    )  # mistral-finetune's configs may name a folder
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, name = MlflowClient(config.mlflow.tracking_uri), str(config.mlflow.experiment_name)
    experiment = client.get_experiment_by_name(name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    earlier = client.search_runs([experiment_id], f"tags.shardtune_run = '{run_id}'")
    run = (
        earlier[0]
        if earlier
        else client.create_run(
            experiment_id, tags={"shardtune_run": run_id}, run_name=Path(config.run_dir).name
        )
    )
    client.update_run(run.info.run_id, "RUNNING")
    if not earlier:
        client.log_batch(
            run.info.run_id,
            params=[Param(k, brief(v, 400)) for k, v in public_dict(config).items()],
        )
    try:
        while True:
            kind, step, values = yield
            if step > run.data.metrics.get(f"{kind}.step", -1):
                now = int(time.time() * 1000)
                client.log_batch(
                    run.info.run_id,
                    [Metric(f"{kind}.{n}", v, now, step) for n, v in values.items()],
                )
    finally:
        client.set_terminated(run.info.run_id)


def require_clients(config: Config) -> None:
    if config.wandb.project:
        need("wandb", "wandb.project", "wandb")
    if config.mlflow.tracking_uri:
        need("mlflow", "mlflow.tracking_uri", "mlflow")


class Trackers:
    def __init__(self, config: Config, run_id: str, first_step: int) -> None:
        wanted: dict[str, Callable[..., Tracker]] = {"TensorBoard": _tensorboard}
        wanted |= {"Weights & Biases": _wandb} if config.wandb.project else {}
        wanted |= {"MLflow": _mlflow} if config.mlflow.tracking_uri else {}
        self._secret = config.wandb.key
        self._queues: dict[str, queue.SimpleQueue[Entry | None]] = {
            name: queue.SimpleQueue() for name in wanted
        }
        self._threads = [
            threading.Thread(
                target=self._serve,
                args=(name, start(config, run_id, first_step)),
                name=name,
                daemon=True,
            )
            for name, start in wanted.items()
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, name: str, tracker: Tracker) -> None:
        try:
            next(tracker)
            while entry := self._queues[name].get():
                tracker.send(entry)
            tracker.close()
        except Exception as error:
            del self._queues[name]
            cause = without_credentials(str(error)).replace(self._secret or "\0", "...")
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
                    f"{thread.name} does not answer, so it may lack some steps. The metrics files have them."
                )
