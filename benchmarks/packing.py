"""Best-fit packing: padding on a real corpus, and the time for 10 million documents."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import make_corpus
from benchmarks.blending import synthetic_shard
from benchmarks.blending_sides import LENGTH
from benchmarks.measure import DPREP, Case, measure, print_cases, print_table, run_in_turns

DOCUMENTS = 10_000_000


def config(folder: Path, name: str, source: Path, **settings: object) -> Path:
    defaults = {"sequence_length": LENGTH, "samples": 1000, "cache_dir": name}
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(defaults | {"sources": {"web": str(source)}} | settings))
    return path


def padding(corpus: Path, ram: Path) -> None:
    files, tokens = sorted(corpus.glob("*.jsonl")), ram / "tokens"
    measure([*DPREP, "tokenize", *files, "-o", tokens, "--tokenizer", "openai-community/gpt2"])
    rows = []
    for length in 2048, 8192:
        path = config(ram, "real", tokens, packing="best-fit", sequence_length=length)
        report = json.loads(measure([*DPREP, "blend", "plan", path, "--json"]).stdout)
        [use] = report["splits"]["train"]["sources"]
        counts = (
            use["tokens_available"],
            use["samples_per_epoch"],
            use["packing"]["split_documents"],
        )
        rows.append([length, *(f"{count:,}" for count in counts), f"{use['padding']:.4%}"])
    print_table(["Length", "Tokens", "Samples", "Documents split", "Padding"], rows)


def speed(disk: Path, ram: Path, rounds: int) -> None:
    def build(name: str, folder: Path, documents: int, packing: str) -> Case:
        if not (source := disk / str(documents)).with_suffix(".idx").exists():
            synthetic_shard(source, documents)
        path = config(folder, cache := f"{packing}-{documents}", source, packing=packing)
        return Case(name, [*DPREP, "blend", "build", path], folder / cache)

    cases = [
        build("1M documents, best-fit", ram, DOCUMENTS // 10, "best-fit"),
        build("10M documents, best-fit", ram, DOCUMENTS, "best-fit"),
        build("10M documents, best-fit, to disk", disk, DOCUMENTS, "best-fit"),
        build("10M documents, concat", ram, DOCUMENTS, "concat"),
    ]
    run_in_turns(cases, rounds)
    print_cases(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default="build/corpus", help="made if absent")
    parser.add_argument("--disk", default="build", help="a folder with 1 GB free")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 1 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if not (flags.corpus / "MANIFEST.txt").exists():
        make_corpus.main(flags.corpus.resolve())
    Path(flags.disk).mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=Path(flags.disk).resolve()) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        padding(flags.corpus.resolve(), Path(ram))
        speed(Path(disk), Path(ram), flags.rounds)


if __name__ == "__main__":
    main()
