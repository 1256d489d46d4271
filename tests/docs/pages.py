"""The README and the pages of docs/, as Markdown reads them."""

import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    kind: str
    text: str
    line: int


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    code = (token for token in parsed(page) if token.type in ("fence", "code_block"))
    return [Block(token.info, token.content, token.map[0] + 1) for token in code]


def inline(page, *kinds):
    return [part for token in parsed(page) for part in token.children or () if part.type in kinds]


def links(page):
    found = [
        part.attrs.get("href") or part.attrs["src"] for part in inline(page, "link_open", "image")
    ]
    return found + re.findall(r'<\w+ [^>]*?(?:src|href)="([^"]+)"', page.read_text())


def anchors(page):
    """As GitHub makes them."""
    tokens = parsed(page)
    titles = (tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def command_lines(script):
    """Each command's words. They must be the words that a shell would pass."""
    for line in script.replace("\\\n", " ").splitlines():
        unquoted = re.sub(r"'[^']*'|\"[^\"$`]*\"|(^|\s)#.*", "", line)
        assert not re.search(r"[|&;<>()$`*?\[{~]", unquoted), f"a shell would expand: {line}"
        if words := shlex.split(line, comments=True):
            yield words
