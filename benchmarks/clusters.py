"""What Ray adds to a job, and how long 100,000 input files take to plan."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import make_corpus
from benchmarks.measure import DPREP, Case, WarmCase, print_cases, print_table, python, run_in_turns
from benchmarks.tokenizing import GPT2, digest
from dprep.preprocess.runner.threads import available_cores
from dprep.preprocess.tokenizer.hub import hub_folder
from tests import isolation

FILES = 100_000
SMALL_TASKS = 200


def planning(disk: Path, rounds: int) -> None:
    record = json.dumps({"text": "A few words. " * 20}).encode() + b"\n"
    for number in range(FILES):
        if not number % 1000:
            (folder := disk / f"many/{number // 1000}").mkdir(parents=True)
        (folder / f"part-{number}.jsonl").write_bytes(record * 3)
    flags = ["--tokenizer", "bytes", "--shard-size", "10kB", "--dry-run", "--json"]
    command = [*DPREP, "tokenize", disk / "many", "-o", disk / "planned", *flags]
    run_in_turns([case := Case(f"plan {FILES:,} files", command)], rounds)
    report = json.loads(case.best.stdout)
    assert report["files"] == FILES
    print(f"{report['shards']:,} tasks\n")
    print_cases([case])


def overhead(flags: argparse.Namespace, disk: Path, ram: Path) -> None:
    from ray.cluster_utils import Cluster

    (disk / "large").mkdir()
    for copy in range(flags.copies):
        for part in flags.corpus.glob("*.jsonl"):
            (disk / f"large/{copy}-{part.name}").symlink_to(part)
    (disk / "small").mkdir()
    for number in range(SMALL_TASKS):
        (disk / f"small/{number}.jsonl").write_text('{"text": "A few words."}\n')
    # At Ray's default of 15, whatever else the machine runs would count as Ray's overhead.
    priority = {"worker_niceness": os.nice(0)}
    head = {"num_cpus": available_cores(), "include_dashboard": False, "_system_config": priority}
    cluster = Cluster(True, head_node_args=head)
    on_ray = ["--engine", "ray", "--ray-address", cluster.address]

    def case(name: str, inputs: str, shard_size: str, *engine: str, rounds: int = 0) -> Case:
        options = ["--tokenizer", flags.tokenizer, "--shard-size", shard_size, "--json", *engine]
        command = [*DPREP, "tokenize", disk / inputs, "-o", ram / name, *options]
        kind = WarmCase if inputs == "large" else Case
        return kind(name, command, ram / name, rounds)

    def pair(name: str, inputs: str, shard_size: str) -> list[Case]:
        return [case(name, inputs, shard_size), case(f"{name}, Ray", inputs, shard_size, *on_ray)]

    one, many = (
        pair("one tiny task", "small", "1GB"),
        pair(f"{SMALL_TASKS} tiny tasks", "small", "1"),
    )
    large = pair("large tasks", "large", flags.shard_size)
    own = case("one tiny task, starting Ray", "small", "1GB", "--engine", "ray", rounds=1)
    try:
        run_in_turns(cases := [*one, *many, *large, own], flags.rounds)
    finally:
        cluster.shutdown()

    assert digest(ram / large[0].name, "shard-*") == digest(ram / large[1].name, "shard-*")
    report = json.loads(large[1].best.stdout)
    print(f"Large: {report['input_bytes'] / 1e9:.2f} GB in {report['shards']} tasks\n")
    print_cases(cases)
    fixed, with_many = (ray.best.seconds - local.best.seconds for local, ray in (one, many))
    rows = [
        [
            "Overhead on large tasks",
            "under 10%",
            f"{large[1].best.seconds / large[0].best.seconds - 1:.1%}",
        ],
        [
            "The same, by medians",
            "",
            f"{large[1].median_seconds / large[0].median_seconds - 1:.1%}",
        ],
        ["Added to a job", "", f"{fixed:.1f} s"],
        ["Added to a task", "", f"{(with_many - fixed) / (SMALL_TASKS - 1) * 1000:.0f} ms"],
    ]
    print_table(["Figure", "Target", "Measured"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="made if absent")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 12 GB free")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--copies", type=int, default=24, help="of the 327 MB corpus")
    parser.add_argument("--shard-size", default="4GB")
    parser.add_argument("--tokenizer", help="a folder; GPT-2's by default")
    parser.add_argument("--only", choices=["planning", "ray"])
    flags = parser.parse_args()
    flags.corpus = flags.corpus.resolve()
    if not isolation.is_inside():  # download first, since Ray runs where there is no network
        if not (flags.corpus / "MANIFEST.txt").exists():
            make_corpus.main(flags.corpus)
        tokenizer = flags.tokenizer or hub_folder(GPT2)
        again = python("benchmarks.clusters", *sys.argv[1:], "--tokenizer", tokenizer)
        sys.exit(isolation.run(again).returncode)
    with (
        tempfile.TemporaryDirectory(dir=flags.corpus.parent) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        if flags.only != "ray":
            planning(Path(disk), flags.rounds)
        if flags.only != "planning":
            overhead(flags, Path(disk), Path(ram))


if __name__ == "__main__":
    main()
