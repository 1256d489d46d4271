"""`dprep tokenize` with GPT-2 and Llama 3, beside gigatoken and datatrove."""

import hashlib
import json
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.harness import Bench, compared, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_cases, python, run_in_turns
from benchmarks.tokenizer_models import published

GPT2 = "openai-community/gpt2"
SMALL_FILES = 5000
FORMATS = "zst", "gz", "parquet"
KINDS = "prose", "cjk"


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


def by_kind(parts: list[Path], folder: Path) -> None:
    """The corpus's prose alone, and its Chinese, Japanese and Korean."""
    for kind in KINDS:
        (folder / kind).mkdir()
        for part in parts:
            lines = part.read_bytes().splitlines(keepends=True)
            own = (line for line in lines if json.loads(line)["kind"] == kind)
            (folder / kind / part.name).write_bytes(b"".join(own))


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
    kinds = bench.kept(f"kinds-{size}", partial(by_kind, parts))
    corpus, tokenizer = parts[0].parent, published("gpt-2")
    (tiny := bench.disk / "tiny.jsonl").write_text('{"text": "Hello, world!"}\n')

    def ours(name: str, inputs: list[Path], output: Path, model: object = GPT2) -> Case:
        command = [*DPREP, "tokenize", *inputs, "-o", output, "--tokenizer", model, "--json"]
        return Case(name, command, output)

    def peer(name: str, *arguments: Path) -> list[object]:
        return python("benchmarks.tokenizing_peers", name, *arguments)

    def beside_gigatoken(name: str, model: object, saved: Path, folder: Path) -> tuple[Case, Case]:
        theirs = Case(f"{name}: gigatoken, into memory only", peer("gigatoken", saved, folder))
        return ours(name, sorted(folder.glob("*.jsonl")), ram / name, model), theirs

    # gigatoken gets Meta's ranks as the tokenizer.json that dprep makes of them.
    ranks, llama = published("meta-3"), ram / "Llama 3, compiling" / "dprep-tokenizer.json"
    for model in GPT2, ranks:
        measure([*ours("", [kinds / "cjk"], llama.parent, model).command, "--overwrite"])
    pairs = [
        beside_gigatoken("GPT-2", GPT2, tokenizer, corpus),
        beside_gigatoken("Llama 3", ranks, llama, corpus),
        *(beside_gigatoken(f"Llama 3, {kind}", ranks, llama, kinds / kind) for kind in KINDS),
    ]
    main, gigatoken = pairs[0]
    cases = [
        *(case for pair in pairs for case in pair),
        *(formats := [ours(f"from .{name}", [stored / name], ram / name) for name in FORMATS]),
        on_disk := ours("to disk", parts, bench.disk / "out"),
        ours("from one file", [shapes / "one"], ram / "one"),
        small := ours(f"from {SMALL_FILES:,} files", [shapes / "small"], ram / "small"),
        start := ours("one line", [tiny], ram / "tiny"),
    ]
    run_in_turns(cases, bench.rounds)
    tenfold = ours("ten times the input", [bench.repeated("ten", parts)], ram / "ten")
    datatrove = Case(
        "datatrove", peer("datatrove", tokenizer, corpus, ram / "theirs"), ram / "theirs"
    )
    run_in_turns(slow := [tenfold, *[datatrove] * (not bench.flags.no_datatrove)], rounds=1)
    profile = measure(python("benchmarks.tokenizing_profile", GPT2, corpus, ram / "profile"))

    expected = digest(main.output, "*.bin")
    assert all(digest(ram / name, "*.bin") == expected for name in ("one", "small", *FORMATS))
    assert json.loads(main.best.stdout)["documents"] == int(gigatoken.best.stdout)
    print(f"{size / 1e6:.0f} MB of JSON Lines, at {size / 1e6 / main.median_seconds:.0f} MB/s\n")
    print_cases([*cases, *slow])
    figures = []
    for own, theirs in [*pairs, (on_disk, gigatoken)]:
        figures += compared(f"{own.name}: speed against gigatoken", "at least 1.5", theirs, own)
    for case in formats:
        figures += compared(f"Time {case.name}, against plain", "at most 1.25", case, main)
    figures += compared(f"Time {small.name}, against 8", "at most 1.2", small, main)
    if datatrove.runs:
        assert digest(ram / "theirs", "*.ds") == expected
        figures += compared("Speed against datatrove", "at least 30", datatrove, main)
    figures += [
        ("Start-up, s", "under 0.8", start.median_seconds),
        ("Peak MB", "under 600", main.peak_mb),
    ]
    shares = json.loads(profile.stdout)
    figures += [(f"Share of the time that is {name}", "", share) for name, share in shares.items()]
    print_figures(figures)
    print_tenfold(("`tokenize`", main.best, tenfold.best))


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--no-datatrove", action="store_true", help="saves three minutes")
    with open_bench(parser) as bench:
        benchmark(bench)


if __name__ == "__main__":
    main()
