"""Best-fit packing: padding on a real corpus, and the time for 10 million documents."""

import json
from pathlib import Path

from benchmarks.harness import Bench, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_cases, print_table, run_in_turns
from benchmarks.shards import synthetic_shard, write_config

DOCUMENTS = 10_000_000


def padding(bench: Bench) -> float:
    """The share of padding at the first length."""
    tokens = bench.ram / "tokens"
    tokenizer = "--tokenizer", "openai-community/gpt2"
    measure([*DPREP, "tokenize", *bench.corpus(), "-o", tokens, *tokenizer])
    rows, shares = [], []
    for length in 2048, 8192:
        settings = {"packing": "best-fit", "sequence_length": length, "samples": 1000}
        path = write_config(bench.ram / "real.yaml", tokens, **settings)
        report = json.loads(measure([*DPREP, "blend", "plan", path, "--json"]).stdout)
        [use] = report["splits"]["train"]["sources"]
        counts = (
            use["tokens_available"],
            use["samples_per_epoch"],
            use["packing"]["split_documents"],
        )
        rows.append([length, *(f"{count:,}" for count in counts), f"{use['padding']:.4%}"])
        shares.append(use["padding"])
    print_table(["Length", "Tokens", "Samples", "Documents split", "Padding"], rows)
    return shares[0]


def build(bench: Bench, documents: int, packing: str, folder: Path, rounds: int | None = 1) -> Case:
    cache, source = folder / f"{packing}-{documents}", synthetic_shard(bench, documents)
    path = write_config(cache.with_suffix(".yaml"), source, packing=packing, samples=1000)
    name = f"{documents:,} documents, {packing}" + ", to disk" * (folder == bench.disk)
    return Case(name, [*DPREP, "blend", "build", path], cache, rounds)


def main() -> None:
    with open_bench(options(__doc__, rounds=2)) as bench:
        share, documents = padding(bench), bench.sized(DOCUMENTS)
        cases = [
            usual := build(bench, documents, "best-fit", bench.ram, rounds=None),
            build(bench, documents, "best-fit", bench.disk),
            build(bench, documents, "concat", bench.ram),
            tenfold := build(bench, 10 * documents, "best-fit", bench.ram),
        ]
        run_in_turns(cases, bench.rounds)
    print_cases(cases)
    print_figures([("Padding at length 2,048", "under 0.1%", f"{share:.3%}")])
    print_tenfold((usual.name, usual.best, tenfold.best))


if __name__ == "__main__":
    main()
