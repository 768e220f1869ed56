"""The parts of an HTML page and its plots: one file, with no script and nothing to fetch."""

import base64
import io
import itertools
import math
import re
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from finetune.checkpoint.history import Row
from finetune.errors import install_command, log, printable
from finetune.io import thumbnails

_MARK = '<meta name="generator" content="shardtune">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h3, p, td, pre { overflow-wrap: anywhere }
h2 { margin-top: 2rem }
.plots {
  display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr))
}
figure { margin: 0 }
figcaption { font-weight: 600 }
figcaption span { font-weight: 400; margin-left: .6rem; display: inline-block }
svg text { fill: currentColor }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td {
  text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #8884
}
td, pre { white-space: pre-wrap }
td { min-width: 4rem }
td:first-child { overflow-wrap: normal }
td.number { white-space: nowrap; min-width: 0 }
.answers td:nth-last-child(3) { min-width: 7rem }
.answers td:nth-last-child(2) { width: 25% }
.answers td:last-child { width: 55% }
.verdict { border-left: 4px solid #2a72c8; padding: .1rem 1rem; background: #8881 }
.verdict.bad { border-color: #d9641e }
.verdict.unsure { border-color: #888 }
.bars {
  display: grid; grid-template-columns: fit-content(35%) 1fr auto; gap: .4rem .8rem;
  align-items: center; margin-top: .4rem; overflow-wrap: anywhere
}
.track { position: relative; height: 1.2rem; background: #8881 }
.bar { position: absolute; height: 100%; background: #8887 }
.bar.tuned { background: #2a72c8aa }
.interval {
  position: absolute; top: 25%; height: 50%; box-sizing: border-box; border-inline: 1px solid;
  background: linear-gradient(currentColor, currentColor) center / 100% 1px no-repeat
}
.matrix { width: auto }
.matrix th { font-weight: 400; text-align: right; border: 0; padding: .15rem .4rem }
.matrix tr:first-child th + th { font-weight: 600; text-align: center }
.matrix td { min-width: 1.7rem; padding: .15rem; text-align: center; border: 1px solid #8883 }
.images { display: flex; flex-wrap: wrap; gap: .3rem; align-items: start; margin-bottom: .3rem }
.images img { max-width: min(14rem, 100%); max-height: 14rem; border: 1px solid #8884 }
td:has(.images) { min-width: 10rem }
code { overflow-wrap: anywhere }
pre { background: #8881; padding: 1rem }
"""
# These colours read on light and on dark. The page's style colours the text.
_COLOURS = ("#2a72c8", "#d9641e", "#2e9b5f", "#c4459b", "#8a63d2", "#a68a00", "#139bab", "#888888")
_DASHES = ("solid", "dashed", "dotted")  # for each round of the colours
_LOOKS = [(colour, dashes) for dashes in _DASHES for colour in _COLOURS]
_PLOT_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # the same run gives the same page
    "font.size": 10,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.spines.bottom": False,
    "axes.autolimit_mode": "round_numbers",
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "grid.color": "#888888",
    "grid.alpha": 0.3,
    "xtick.bottom": False,
    "ytick.left": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
}
_INCHES = (4.8, 2.4)
_MAX_POINTS = 600
_MAX_DOTS = 30


def is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(1000)


def page(title: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
{_MARK}
<title>{text(title)}</title><style>{_STYLE}</style>
<h1>{text(title)}</h1>
{body}
</html>
"""


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = ["".join(f"<th>{text(name)}</th>" for name in header)]
    lines += ["".join(map(_cell, row)) for row in rows]
    content = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="table"><table>{content}</table></div>'


@dataclass(frozen=True)
class Prompt:
    """A table's cell with the images of a row, above its text."""

    run_dir: Path
    row: Row
    text: str


def images(run_dir: Path, row: Row) -> str:
    """Returns the row's thumbnails, embedded, or nothing if the run's folder has none of them."""
    contents = (thumbnails.read(run_dir, name) for name in thumbnails.names_in(row))
    encoded = (base64.b64encode(content).decode() for content in contents if content)
    tags = "".join(f'<img alt="image" src="data:image/jpeg;base64,{each}">' for each in encoded)
    return f'<div class="images">{tags}</div>' if tags else ""


def _cell(value: Any) -> str:
    if isinstance(value, Prompt):
        return f"<td>{images(value.run_dir, value.row)}{text(value.text)}</td>"
    if isinstance(value, str):
        return f"<td>{text(value)}</td>"
    if isinstance(value, int):
        return f'<td class="number">{value:,}</td>'
    return f'<td class="number">{value:.3g}</td>'


def text(value: object) -> str:
    return escape(printable(str(value)))


@dataclass(frozen=True)
class Curve:
    name: str
    steps: list[int]
    values: list[float]


def curve(rows: list[Row], key: str, name: str = "") -> Curve:
    """Returns one key of the rows as a curve. A long run is averaged over windows of steps."""
    finite = [row for row in rows if row.get(key) is not None and math.isfinite(row[key])]
    size = max(math.ceil(len(finite) / _MAX_POINTS), 1)
    steps = []
    values = []
    for start in range(0, len(finite), size):
        stretch = finite[start : start + size]
        steps.append(stretch[-1]["step"])
        values.append(fmean(row[key] for row in stretch))
    return Curve(name, steps, values)


def plot(title: str, *curves: Curve, from_zero: bool = True) -> str:
    """Returns an HTML figure of the curves, or nothing if they have no points."""
    looks = zip(curves, itertools.cycle(_LOOKS))  # a curve keeps its own where another is empty
    shown = [(line, *look) for line, look in looks if line.steps]
    if not shown or not find_spec("matplotlib"):
        return ""
    caption = text(title)
    if len(shown) > 1:
        for line, colour, dashes in shown:
            style = f"color: {colour}; border-bottom: 2px {dashes}"
            caption += f' <span style="{style}">{text(line.name)}</span>'
    picture = _inline(draw_plot(shown, from_zero), title)
    return f"<figure><figcaption>{caption}</figcaption>{picture}</figure>"


def gallery(figures: list[str]) -> str:
    """Returns the page's section for the figures that `plot` made."""
    if find_spec("matplotlib"):
        return f'<h2>Curves</h2><div class="plots">{"".join(figures)}</div>'
    remedy = f"For curves, run: {install_command('plots')}, and then finetune report"
    log.info(remedy)
    return f"<h2>Curves</h2><p>{escape(remedy)}</p>"


def draw_plot(curves: list[tuple[Curve, str, str]], from_zero: bool) -> str:
    """Returns an SVG document of the curves, each given with its colour and line style."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    document = io.StringIO()
    with style.context(["default", _PLOT_STYLE]):  # "default" sets the user's matplotlibrc aside
        figure = Figure(figsize=_INCHES, layout="constrained")
        axes = figure.subplots()
        for line, colour, dashes in curves:
            marker = "o" if len(line.steps) <= _MAX_DOTS else None
            axes.plot(line.steps, line.values, color=colour, linestyle=dashes, marker=marker)
        axes.update_datalim([(0, 0)], updatey=from_zero)
        for axis in (axes.xaxis, axes.yaxis):
            is_steps = axis is axes.xaxis
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_steps))
            axis.set_major_formatter("{x:,g}")
        axes.set_xlim(left=0)
        if from_zero:
            axes.set_ylim(bottom=0)
        axes.set_xlabel("step")
        for artist in figure.findobj():  # a dot on the edge stays whole
            artist.set_clip_on(False)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(document, format="svg", transparent=True, metadata=no_metadata)
    return document.getvalue()


def _inline(document: str, title: str) -> str:
    """Drops the XML header and the fixed size, and keeps the ids apart from other plots'."""
    prefix = re.sub(r"\W+", "-", title.lower())
    _, attributes, content = re.split(r"<svg ([^>]*)>", document)
    view_box = re.findall(r'viewBox="[^"]*"', attributes)[0]
    content = content.replace(' id="', f' id="{prefix}-')
    content = content.replace('xlink:href="#', f'href="#{prefix}-')
    return f'<svg {view_box} role="img" aria-label="{text(title)}">{content}'
