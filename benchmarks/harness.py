"""What the benchmarks share: their flags, their folders and the tables that they end with."""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import make_corpus
from benchmarks.measure import Case, Run, print_table

Figure = tuple[str, str, float | str]
"""A name, its target if it has one, and what was measured."""


def options(description: str, *, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--corpus", type=Path, default="build/corpus", help="made if absent")
    add("--data", type=Path, default="build/bench", help="keeps slow inputs; needs 30 GB free")
    add("--ram", type=Path, default="/dev/shm", help="a RAM disk with 12 GB free")
    add("--rounds", type=int, default=rounds, help="runs of each quick case")
    add("--scale", type=float, default=1, help="of the inputs; 0.01 only shows that it runs")
    return parser


@dataclass(frozen=True)
class Bench:
    flags: argparse.Namespace
    disk: Path
    ram: Path
    """Scratch folders, which are removed at the end."""

    @property
    def rounds(self) -> int:
        return self.flags.rounds

    def sized(self, count: int) -> int:
        return max(1, round(count * self.flags.scale))

    def kept(self, name: str, fill: Callable[[Path], object]) -> Path:
        """A folder that later runs reuse, so its name must tell all that it depends on."""
        folder = self.flags.data.resolve() / name
        if not folder.exists():
            (unfinished := self.disk / "unfinished").mkdir()
            fill(unfinished)
            unfinished.rename(folder)
        return folder

    def corpus(self) -> list[Path]:
        """The files of the corpus, which are alone in their folder but for a manifest."""
        folder = self.flags.corpus.resolve()
        if not (folder / "MANIFEST.txt").exists():
            make_corpus.main(folder)
        if (share := self.flags.scale) < 1:
            folder = self.kept(f"corpus-{share}", partial(_copy_starts, folder, share))
        return sorted(folder.glob("*.jsonl"))

    def repeated(self, name: str, files: Iterable[Path], times: int = 10) -> Path:
        """A folder of links, in which each of the files comes so many times."""
        (folder := self.disk / name).mkdir()
        for file in files:
            for copy in range(times):
                (folder / f"{copy}-{file.name}").symlink_to(file)
        return folder


@contextmanager
def open_bench(parser: argparse.ArgumentParser) -> Iterator[Bench]:
    flags = parser.parse_args()
    flags.data.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=flags.data.resolve()) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram.resolve()) as ram,
    ):
        yield Bench(flags, Path(disk), Path(ram))


def into_page_cache(file: Path) -> Path:
    """Or the side that reads a kept input first would pay for the disk."""
    with open(file, "rb") as source:
        while source.read(1 << 20):
            pass
    return file


def compared(name: str, target: str, first: Case, second: Case) -> list[Figure]:
    """The first's time over the second's."""
    return [
        (f"{name}, by medians", target, first.median_seconds / second.median_seconds),
        ("The same, by the best runs", "", first.best.seconds / second.best.seconds),
    ]


def print_figures(figures: Iterable[Figure]) -> None:
    rows = [
        [name, target, value if isinstance(value, str) else f"{value:,.2f}"]
        for name, target, value in figures
    ]
    print_table(["Figure", "Target", "Measured"], rows)


def print_tenfold(*cases: tuple[str, Run, Run]) -> None:
    """Each is a name, a run, and a run on ten times its input."""
    rows = [
        [
            name,
            f"{small.seconds:.3g} to {large.seconds:.3g}",
            f"{large.seconds / small.seconds:.1f}",
            f"{small.peak_mb:.0f} to {large.peak_mb:.0f}",
            f"{large.peak_mb / small.peak_mb:.2f}",
        ]
        for name, small, large in cases
    ]
    print_table(["Tenfold", "Seconds", "Ratio (at most 10)", "Peak MB", "Ratio (about 1)"], rows)


def _copy_starts(corpus: Path, share: float, folder: Path) -> None:
    for part in corpus.glob("*.jsonl"):
        with open(part, "rb") as file:
            lines = file.readlines(int(part.stat().st_size * share) + 1)
        (folder / part.name).write_bytes(b"".join(lines))
