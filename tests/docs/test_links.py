"""What the pages point to exists, and something points to every page and flag."""

import re

import pytest

from benchmarks.chart import chart
from tests.cli.commands import COMMANDS
from tests.docs.pages import PAGES, README, anchors, inline, links
from tests.support import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            if anchor:
                assert anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links(README)} >= set(PAGES[1:])


@each_page
def test_commands_in_the_text_exist(page):
    for span in (part.content for part in inline(page, "code_inline")):
        if named := re.match(r"dprep((?: [a-z][a-z-]*){1,2})", span):
            words = named[1].strip()
            found = [c for c in COMMANDS if f"{c} ".startswith(f"{words} ") or words.startswith(c)]
            assert found, span
            assert set(re.findall(r"(?<= )--[a-z-]+", span)) <= COMMANDS[found[0]], span


def test_the_pages_name_each_of_dpreps_own_flags():
    named = set(re.findall(r"(?<![\w-])--?[a-z-]+", "".join(page.read_text() for page in PAGES)))
    own = {f for name, flags in COMMANDS.items() if "megatron" not in name for f in flags}
    unnamed = {flag for flag in own - named if flag.replace("--no-", "--") not in named}
    assert {flag for flag in unnamed if f"--no-{flag[2:]}" not in named} == set()


def test_the_reference_lists_every_command():
    spans = {part.content for part in inline(ROOT / "docs/flags.md", "code_inline")}
    assert {f"dprep {command}" for command in COMMANDS} - spans == set()


def test_the_pages_that_the_code_names_exist():
    folders = "benchmarks", "cli", "examples", "formats", "loaders", "preprocess"
    for source in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for page in re.findall(r"docs/[\w-]+\.md", source.read_text()):
            assert (ROOT / page).exists(), f"{source} names {page}"


def test_the_chart_shows_the_pages_figures():
    assert (ROOT / "docs/speed.svg").read_text() == chart()
