"""Building and loading blends, beside megatron-core."""

import filecmp
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Bench, Figure, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, Run, measure, print_table, python, run_in_turns
from benchmarks.shards import samples_in, synthetic_shard, write_config

DOCUMENTS, DOCUMENTS_READ, EPOCHS = 20_000_000, 300_000, 3
WAYS_TO_READ = [
    ("GPTDataset in a DataLoader", 0),
    ("`build_dataloader`", 0),
    ("BlendDataset in a plain DataLoader", 0),
    ("GPTDataset, item by item", 3),
    ("BlendDataset, item by item", 3),
    ("`open_blend`, by batch", 1),
    ("HFBlendDataset in Trainer's loader", 1),
]
"""Each with the number of its peer."""


def side(name: str, kind: str, output: Path, *arguments: object, rounds: int | None = 1) -> Case:
    return Case(name, python("benchmarks.blending_sides", kind, output, *arguments), output, rounds)


def timed(case: Case) -> Run:
    """The best run, by the time that the side reports, which leaves out its start-up."""
    runs = (replace(run, seconds=float(run.stdout.split()[-1])) for run in case.runs)
    return min(runs, key=lambda run: run.seconds)


def once(case: Case) -> Run:
    run_in_turns([case], 1)
    case.clear()
    return timed(case)


def compare(cases: Sequence[Case], rounds: int, arrays: Sequence[str]) -> tuple[float, float]:
    """Megatron comes first, and the second must write its very bytes. Gives that one's ratios."""
    run_in_turns(cases, rounds)
    for name in arrays:
        [left], [right] = (case.output.glob(f"cache/*{name}.npy") for case in cases[:2])
        assert filecmp.cmp(left, right, shallow=False)
    runs = [timed(case) for case in cases]
    ratios = [(runs[0].seconds / run.seconds, run.peak_mb / runs[0].peak_mb) for run in runs]
    rows = [
        [case.name, f"{run.seconds:.2f}", f"{speed:.1f}", f"{run.peak_mb:.0f}", f"{memory:.2f}"]
        for case, run, (speed, memory) in zip(cases, runs, ratios, strict=True)
    ]
    print_table(["Case", "Seconds", "Times as fast", "Peak MB", "Share of the memory"], rows)
    for case in cases:
        case.clear()
    return ratios[1]


def indexing(bench: Bench, small: Path) -> tuple[list[Figure], tuple[str, Run, Run]]:
    def inputs(documents: int) -> tuple[object, ...]:
        large = synthetic_shard(bench, documents)
        return small, large, EPOCHS * samples_in(large)

    documents, ram = bench.sized(DOCUMENTS), bench.ram
    title, usual = f"{documents:,} documents", inputs(documents)
    cases = [
        side(f"{title}, {EPOCHS} epochs: Megatron", "megatron-dataset", ram / "a", *usual),
        side("`prepare-cache`", "prepare-cache", ram / "b", *usual, rounds=None),
        side("`prepare-cache`, to disk", "prepare-cache", bench.disk / "b", *usual),
        build := side("`blend build`", "blend-build", ram / "c", *usual),
    ]
    speed, memory = compare(
        cases, bench.rounds, ["document_index", "sample_index", "shuffle_index"]
    )
    tenfold = once(side("tenfold", "blend-build", ram / "c", *inputs(10 * documents)))
    figures = [
        (f"Speed on {title}", "at least 4", speed),
        ("Share of Megatron's memory", "under 0.5", memory),
    ]
    return figures, (f"`blend build` of {title}", timed(build), tenfold)


def interleaving(bench: Bench, datasets: int, samples: int, target: int) -> tuple[Figure, Run]:
    title = f"{samples:,} samples of {datasets:,} datasets"
    cases = [
        side(f"{title}: Megatron", "megatron-order", bench.ram / "a", datasets, samples),
        ours := side("dprep", "our-order", bench.ram / "b", datasets, samples, rounds=None),
        side("dprep, to disk", "our-order", bench.disk / "b", datasets, samples),
    ]
    speed, _ = compare(cases, bench.rounds, ["dataset_index", "dataset_sample_index"])
    return (f"Speed on {title}", f"at least {target}", speed), timed(ours)


def reading(bench: Bench, small: Path) -> Figure:
    samples = min(samples_in(small), 20_000)
    loading = measure(side("", "loading", bench.ram / "reading", small, samples).command)
    rates = [float(word) for word in loading.stdout.split()[-len(WAYS_TO_READ) :]]
    rows = [
        [name, f"{rate:,.0f}", f"{rate / rates[peer]:.2f}"]
        for (name, peer), rate in zip(WAYS_TO_READ, rates, strict=True)
    ]
    print_table(["Reading", "Samples/s", "Times the peer's"], rows)
    return "`build_dataloader` against GPTDataset", "at least 3", rates[1] / rates[0]


def epochs(bench: Bench, prefix: Path, **settings: object) -> tuple[Run, Run]:
    """A loader's pass over a shard and over ten of it. Mapped files do not count as memory."""
    runs = []
    for times in 1, 10:
        source = bench.repeated(f"source-{times}", prefix.parent.iterdir(), times) / "*.idx"
        config = bench.ram / f"epoch-{times}.yaml"
        write_config(config, source, samples=times * samples_in(prefix), **settings)
        measure([*DPREP, "blend", "build", config])
        run = measure(python("benchmarks.blending_sides", "epoch", config))
        told = json.loads(run.stdout)
        runs.append(replace(run, seconds=told["seconds"], peak_mb=told["peak_mb"]))
    return runs[0], runs[1]


def main() -> None:
    with open_bench(options(__doc__, rounds=2)) as bench:
        small = synthetic_shard(bench, bench.sized(DOCUMENTS_READ), with_tokens=True)
        figures, building = indexing(bench, small)
        few, _ = interleaving(bench, 64, bench.sized(100_000_000), target=3)
        many, usual = interleaving(bench, 1000, samples := bench.sized(20_000_000), target=10)
        tenfold = once(side("tenfold", "our-order", bench.ram / "a", 1000, 10 * samples))
        figures += few, many, reading(bench, small)
        passes = epochs(bench, small)
        for run, name in zip(passes, ("one shard", "ten shards"), strict=True):
            milliseconds = 1000 * json.loads(run.stdout)["opening"]
            figures.append((f"ms to open a blend of {name} and read a sample", "", milliseconds))
        print_figures(figures)
        print_tenfold(
            building,
            (f"Interleaving {samples:,} samples of 1,000 datasets", usual, tenfold),
            ("An epoch of `build_dataloader`, private memory", *passes),
        )


if __name__ == "__main__":
    main()
