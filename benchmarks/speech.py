"""`dprep speech build` and its plans, beside Lhotse's DynamicBucketingSampler."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import yaml

from benchmarks.measure import DPREP, Case, print_cases, print_table, python, run_in_turns

CUTS, LARGE, FILES, RATE = 200_000, 2_000_000, 2_000, 16_000
TEXT = "the quick brown fox jumps over the lazy dog and then runs on into the woods"
BATCHING = {"batch_duration": 600, "use_bucketing": True, "num_buckets": 30, "shuffle": True}


def make_audio(data: Path) -> None:
    """More files than a build remembers, so that it visits one for every line."""
    if not (folder := data / "audio").exists():
        folder.mkdir(parents=True)
        soundfile.write(first := folder / "0.wav", np.zeros(40 * RATE), RATE)
        for number in range(1, FILES):
            (folder / f"{number}.wav").hardlink_to(first)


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


def manifest(data: Path, kind: str, cuts: int) -> Path:
    if not (path := data / f"{kind}-{cuts}.jsonl").exists():
        durations = np.random.default_rng(0).lognormal(2, 0.6, cuts).clip(0.5, 40).round(2)
        with (unfinished := data / "unfinished").open("w") as file:
            for number, duration in enumerate(durations.tolist()):
                print(json.dumps(entry(kind, number, duration)), file=file)
        unfinished.rename(path)
    return path


def build(data: Path, kind: str, cuts: int, folder: Path, note: str = "") -> Case:
    key = "manifest_filepath" if kind == "nemo" else "cuts_path"
    cache = folder / f"{kind}-{cuts}"
    train = BATCHING | {key: str(manifest(data, kind, cuts))}
    config = cache.with_suffix(".yaml")
    config.write_text(yaml.safe_dump({"train_ds": train, "dprep": {"cache_dir": str(cache)}}))
    command = [*DPREP, "speech", "build", config, "--world-size", 8, "--json"]
    return Case(f"build, {cuts:,} {kind} cuts{note}", command, cache)


def compare(data: Path, built: Case, rounds: int) -> None:
    report = json.loads(built.best.stdout)
    paths = {"dprep": report["path"], "lhotse": manifest(data, "lhotse", CUTS)}
    sides = [
        Case(side, python("benchmarks.speech_sides", side, path, report["steps"] // 2))
        for side, path in paths.items()
    ]
    run_in_turns(sides, rounds)
    print_cases(sides)
    ours, theirs = ([json.loads(run.stdout) for run in side.runs] for side in sides)
    rows = []
    for what, target in (("resume", 100), ("epoch", 15)):
        mine, peers = (min(run[what]["seconds"] for run in runs) for runs in (ours, theirs))
        rows.append(
            [f"{what}, s", f"{mine:.3f}", f"{peers:.2f}", f"{peers / mine:.0f}× ({target}×)"]
        )
    for what, form in (("padding", ".2%"), ("steps", ","), ("cuts", ",")):
        rows.append([what, *(format(runs[0]["epoch"][what], form) for runs in (ours, theirs)), ""])
    print_table(["Rank 0 of 8", "dprep", "Lhotse", "Ratio (target)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("build/bench/speech"))
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    make_audio(data := options.data.absolute())
    with (
        tempfile.TemporaryDirectory(dir=options.ram_disk) as ram,
        tempfile.TemporaryDirectory(dir=data) as disk,
    ):
        builds = [
            build(data, "lhotse", CUTS, Path(ram)),
            build(data, "nemo", CUTS, Path(ram)),
            build(data, "lhotse", LARGE, Path(ram)),
            build(data, "lhotse", LARGE, Path(disk), ", to disk"),
        ]
        run_in_turns(builds, 1)
        print_cases(builds)
        compare(data, builds[0], options.rounds)


if __name__ == "__main__":
    main()
