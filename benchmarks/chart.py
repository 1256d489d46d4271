"""Draws docs/speed.svg from the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
WIDTH, LABELS, ROW, TOP, DECADE = 720, 330, 26, 40, 210
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.soft{fill:#59636e}"
    "line{stroke:#d1d9e0}.bar{fill:#2a6fdb}"
)


def headline(page: str) -> list[tuple[str, str, float]]:
    """The task, the peer, and how many times as fast dprep is."""
    table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()[2:]]
    return [(_plain(task), _plain(peer), float(ratio)) for task, peer, ratio in rows]


def _plain(markdown: str) -> str:
    return escape(re.sub(r"\[(.*?)\]\(.*?\)", r"\1", markdown).replace("`", ""))


def _across(ratio: float) -> int:
    """The axis is logarithmic, so a bar starts at 1, where the two are level."""
    return round(LABELS + DECADE * math.log10(max(ratio, 1)))


def draw(rows: list[tuple[str, str, float]]) -> str:
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" role="img">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="{LABELS}" y="24" font-weight="600">Times as fast as the peer (log scale)</text>',
    ]
    for tick in 1, 3, 10, 30:
        x = _across(tick)
        parts += [
            f'<line x1="{x}" x2="{x}" y1="{TOP - 4}" y2="{bottom}"/>',
            f'<text class="soft" x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}</text>',
        ]
    for number, (task, peer, ratio) in enumerate(rows):
        y, end = TOP + ROW * number, _across(ratio)
        label = f'{task} <tspan class="soft">· {peer}</tspan>'
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 14}" text-anchor="end">{label}</text>',
            f'<rect class="bar" x="{LABELS}" y="{y}" width="{end - LABELS}" height="18" rx="2"/>',
            f'<text x="{end + 6}" y="{y + 14}">{ratio:g}&#215;</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def chart() -> str:
    return draw(headline((DOCS / "benchmarks.md").read_text()))


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
