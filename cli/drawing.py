"""Tables, trees, histograms and colour, drawn by rich and returned as text to print.

rich only lays things out. It is given `Text`, which it never reads as markup, and a page so wide
that it wraps and cuts nothing. A terminal gets lines and blocks, and a pipe gets ASCII.
rich is slow to import, so each function imports what it uses.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dprep.cli.output import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

    from dprep.preprocess.inspecting.reports import LengthBin

Row = Sequence[object]
Fact = tuple[str, object]

_PAGE_WIDTH = 1 << 30
_BAR_WIDTH = 40
# rich would break a cell at these, or measure it short and cut it.
_BREAKS = {ord(each): ascii(each)[1:-1] for each in "\t\n\u2028\u2029"}


def table(facts: Iterable[Fact]) -> str:
    """Labels and values in two columns. Those without a value are left out."""
    return columns([fact for fact in facts if fact[1] is not None], "<<")


def columns(rows: Iterable[Row], align: str = "<") -> str:
    """`align` has < or > for each of the first columns. The others hold figures, and go right."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    # One tall cell for each column: rich would take seconds over the cells of 5,000 sources.
    cells = [_text(column) for column in zip(*rows, strict=True)]
    for side in align.ljust(len(cells), ">"):
        grid.add_column(justify="left" if side == "<" else "right", no_wrap=True)
    grid.add_row(*cells)
    return "\n".join(_render(grid))


def tree(parent: Row, branches: Sequence[Sequence[Row]]) -> list[Row]:
    """The rows, with guide lines before their first cells. A branch is one row, or a tree."""
    from rich.tree import Tree

    drawn = Tree(_text(parent[:1]))
    # Narrower than rich's own, since these share their lines with a table.
    drawn.ASCII_GUIDES = "   ", "|  ", "|- ", "`- "
    drawn.TREE_GUIDES = [("   ", "│  ", "├─ ", "└─ ")]
    for branch in branches:
        drawn.add(_text(row[0] for row in branch))
    rows = [parent, *(row for branch in branches for row in branch)]
    return [[name, *row[1:]] for name, row in zip(_render(drawn), rows, strict=True)]


def histogram(title: str, bins: "Sequence[LengthBin]") -> list[str]:
    if not bins:
        return []
    most, digits = max(1, *(each.documents for each in bins)), len(f"{bins[-1].high:,}")
    rows = [
        (f"{b.low:>{digits},} - {b.high:>{digits},}", b.documents, _bar(b.documents / most))
        for b in bins
    ]
    return ["", title, columns(rows, "<><")]


def sparkline(shares: Iterable[float]) -> str:
    levels = " ▁▂▃▄▅▆▇█" if _is_unicode_terminal() else " .:-=+*%#"
    return "".join(levels[_steps(share, 8)] for share in shares)


def highlight(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """The text made printable, with the spans between brackets, and on a terminal in colour."""
    from rich.style import Style

    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    style = Style(bold=True, color="green") if coloured else Style.null()
    parts: list[str] = []
    last = 0
    for start, end in spans:
        parts += printable(text[last:start]), style.render(printable(f"⟦{text[start:end]}⟧"))
        last = end
    return "".join([*parts, printable(text[last:])])


def _bar(share: float) -> str:
    from rich.bar import Bar

    eighths = _BAR_WIDTH * 8
    [blocks] = _render(Bar(eighths, 0, _steps(share, eighths), width=_BAR_WIDTH))
    return blocks if _is_unicode_terminal() else re.sub(r"\S", "#", blocks)


def _steps(share: float, most: int) -> int:
    """Anything above nothing is visible."""
    return max(share > 0, round(share * most))


def _text(cells: Iterable[object]) -> "Text":
    """One line for each cell. Escapes are spelt out first, so that rich measures what is shown."""
    from rich.text import Text

    shown = (f"{cell:,}" if type(cell) is int else str(cell) for cell in cells)
    lines = (cell.translate(_BREAKS) for cell in shown)
    return Text(printable("\n".join(lines)))


def _render(drawing: "RenderableType") -> list[str]:
    from rich.console import Console

    console = Console(width=_PAGE_WIDTH, height=1)
    options = replace(console.options, encoding="utf-8" if _is_unicode_terminal() else "ascii")
    lines = console.render_lines(drawing, options, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _is_unicode_terminal() -> bool:
    return sys.stdout.isatty() and "utf" in (sys.stdout.encoding or "").lower()
