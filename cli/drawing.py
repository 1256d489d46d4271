"""Trees, bars and histograms. A terminal gets lines and blocks, and a pipe gets ASCII."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.reports import LengthBin

_BAR_WIDTH = 40


def _drawn(fancy: str, plain: str) -> str:
    return fancy if sys.stdout.isatty() and "utf" in (sys.stdout.encoding or "").lower() else plain


def branches(count: int) -> Iterator[tuple[str, str]]:
    """For each of a node's children: what leads to it, and what goes before its own children."""
    yield from [(_drawn("├─ ", "|- "), _drawn("│  ", "|  "))] * (count - 1)
    yield from [(_drawn("└─ ", "`- "), "   ")] * bool(count)


def bar(share: float, width: int = _BAR_WIDTH) -> str:
    """Anything above nothing is visible."""
    whole, rest = divmod(max(share > 0, round(share * width * 8)), 8)
    return _drawn("█" * whole + " ▏▎▍▌▋▊▉"[rest].strip(), "#" * (whole + bool(rest)))


def sparkline(shares: Sequence[float]) -> str:
    levels = _drawn(" ▁▂▃▄▅▆▇█", " .:-=+*%#")
    return "".join(levels[max(share > 0, round(share * 8))] for share in shares)


def histogram(title: str, bins: "Sequence[LengthBin]") -> list[str]:
    if not bins:
        return []
    most = max(1, *(each.documents for each in bins))
    edge, count = len(f"{bins[-1].high:,}"), len(f"{most:,}")
    return ["", title] + [
        f"  {each.low:>{edge},} - {each.high:>{edge},}  {each.documents:>{count},}  "
        f"{bar(each.documents / most)}".rstrip()
        for each in bins
    ]
