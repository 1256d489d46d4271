"""HTML in which everything is escaped, unless `tag` itself made it."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

from dprep.formats.errors import harmless


class Html(str):
    """Markup, as opposed to text."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, classes: str | None, *content: Content, **attributes: object) -> Html:
    """An attribute's underscores stand for hyphens, and one that is None is left out."""
    written = "".join(
        f' {key.replace("_", "-")}="{escape(_attribute_text(value))}"'
        for key, value in ({"class": classes} | attributes).items()
        if value is not None
    )
    return Html(f"<{name}{written}>{_joined(content)}</{name}>")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else escape(harmless(content))
    return "".join(map(_joined, content or ()))


def _attribute_text(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else harmless(str(value))


def card(title: str, note: str | None, *content: Content, wide: bool = False) -> Html:
    head = tag("h2", None, title), note and tag("p", "note", note)
    return tag("section", "card wide" if wide else "card", head, content)


def tiles(facts: Iterable[tuple[str, object]]) -> Html:
    """Labels and values. Those without a value are left out."""
    return tag(
        "dl",
        "tiles wide",
        (
            tag("div", None, tag("dt", None, label), tag("dd", None, cell(value)))
            for label, value in facts
            if value is not None
        ),
    )


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Html:
    head = tag("tr", None, (tag("th", None, name) for name in header))
    body = (tag("tr", None, (tag("td", None, cell(value)) for value in row)) for row in rows)
    return tag("div", "scroll", tag("table", None, head, body))


def cell(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def short(number: float) -> str:
    """Three digits at most: 950, 1.2k, 34M."""
    for suffix in "", "k", "M", "B":
        if abs(number) < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:,.3g}T"
