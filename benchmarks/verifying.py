"""`dprep inspect --verify` from the page cache, beside a process that only reads the same files."""

import json
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_table, run_in_turns
from benchmarks.shards import write_config
from dprep.formats.storage import npy

VOCABULARY = 50_257
BLOCK_TOKENS = 1 << 23
BYTES = 2_000_000_000
TENFOLD = "Megatron, tenfold"


def write_shard(prefix: Path, size: int, mean_length: int) -> Path:
    """Zipf-distributed uint16 ids, in documents of random lengths that end in a separator."""
    rng = np.random.default_rng(mean_length)
    tokens = min(BLOCK_TOKENS, size // 20)
    ids = (rng.zipf(1.15, tokens) % (VOCABULARY - 1)).astype("<u2")
    prefix.parent.mkdir(parents=True)
    blocks = []
    with open(f"{prefix}.bin", "wb") as data:
        while data.tell() < size:
            lengths = 8 + rng.geometric(1 / (mean_length - 8), tokens // mean_length)
            ends = lengths.cumsum()
            blocks.append(lengths[: len(ends := ends[ends <= tokens])].astype("<i4"))
            block = ((ids[: ends[-1]] + np.uint16(len(blocks))) % (VOCABULARY - 1)).astype("<u2")
            block[ends - 1] = VOCABULARY - 1
            data.write(block)
    lengths = np.concatenate(blocks)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0\1" + bytes(7) + b"\x08")
        counts, offsets = np.array([len(lengths), len(lengths) + 1]), lengths.cumsum() - lengths
        index.writelines([counts, lengths, 2 * offsets, np.arange(len(lengths) + 1)])
    return prefix.parent


def write_days(folder: Path, size: int) -> Path:
    rng, rows = np.random.default_rng(0), 1 << 17
    blocks = {
        "dense": rng.random((rows, 13), np.float32),
        "sparse": rng.integers(2, 10**7, (rows, 26), np.int32),
        "labels": rng.integers(0, 2, (rows, 1), np.int32),
    }
    repeats = -(-size // (160 * rows))
    folder.mkdir()
    for name, block in blocks.items():
        with open(folder / f"day_0_{name}.npy", "wb") as file:
            file.write(npy.header(block.dtype, (rows * repeats, block.shape[1])))
            file.writelines([block] * repeats)
    return folder


def dprep(*arguments: object) -> dict:
    return json.loads(measure([*DPREP, *arguments, "--json"]).stdout)


def prepare(bench: Bench) -> dict[str, tuple[list[Path], list[str]]]:
    """For each case, the folders that it reads, of which it inspects the first, and its flags."""
    root, size = bench.disk, bench.sized(BYTES)
    large = write_shard(root / "large/s", size, 600)
    small = write_shard(root / "small/s", size // 10, 600)
    short = write_shard(root / "short/s", size, 40)
    dprep("convert", large, "-o", ours := root / "ours", "--format", "nanotron")
    config = write_config(root / "blend.yaml", large, tokens=2 * size, global_batch_size=256)
    blend = Path(dprep("blend", "build", config)["path"])
    verify = ["--verify", "--vocab-size", str(VOCABULARY)]
    deep = ["--deep", "--memory", "64MB"]
    return {
        "Megatron": ([large], verify),
        "nanotron, with checksums": ([ours], verify),
        "Megatron, documents of 40 tokens": ([short], verify),
        "Criteo": ([write_days(root / "criteo", size)], ["--verify"]),
        "A blend of 4 epochs, and its source": ([blend, large], verify),
        "Megatron, a tenth": ([small], verify),
        TENFOLD: ([bench.repeated("tenfold", large.iterdir())], verify),
        "`--deep --memory 64MB`, a tenth": ([small], deep),
        "`--deep --memory 64MB`": ([large], deep),
    }


def main() -> None:
    rows, runs, rates = [], {}, []
    with open_bench(options(__doc__, rounds=2)) as bench:
        for name, (folders, flags) in prepare(bench).items():
            files = [path for folder in folders for path in folder.iterdir() if path.is_file()]
            plain = Case("cat", ["sh", "-c", 'cat "$@" >/dev/null', "cat", *files])
            ours = Case(name, [*DPREP, "inspect", folders[0], "--quiet", *flags])
            run_in_turns([plain, ours], 1 if name == TENFOLD else bench.rounds)
            runs[name] = run = ours.best
            gigabytes = sum(path.stat().st_size for path in files) / 1e9
            rates.append(gigabytes / run.seconds)
            ratio = run.seconds / plain.best.seconds
            figures = gigabytes, run.seconds, run.cpu_seconds, rates[-1], ratio
            rows.append([name, *(f"{figure:.2f}" for figure in figures), f"{ours.peak_mb:.0f}"])
    print_table(["Case", "GB", "Best s", "CPU s", "GB/s", "Times `cat`", "Peak MB"], rows)
    print_figures([("GB/s, the slowest of the first five", "at least 1", min(rates[:5]))])
    deep = "`--deep --memory 64MB`"
    print_tenfold(
        ("Megatron", runs["Megatron"], runs[TENFOLD]),
        (f"{deep}, a tenth", runs[f"{deep}, a tenth"], runs[deep]),
    )


if __name__ == "__main__":
    main()
