"""Trains: `torchrun --nproc-per-node N -m finetune.train CONFIG [--key value ...]`, or with plain `python -m`."""

import os
import sys
from pathlib import Path

from finetune import command
from finetune.config.flags import help_text
from finetune.config.parsing import load_config
from finetune.errors import UserError, start_logging


def _launch(arguments: list[str], store: object = None) -> int:
    if not arguments or arguments[0].startswith("--"):
        raise UserError("Give the config first: python -m finetune.train CONFIG [--key value ...]")
    config = load_config(Path(arguments[0]), arguments[1:])

    from finetune.backends.detection import start_runtime
    from finetune.training.trainer import train

    runtime = start_runtime(config.device, store)  # type: ignore[arg-type]
    status = train(config, runtime, Path(arguments[0]))
    runtime.close()
    return status


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(help_text())
        return 0
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return _launch(arguments)

    from finetune.backends.peers import Peers

    peers = Peers()
    start_logging(speak=peers.rank == 0)
    try:
        status = _launch(arguments, peers.store)
    except KeyboardInterrupt:
        peers.fail(
            UserError("Interrupted. Run the same command to go on from the last checkpoint.")
        )
    except Exception as error:
        peers.fail(error)
    peers.close()
    return status


if __name__ == "__main__":
    command.run(main)
