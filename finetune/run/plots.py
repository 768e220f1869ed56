"""The report's plots, drawn by matplotlib as SVG that can sit inside an HTML page."""

import io
import math
import re
from dataclasses import dataclass
from html import escape
from statistics import fmean

from finetune.run.metrics import Row

# These colours read on light and on dark. The page's style colours the text.
_COLOURS = ("#2a72c8", "#d9641e")
_STYLE = {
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


@dataclass(frozen=True)
class Curve:
    name: str
    steps: list[int]
    values: list[float]


def curve(rows: list[Row], key: str, name: str = "") -> Curve:
    """Long runs are shown as means over stretches of steps."""
    finite = [row for row in rows if row.get(key) is not None and math.isfinite(row[key])]
    size = max(math.ceil(len(finite) / _MAX_POINTS), 1)
    steps = []
    values = []
    for start in range(0, len(finite), size):
        stretch = finite[start : start + size]
        steps.append(stretch[-1]["step"])
        values.append(fmean(row[key] for row in stretch))
    return Curve(name, steps, values)


def plot(title: str, *curves: Curve) -> str:
    """An HTML figure of one or two curves, or nothing if they have no points."""
    shown = [line for line in curves if line.steps]
    if not shown:
        return ""
    caption = escape(title)
    if len(shown) > 1:
        for line, colour in zip(shown, _COLOURS, strict=True):
            caption += f'<span style="color: {colour}">{escape(line.name)}</span>'
    return f"<figure><figcaption>{caption}</figcaption>{_inline(_draw(shown), title)}</figure>"


def _draw(curves: list[Curve]) -> str:
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    document = io.StringIO()
    with style.context(["default", _STYLE]):  # "default" sets the user's matplotlibrc aside
        figure = Figure(figsize=_INCHES, layout="constrained")
        axes = figure.subplots()
        for line, colour in zip(curves, _COLOURS, strict=False):
            marker = "o" if len(line.steps) <= _MAX_DOTS else None
            axes.plot(line.steps, line.values, color=colour, marker=marker)
        axes.update_datalim([(0, 0)])
        for axis in (axes.xaxis, axes.yaxis):
            is_steps = axis is axes.xaxis
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_steps))
            axis.set_major_formatter("{x:,g}")
        axes.set_xlim(left=0)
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
    return f'<svg {view_box} role="img" aria-label="{escape(title)}">{content}'
