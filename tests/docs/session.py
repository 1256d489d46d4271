"""Carries out the blocks of one page, in the working directory.

yaml     is saved under the name in its first line, and a command must build it.
sh       `dprep` is run and must exit 0, unless `_ONLY_PARSED` says why it cannot be. Each other
         program has a rule in `Session.shell`.
console  The command after `$` is run, and must print the other lines, in order. Numbers may
         differ, and `…` is anything.
python   is executed.
text     is left alone, so it may hold no command.

Any other block or program fails.
"""

import importlib.util
import inspect
import os
import re
import shlex
import subprocess
import tomllib
from collections import Counter
from pathlib import Path
from unittest import mock

from dprep import preprocess
from tests.docs import inputs
from tests.docs.pages import command_lines
from tests.support import ROOT, write

_ONLY_PARSED = {
    "://": "it would contact a server",
    "--engine ray": "Ray reaches beyond loopback",
    "--preset mlperf": "its tables take 5.8 billion draws",
}
_SLURM = ROOT / "examples/slurm"


class _Parsed(BaseException):
    """The command line has got as far as its job."""


class Session:
    def __init__(self, dprep, page):
        self._dprep, self._page = dprep, page
        self.done = Counter()

    def follow(self, blocks):
        everything = "".join(block.text for block in blocks)
        for words, make in inputs.FILES.items():
            if any(word in everything for word in words):
                make()
        saved = []
        for block in sorted(blocks, key=lambda block: block.kind != "yaml"):
            try:
                if block.kind == "yaml":
                    saved.append(self.save(block.text))
                else:
                    self.carry_out(block)
            except Exception as error:
                error.add_note(f"in the block at {self._page}:{block.line}")
                raise
        assert len(set(saved)) == len(saved), f"two configs have one name: {saved}"
        for name in saved:
            assert re.search(rf"dprep \w+ (build|plan) {re.escape(name)}", everything), name

    def save(self, config):
        named = re.match(r"# ([\w/-]+\.yaml)\n", config)
        assert named, "a config starts with its name"
        self.done["configs"] += 1
        return str(write(Path(named[1]), config))

    def carry_out(self, block):
        match block.kind:
            case "sh":
                for words in command_lines(block.text):
                    self.shell(words)
            case "console":
                self.console(*block.text.splitlines())
            case "python":
                exec(compile(block.text, self._page, "exec"), inputs.NAMES.get(self._page, dict)())
                self.done["snippets"] += 1
            case "text":
                assert not re.search(r"^\s*(\$ |dprep \w+ .*--)", block.text, re.MULTILINE)
            case _:
                raise AssertionError(f"no rule for a block of the kind {block.kind!r}")

    def console(self, prompt, *shown):
        [[program, *arguments]] = command_lines(prompt[2:])
        assert (prompt[:2], program) == ("$ ", "dprep")
        assert not _only_parsed(arguments)
        ran = self.run(arguments, 1 if shown[0].startswith("error:") else 0)
        output = (ran.out + ran.err).replace(os.getcwd(), "/data")
        lines = (" ".join(line.split()) for line in output.splitlines())
        for line in shown:
            pattern = _pattern(line)
            assert any(map(pattern.fullmatch, lines)), f"{line!r} is not next in:\n{output[:2000]}"

    def shell(self, words):
        while re.match(r"[A-Z_]+=", words[0]):
            words = words[1:]
        match words:
            case ["dprep", *arguments] if _only_parsed(arguments):
                self.parse(arguments)
            case ["dprep", *arguments]:
                self.run(arguments)
            case ["sbatch", script, *arguments] | ["./rounds.sh", _, script, *arguments]:
                self.parse(_submitted(script, arguments))
            case ["pip", "install", source] if wanted := re.fullmatch(r"\.(?:\[(.+)\])?", source):
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                extras = wanted[1].split(",") if wanted[1] else []
                assert set(extras) <= set(project["optional-dependencies"])
                self.done["checked"] += 1
            case ["make", *arguments]:
                dry = ["make", "--dry-run", "-C", ROOT, *arguments]
                subprocess.run(dry, check=True, capture_output=True)
                self.check_paths(arguments)
            case ["python", "-m", module, *arguments]:
                assert importlib.util.find_spec(module), module
                self.check_paths(arguments)
            case _:
                raise AssertionError(f"no rule for the command {shlex.join(words)}")

    def run(self, arguments, expected=0):
        ran = self._dprep(*arguments)
        assert ran.code == expected, f"dprep {shlex.join(arguments)}\n{ran.err}"
        self.done["run"] += 1
        return ran

    def parse(self, arguments):
        """Run it with each job replaced by a check of its arguments."""

        def stand_in(job):
            def check(*positional, **keywords):
                inspect.signature(job).bind(*positional, **keywords)
                raise _Parsed

            return check

        jobs = {name: getattr(preprocess, name) for name in preprocess.__all__ if name.islower()}
        try:
            with mock.patch.dict(vars(preprocess), {n: stand_in(job) for n, job in jobs.items()}):
                ran = self._dprep(*arguments)
        except _Parsed:
            self.done["parsed"] += 1
        else:
            raise AssertionError(f"dprep {shlex.join(arguments)}\n{ran.err}")

    def check_paths(self, arguments):
        for path in re.findall(r"\b(?:tests|benchmarks|examples)/[\w./-]*", " ".join(arguments)):
            assert (ROOT / path).exists(), path
        self.done["checked"] += 1


def _only_parsed(arguments):
    return any(sign in " ".join(arguments) for sign in _ONLY_PARSED)


def _submitted(script, arguments):
    """The arguments that a Slurm script gives to dprep."""
    echo = 'dprep() { printf "%s\\n" "$@"; }; source "$0"'
    environment = os.environ | {"SLURM_CPUS_PER_TASK": "1"}
    command = ["bash", "-c", echo, _SLURM / script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def _pattern(shown):
    pieces = re.split(r"(\w*…|\d(?:[\d,.]*\d)?)", " ".join(shown.split()))
    free = {True: ".*", False: r"[\d,.]+"}
    parts = (free["…" in piece] if n % 2 else re.escape(piece) for n, piece in enumerate(pieces))
    return re.compile("".join(parts))
