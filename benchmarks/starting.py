"""Start-up: `--help`, a cached `blend build`, and numba's cache under a read-only install."""

import compileall
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Bench, Figure, open_bench, options, print_figures
from benchmarks.measure import DPREP, Case, print_cases, run_in_turns
from benchmarks.shards import samples_in, synthetic_shard, write_config

PACKAGES = "cli", "formats", "loaders", "preprocess"
DOCUMENTS = 1_000_000


@contextmanager
def read_only_install(bench: Bench, home: Path) -> Iterator[list[object]]:
    """The command of a copy that is laid out and compiled as pip would, for a new user."""
    site, unwanted = bench.disk / "site", shutil.ignore_patterns("__pycache__")
    for package in PACKAGES:
        shutil.copytree(
            Path(__file__).parents[1] / package, site / "dprep" / package, ignore=unwanted
        )
    compileall.compile_dir(site, quiet=1)
    # Permissions do not stop root, until it gives up the right to ignore them.
    bound = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    settings = "-u", "NUMBA_CACHE_DIR", "-u", "XDG_CACHE_HOME", f"HOME={home}", f"PYTHONPATH={site}"
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    try:
        yield [*bound, "env", *settings, *DPREP]
    finally:
        subprocess.run(["chmod", "-R", "u+w", site], check=True)


def cached_kernels(home: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in home.rglob("*.nbc")}


def benchmark(bench: Bench, dprep: list[object], home: Path) -> list[Figure]:
    source = synthetic_shard(bench, bench.sized(DOCUMENTS))
    config = write_config(bench.ram / "blend.yaml", source, samples=samples_in(source))
    build, kernels = [*dprep, "blend", "build", config, "--json"], []
    fresh = [Case(f"{n} `blend build`", build, bench.ram / "blend") for n in ("First", "Second")]
    for case in fresh:
        run_in_turns([case], 1)
        assert json.loads(case.best.stdout)["built"]
        kernels.append(cached_kernels(home))
    assert kernels[0], "the read-only install left no cache in the home folder"
    quick = [Case("`dprep --help`", [*dprep, "--help"]), Case("Cached `blend build`", build)]
    run_in_turns(quick, bench.rounds)
    assert not json.loads(quick[1].best.stdout)["built"]
    print_cases([*quick, *fresh])
    again = len(kernels[1].items() - kernels[0].items())
    return [
        ("`dprep --help`, median s", "under 0.25", quick[0].median_seconds),
        ("Cached `blend build`, median s", "under 0.5", quick[1].median_seconds),
        ("Kernels that the first run compiled and kept", "", str(len(kernels[0]))),
        ("Kernels that the second run compiled", "0", str(again)),
        (
            "Time of the second run against the first",
            "",
            fresh[1].best.seconds / fresh[0].best.seconds,
        ),
    ]


def main() -> None:
    with open_bench(options(__doc__, rounds=9)) as bench:
        (home := bench.disk / "home").mkdir()
        with read_only_install(bench, home) as dprep:
            print_figures(benchmark(bench, dprep, home))


if __name__ == "__main__":
    main()
