"""nanotron's and Fengshen's formats: tokenizing to them, and converting beside a copy."""

from pathlib import Path

from benchmarks.harness import Bench, Figure, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_cases, run_in_turns
from benchmarks.tokenizing import GPT2, digest

FORMATS = "megatron", "nanotron", "fengshen"
COPIES = 8
"""Of the corpus. Fengshen's ids are four times as wide, so it gets a quarter as many."""


def tokenizing(bench: Bench) -> list[Figure]:
    ram, command = bench.ram, [*DPREP, "tokenize", *bench.corpus(), "--tokenizer", GPT2]
    cases = [Case(f, [*command, "-o", ram / f, "--format", f], ram / f) for f in FORMATS]
    run_in_turns(cases, bench.rounds)
    assert digest(ram / "megatron", "*.bin") == digest(ram / "nanotron", "*.ds")
    print_cases(cases)
    megatron, nanotron, fengshen = (case.best.seconds for case in cases)
    return [
        ("Time to tokenize for nanotron, against Megatron", "at most 1.15", nanotron / megatron),
        ("The same for Fengshen", "", fengshen / megatron),
    ]


def benchmark(bench: Bench) -> None:
    ram, out, disk_out = bench.ram, bench.ram / "out", bench.disk / "out"

    def dprep(name: str, *arguments: object, to: Path = out, rounds: int | None = None) -> Case:
        return Case(name, [*DPREP, "convert", *arguments, "-o", to], to, rounds)

    def copy(name: str, folder: Path, to: Path = out, rounds: int | None = None) -> Case:
        command = ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', folder, to]
        return Case(name, command, to, rounds)

    figures = tokenizing(bench)
    big = {format: ram / f"big-{format}" for format in FORMATS}
    for format, folder in big.items():
        inputs = [ram / format] * (COPIES // 4 if format == "fengshen" else COPIES)
        measure([*DPREP, "convert", *inputs, "--format", format, "-o", folder])
        print(f"{format}: {sum(f.stat().st_size for f in folder.iterdir()) / 1e9:.2f} GB")
    print()
    plain, wide = copy("cp", big["megatron"]), copy("cp of Fengshen's", big["fengshen"])
    on_disk = copy("cp, to disk", big["megatron"], disk_out, rounds=1)
    narrow, nanotron = [ram / "megatron"] * (COPIES // 4), "--format=nanotron"
    merging = "megatron", "merge-datasets", "--input", big["megatron"], "--output-prefix"
    pairs = [
        (dprep("Megatron to nanotron", big["megatron"], nanotron), plain),
        (dprep("nanotron to Megatron", big["nanotron"]), plain),
        (Case("merge-datasets", [*DPREP, *merging, out / "all"], out), plain),
        (dprep("Megatron to Fengshen", *narrow, "--format=fengshen"), wide),
        (dprep("Fengshen to Megatron", big["fengshen"]), wide),
    ]
    to_disk = [
        dprep(f"{n} to nanotron, to disk", *inputs, nanotron, to=disk_out, rounds=1)
        for n, inputs in [("Megatron", [big["megatron"]]), ("Tenfold", [big["megatron"]] * 10)]
    ]
    shuffle = nanotron, "--shuffle", "--memory=256MB"
    shuffled = [
        dprep(f"`--shuffle`, {n}× the corpus", *[ram / "megatron"] * n, *shuffle, rounds=1)
        for n in (1, 10)
    ]
    cases = [plain, wide, *(case for case, _ in pairs), *shuffled, on_disk, *to_disk]
    run_in_turns(cases, bench.rounds)
    print_cases(cases)
    figures += [
        (f"{case.name}, share of cp's speed", "at least 0.5", base.best.seconds / case.best.seconds)
        for case, base in pairs
    ]
    figures.append(("The first, to disk", "", on_disk.best.seconds / to_disk[0].best.seconds))
    print_figures(figures)
    print_tenfold(*((small.name, small.best, large.best) for small, large in (to_disk, shuffled)))


def main() -> None:
    with open_bench(options(__doc__, rounds=2)) as bench:
        benchmark(bench)


if __name__ == "__main__":
    main()
