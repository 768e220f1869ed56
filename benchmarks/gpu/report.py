"""The report, in Markdown. It is written after every result, so a check that is cut off has one."""

from pathlib import Path
from typing import Any

Figures = dict[str, Any]

_CHECK_COLUMNS = {
    "error": ("Relative error", "{:.2g}"),
    "limit": ("Limit", "{:.2g}"),
    "kernels": ("Ran with", "{}"),
    "waits": ("Waits for the device", "{}"),
}
_SPEED_COLUMNS = {
    "rate": ("Tokens/s", "{:,.0f}"),
    "utilisation": ("Of peak FLOP/s", "{:.0%}"),
    "peak": ("Peak GiB", "{:.2f}"),
    "planned": ("Planned GiB", "{:.2f}"),
    "recomputed": ("Blocks recomputed", "{}"),
    "start_up": ("Seconds to start", "{:.0f}"),
}


def _verdict(figures: Figures) -> str:
    if figures.get("failure"):
        return f"FAILED. {figures['failure']}"
    if figures.get("skipped"):
        return f"Skipped. {figures['skipped']}"
    return "Passed"


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "/") for cell in cells) + " |"


def _table(results: dict[str, Figures], columns: dict[str, tuple[str, str]]) -> list[str]:
    headings = ["", *(heading for heading, _ in columns.values()), "Result"]
    lines = [_row(headings), _row(["---"] * len(headings))]
    for title, figures in results.items():
        cells = [title]
        for key, (_, form) in columns.items():
            cells.append("" if figures.get(key) is None else form.format(figures[key]))
        lines.append(_row([*cells, _verdict(figures)]))
    return lines


class Report:
    def __init__(self, path: Path, machine: Figures) -> None:
        self.path = path
        self.machine = machine
        self.checks: dict[str, Figures] = {}
        self.speeds: dict[str, Figures] = {}
        self.failures: list[str] = []
        self.outcome = "**Unfinished.**"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add_check(self, title: str, figures: Figures) -> None:
        self.checks[title] = figures
        self._note(title, figures, is_ours=True)

    def add_speed(self, title: str, figures: Figures, is_ours: bool = True) -> None:
        self.speeds[title] = figures
        self._note(title, figures, is_ours)

    def _note(self, title: str, figures: Figures, is_ours: bool) -> None:
        if figures.get("failure") and is_ours:
            self.failures.append(title)
        rate = f", {figures['rate']:,.0f} tokens/s" if "rate" in figures else ""
        print(f"{title}: {_verdict(figures)}{rate}", flush=True)
        self._write()

    def finish(self, seconds: float) -> None:
        results = [*self.checks.values(), *self.speeds.values()]
        skipped = sum(bool(figures.get("skipped")) for figures in results)
        verdict = f"FAILED: {'; '.join(self.failures)}." if self.failures else "Passed."
        self.outcome = f"{verdict} {skipped} of {len(results)} skipped, in {seconds:.0f} s."
        self._write()
        print(f"{self.outcome} The report is {self.path}")

    def _write(self) -> None:
        lines = ["# GPU check", "", self.outcome, ""]
        lines += [f"- {name}: {value}" for name, value in self.machine.items()]
        if self.checks:
            lines += ["", "## Fast paths against the plain one", ""]
            lines += _table(self.checks, _CHECK_COLUMNS)
        if self.speeds:
            lines += ["", "## Speed and memory", ""]
            lines += _table(self.speeds, _SPEED_COLUMNS)
            lines += [
                "",
                "A GPU's peak is that of tensors. The plan adds 1 GiB of libraries.",
            ]
        for title, figures in (self.checks | self.speeds).items():
            for key, heading in (("output", "Output"), ("profile", "Profile of a step")):
                if key in figures:
                    lines += ["", f"## {heading}: {title}", "", "```", figures[key], "```"]
        self.path.write_text("\n".join(lines) + "\n")
