"""`dprep criteo convert`, beside torchrec's scripts and a polars script."""

import argparse
import filecmp
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import make_criteo
from benchmarks.criteo_peers import DENSE, SPARSE
from benchmarks.measure import (
    DPREP,
    Case,
    WarmCase,
    measure,
    print_cases,
    print_table,
    python,
    run_in_turns,
)

DAYS = 4
ROWS, TORCHREC_ROWS, SMALL, LARGE = 10_000_000, 400_000, 3_000_000, 30_000_000
RAW, EVERYTHING = ["--ids", "raw"], ["--shuffle"]
IMPORT = "import torchrec.datasets.criteo"


def days(data: Path, rows: int) -> Path:
    folder = data / str(rows)
    if not folder.exists():
        (unfinished := data / "unfinished").mkdir(parents=True, exist_ok=True)
        for day in range(DAYS):
            make_criteo.write_day(unfinished / f"day_{day}", rows // DAYS, seed=day)
        unfinished.rename(folder)
    return folder


def as_parquet(text: Path) -> Path:
    """Typed as Criteo publishes it, with nulls for what is missing, and pyarrow's defaults."""
    folder = text.with_name(f"{text.name}-parquet")
    if not folder.exists():
        (unfinished := text.with_name("unfinished")).mkdir(exist_ok=True)
        types = dict.fromkeys(["label", *DENSE], pa.int32()) | dict.fromkeys(SPARSE, pa.string())
        for day in text.iterdir():
            table = csv.read_csv(
                day,
                csv.ReadOptions(column_names=list(types)),
                csv.ParseOptions(delimiter="\t"),
                csv.ConvertOptions(column_types=types, strings_can_be_null=True),
            )
            pq.write_table(table, unfinished / f"{day.name}.parquet")
        unfinished.rename(folder)
    return folder


def ours(name: str, source: Path, output: Path, *flags: str, rounds: int | None = None) -> Case:
    command = [*DPREP, "criteo", "convert", source, "-o", output, "--quiet", *flags]
    return WarmCase(name, command, output, rounds)


def peer(name: str, source: Path, output: Path, rounds: int | None = None) -> Case:
    return WarmCase(name, python("benchmarks.criteo_peers", name, source, output), output, rounds)


def assert_same(first: Path, second: Path) -> None:
    names = [path.name for path in first.glob("day_*.npy")]
    assert len(names) == 3 * DAYS
    for name in names:
        if not filecmp.cmp(first / name, second / name, shallow=False):
            tolerance = 2e-7 if "dense" in name else 0
            np.testing.assert_allclose(np.load(first / name), np.load(second / name), tolerance)


def torchrec_rate(name: str, flags: list[str], data: Path, ram: Path) -> float:
    """Rows a second, with the time of its imports left out, since it runs on so few rows."""
    source = days(data, TORCHREC_ROWS)
    imports = min(measure(python("timeit", "-n1", "-r1", IMPORT)).seconds for _ in range(2))
    theirs, check = peer(name, source, ram / "theirs"), ours("check", source, ram / "ours", *flags)
    for case in (theirs, check):
        Case.clear(case)
        case.runs.append(measure(case.command))
    assert_same(ram / "ours", ram / "theirs")
    rate = TORCHREC_ROWS / (theirs.best.seconds - imports)
    print(f"{name}: {theirs.best.seconds:.1f} s less {imports:.1f} s, {rate:,.0f} rows/s\n")
    return rate


def speed(data: Path, disk: Path, ram: Path, rounds: int) -> list[list[object]]:
    raw_rate = torchrec_rate("torchrec-raw", RAW, data, ram)
    all_rate = torchrec_rate("torchrec-all", EVERYTHING, data, ram)
    source = days(data, ROWS)
    raw = ours("dprep, raw", source, ram / "ours", *RAW)
    polars = peer("polars", source, ram / "theirs")
    run_in_turns([raw, polars], rounds)
    assert_same(ram / "ours", ram / "theirs")
    Case.clear(polars)
    full = ours("dprep, contiguous and shuffled", source, ram / "ours", *EVERYTHING)
    raw_disk = ours("dprep, raw, to disk", source, disk / "out", *RAW, rounds=1)
    full_disk = ours("the same, to disk", source, disk / "out", *EVERYTHING, rounds=1)
    run_in_turns([full, raw_disk, full_disk], rounds)
    print_cases([raw, raw_disk, polars, full, full_disk])
    return [
        ["Raw, against torchrec", "at least 50", ROWS / raw.best.seconds / raw_rate],
        ["The same, to disk", "", ROWS / raw_disk.best.seconds / raw_rate],
        ["Raw, against polars", "at least 2", polars.best.seconds / raw.best.seconds],
        ["The same, by medians", "", polars.median_seconds / raw.median_seconds],
        ["All stages, against torchrec", "at least 30", ROWS / full.best.seconds / all_rate],
        ["The same, to disk", "", ROWS / full_disk.best.seconds / all_rate],
    ]


def memory(data: Path, disk: Path) -> list[list[object]]:
    flags = *EVERYTHING, "--memory", "1GB"
    small, large = (
        ours(f"dprep, {rows:,} rows in 1GB, to disk", days(data, rows), disk / "out", *flags)
        for rows in (SMALL, LARGE)
    )
    run_in_turns([small, large], rounds=1)
    print_cases([small, large])
    growth = large.best.seconds / small.best.seconds
    return [
        [f"Peak MB at {SMALL:,} rows", "at most 1250", small.peak_mb],
        [f"Peak MB at {LARGE:,} rows", "at most 1250", large.peak_mb],
        ["Time for ten times the rows", "about 10", growth],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("build/criteo"), help="made if absent")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 7 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    flags = parser.parse_args()
    (data := flags.data.resolve()).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=data) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        rows = [] if flags.only == "memory" else speed(data, Path(disk), Path(ram), flags.rounds)
        rows += [] if flags.only == "speed" else memory(data, Path(disk))
    print_table(["Figure", "Target", "Measured"], [[*row[:2], f"{row[2]:.2f}"] for row in rows])


if __name__ == "__main__":
    main()
