"""Trains: `finetune train --model MODEL --data SOURCE`, or from a config, also under torchrun."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import command
from finetune.backends.launch import SIGNAL_STATUS, on_every_rank
from finetune.config.flags import help_text
from finetune.config.parsing import config_with, read_keys
from finetune.config.request import Request, as_arguments, read_request
from finetune.errors import Failure, UserError
from finetune.io.files import expand_path

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.2


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    if "-h" in arguments or "--help" in arguments:
        print(help_text())
        return 0
    return on_every_rank(
        partial(_train, arguments),
        interrupted="Interrupted. Run the same command to resume from the last checkpoint.",
    )


def _train(arguments: list[str], store: "Store | None") -> int:
    request = read_request(arguments)
    if not request.config_file and not (request.model and request.data):
        raise UserError(
            "Give the config first, or a model and data: finetune train CONFIG [--key value ...], "
            "or finetune train --model MODEL --data SOURCE"
        )
    config_file, keys = _config_file(request, store)
    config = config_with(keys, request.flags, str(config_file))

    # torch takes seconds to import, so a mistake in the config is reported first.
    from finetune.backends.detection import start_runtime
    from finetune.backends.spawning import rank_count, run_ranks

    with _failures_noted_in(config.run_dir, store):
        if request.devices and (ranks := rank_count(request.devices, config.device)) > 1:
            their_arguments = [str(config_file), *as_arguments(request.flags)]
            return run_ranks("finetune.train", their_arguments, ranks)
        runtime = start_runtime(config.device, store)

    from finetune.training.stopping import StopOnSignal
    from finetune.training.trainer import train

    result = train(config, runtime, config_file=config_file, stop=StopOnSignal())
    runtime.close()
    return SIGNAL_STATUS + result.stopped_by if result.stopped_by else 0


@contextmanager
def _failures_noted_in(run_dir: str | None, store: "Store | None") -> Iterator[None]:
    """Records in run.json a failure that happens outside the trainer."""
    try:
        yield
    except Exception as error:
        if run_dir and (store is None or os.environ["RANK"] == "0"):
            from finetune.run.launch import record_failure

            record_failure(Path(run_dir), Failure.of(error))
        raise


def _config_file(request: Request, store: "Store | None") -> tuple[Path, Any]:
    """Returns the config file and its keys.

    If none was given, rank 0 writes one and sends its keys, since other machines may not see it.
    """
    if request.config_file:
        return request.config_file, read_keys(request.config_file)
    if store is not None and os.environ["RANK"] != "0":
        while not store.check(["config"]):  # tokenizing may outlast the store's timeout
            time.sleep(_POLL_SECONDS)
        name, keys = json.loads(store.get("config"))
        return Path(name), keys

    from finetune.autoconfig.init import Task, config_in_run_folder

    assert request.model and request.data
    ranks = 1 if store is None else int(os.environ["WORLD_SIZE"])
    task = Task(request.model, request.data, request.general_data)
    run_dir = dict(request.texts).get("run_dir")
    with _failures_noted_in(run_dir and expand_path(run_dir, "--run_dir"), store):
        path = config_in_run_folder(task, request.flags, request.devices, ranks)
    keys = read_keys(path)
    if store is not None:
        store.set("config", json.dumps([str(path), keys]))
    return path, keys


if __name__ == "__main__":
    command.run(main)
