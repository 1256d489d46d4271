"""Random samples in Nanoset's order, beside datatrove's dataset on the same tokens."""

import argparse
import tempfile
import time
from functools import partial
from itertools import chain, cycle, repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from datatrove.utils.dataset import DatatroveFolderDataset

from benchmarks.blending import synthetic_shard
from benchmarks.blending_sides import BATCH, LENGTH
from benchmarks.measure import print_table
from dprep.formats.tokens.megatron import MegatronStore
from dprep.loaders import BlendDataset
from dprep.loaders.nanotron import build_nanoset_dataloader
from dprep.preprocess import build_blend

SECONDS = 0.8


def prepare(folder: Path) -> BlendDataset:
    samples = synthetic_shard(folder / "web", 300_000, with_tokens=True)
    (folder / "ds").mkdir()
    (folder / "ds/web.ds").hardlink_to(folder / "web.bin")
    lengths = np.concatenate(list(MegatronStore(str(folder / "web")).document_lengths()))
    lengths.cumsum().tofile(folder / "ds/web.ds.index")
    config = folder / "blend.yaml"
    config.write_text(
        f"{{sequence_length: {LENGTH}, samples: {samples}, order: nanoset, sources: {{web: web}}}}"
    )
    return BlendDataset(build_blend(config).path)


def rate(read, batches) -> float:
    started, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        read(next(batches))
        done += BATCH
    return done / seconds


def benchmark(folder: Path, rounds: int) -> None:
    """Each side ends with a batch of int64 tensors."""
    data = prepare(folder)
    index = data.index
    windows = np.load(next(folder.glob("cache/*/train-dataset_sample_index.npy"))).tolist()
    opened = partial(DatatroveFolderDataset, str(folder / "ds"), LENGTH)

    def theirs(data, samples):
        items = [data[windows[sample]] for sample in samples]
        return [torch.stack([item[key] for item in items]) for key in items[0]]

    def tokens(samples):
        return [torch.from_numpy(index.read(samples)[0].astype(np.int64))]

    def with_positions(samples):
        rows, _, positions = index.read_with_positions(samples)
        return [torch.from_numpy(rows.astype(np.int64)), torch.from_numpy(positions)]

    def whole_batches(**options):
        alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
        context = SimpleNamespace(pp_pg=alone, dp_pg=alone)
        loader = build_nanoset_dataloader(data, LENGTH, context, 0, 0, BATCH, 0, **options)
        steps = chain.from_iterable(repeat(loader))
        return lambda samples: next(steps)

    from_eos = opened(return_positions=True, positions_from_eos_token_id=0)
    ways = [
        ("datatrove", partial(theirs, opened()), 0),
        ("`read`", tokens, 0),
        ("datatrove, positions from EOS", partial(theirs, from_eos), 2),
        ("datatrove, positions from `.index`", partial(theirs, opened(return_positions=True)), 2),
        ("`read_with_positions`", with_positions, 2),
        ("`build_nanoset_dataloader`", whole_batches(), 0),
        ("`build_nanoset_dataloader`, with positions", whole_batches(use_position_ids=True), 2),
    ]
    for peer, ours in (0, 1), (3, 4):
        assert all(map(torch.equal, ways[peer][1](range(BATCH)), ways[ours][1](range(BATCH))))
    batches = cycle([range(at, at + BATCH) for at in range(0, len(windows) - BATCH, BATCH)])
    rates = np.median([[rate(read, batches) for _, read, _ in ways] for _ in range(rounds)], axis=0)
    print_table(
        ["Reading", "Samples/s", "Times datatrove's fastest"],
        [
            [name, f"{own:,.0f}", f"{own / rates[peer]:.2f}"]
            for (name, _, peer), own in zip(ways, rates, strict=True)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ram", default="/dev/shm", help="a folder with 500 MB free")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=flags.ram) as folder:
        benchmark(Path(folder), flags.rounds)


if __name__ == "__main__":
    main()
