"""The process that runs one target under atheris: TARGET, then libFuzzer's arguments."""

import os
import sys
from pathlib import Path

import atheris

ROOT = Path(__file__).parent.parent.parent


def modules_with_kernels():
    """numba cannot compile what atheris has instrumented."""
    return [
        ".".join(["dprep", *path.relative_to(ROOT).with_suffix("").parts])
        for folder in ("formats", "preprocess", "loaders")
        for path in (ROOT / folder).rglob("*.py")
        if "dprep.formats.base.jit" in path.read_text()
    ]


def main(name, *arguments):
    plain = [] if "NUMBA_DISABLE_JIT" in os.environ else modules_with_kernels()
    # It stays in force while fuzzing, because dprep imports many modules at their first use.
    with atheris.instrument_imports(include=["dprep"], exclude=plain, enable_loader_override=False):
        from tests.fuzz.target import targets_in

        target = targets_in(name.partition(".")[0])[name]
        for seed in target.seeds():  # imports and compiling must not count as a slow input
            target(seed.encode() if isinstance(seed, str) else seed)
        atheris.Setup([name, *arguments], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
