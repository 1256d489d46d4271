"""Random samples in Nanoset's order, beside datatrove's dataset on the same tokens."""

import time
from functools import partial
from itertools import chain, cycle, repeat
from pathlib import Path

import numpy as np
import torch
from datatrove.utils.dataset import DatatroveFolderDataset

from benchmarks.blending import DOCUMENTS_READ, epochs
from benchmarks.blending_sides import BATCH, nanoset_loader
from benchmarks.harness import open_bench, options, print_figures, print_tenfold
from benchmarks.measure import print_table
from benchmarks.shards import LENGTH, samples_in, synthetic_shard, write_config
from dprep.formats.tokens.megatron import MegatronStore
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend

SECONDS = 0.8


def prepare(prefix: Path, folder: Path) -> BlendDataset:
    (folder / "ds").mkdir()
    (folder / "ds/web.ds").hardlink_to(prefix.with_suffix(".bin"))
    lengths = np.concatenate(list(MegatronStore(str(prefix)).document_lengths()))
    lengths.cumsum().tofile(folder / "ds/web.ds.index")
    config = write_config(
        folder / "blend.yaml", prefix, samples=samples_in(prefix), order="nanoset"
    )
    return BlendDataset(build_blend(config).path)


def rate(read, batches) -> float:
    started, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        read(next(batches))
        done += BATCH
    return done / seconds


def benchmark(prefix: Path, folder: Path, rounds: int) -> None:
    """Each side ends with a batch of int64 tensors."""
    data = prepare(prefix, folder)
    index = data.index
    windows = np.load(next(folder.glob("blend/*/train-dataset_sample_index.npy"))).tolist()
    opened = partial(DatatroveFolderDataset, str(folder / "ds"), LENGTH)

    def theirs(data, samples):
        items = [data[windows[sample]] for sample in samples]
        return [torch.stack([item[key] for item in items]) for key in items[0]]

    def tokens(samples):
        return [torch.from_numpy(index.read(samples)[0].astype(np.int64))]

    def with_positions(samples):
        rows, _, positions = index.read_with_positions(samples)
        return [torch.from_numpy(rows.astype(np.int64)), torch.from_numpy(positions)]

    def whole_batches(**settings):
        steps = chain.from_iterable(repeat(nanoset_loader(data, **settings)))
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
    print_figures(
        [
            ("Random reads against datatrove", "at least 4", rates[1] / rates[0]),
            ("The same, with positions", "at least 10", rates[4] / rates[2]),
        ]
    )


def main() -> None:
    torch.set_num_threads(1)
    with open_bench(options(__doc__, rounds=3)) as bench:
        prefix = synthetic_shard(bench, bench.sized(DOCUMENTS_READ), with_tokens=True)
        benchmark(prefix, bench.disk, bench.rounds)
        passes = epochs(bench, prefix, order="nanoset")
        print_tenfold(("An epoch of `build_nanoset_dataloader`, private memory", *passes))


if __name__ == "__main__":
    main()
