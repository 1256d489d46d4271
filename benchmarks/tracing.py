"""Tracing a step, and finding a document, as the blend grows. Times are the processor's."""

import argparse
import json
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from benchmarks.blending import synthetic_shard
from benchmarks.blending_sides import LENGTH
from benchmarks.measure import DPREP, Case, measure, print_table, run_in_turns
from dprep.preprocess import inspect_steps

BATCH = 256
SIZES = (10_000, 100), (1_000_000, 10_000), (10_000_000, 100_000)
"""Documents and steps."""


def built(folder: Path, documents: int, steps: int) -> Path:
    """Ids without a tokenizer, since decoding costs the same in a blend of any size."""
    synthetic_shard(source := folder / f"shard-{documents}", documents)
    settings = {"sequence_length": LENGTH, "global_batch_size": BATCH, "steps": steps}
    config = folder / f"{documents}.yaml"
    config.write_text(json.dumps(settings | {"sources": {"web": str(source)}}))
    measure([*DPREP, "blend", "build", config])
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="build", help="a folder with 2 GB free")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    Path(flags.disk).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=Path(flags.disk).resolve()) as disk:
        configs = [built(Path(disk), *size) for size in SIZES]
        cases = [
            [
                Case(f"{config.stem} {flag}", [*DPREP, "inspect", config, flag, value])
                for flag, value in (("--step", steps), ("--find", "web:5000"))
            ]
            for config, (_, steps) in zip(configs, SIZES, strict=True)
        ]
        run_in_turns([case for pair in cases for case in pair], flags.rounds)
        rows = []
        for config, (documents, steps), (step, find) in zip(configs, SIZES, cases, strict=True):
            timer = timeit.Timer(partial(inspect_steps, config, steps), timer=time.process_time)
            rows.append(
                [
                    *(f"{documents:,}", f"{steps * BATCH:,}"),
                    f"{min(timer.repeat(2 * flags.rounds, 1)) * 1000:.0f}",
                    *(f"{min(run.cpu_seconds for run in c.runs):.2f}" for c in (step, find)),
                ]
            )
    print_table(["Documents", "Samples", "`inspect_steps` ms", "`--step` s", "`--find` s"], rows)


if __name__ == "__main__":
    main()
