"""The examples of the README, the pages and `--help` work as written. session.py has the rules.

Each starts from the corpus, the tokens and the blend that the tutorial says they assume.
"""

import contextlib
import io
import re
import shutil
import socket
import textwrap
from unittest import mock

import pytest

from dprep.cli.main import run
from dprep.preprocess.tokenizer import hub
from tests.cli.commands import COMMANDS
from tests.conftest import Ran
from tests.docs.inputs import START, write_corpus
from tests.docs.pages import PAGES, README, Block, blocks
from tests.docs.session import Session
from tests.support import write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def dprep(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return Ran(run(list(arguments)), out.getvalue(), err.getvalue())


@pytest.fixture(scope="module")
def offline():
    """Only a tokenizer's download may look up a name or connect."""
    fetching = []

    def fetch(*arguments, fetch=hub._fetch):
        fetching.append(arguments)
        try:
            return fetch(*arguments)
        finally:
            fetching.pop()

    def guard(call):
        def guarded(first, *others, **keywords):
            if getattr(first, "family", None) != socket.AF_UNIX and not fetching:
                pytest.fail(f"an example used the network: {first} {others}")
            return call(first, *others, **keywords)

        return guarded

    with (
        mock.patch.object(hub, "_fetch", fetch),
        mock.patch.object(socket, "getaddrinfo", guard(socket.getaddrinfo)),
        mock.patch.object(socket.socket, "connect", guard(socket.socket.connect)),
    ):
        yield


@pytest.fixture(scope="module")
def start(tmp_path_factory, offline):
    """Manifests name their inputs' folder, so every example works at the same path."""
    root = tmp_path_factory.mktemp("examples")
    (root / "data").mkdir()
    with contextlib.chdir(root / "data"):
        write_corpus()
        Session(dprep, "the start").follow(START)
    return (root / "data").rename(root / "kept")


@pytest.fixture
def follow(start, monkeypatch, record_property):
    monkeypatch.chdir(folder := shutil.copytree(start, start.with_name("data")))

    def follow(name, examples):
        (session := Session(dprep, name)).follow(examples)
        record_property("examples", dict(session.done))
        return session.done

    yield follow
    shutil.rmtree(folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_work(follow, page):
    follow(page.name, blocks(page))


def test_each_trainers_row_works(follow, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or TRL reports its use
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", "datasets")
    page = README.parent / "docs/trainers.md"
    rows = re.findall(r"^\| \[(.+?)\].* \| (`dprep .*) \| (.*) \|$", page.read_text(), re.MULTILINE)
    assert len(rows) > 10
    for trainer, *cells in rows:
        command, code = (cell.replace("<br>", "\n").replace("`", "") for cell in cells)
        examples = [Block("sh", command, 1), Block("python", code, 1)]
        follow(trainer, examples[: 1 if code.startswith("None.") else 2])


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_examples_of_help_work(follow, command):
    help = dprep(*command.split(), "--help").out
    assert (examples := re.search(r"^ *Examples?:\n((?:.+\n)+)", help, re.MULTILINE))
    assert f"dprep {command}" in examples[1]
    assert follow("--help", [Block("sh", examples[1], 1)]).keys() == {"run"}


WRONG = {
    "a flag": ("sh", "dprep inspect tokens --verfy", "--verfy"),
    "an input": ("sh", "dprep inspect tokenz", "tokenz"),
    "a parsed flag": ("sh", "dprep convert s3://a/b -o s3://a/c --shufle", "--shufle"),
    "a submitted flag": ("sh", "sbatch convert.sbatch a b --format nano", "--format"),
    "a program": ("sh", "torchrun train.py", "no rule"),
    "a pipe": ("sh", "dprep cache ls | head", "a shell would"),
    "an extra": ("sh", "pip install '.[gcs]'", "AssertionError"),
    "a target": ("sh", "make everything", "exit status 2"),
    "a test": ("sh", "make test TESTS=tests/gone.py", "tests/gone.py"),
    "a kind": ("bash", "dprep cache ls", "no rule"),
    "no kind": ("", "dprep cache ls", "no rule"),
    "a hidden command": ("text", "$ dprep cache ls", "AssertionError"),
    "an unused config": ("yaml", "# other.yaml\nsteps: 1", "other.yaml"),
    "an output": ("console", "$ dprep cache ls\n…: 1 stored, …", "is not next"),
    "an import": ("python", "from dprep.preprocess import tokenise", "tokenise"),
    "a connection": ("python", "import socket; socket.getaddrinfo('localhost', 1)", "the network"),
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_page_fails(follow, tmp_path, wrong):
    kind, text, sign = WRONG[wrong]
    block = textwrap.indent(f"```{kind}\n{text}\n```\n", "  ")
    page = write(tmp_path / "page.md", f"# A page\n\n- In a list:\n\n{block}")
    with pytest.raises((Exception, pytest.fail.Exception)) as failure:
        follow(page.name, blocks(page))
    assert sign in failure.exconly()
