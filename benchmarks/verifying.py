"""`dprep inspect --verify` from the page cache, beside a process that only reads the same files."""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measure import DPREP, Case, print_table, run_in_turns
from dprep.formats import npy

VOCABULARY = 50_257
BLOCK_TOKENS = 1 << 23


def write_shard(prefix: Path, size: int, mean_length: int) -> Path:
    """Zipf-distributed uint16 ids, in documents of random lengths that end in a separator."""
    rng = np.random.default_rng(mean_length)
    ids = (rng.zipf(1.15, BLOCK_TOKENS) % (VOCABULARY - 1)).astype("<u2")
    prefix.parent.mkdir(parents=True)
    blocks = []
    with open(f"{prefix}.bin", "wb") as data:
        while data.tell() < size:
            lengths = 8 + rng.geometric(1 / (mean_length - 8), BLOCK_TOKENS // mean_length)
            ends = lengths.cumsum()
            blocks.append(lengths[: len(ends := ends[ends <= BLOCK_TOKENS])].astype("<i4"))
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
    command = [*DPREP, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def prepare(root: Path, size: int) -> dict[str, tuple[list[Path], list[str]]]:
    """For each case, the folders that it reads, of which it inspects the first, and its flags."""
    large, small = (
        write_shard(root / "large/s", size, 600),
        write_shard(root / "small/s", size // 8, 600),
    )
    short = write_shard(root / "short/s", size, 40)
    dprep("convert", large, "-o", ours := root / "ours", "--format", "nanotron")
    config = {"sequence_length": 2048, "tokens": 2 * size, "global_batch_size": 256}
    (root / "blend.yaml").write_text(json.dumps(config | {"sources": {"web": {"path": "large"}}}))
    blend = Path(dprep("blend", "build", root / "blend.yaml")["path"])
    verify = ["--verify", "--vocab-size", str(VOCABULARY)]
    deep = ["--deep", "--memory", "64MB"]
    return {
        "Megatron, an eighth of the size": ([small], verify),
        "Megatron": ([large], verify),
        "nanotron, with checksums": ([ours], verify),
        "Megatron, documents of 40 tokens": ([short], verify),
        "Criteo": ([write_days(root / "criteo", size)], ["--verify"]),
        "A blend of 4 epochs, and its source": ([blend, large], verify),
        "`--deep --memory 64MB`, an eighth": ([small], deep),
        "`--deep --memory 64MB`": ([large], deep),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="Where the files go. They must fit in the page cache.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        # In another process, since a child inherits its parent's peak memory.
        with ProcessPoolExecutor(1) as pool:
            cases = pool.submit(prepare, Path(root), options.megabytes * 10**6).result()
        rows = []
        for name, (folders, flags) in cases.items():
            files = [path for folder in folders for path in folder.iterdir() if path.is_file()]
            plain = Case("cat", ["sh", "-c", 'cat "$@" >/dev/null', "cat", *files])
            ours = Case(name, [*DPREP, "inspect", folders[0], "--quiet", *flags])
            run_in_turns([plain, ours], options.rounds)
            gigabytes, seconds = sum(path.stat().st_size for path in files) / 1e9, ours.best.seconds
            cpu, ratio = ours.best.cpu_seconds, seconds / plain.best.seconds
            figures = gigabytes, seconds, cpu, gigabytes / seconds, ratio
            rows.append([name, *(f"{figure:.2f}" for figure in figures), f"{ours.peak_mb:.0f}"])
        print_table(["Case", "GB", "Best s", "CPU s", "GB/s", "Times `cat`", "Peak MB"], rows)


if __name__ == "__main__":
    main()
