"""The parts of an HTML page: one file, with no script and nothing to fetch."""

from html import escape
from pathlib import Path
from typing import Any

from finetune.errors import printable

_MARK = '<meta name="generator" content="shardtune">'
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
code { overflow-wrap: anywhere }
pre { background: #8881; padding: 1rem }
"""


def is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(1000)


def page(title: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{_MARK}
<title>{text(title)}</title><style>{_STYLE}</style>
<h1>{text(title)}</h1>
{body}
</html>
"""


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = ["".join(f"<th>{text(name)}</th>" for name in header)]
    for row in rows:
        lines.append("".join(_cell(value) for value in row))
    content = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="table"><table>{content}</table></div>'


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"<td>{text(value)}</td>"
    if isinstance(value, int):
        return f'<td class="number">{value:,}</td>'
    return f'<td class="number">{value:.3g}</td>'


def text(value: object) -> str:
    return escape(printable(str(value)))
