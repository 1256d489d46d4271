"""`dprep speech build` and its plans, beside Lhotse's DynamicBucketingSampler."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import yaml

from benchmarks.harness import (
    Bench,
    into_page_cache,
    open_bench,
    options,
    print_figures,
    print_tenfold,
)
from benchmarks.measure import DPREP, Case, Run, print_cases, print_table, python, run_in_turns
from benchmarks.tokenizing import GPT2

CUTS, FILES, RATE = 200_000, 2_000, 16_000
TEXT = "the quick brown fox jumps over the lazy dog and then runs on into the woods"
BATCHING = {"batch_duration": 600, "use_bucketing": True, "num_buckets": 30, "shuffle": True}


def entry(kind: str, number: int, duration: float) -> dict:
    audio, name = f"audio/{number % FILES}.wav", f"cut{number}"
    if kind == "nemo":
        return {"audio_filepath": audio, "offset": 0, "duration": duration, "text": TEXT}
    span = {"id": name, "start": 0, "duration": duration, "channel": 0}
    sources = [{"type": "file", "channels": [0], "source": audio}]
    recording = {"id": name, "sources": sources, "sampling_rate": RATE, "channel_ids": [0]}
    return span | {
        "supervisions": [span | {"recording_id": name, "text": TEXT}],
        "recording": recording | {"num_samples": 40 * RATE, "duration": 40},
        "type": "MonoCut",
    }


def write_manifest(kind: str, cuts: int, folder: Path) -> None:
    """With more audio files than a build remembers, so that it visits one for every line."""
    (folder / "audio").mkdir()
    soundfile.write(first := folder / "audio/0.wav", np.zeros(40 * RATE), RATE)
    for number in range(1, FILES):
        (folder / f"audio/{number}.wav").hardlink_to(first)
    durations = np.random.default_rng(0).lognormal(2, 0.6, cuts).clip(0.5, 40).round(2)
    with open(folder / "cuts.jsonl", "w") as file:
        for number, duration in enumerate(durations.tolist()):
            print(json.dumps(entry(kind, number, duration)), file=file)


def manifest(bench: Bench, kind: str, cuts: int) -> Path:
    folder = bench.kept(f"{kind}-{cuts}", partial(write_manifest, kind, cuts))
    return into_page_cache(folder / "cuts.jsonl")


def build(bench: Bench, kind: str, cuts: int, folder: Path) -> Case:
    key = "manifest_filepath" if kind == "nemo" else "cuts_path"
    cache = folder / f"{kind}-{cuts}"
    train = BATCHING | {key: str(manifest(bench, kind, cuts))}
    config = cache.with_suffix(".yaml")
    config.write_text(yaml.safe_dump({"train_ds": train, "dprep": {"cache_dir": str(cache)}}))
    command = [*DPREP, "speech", "build", config, "--world-size", 8, "--json"]
    note = ", to disk" * (folder == bench.disk)
    return Case(f"build, {cuts:,} {kind} cuts{note}", command, cache)


def variants(built: Case) -> list[Case]:
    """Builds of the same config with overrides, each in a cache of its own."""
    report = json.loads(built.best.stdout)
    earlier = f"+dprep.continue={{from:{report['path']},after_step:{report['steps'] // 2}}}"
    changes = {
        "counted": [8, "+train_ds.max_tps=99", f"+dprep.tokenizer={GPT2}"],
        "continued": [16, earlier],
    }
    command = built.command[: built.command.index("--world-size") + 1]
    return [
        Case(f"{built.name}, {name}", [*command, *words, f"dprep.cache_dir={cache}"], cache)
        for name, words in changes.items()
        for cache in [Path(f"{built.output}-{name}")]
    ]


def side(name: str, built: Case, cuts: Path | None = None, rounds: int | None = 1) -> Case:
    """Lhotse's if it is given the cuts."""
    report = json.loads(built.best.stdout)
    source = ("lhotse", cuts) if cuts else ("dprep", report["path"])
    return Case(
        name, python("benchmarks.speech_sides", *source, report["steps"] // 2), None, rounds
    )


def best(case: Case, what: str) -> dict:
    return min((json.loads(run.stdout)[what] for run in case.runs), key=lambda f: f["seconds"])


def epoch(case: Case) -> Run:
    return replace(case.best, seconds=best(case, "epoch")["seconds"])


def main() -> None:
    with open_bench(options(__doc__, rounds=2)) as bench:
        cuts = bench.sized(CUTS)
        builds = [
            build(bench, "nemo", cuts, bench.ram),
            build(bench, "lhotse", cuts, bench.disk),
            usual := build(bench, "lhotse", cuts, bench.ram),
            large := build(bench, "lhotse", 10 * cuts, bench.ram),
        ]
        run_in_turns(builds, 1)
        run_in_turns(others := variants(usual), 1)
        sides = [
            ours := side("dprep", usual, rounds=None),
            theirs := side("Lhotse", usual, manifest(bench, "lhotse", cuts)),
            tenfold := side("dprep, tenfold", large),
        ]
        run_in_turns(sides, bench.rounds)
    print_cases([*builds, *others, *sides])
    shown = [
        ("Resume, s", "resume", "seconds", ".3f"),
        ("Epoch, s", "epoch", "seconds", ".2f"),
        ("Padding", "epoch", "padding", ".2%"),
        ("Steps", "epoch", "steps", ","),
        ("Cuts", "epoch", "cuts", ","),
    ]
    rows = [
        [name, *(format(best(case, what)[key], form) for case in (ours, theirs))]
        for name, what, key, form in shown
    ]
    print_table(["Rank 0 of 8", "dprep", "Lhotse"], rows)

    def against(what: str, key: str) -> float:
        return best(theirs, what)[key] / best(ours, what)[key]

    print_figures(
        [
            ("Speed of a resume against Lhotse", "at least 100", against("resume", "seconds")),
            ("Speed of an epoch", "at least 15", against("epoch", "seconds")),
            ("Lhotse's padding against ours", "at least 1", against("epoch", "padding")),
            (f"Peak MB to build {10 * cuts:,} cuts", "under 1,000", large.peak_mb),
        ]
    )
    print_tenfold(
        (usual.name, usual.best, large.best),
        ("A rank's epoch, mapped files included", epoch(ours), epoch(tenfold)),
    )


if __name__ == "__main__":
    main()
