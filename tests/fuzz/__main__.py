"""Fuzz dprep's parsers with atheris: `make fuzz FUZZ="corpora.json_lines --seconds 60"`.

A target fails on any error but a `DprepError`, on a slow input, or on too much memory. The input is
then saved in build/fuzz/TARGET/, beside the corpus that the next run starts from.
"""

import argparse
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
KEPT = ROOT / "build/fuzz"
SECONDS_AN_INPUT = 20
MEMORY_MB = 2048


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", help="targets, or whole modules. None lists them.")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", metavar="FILE", help="run only this input")
    parser.add_argument("--compiled", action="store_true", help="compile numba's kernels")
    options = parser.parse_args()
    targets = chosen(options.names)
    if not targets:
        parser.error("there is no such target")
    if not options.names:
        print(*targets, sep="\n")
        return 0
    failed = [name for name, target in targets.items() if not passes(name, target, options)]
    return f"failed: {', '.join(failed)}" if failed else 0


def chosen(names):
    from tests.fuzz.target import targets_in

    modules = [module.name for module in pkgutil.iter_modules([str(HERE)])]
    modules = [module for module in modules if module not in ("__main__", "engine", "target")]
    wanted = [m for m in modules if not names or m in (name.split(".")[0] for name in names)]
    return {
        name: target
        for module in wanted
        for name, target in targets_in(module).items()
        if not names or name in names or module in names
    }


def passes(name, target, options):
    """Each target has a process, since atheris must see the imports, and never returns."""
    from tests.fuzz.target import SCRATCH_VARIABLE

    (corpus := KEPT / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(encoded(seed))
    escaped = ("".join(f"\\x{byte:02x}" for byte in encoded(word)) for word in target.words)
    (words := KEPT / name / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "max_total_time": options.seconds,
        "max_len": target.max_size,
        "timeout": SECONDS_AN_INPUT,
        "rss_limit_mb": MEMORY_MB,
        "artifact_prefix": f"{KEPT / name}/",
        "verbosity": 1,
        "print_final_stats": 1,
    } | ({"dict": words} if target.words else {})
    command = [sys.executable, "-m", "tests.fuzz.engine", name, options.replay or corpus]
    command += [f"-{flag}={value}" for flag, value in flags.items()]
    # numba's own cache does not know whether its code checks bounds.
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(KEPT / "numba")}
    numba = checked if target.compiled or options.compiled else {"NUMBA_DISABLE_JIT": "1"}
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="dprep-fuzz-") as scratch:
        environment = {**os.environ, **numba, SCRATCH_VARIABLE: scratch}
        return subprocess.run(command, env=environment).returncode == 0


def encoded(text):
    return text.encode() if isinstance(text, str) else text


if __name__ == "__main__":
    sys.exit(main())
