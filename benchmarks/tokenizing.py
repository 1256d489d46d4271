"""`dprep tokenize` with GPT-2, beside datatrove and gigatoken, and from each input format."""

import hashlib
import json
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.harness import Bench, compared, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, print_cases, python, run_in_turns
from dprep.preprocess.tokenizer.hub import hub_folder

GPT2 = "openai-community/gpt2"
SMALL_FILES = 5000
FORMATS = "zst", "gz", "parquet"


def reshape(parts: list[Path], folder: Path) -> None:
    """The same text as one file, and as many small ones."""
    for name in ("one", "small"):
        (folder / name).mkdir()
    with open(folder / "one/all.jsonl", "wb") as whole:
        for number, part in enumerate(parts):
            whole.write(data := part.read_bytes())
            lines, files = data.splitlines(keepends=True), SMALL_FILES // len(parts)
            for file in range(files):
                share = lines[len(lines) * file // files : len(lines) * (file + 1) // files]
                (folder / f"small/{number}-{file}.jsonl").write_bytes(b"".join(share))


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


def benchmark(bench: Bench) -> None:
    parts, ram = bench.corpus(), bench.ram
    size = sum(part.stat().st_size for part in parts)
    shapes = bench.kept(f"shapes-{size}", partial(reshape, parts))
    stored = bench.kept(f"formats-{size}", partial(reformat, parts))
    tokenizer = f"{hub_folder(GPT2)}/tokenizer.json"

    def ours(name: str, inputs: list[Path], output: Path, rounds: int | None = None) -> Case:
        command = [*DPREP, "tokenize", *inputs, "-o", output, "--tokenizer", GPT2, "--json"]
        return Case(name, command, output, rounds)

    def peer(name: str, *more: Path) -> list[object]:
        return python("benchmarks.tokenizing_peers", name, tokenizer, parts[0].parent, *more)

    cases = [
        main := ours("dprep", parts, ram / "main"),
        gigatoken := Case("gigatoken, into memory only", peer("gigatoken")),
        *(formats := [ours(f"from .{name}", [stored / name], ram / name) for name in FORMATS]),
        on_disk := ours("to disk", parts, bench.disk / "out"),
        ours("from one file", [shapes / "one"], ram / "one", rounds=3),
        ours(f"from {SMALL_FILES:,} files", [shapes / "small"], ram / "small", rounds=3),
    ]
    run_in_turns(cases, bench.rounds)
    tenfold = ours("ten times the input", [bench.repeated("ten", parts)], ram / "ten")
    datatrove = Case("datatrove", peer("datatrove", ram / "theirs"), ram / "theirs")
    run_in_turns(slow := [tenfold, *[datatrove] * (not bench.flags.no_datatrove)], rounds=1)

    expected = digest(ram / "main", "*.bin")
    assert all(digest(ram / name, "*.bin") == expected for name in ("one", "small", *FORMATS))
    assert json.loads(main.best.stdout)["documents"] == int(gigatoken.best.stdout)
    print(f"{size / 1e6:.0f} MB of JSON Lines, at {size / 1e6 / main.median_seconds:.0f} MB/s\n")
    print_cases([*cases, *slow])
    figures = [
        *compared("Time against gigatoken", "at most 1", main, gigatoken),
        *compared("To disk, against gigatoken", "", on_disk, gigatoken),
    ]
    for case in formats:
        figures += compared(f"Time {case.name}, against plain", "at most 1.25", case, main)
    if datatrove.runs:
        assert digest(ram / "theirs", "*.ds") == expected
        figures += compared("Speed against datatrove", "at least 30", datatrove, main)
    print_figures([*figures, ("Peak MB", "under 800", main.peak_mb)])
    print_tenfold(("`tokenize`", main.best, tenfold.best))


def main() -> None:
    parser = options(__doc__, rounds=9)
    parser.add_argument("--no-datatrove", action="store_true", help="saves three minutes")
    with open_bench(parser) as bench:
        benchmark(bench)


if __name__ == "__main__":
    main()
