"""Building and loading blends, beside megatron-core."""

import argparse
import filecmp
import struct
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.blending_sides import LENGTH
from benchmarks.measure import Case, measure, print_table, python, run_in_turns


def synthetic_shard(prefix: Path, documents: int, *, with_tokens: bool = False) -> int:
    """Lengths like web text's, about 700 tokens on average. Returns the samples in an epoch."""

    def blocks():
        rng = np.random.default_rng(0)
        for start in range(0, documents, 1 << 18):
            yield start, rng.lognormal(6.05, 1, min(1 << 18, documents - start)).astype("<i4") + 1

    tokens = 0
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as data:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        index.writelines(lengths for _, lengths in blocks())
        for _, lengths in blocks():
            index.write(2 * (tokens + lengths.cumsum(dtype="<i8") - lengths))
            tokens += int(lengths.sum())
        index.writelines(np.arange(start, start + len(lengths)) for start, lengths in blocks())
        index.write(np.array([documents]))
        for _ in range(0, tokens * with_tokens, 1 << 20):
            data.write(np.random.default_rng(0).integers(0, 50256, 1 << 20, "<u2"))
        data.truncate(2 * tokens)  # building reads no tokens, so a sparse file serves
    return (tokens - 1) // LENGTH


def side(name: str, kind: str, output: Path, *arguments: object) -> Case:
    return Case(name, python("benchmarks.blending_sides", kind, output, *arguments), output)


def seconds(case: Case) -> float:
    return min(float(run.stdout.split()[-1]) for run in case.runs)


def compare(theirs: Case, ours: list[Case], rounds: int, arrays: list[str]) -> list[list[str]]:
    """The first of `ours` must have written Megatron's very bytes."""
    run_in_turns([theirs, *ours], rounds)
    for name in arrays:
        [left], [right] = (case.output.glob(f"cache/*{name}.npy") for case in (theirs, ours[0]))
        assert filecmp.cmp(left, right, shallow=False)
    rows = []
    for case in (theirs, *ours):
        speedup, memory = seconds(theirs) / seconds(case), case.peak_mb / theirs.peak_mb
        rows.append(
            [
                case.name,
                f"{seconds(case):.2f}",
                f"{speedup:.1f}",
                f"{case.peak_mb:.0f}",
                f"{memory:.2f}",
            ]
        )
        case.clear()
    return rows


def benchmark(disk: Path, ram: Path, rounds: int) -> None:
    small, large = disk / "small", disk / "large"
    in_small = synthetic_shard(small, 300_000, with_tokens=True)
    documents = small, large, 3 * synthetic_shard(large, 20_000_000)
    rows = compare(
        side("20M documents, 3 epochs: Megatron", "megatron-dataset", ram / "a", *documents),
        [
            side("`prepare-cache`", "prepare-cache", ram / "b", *documents),
            side("`prepare-cache`, to disk", "prepare-cache", disk / "b", *documents),
            side("`blend build`", "blend-build", ram / "c", *documents),
        ],
        rounds,
        ["document_index", "sample_index", "shuffle_index"],
    )
    for datasets, millions in (64, 100), (1000, 20):
        blend = datasets, millions * 10**6
        rows += compare(
            side(
                f"{millions}M samples, {datasets:,} datasets: Megatron",
                "megatron-order",
                ram / "a",
                *blend,
            ),
            [
                side("dprep", "our-order", ram / "b", *blend),
                side("dprep, to disk", "our-order", disk / "b", *blend),
            ],
            rounds,
            ["dataset_index", "dataset_sample_index"],
        )
    print_table(["Case", "Seconds", "Times as fast", "Peak MB", "Share of the memory"], rows)

    rows = []
    for millions in 1, 10, 100:
        building = side("", "our-order", ram / "a", 64, millions * 10**6)
        opening = side("", "opening", ram / "b", small, millions * 10**6)
        run_in_turns([building, opening], 1)
        rows.append([f"{millions}M", f"{building.peak_mb:.0f}", f"{1000 * seconds(opening):.2f}"])
    print_table(["Samples", "Peak MB to blend 64 datasets", "ms to open and read one sample"], rows)

    loading = measure(side("", "loading", ram / "c", small, min(in_small, 30_000)).command)
    rates = [float(word) for word in loading.stdout.split()[-5:]]
    ways = [
        ("GPTDataset in a DataLoader", 0),
        ("`build_dataloader`", 0),
        ("BlendDataset in a plain DataLoader", 0),
        ("GPTDataset, item by item", 3),
        ("BlendDataset, item by item", 3),
    ]
    print_table(
        ["Reading", "Samples/s", "Times GPTDataset's"],
        [
            [name, f"{rate:,.0f}", f"{rate / rates[peer]:.1f}"]
            for (name, peer), rate in zip(ways, rates, strict=True)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="build", help="a folder with 3 GB free")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 4 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    Path(flags.disk).mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=Path(flags.disk).resolve()) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        benchmark(Path(disk), Path(ram), flags.rounds)


if __name__ == "__main__":
    main()
