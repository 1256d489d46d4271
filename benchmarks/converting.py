"""nanotron's and Fengshen's formats: tokenizing to them, and converting beside a copy."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import make_corpus
from benchmarks.measure import (
    DPREP,
    Case,
    WarmCase,
    measure,
    print_cases,
    print_table,
    run_in_turns,
)
from benchmarks.tokenizing import GPT2, digest

FORMATS = "megatron", "nanotron", "fengshen"
COPIES = 10


def tokenizing(corpus: Path, ram: Path, rounds: int) -> None:
    command = [*DPREP, "tokenize", *sorted(corpus.glob("*.jsonl")), "--tokenizer", GPT2]
    cases = [Case(f, [*command, "-o", ram / f, "--format", f], ram / f) for f in FORMATS]
    run_in_turns(cases, rounds)
    assert digest(ram / "megatron", "*.bin") == digest(ram / "nanotron", "*.ds")
    compare("Tokenizing", [(case, cases[0]) for case in cases])


def converting(ram: Path, disk: Path, rounds: int) -> None:
    def dprep(name: str, *arguments: object, to: Path = ram / "out") -> Case:
        return WarmCase(name, [*DPREP, "convert", *arguments, "-o", to], to)

    def copy(name: str, folder: Path, to: Path = ram / "out") -> Case:
        return WarmCase(name, ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', folder, to], to)

    big = {format: ram / f"big-{format}" for format in FORMATS}
    for format, folder in big.items():
        inputs = [ram / format] * (COPIES // 4 if format == "fengshen" else COPIES)
        measure(dprep("", *inputs, "--format", format, to=folder).command)
    plain, wide = copy("cp", big["megatron"]), copy("cp of Fengshen's", big["fengshen"])
    on_disk = copy("cp, to disk", big["megatron"], disk / "out")
    to_nanotron = big["megatron"], "--format=nanotron"
    merging = "megatron", "merge-datasets", "--input", big["megatron"], "--output-prefix"
    pairs = [
        (plain, plain),
        (dprep("Megatron to nanotron", *to_nanotron), plain),
        (dprep("nanotron to Megatron", big["nanotron"]), plain),
        (WarmCase("merge-datasets", [*DPREP, *merging, ram / "out/all"], ram / "out"), plain),
        (dprep("--shuffle --memory 1GB", *to_nanotron, "--shuffle", "--memory=1GB"), plain),
        (wide, wide),
        (
            dprep("Megatron to Fengshen", *[ram / "megatron"] * (COPIES // 4), "--format=fengshen"),
            wide,
        ),
        (dprep("Fengshen to Megatron", big["fengshen"]), wide),
        (on_disk, on_disk),
        (dprep("Megatron to nanotron, to disk", *to_nanotron, to=disk / "out"), on_disk),
    ]
    run_in_turns([case for case, _ in pairs], rounds)
    for format in ("megatron", "fengshen"):
        print(f"{format}: {sum(f.stat().st_size for f in big[format].iterdir()) / 1e9:.2f} GB")
    compare("Converting", pairs)


def compare(title: str, pairs: list[tuple[Case, Case]]) -> None:
    print_cases([case for case, _ in pairs])
    rows = [
        [
            case.name,
            f"{base.best.seconds / case.best.seconds:.2f}",
            f"{base.median_seconds / case.median_seconds:.2f}",
        ]
        for case, base in pairs
    ]
    print_table([title, "Speed against its base, by the best", "By the median"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="made if absent")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 14 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    corpus = flags.corpus.resolve()
    if not (corpus / "MANIFEST.txt").exists():
        make_corpus.main(corpus)
    with (
        tempfile.TemporaryDirectory(dir=corpus.parent) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        tokenizing(corpus, Path(ram), flags.rounds)
        converting(Path(ram), Path(disk), flags.rounds)


if __name__ == "__main__":
    main()
