import subprocess
import sys
import zipfile
from shutil import copytree, ignore_patterns

import pytest

from tests.support import ROOT, jsonl, write

HEAVY = "torch", "numpy", "numba", "pyarrow", "tokenizers", "llvmlite", "huggingface_hub"
HEAVY += ("rich",)


@pytest.fixture
def tokenize(dprep, tmp_path):
    def invoke(content, *flags):
        source = write(tmp_path / "in.jsonl", content)
        return dprep("tokenize", source, "-o", tmp_path / "out", "--tokenizer", "bytes", *flags)

    return invoke


def test_json_keys(dprep, tokenize, tmp_path):
    report = tokenize(jsonl(["ab", "", None, "c"]), "--on-error", "skip", "--json").json
    counts = {"documents": 2, "tokens": 5, "empty": 1, "rejected": 1}
    assert report.items() >= (counts | {"engine": "bytes", "complete": True}).items()
    described = {"kind": "megatron", "documents": 2, "sequences": 2, "tokens": 5, "dtype": "uint16"}
    assert dprep("inspect", tmp_path / "out", "--json").json.items() >= described.items()
    document = {"ids": [99, 256], "text": "c<eos>", "file": str(tmp_path / "in.jsonl"), "line": 4}
    assert dprep("inspect", tmp_path / "out", "--doc", 1, "--json").json.items() >= document.items()


def test_summaries(dprep, tokenize, tmp_path):
    assert "needed" in tokenize(jsonl("ab"), "--dry-run").out
    assert "2 read, 0 empty, 0 rejected" in tokenize(jsonl("ab")).out
    assert tokenize(jsonl("ab")).out.startswith("Already finished")
    assert tokenize(jsonl("ab"), "--quiet") == (0, "", "")
    assert "2 - 3  2  ####" in dprep("inspect", tmp_path / "out").out


def test_a_failure_is_a_few_lines_and_exit_1(tokenize):
    code, out, err = tokenize(jsonl("a") + jsonl("b", key="body"))
    assert (code, out, err.count("\n")) == (1, "", 2)
    assert "in.jsonl, line 2: there is no key 'text'. The keys are: 'body'" in err
    assert tokenize(b"{", "--json").json["complete"] is False


@pytest.mark.parametrize(
    "flags",
    [
        ["--shard-size", "big"],
        ["--dtype", "f4"],
        ["--workers", 0],
        ["--no-eos", "--eos-token", "x"],
    ],
)
def test_bad_usage_is_exit_2(tokenize, flags):
    assert tokenize(jsonl("a"), *flags).code == 2


def test_a_documents_text_cannot_drive_the_terminal(dprep, tokenize, tmp_path):
    tokenize(jsonl(["\x1b[2J\x9b\r[bold]x[/bold]"]))
    assert r"\x1b[2J\x9b\r[bold]x[/bold]" in dprep("inspect", tmp_path / "out", "--doc", 0).out


def imported_by(*arguments):
    program = "import sys; from dprep.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    return set(output.splitlines()[-1].split()).intersection(HEAVY)


@pytest.mark.parametrize(
    "command",
    [
        [],
        ["tokenize"],
        ["inspect"],
        ["blend", "build"],
        ["megatron", "prepare-cache"],
        ["megatron", "preprocess-data"],
    ],
)
def test_help_imports_nothing_heavy(command):
    assert not imported_by(*command, "--help")


def test_a_job_imports_only_what_it_uses(tmp_path):
    command = "tokenize", ROOT / "examples/corpus", "-o", tmp_path, "--tokenizer", "bytes"
    assert imported_by(*command, "--quiet") == {"numpy"}
    config = write(tmp_path / "blend.yaml", "{sequence_length: 8, samples: 9, sources: {a: .}}")
    assert "numba" in imported_by("blend", "build", config)
    assert imported_by("blend", "build", config) == {"numpy", "rich"}


@pytest.mark.slow
def test_a_criteo_job_needs_numba_only_to_compile(tmp_path):
    day = write(tmp_path / "train", (ROOT / "examples/criteo/day_0").read_text() * 300)
    command = "criteo", "convert", day, "-o", tmp_path / "out", "--shuffle", "--min-count", "2"
    imported_by(*command)
    assert imported_by(*command, "--overwrite", "--quiet") == {"numpy", "llvmlite"}


@pytest.mark.parametrize("flag", ["--json", "--quiet"])
def test_nothing_is_drawn_that_is_not_shown(tokenize, tmp_path, flag):
    tokenize(jsonl("a"))
    for more in ([], ["--doc", "0"]):
        assert "rich" not in imported_by("inspect", tmp_path / "out", *more, flag)


def test_the_wheel_holds_every_module_and_asks_for_no_torch(tmp_path):
    source = copytree(ROOT, tmp_path / "src", ignore=ignore_patterns(".*", "build", "*.egg-info"))
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run([*build, source, "--wheel-dir", tmp_path], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        modules = {name for name in wheel.namelist() if name.endswith(".py")}
        [metadata] = [wheel.read(n).decode() for n in wheel.namelist() if n.endswith("METADATA")]
    folders = "cli", "formats", "loaders", "preprocess"
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert modules == {f"dprep/{path.relative_to(ROOT)}" for path in paths}
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert not [line for line in required if "torch" in line and "extra" not in line]
