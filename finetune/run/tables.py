"""Tables for a terminal."""

from finetune.errors import log, printable


def show_table(header: list[str], rows: list[list[str]]) -> None:
    lines = [[printable(" ".join(cell.split())) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        log.info("   ".join(map(str.ljust, line, widths)).rstrip())
