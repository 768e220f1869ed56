"""Whether the disk has room for a run's checkpoints."""

import math
from pathlib import Path

from finetune.config.schema import Config
from finetune.files import require_space
from finetune.weights import state

_SMALL_FILES_BYTES = 2**16


def require_room_for_checkpoints(config: Config, run_dir: Path, steps: int, size: int) -> None:
    count = _checkpoints_to_come(config, run_dir, steps)
    what = f"this run, with {count} checkpoint(s) to come,"
    require_space(run_dir, count * size + _SMALL_FILES_BYTES, what)


def _checkpoints_to_come(config: Config, run_dir: Path, steps: int) -> int:
    """How many more will be on disk at once."""
    if config.no_ckpt:
        return 0
    at_once = 1
    if config.ckpt_freq > 0:
        at_once = math.ceil(steps / config.ckpt_freq)
    if config.num_ckpt_keep:
        # Beside those kept there is the one being written, and perhaps two leading ones.
        beside = 3 if config.evaluates else 1
        at_once = min(at_once, config.num_ckpt_keep + beside)
    return max(at_once - len(state.checkpoints(run_dir)), 1)
