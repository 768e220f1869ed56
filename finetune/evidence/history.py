"""What a run folder knows of its steps on held-out records, from training and from `evaluate`."""

from dataclasses import dataclass
from pathlib import Path

from finetune.evidence.paired import LOSS, Comparison, Measurement, compare
from finetune.files import read_json_lines

TRAINING_FILE = "metrics.records.jsonl"
EVALUATE_FOLDER = "evaluations/records"


@dataclass
class Series:
    """One figure on one set of records."""

    steps: dict[int, Measurement]  # step 0 is the model that the run began as
    baselines: list[Measurement]

    @property
    def last(self) -> Measurement:
        return self.steps[max(self.steps)]

    @property
    def is_telling_score(self) -> bool:
        """A score that stays at zero, as exact match does on essays, says less than the loss."""
        return not self.last.is_loss and any(own.sums.any() for own in self.steps.values())

    def against(self, step: int, later: int) -> Comparison:
        """Compares a step with a later one, allowing for its being picked among all before that."""
        candidates = sum(0 < own < later for own in self.steps)
        return compare(self.steps[step], self.steps[later], max(candidates, 1))


@dataclass(frozen=True)
class History:
    series: list[Series]

    @staticmethod
    def of(run_dir: Path, run_id: str) -> "History":
        paths = [run_dir / TRAINING_FILE, *sorted((run_dir / EVALUATE_FOLDER).glob("*.jsonl"))]
        found: dict[tuple[str, str, str | None], Series] = {}
        for row in (row for path in paths for row in read_json_lines(path)):
            if row.get("run") != run_id:
                continue
            measurement = Measurement.from_row(row)
            key = measurement.figure, measurement.eval_set, measurement.source
            series = found.setdefault(key, Series({}, []))
            if measurement.baseline:
                series.baselines.append(measurement)
            else:
                series.steps[measurement.step] = measurement
        return History([series for series in found.values() if series.steps])

    @property
    def last_step(self) -> int:
        return max((max(series.steps) for series in self.series), default=0)

    def having(self, *steps: int) -> list[Series]:
        """Returns the series over all sources that have these steps, the largest first."""
        found = [own for own in self.series if own.steps.keys() >= set(steps)]
        found = [own for own in found if own.last.source is None]
        return sorted(found, key=lambda own: (own.last.records, len(own.baselines)), reverse=True)

    def deciding(self, *steps: int) -> list[Series]:
        """Returns those of them that are scores, or if there are none the losses."""
        found = self.having(*steps)
        scores = [own for own in found if own.is_telling_score]
        return scores or [own for own in found if own.last.figure == LOSS]

    def by_source(self, figure: str) -> list[Series]:
        return [own for own in self.series if own.last.source and own.last.figure == figure]

    def earlier_and_better(self, kept: list[int] | None = None) -> Comparison | None:
        """Returns the evidence for the best earlier step, if any is shown to beat the last one.

        Some set of records must show it better, and none worse. `kept` are the steps to choose
        from, if not all.
        """
        last = self.last_step
        all_series = self.deciding(last)
        for series in all_series:
            earlier = [own for own in series.steps.values() if 0 < own.step < last]
            for own in sorted(earlier, key=lambda own: (own.merit, own.step), reverse=True):
                if kept is not None and own.step not in kept:
                    continue
                evidence = series.against(own.step, last)
                others = (
                    other.against(own.step, last) for other in all_series if own.step in other.steps
                )
                if evidence.outcome == "better" and all(c.outcome != "worse" for c in others):
                    return evidence
        return None
