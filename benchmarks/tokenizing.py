"""`dprep tokenize` with GPT-2, beside datatrove and gigatoken, and from each input format."""

import argparse
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks import make_corpus
from benchmarks.measure import DPREP, Case, print_cases, print_table, python, run_in_turns
from dprep.preprocess.tokenizer.hub import hub_folder

GPT2 = "openai-community/gpt2"
SMALL_FILES = 5000
FORMATS = "zst", "gz", "parquet"


def reshape(parts: list[Path], folder: Path) -> None:
    """The same text as one file, as many small ones, and ten times over."""
    for name in ("one", "small", "tenfold"):
        (folder / name).mkdir()
    with open(folder / "one/all.jsonl", "wb") as whole:
        for number, part in enumerate(parts):
            whole.write(data := part.read_bytes())
            lines, files = data.splitlines(keepends=True), SMALL_FILES // len(parts)
            for file in range(files):
                share = lines[len(lines) * file // files : len(lines) * (file + 1) // files]
                (folder / f"small/{number}-{file}.jsonl").write_bytes(b"".join(share))
            for copy in range(10):
                (folder / f"tenfold/{copy}-{part.name}").symlink_to(part)


def reformat(parts: list[Path], folder: Path) -> None:
    """The same files in each of the other formats, at the codecs' usual levels."""
    for name in FORMATS:
        (folder / name).mkdir()
    for part in parts:
        data = part.read_bytes()
        for name, codec in ("zst", pa.Codec("zstd", 3)), ("gz", pa.Codec("gzip", 6)):
            (folder / name / f"{part.name}.{name}").write_bytes(codec.compress(data, asbytes=True))
        table = pa.json.read_json(part, pa.json.ReadOptions(block_size=len(data)))
        pq.write_table(table, folder / f"parquet/{part.stem}.parquet", row_group_size=1000)


def digest(folder: Path, pattern: str) -> str:
    state = hashlib.sha256()
    for path in sorted(folder.glob(pattern)):
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: state)
    return state.hexdigest()


def benchmark(corpus: Path, disk: Path, ram: Path, rounds: int, with_datatrove: bool) -> None:
    parts = sorted(corpus.glob("*.jsonl"))
    reshape(parts, disk)
    reformat(parts, disk)
    tokenizer = f"{hub_folder(GPT2)}/tokenizer.json"

    def ours(name: str, inputs: list[Path], output: Path, rounds: int | None = None) -> Case:
        command = [*DPREP, "tokenize", *inputs, "-o", output, "--tokenizer", GPT2, "--json"]
        return Case(name, command, output, rounds)

    def peer(name: str, *more: Path) -> list[object]:
        return python("benchmarks.tokenizing_peers", name, tokenizer, corpus, *more)

    main = ours("dprep", parts, ram / "main")
    gigatoken = Case("gigatoken, into memory only", peer("gigatoken"))
    on_disk = ours("dprep, to disk", parts, disk / "out")
    one = ours("dprep, one file", [disk / "one"], ram / "one")
    small = ours(f"dprep, {SMALL_FILES:,} files", [disk / "small"], ram / "small")
    tenfold = ours("dprep, ten times the input", [disk / "tenfold"], ram / "tenfold", rounds=1)
    datatrove = Case("datatrove", peer("datatrove", ram / "theirs"), ram / "theirs", rounds=1)
    formats = [ours(f"dprep, from .{name}", [disk / name], ram / name) for name in FORMATS]
    cases = [main, gigatoken, *formats, on_disk, one, small, tenfold, *[datatrove] * with_datatrove]
    run_in_turns(cases, rounds)

    expected = digest(ram / "main", "*.bin")
    assert all(digest(ram / name, "*.bin") == expected for name in ("one", "small", *FORMATS))
    assert json.loads(main.best.stdout)["documents"] == int(gigatoken.best.stdout)
    megabytes = sum(part.stat().st_size for part in parts) / 1e6
    print(f"{megabytes:.0f} MB of JSON Lines, at {megabytes / main.best.seconds:.0f} MB/s\n")
    print_cases(cases)
    rows = [
        ["Time against gigatoken", "at most 1", main.best.seconds / gigatoken.best.seconds],
        ["The same, by medians", "", main.median_seconds / gigatoken.median_seconds],
        ["The same, to disk", "", on_disk.best.seconds / gigatoken.best.seconds],
        *(
            [f"From .{name}, against plain", "at most 1.25", case.best.seconds / main.best.seconds]
            for name, case in zip(FORMATS, formats, strict=True)
        ),
        ["Peak MB", "under 800", main.peak_mb],
        ["Peak at ten times the input", "at most 1.2", tenfold.peak_mb / main.peak_mb],
    ]
    if with_datatrove:
        assert digest(ram / "theirs", "*.ds") == expected
        speedup = datatrove.best.seconds / main.median_seconds
        rows.insert(0, ["Speed against datatrove", "at least 30", speedup])
    print_table(["Figure", "Target", "Measured"], [[*row[:2], f"{row[2]:.2f}"] for row in rows])


def options(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="made if absent")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 5 GB free")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


@contextmanager
def folders(flags: argparse.Namespace) -> Iterator[tuple[Path, Path, Path]]:
    """The corpus, and scratch folders on its disk and in memory."""
    corpus = flags.corpus.resolve()
    if not (corpus / "MANIFEST.txt").exists():
        make_corpus.main(corpus)
    with (
        tempfile.TemporaryDirectory(dir=corpus.parent) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        yield corpus, Path(disk), Path(ram)


def main() -> None:
    parser = options(__doc__, rounds=7)
    parser.add_argument("--no-datatrove", action="store_true", help="saves three minutes")
    flags = parser.parse_args()
    with folders(flags) as (corpus, disk, ram):
        benchmark(corpus, disk, ram, flags.rounds, not flags.no_datatrove)


if __name__ == "__main__":
    main()
