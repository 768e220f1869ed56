"""Trains each point of a grid in its own process, so that a failed run does not end the sweep."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from finetune.backends.launch import SIGNAL_STATUS, under_torchrun
from finetune.backends.spawning import run_module
from finetune.checkpoint.format import read_record
from finetune.config.flags import Flags
from finetune.config.parsing import with_recorded_values
from finetune.config.request import Point, as_arguments
from finetune.config.secrets import public_dict
from finetune.errors import UserError, log, warning_on_failure
from finetune.report.comparison import RunResults, ranking, show_results, write_comparison


@dataclass(frozen=True)
class Sweep:
    runs: list[RunResults]
    stopped_by: int = 0  # a signal's number

    @property
    def status(self) -> int:
        if self.stopped_by:
            return SIGNAL_STATUS + self.stopped_by
        return 0 if any(run.record.get("finished") for run in self.runs) else 1


def _latest_launch(run_dir: Path) -> tuple[str, int] | None:
    """Returns the run's id and launch number, or None if no launch has passed its checks."""
    record = read_record(run_dir)
    return (record["id"], record.get("launch", 0)) if "id" in record else None


def _has_diverged(point: Point) -> bool:
    """Says whether the run diverged with these very settings, and so would again."""
    record = read_record(Path(point.config.run_dir))
    if "diverged_at" not in record or record.get("finished"):
        return False
    return record["config"] == public_dict(with_recorded_values(point.config, record))


def sweep(
    config_file: Path, keys: Flags, folder: Path, points: list[Point], devices: str | None
) -> Sweep:
    """Trains and compares the points. `keys` override the file, and each point overrides them."""
    if under_torchrun():
        raise UserError("A sweep starts torchrun itself. Run: finetune sweep CONFIG --devices N")
    if not any(point.config.evaluates for point in points):
        log.warning(
            "These runs are not evaluated, so none can be called the best. "
            "Add --data.eval_fraction 0.1."
        )
    on_devices = [("devices", devices)] if devices else []
    stopped_by = 0
    for number, point in enumerate(points, 1):
        log.info(f"\nRun {number} of {len(points)}: {point.name}")
        run_dir = Path(point.config.run_dir)
        if _has_diverged(point):
            log.info("It has diverged before, and is left as it is.")
            continue
        before = _latest_launch(run_dir)
        arguments = [str(config_file), *as_arguments([*keys, *point.flags, *on_devices])]
        status, stopped_by = run_module("finetune.train", arguments)
        if stopped_by:
            log.info("The sweep is stopped. Run the same command to resume.")
            break
        if status and _latest_launch(run_dir) == before:
            raise UserError(f"{point.name} could not start, as said above. So the sweep stops.")
    return _conclude(folder, points, stopped_by)


def _conclude(folder: Path, points: list[Point], stopped_by: int) -> Sweep:
    folders = {point.name: Path(point.config.run_dir) for point in points}
    runs = [
        RunResults.of(name, run_dir) for name, run_dir in folders.items() if _latest_launch(run_dir)
    ]
    if not runs:
        return Sweep([], stopped_by)
    with warning_on_failure("There is no page that compares the runs."):
        write_comparison(runs, folder / "sweep.html")
        log.info(f"\nComparison: {folder / 'sweep.html'}\n")
    show_results(runs)
    leader, sentence = ranking(runs)
    if sentence:
        log.info(f"\n{sentence}")
    if leader and not leader.record["config"]["no_ckpt"]:
        log.info(f"  finetune evaluate --checkpoint {shlex.quote(str(leader.folder))}")
    return Sweep(runs, stopped_by)
