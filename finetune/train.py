"""Trains: `torchrun --nproc-per-node N -m finetune.train CONFIG [--key value ...]`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.backends.launch import on_every_rank
from finetune.config.flags import help_text
from finetune.config.parsing import load_config
from finetune.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

_SIGNAL_STATUS = 128  # plus the signal's number, as in a shell


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    if "-h" in arguments or "--help" in arguments:
        print(help_text())
        return 0
    return on_every_rank(
        partial(_train, arguments),
        interrupted="Interrupted. Run the same command to go on from the last checkpoint.",
    )


def _train(arguments: list[str], store: "Store | None") -> int:
    if not arguments or arguments[0].startswith("--"):
        raise UserError("Give the config first: finetune train CONFIG [--key value ...]")
    config_file = Path(arguments[0])
    config = load_config(config_file, arguments[1:])

    # torch takes seconds to import, so a mistake in the config is reported first.
    from finetune.backends.detection import start_runtime
    from finetune.training.stopping import StopOnSignal
    from finetune.training.trainer import train

    runtime = start_runtime(config.device, store)
    result = train(config, runtime, config_file=config_file, stop=StopOnSignal())
    runtime.close()
    if result.stopped_by:
        return _SIGNAL_STATUS + result.stopped_by
    return 0


if __name__ == "__main__":
    command.run(main)
