"""The report, in Markdown, and beside it the results in JSON, from which it is continued."""

import hashlib
from collections import Counter
from pathlib import Path

from benchmarks.gpu.case import Case, Figures
from finetune.errors import UserError
from finetune.io.files import read_json, write_json, write_text

PASSED = "passed"
FAILED = "FAILED"
TIMED_OUT = "TIMED OUT"
SKIPPED = "skipped"
STARTED = "started, not ended"
NOT_REACHED = "not reached"

_ROOT = Path(__file__).parents[2]
_CHECK_COLUMNS = {
    "error": ("Relative error", "{:.2g}"),
    "limit": ("Limit", "{:.2g}"),
    "ran_with": ("Ran with", "{}"),
    "waits": ("Waits in a step", "{}"),
    "seconds": ("Seconds", "{:.0f}"),
}
_SPEED_COLUMNS = {
    "rate": ("Tokens/s", "{:,.0f}"),
    "goal": ("Goal on an H100", "{:,}"),
    "over_peer": ("Over PEFT", "{:.2f}x"),
    "utilisation": ("Of peak FLOP/s", "{:.0%}"),
    "peak": ("Peak GiB", "{:.1f}"),
    "planned": ("Planned GiB", "{:.1f}"),
    "ran_with": ("Ran with", "{}"),
    "start_up": ("Seconds to start", "{:.0f}"),
    "seconds": ("Seconds", "{:.0f}"),
}
_GENERATION_COLUMNS = {
    "rate": ("Generated tokens/s", "{:,.0f}"),
    "over_peer": ("Over transformers", "{:.2f}x"),
    "of_vllm": ("Of vLLM", "{:.0%}"),
    **{key: _SPEED_COLUMNS[key] for key in ("peak", "ran_with", "start_up", "seconds")},
}
_ROLLOUT_COLUMNS = {
    "step_seconds": ("Seconds a step", "{:.1f}"),
    "sample_seconds": ("Of those, sampling", "{:.1f}"),
    "rate": ("Answer tokens/s", "{:,.0f}"),
    **{key: _SPEED_COLUMNS[key] for key in ("peak", "planned", "ran_with", "start_up", "seconds")},
}
_SECTIONS = {"notes": "Notes", "profile": "Profile of a step", "output": "Output"}


def _source_digest(machine: dict[str, str]) -> str:
    """Returns a digest of our code and of the packages' versions."""
    digest = hashlib.sha256(repr(machine).encode())
    for package in ("finetune", "model", "benchmarks"):
        for path in sorted((_ROOT / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _columns_of(case: Case) -> dict[str, tuple[str, str]]:
    if case.samples:
        return _ROLLOUT_COLUMNS
    if case.generates:
        return _GENERATION_COLUMNS
    return _SPEED_COLUMNS if case.timed_on else _CHECK_COLUMNS


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "/") for cell in cells) + " |"


class Report:
    def __init__(
        self, path: Path, machine: dict[str, str], cases: dict[str, Case], continues: bool = False
    ) -> None:
        self.path = path
        self.json_path = path.with_suffix(".json")
        self.machine = machine
        self.cases = cases
        self.source = _source_digest(machine)
        self.results: dict[str, Figures] = {name: {"status": NOT_REACHED} for name in cases}
        if continues:
            self._take_earlier_results()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def _take_earlier_results(self) -> None:
        if not self.json_path.exists():
            raise UserError(f"--continue needs {self.json_path}. Put it there, or begin anew.")
        earlier = read_json(self.json_path)
        was, now = earlier.get("machine", {}).get("device"), self.machine["device"]
        if was != now:
            raise UserError(
                f"{self.json_path} is from another machine: its device was {was}, and here it is "
                f"{now}. Begin a new --report."
            )
        for name in self.cases.keys() & earlier["cases"].keys():
            self.results[name] = earlier["cases"][name]

    def unfinished(self) -> list[str]:
        return [name for name in self.cases if self._status(name) in (NOT_REACHED, STARTED)]

    @property
    def has_failed(self) -> bool:
        ours = [name for name, case in self.cases.items() if case.is_ours]
        return any(self._status(name) in (FAILED, TIMED_OUT) for name in ours)

    def record(self, name: str, result: Figures) -> None:
        result = result | {"source": self.source}
        if result == self.results[name]:
            return
        self.results[name] = result
        self._write()
        if result["status"] != STARTED:
            rate = f" {result['rate']:,.0f} tokens/s" if "rate" in result else ""
            print(f"{name}: {self._verdict(name)}{rate}", flush=True)

    def summary(self) -> str:
        outcome = "Unfinished" if self.unfinished() else "Passed"
        counts = Counter(map(self._status, self.cases))
        listed = "; ".join(f"{count} {status}" for status, count in counts.items())
        return f"{FAILED if self.has_failed else outcome}: {listed}."

    def _status(self, name: str) -> str:
        return self.results[name]["status"]

    def _verdict(self, name: str) -> str:
        result = self.results[name]
        parts = [f"{result['status']}.", *result.get("problems", []), result.get("skipped", "")]
        if result.get("source", self.source) != self.source:
            parts.append("The code or a package has changed since.")
        return " ".join(filter(None, parts))

    def _table(self, columns: dict[str, tuple[str, str]]) -> list[str]:
        headings = ["Case", "What", "Result", *(heading for heading, _ in columns.values())]
        lines = [_row(headings), _row(["---"] * len(headings))]
        for name, case in self.cases.items():
            if _columns_of(case) is not columns:
                continue
            figures = self.results[name] | {"goal": case.goal}
            for key, peer in (("over_peer", case.peer), ("of_vllm", case.vllm)):
                if peer and "rate" in figures and "rate" in self.results[peer]:
                    figures[key] = figures["rate"] / self.results[peer]["rate"]
            about = f"{case.about}, on {case.timed_on}" if case.timed_on else case.about
            cells = [name, about, self._verdict(name)]
            for key, (_, form) in columns.items():
                cells.append("" if figures.get(key) is None else form.format(figures[key]))
            lines.append(_row(cells))
        return lines

    def _write(self) -> None:
        lines = ["# GPU check", "", self.summary(), ""]
        lines += [f"- {name}: {value}" for name, value in self.machine.items()]
        lines += ["", "## Fast paths", "", *self._table(_CHECK_COLUMNS)]
        lines += ["", "## Speed and memory", "", *self._table(_SPEED_COLUMNS)]
        lines += ["", "A GPU's peak is that of tensors. The plan adds 1 GiB of libraries."]
        lines += ["", "## Generation", "", *self._table(_GENERATION_COLUMNS)]
        lines += ["", "The goal on an H100 is 70% of vLLM, and more than vLLM on groups."]
        lines += ["", "## GRPO", "", *self._table(_ROLLOUT_COLUMNS)]
        for name, result in self.results.items():
            for key, heading in _SECTIONS.items():
                if result.get(key):
                    lines += ["", f"## {heading}: {name}", "", "```", result[key].rstrip(), "```"]
        write_text(self.path, "\n".join(lines) + "\n")
        write_json(self.json_path, {"machine": self.machine, "cases": self.results})
