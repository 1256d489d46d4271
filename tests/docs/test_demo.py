"""`make demo` tells its story in about a screen, with nothing but dprep's own dependencies."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import README, blocks
from tests.support import ROOT, write

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Its folder and its output, where importing torch or a hub's client fails."""
    root = tmp_path_factory.mktemp("demo")
    for module in ("torch", "huggingface_hub"):
        write(root / f"absent/{module}.py", f"raise SystemExit('the demo imported {module}')")
    first = {"PATH": Path(sys.executable).parent, "PYTHONPATH": root / "absent"}
    environment = os.environ | {name: f"{it}:{os.getenv(name, it)}" for name, it in first.items()}
    command = ["bash", EXAMPLES / "demo.sh", root / "demo"]
    output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    return root / "demo", output


def test_it_is_short_and_clean(demo):
    _, output = demo
    assert len(output.splitlines()) <= 48  # a first run also says that it is compiling
    assert output.isascii()
    assert "warning" not in output.lower()
    assert "120 written, 0 rejected" in output


def test_it_explains_two_epochs_from_fewer_than_twice_the_tokens(demo):
    _, output = demo
    assert re.search(r"notes +1 +377 +672 +14 +70.00% +2.00\n", output)
    assert "not tokens: notes has 7 training samples" in output  # (377 - 1) // 48


def test_the_trace_shows_the_loaders_batch_on_its_source_lines(demo):
    folder, output = demo
    traced = re.findall(r"^ +(corpus/\S+):(\d+), tokens .*\n +\| (.*)", output, re.MULTILINE)
    rows = re.findall(r"^\[.*\] '(.*)'$", output, re.MULTILINE)
    assert len(traced) >= len(rows) == 2
    for file, line, text in traced:
        start = text.removesuffix("<eos>")[:-1]  # a trace has the last label too
        assert start in (folder / file).read_text().splitlines()[int(line) - 1]
        assert any(start in row for row in rows)


def test_the_released_example_reads_the_demos_blend(demo):
    folder, output = demo
    command = [sys.executable, EXAMPLES / "first_batch.py", folder / "blend.yaml"]
    first, _ = subprocess.check_output(command, text=True).splitlines()
    assert first.removeprefix("sample 0, from notes: ")[:40] in output


@pytest.mark.parametrize("page", [README, ROOT / "docs/tutorial.md"], ids=lambda page: page.name)
def test_the_page_shows_the_demos_recipe(page):
    [shown] = (block.text for block in blocks(page) if block.kind == "yaml")
    assert shown == "# examples/blend.yaml\n" + (EXAMPLES / "blend.yaml").read_text()
