"""`dprep blend export`, beside a copy of what it writes."""

import shutil
from pathlib import Path

from benchmarks.harness import Bench, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_cases, run_in_turns
from benchmarks.tokenizing import GPT2

OUTPUT_BYTES = 2 * 10**9
LENGTH = 2048
TOKEN_BYTES = {("npy", "concat"): 2, ("npy", "best-fit"): 3}


def benchmark(bench: Bench) -> None:
    ram, figures, tenfold = bench.ram, [], []
    measure([*DPREP, "tokenize", *bench.corpus(), "--tokenizer", GPT2, "-o", ram / "web"])

    def export(format: str, packing: str, out: Path, share: float = 1) -> Case:
        samples = bench.sized(share * OUTPUT_BYTES / LENGTH / TOKEN_BYTES.get((format, packing), 8))
        settings = f"sequence_length: {LENGTH}, samples: {samples}, packing: {packing}"
        (config := ram / f"{packing}-{samples}.yaml").write_text(
            f"{{{settings}, sources: {{a: web}}}}"
        )
        measure([*DPREP, "blend", "build", config])
        size = f"--shard-size={bench.sized(share * OUTPUT_BYTES * 0.26)}"
        command = [*DPREP, "blend", "export", config, "--format", format, size, "-o", out]
        return Case(f"{format}, {packing}", command, out)

    def share_of_copy(format: str, packing: str, folder: Path) -> Case:
        ours, script = export(format, packing, folder / "out"), 'cp -r "$0" "$1" && sync "$1"/*'
        measure([*ours.command[:-1], kept := ram / "kept"])
        run_in_turns(
            [ours, copy := Case("cp", ["sh", "-c", script, kept, ours.output], ours.output)],
            bench.rounds,
        )
        shutil.rmtree(kept)
        print_cases([ours, copy])
        place, target = ("", "at least 0.5") if folder == ram else (", to disk", "")
        figures.append(
            (
                f"{ours.name}{place}, share of cp's speed",
                target,
                copy.best.seconds / ours.best.seconds,
            )
        )
        return ours

    for format in "npy", "parquet":
        large = share_of_copy(format, "concat", ram)
        run_in_turns([small := export(format, "concat", ram / "out", 0.1)], 1)
        tenfold.append((format, small.best, large.best))
        share_of_copy(format, "best-fit", ram)
    share_of_copy("parquet", "concat", bench.disk)
    print_figures(figures)
    print_tenfold(*tenfold)


def main() -> None:
    with open_bench(options(__doc__, rounds=2)) as bench:
        benchmark(bench)


if __name__ == "__main__":
    main()
