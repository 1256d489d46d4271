"""Tracing a step, and finding a document, as the blend grows. Times are the processor's."""

import time
import timeit
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, open_bench, options, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_table, run_in_turns
from benchmarks.shards import synthetic_shard, write_config
from dprep.preprocess import inspect_steps

BATCH = 256
SIZES = (10_000, 100), (1_000_000, 10_000), (10_000_000, 100_000)
"""Documents and steps."""


def built(bench: Bench, documents: int, steps: int) -> Path:
    """Ids without a tokenizer, since decoding costs the same in a blend of any size."""
    config, source = bench.disk / f"{documents}.yaml", synthetic_shard(bench, documents)
    write_config(config, source, global_batch_size=BATCH, steps=steps)
    measure([*DPREP, "blend", "build", config])
    return config


def main() -> None:
    with open_bench(options(__doc__, rounds=3)) as bench:
        sizes = [(bench.sized(documents), bench.sized(steps)) for documents, steps in SIZES]
        configs = [built(bench, *size) for size in sizes]
        cases = [
            [
                Case(f"`{flag}`, {documents:,} documents", [*DPREP, "inspect", config, flag, value])
                for flag, value in (("--step", steps), ("--find", f"web:{bench.sized(5000)}"))
            ]
            for config, (documents, steps) in zip(configs, sizes, strict=True)
        ]
        run_in_turns([case for pair in cases for case in pair], bench.rounds)
        rows = []
        for config, (documents, steps), (step, find) in zip(configs, sizes, cases, strict=True):
            timer = timeit.Timer(partial(inspect_steps, config, steps), timer=time.process_time)
            rows.append(
                [
                    *(f"{documents:,}", f"{steps * BATCH:,}"),
                    f"{min(timer.repeat(2 * bench.rounds, 1)) * 1000:.0f}",
                    *(f"{min(run.cpu_seconds for run in c.runs):.2f}" for c in (step, find)),
                ]
            )
    print_table(["Documents", "Samples", "`inspect_steps` ms", "`--step` s", "`--find` s"], rows)
    print_tenfold(*((a.name, a.best, b.best) for a, b in zip(*cases[-2:], strict=True)))


if __name__ == "__main__":
    main()
