"""What Ray adds to a job, and how long 100,000 input files take to plan."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, print_cases, python, run_in_turns
from benchmarks.tokenizing import GPT2, digest
from dprep.preprocess.runner.machine import available_cores
from dprep.preprocess.tokenizer.hub import hub_folder
from tests import isolation

FILES = 100_000
SMALL_TASKS = 200


def write_small_files(count: int, folder: Path) -> None:
    record = json.dumps({"text": "A few words. " * 20}).encode() + b"\n"
    for number in range(count):
        if not number % 1000:
            (inner := folder / str(number // 1000)).mkdir()
        (inner / f"part-{number}.jsonl").write_bytes(record * 3)


def planning(bench: Bench) -> None:
    flags = ["--tokenizer", "bytes", "--shard-size", "10kB", "--dry-run", "--json"]
    cases = []
    for files in bench.sized(FILES // 10), 10 * bench.sized(FILES // 10):
        folder = bench.kept(f"files-{files}", partial(write_small_files, files))
        command = [*DPREP, "tokenize", folder, "-o", bench.disk / "planned", *flags]
        cases.append(case := Case(f"plan {files:,} files", command))
        run_in_turns([case], bench.rounds + 1)  # the first run reads kept files from the disk
        report = json.loads(case.best.stdout)
        assert report["files"] == files
    print(f"{report['shards']:,} tasks\n")
    print_cases(cases)
    print_tenfold((f"{cases[0].name}; a plan lists each", cases[0].best, cases[1].best))


def overhead(bench: Bench) -> None:
    from ray.cluster_utils import Cluster

    flags, disk, ram = bench.flags, bench.disk, bench.ram
    bench.repeated("large", bench.corpus(), flags.copies)
    (disk / "small").mkdir()
    for number in range(SMALL_TASKS):
        (disk / f"small/{number}.jsonl").write_text('{"text": "A few words."}\n')
    # At Ray's default of 15, whatever else the machine runs would count as Ray's overhead.
    priority = {"worker_niceness": os.nice(0)}
    head = {"num_cpus": available_cores(), "include_dashboard": False, "_system_config": priority}
    cluster = Cluster(True, head_node_args=head)
    on_ray = ["--engine", "ray", "--ray-address", cluster.address]

    def case(name: str, inputs: str, shard_size: str, *engine: str, rounds: int = 0) -> Case:
        settings = ["--tokenizer", flags.tokenizer, "--shard-size", shard_size, "--json", *engine]
        command = [*DPREP, "tokenize", disk / inputs, "-o", ram / name, *settings]
        return Case(name, command, ram / name, rounds)

    def pair(name: str, inputs: str, shard_size: str) -> list[Case]:
        return [case(name, inputs, shard_size), case(f"{name}, Ray", inputs, shard_size, *on_ray)]

    one, many = (
        pair("one tiny task", "small", "1GB"),
        pair(f"{SMALL_TASKS} tiny tasks", "small", "1"),
    )
    large = pair("large tasks", "large", flags.shard_size)
    own = case("one tiny task, starting Ray", "small", "1GB", "--engine", "ray", rounds=1)
    try:
        run_in_turns(cases := [*one, *many, *large, own], bench.rounds)
    finally:
        cluster.shutdown()

    assert digest(ram / large[0].name, "shard-*") == digest(ram / large[1].name, "shard-*")
    report = json.loads(large[1].best.stdout)
    print(f"Large: {report['input_bytes'] / 1e9:.2f} GB in {report['shards']} tasks\n")
    print_cases(cases)
    fixed, with_many = (ray.best.seconds - local.best.seconds for local, ray in (one, many))
    per_task = (with_many - fixed) / (SMALL_TASKS - 1)
    added = large[1].best.seconds / large[0].best.seconds - 1
    print_figures(
        [
            ("Overhead on large tasks", "under 10%", f"{added:.1%}"),
            ("Added to a job", "", f"{fixed:.1f} s"),
            ("Added to a task", "", f"{per_task * 1000:.0f} ms"),
        ]
    )


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("--copies", type=int, default=12, help="of the corpus, in the large job")
    parser.add_argument("--shard-size", default="4GB", help="of the large job")
    parser.add_argument("--tokenizer", help="a folder, in place of GPT-2's")
    parser.add_argument("--only", choices=["planning", "ray"])
    with open_bench(parser) as bench:
        flags = bench.flags
        if not isolation.is_inside():  # download first, since Ray runs where there is no network
            bench.corpus()
            tokenizer = flags.tokenizer or hub_folder(GPT2)
            again = python("benchmarks.clusters", *sys.argv[1:], "--tokenizer", tokenizer)
            sys.exit(isolation.run(again).returncode)
        if flags.only != "ray":
            planning(bench)
        if flags.only != "planning":
            overhead(bench)


if __name__ == "__main__":
    main()
