"""`dprep criteo convert`, beside a copy, torchrec's scripts, and scripts for polars and pyarrow."""

import filecmp
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import make_criteo
from benchmarks.criteo_peers import DENSE, SPARSE
from benchmarks.harness import (
    Bench,
    Figure,
    compared,
    into_page_cache,
    open_bench,
    options,
    print_figures,
    print_tenfold,
)
from benchmarks.measure import DPREP, Case, measure, print_cases, python, run_in_turns

DAYS = 4
ROWS, TORCHREC_ROWS, TENTH = 10_000_000, 400_000, 3_000_000
RAW, EVERYTHING = ["--ids", "raw"], ["--shuffle"]
ORIGINAL = ["--format", "dlrm-bin", "--shuffle"]
IMPORT = "import torchrec.datasets.criteo"
COPY = 'cp --recursive --reflink=never "$0" "$1" && sync "$1"/*'


def days(bench: Bench, rows: int) -> Path:
    def fill(folder: Path) -> None:
        for day in range(DAYS):
            make_criteo.write_day(folder / f"day_{day}", bench.sized(rows) // DAYS, seed=day)

    folder = bench.kept(f"criteo-{bench.sized(rows)}", fill)
    for file in folder.iterdir():
        into_page_cache(file)
    return folder


def write_parquet(text: Path, folder: Path) -> None:
    """Typed as Criteo publishes it, with nulls for what is missing, and pyarrow's defaults."""
    types = dict.fromkeys(["label", *DENSE], pa.int32()) | dict.fromkeys(SPARSE, pa.string())
    for day in text.iterdir():
        table = csv.read_csv(
            day,
            csv.ReadOptions(column_names=list(types)),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=types, strings_can_be_null=True),
        )
        pq.write_table(table, folder / f"{day.name}.parquet")


class Sides:
    """Cases that write to the RAM disk share one folder for each side, or they would fill it."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._ours, self._theirs = bench.ram / "ours", bench.ram / "theirs"

    def ours(self, name: str, source: Path, *flags: str, to_disk: bool = False) -> Case:
        output = self._bench.disk / "out" if to_disk else self._ours
        return Case(name, [*DPREP, "criteo", "convert", source, "-o", output, *flags], output)

    def copy(self, name: str, source: Path, *, to_disk: bool = False) -> Case:
        output = self._bench.disk / "out" if to_disk else self._theirs
        return Case(name, ["sh", "-c", COPY, source, output], output)

    def peer(self, name: str, source: Path) -> Case:
        command = python("benchmarks.criteo_peers", name, source, self._theirs)
        return Case(name, command, self._theirs, rounds=2)

    def assert_same(self) -> None:
        names = [path.name for path in self._ours.glob("day_*.npy")]
        assert len(names) == 3 * DAYS
        for name in names:
            if not filecmp.cmp(ours := self._ours / name, theirs := self._theirs / name, False):
                tolerance = 2e-7 if "dense" in name else 0
                np.testing.assert_allclose(np.load(ours), np.load(theirs), tolerance)


def torchrec_seconds(bench: Bench, name: str, flags: list[str]) -> float:
    """Scaled up from few rows, with the time of its imports left out."""
    sides, source = Sides(bench), days(bench, TORCHREC_ROWS)
    imports = min(measure(python("timeit", "-n1", "-r1", IMPORT)).seconds for _ in range(2))
    run_in_turns([theirs := sides.peer(name, source), sides.ours("check", source, *flags)], 1)
    sides.assert_same()
    print(f"{name}: {theirs.best.seconds:.1f} s, less {imports:.1f} s of imports\n")
    return (theirs.best.seconds - imports) * ROWS / TORCHREC_ROWS


def speed(bench: Bench) -> list[Figure]:
    torchrec_raw = torchrec_seconds(bench, "torchrec-raw", RAW)
    torchrec_all = torchrec_seconds(bench, "torchrec-all", EVERYTHING)
    sides, text = Sides(bench), days(bench, ROWS)
    tables = bench.kept(f"{text.name}-parquet", partial(write_parquet, text))
    raw, copy = sides.ours("dprep, raw", text, *RAW), sides.copy("cp and sync", text)
    run_in_turns([raw, copy], bench.rounds)
    run_in_turns([polars := sides.peer("polars", text)], 2)
    sides.assert_same()
    parquet, pyarrow = (
        sides.ours("dprep, from Parquet", tables, *RAW),
        sides.peer("pyarrow", tables),
    )
    run_in_turns([parquet, pyarrow], 2)
    sides.assert_same()
    Case.clear(pyarrow)
    others = [
        full := sides.ours("dprep, contiguous and shuffled", text, *EVERYTHING),
        full_disk := sides.ours("the same, to disk", text, *EVERYTHING, to_disk=True),
        raw_disk := sides.ours("dprep, raw, to disk", text, *RAW, to_disk=True),
        copy_disk := sides.copy("cp and sync, to disk", text, to_disk=True),
    ]
    run_in_turns(others, 2)
    run_in_turns([original := sides.ours("dprep, dlrm-bin, shuffled", text, *ORIGINAL)], 2)
    Case.clear(full)
    print_cases([raw, copy, polars, parquet, pyarrow, *others, original])
    return [
        *compared("Raw, time against a copy", "at most 2.5", raw, copy),
        *compared("To disk, time against a copy", "", raw_disk, copy_disk),
        *compared("Raw, speed against polars", "at least 2", polars, raw),
        *compared("Parquet, speed against pyarrow", "at least 2", pyarrow, parquet),
        (
            "Raw, speed against torchrec, by the median",
            "at least 50",
            torchrec_raw / raw.median_seconds,
        ),
        ("The same, to disk", "", torchrec_raw / raw_disk.median_seconds),
        (
            "All stages, speed against torchrec, by the median",
            "at least 60",
            torchrec_all / full.median_seconds,
        ),
        ("The same, to disk", "", torchrec_all / full_disk.median_seconds),
    ]


def tenfold(bench: Bench) -> None:
    sides, rows = Sides(bench), []
    for name, flags in ("raw", RAW), ("contiguous and shuffled", EVERYTHING):
        small, large = (
            sides.ours(name, days(bench, count), *flags, "--memory", "1GB", to_disk=True)
            for count in (TENTH, 10 * TENTH)
        )
        run_in_turns([small, large], rounds=1)
        rows.append((f"Criteo, {name}, in 1GB, to disk", small.best, large.best))
    print_tenfold(*rows)


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--only", choices=["speed", "tenfold"])
    with open_bench(parser) as bench:
        if bench.flags.only != "tenfold":
            print_figures(speed(bench))
        if bench.flags.only != "speed":
            tenfold(bench)


if __name__ == "__main__":
    main()
