"""Parts may run at once, late or twice, and the files are those of one process."""

import errno
import os
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats import storage
from dprep.formats.errors import InputError, OutputError, UsageError
from dprep.formats.manifest import Output, Recipe
from dprep.formats.storage import local
from dprep.preprocess import Progress, convert, convert_criteo, inspect, tokenize
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.parts import JobPart
from dprep.preprocess.runner.run import run_part
from dprep.preprocess.runner.task import Task
from tests.criteo_support import MULTI_HOT_SIZES, write_days
from tests.support import DPREP, ROOT, jsonl, prose, stamps, visible_files, write

OPTIONS = {"tokenizer": "bytes", "shard_size": "20kB", "on_error": "skip", "workers": 1}
FLAGS = ["--tokenizer", "bytes", "--shard-size", "20kB", "--on-error", "skip"]
SHARDS = 7


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    monkeypatch.setattr(storage, "locked", lambda *arguments, **options: nullcontext())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    content = jsonl(prose(500)) + b"{bad\n" + jsonl(prose(600, seed=1))
    return write(tmp_path_factory.mktemp("parts") / "in.jsonl", content)


@pytest.fixture(scope="module")
def expected(source):
    assert tokenize(source, source.parent / "whole", **OPTIONS).shards == SHARDS
    return visible_files(source.parent / "whole")


class Midway(Progress):
    """Does something while the first task of a stage is under way."""

    def __init__(self, action, stage="tokenize"):
        self.actions, self.wanted = [action], stage

    def start(self, stage, total, done):
        self.stage = stage

    def advance(self, amount):
        if self.actions and self.stage == self.wanted:
            self.actions.pop()()


def assert_tidy(out):
    assert set(os.listdir(out / ".dprep")) <= {"plan.json", "receipts", "lock"}


def test_three_parts_at_once_as_a_slurm_array(source, expected, tmp_path):
    command = [*DPREP, "tokenize", source, "-o", tmp_path, *FLAGS, "--part", "auto"]
    array = {"SLURM_ARRAY_TASK_COUNT": "3", "SLURM_ARRAY_TASK_MIN": "1"}
    parts = [
        subprocess.Popen(command, env=os.environ | array | {"SLURM_ARRAY_TASK_ID": own}, cwd=ROOT)
        for own in "123"
    ]
    assert [part.wait() for part in parts] == [0, 0, 0]
    assert visible_files(tmp_path) == expected
    assert_tidy(tmp_path)


def test_a_part_says_what_remains_and_the_last_publishes(dprep, source, expected, tmp_path):
    def part(number, *more):
        return dprep("tokenize", source, "-o", tmp_path, *FLAGS, "--part", f"{number}/3", *more)

    first = part(1)
    assert first.code == 0
    assert "ran 2 tasks" in first.out
    assert "5 tokenize tasks" in first.out
    assert "0, 2" in first.out
    second = part(2, "--json").json
    assert (second["complete"], second["remaining"]["parts"]) == (False, [0])
    with pytest.raises(OutputError, match="4 of 7 tasks are done"):
        inspect(tmp_path)
    last = part(0, "--json").json
    assert (last["complete"], last["documents"], last["rejected"]) == (True, 1100, 1)
    assert visible_files(tmp_path) == expected
    before = stamps(tmp_path)
    assert part(1, "--json", "--overwrite").json["complete"]
    assert stamps(tmp_path) == before


@settings(max_examples=5)
@given(st.lists(st.integers(1, 9).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n)))))
def test_any_parts_in_any_order_do_each_task_once(source, expected, tmp_path_factory, parts):
    out, done = tmp_path_factory.mktemp("out"), set()
    for number, total in [*parts[:6], (0, 1)]:
        own = set(range(number, SHARDS, total)) - done
        done |= own
        report = tokenize(source, out, part=f"{number}/{total}", **OPTIONS)
        assert (report.tasks_run, report.complete) == (len(own), len(done) == SHARDS)
    assert visible_files(out) == expected


def test_a_straggler_leaves_a_finished_output_alone(source, expected, tmp_path):
    published = {}

    def overtake():
        for part in ("0/2", "1/2"):
            tokenize(source, tmp_path, part=part, **OPTIONS)
        published.update(stamps(tmp_path))

    report = tokenize(source, tmp_path, part="0/2", progress=Midway(overtake), **OPTIONS)
    assert (report.complete, report.built, report.documents) == (True, False, 1100)
    assert stamps(tmp_path) == published
    assert visible_files(tmp_path) == expected
    assert_tidy(tmp_path)


def test_a_part_with_other_options_is_refused_before_any_file_exists(source, expected, tmp_path):
    def intrude():
        with pytest.raises(OutputError, match="--eos was"):
            tokenize(source, tmp_path, part="1/2", eos=False, **OPTIONS)

    tokenize(source, tmp_path, part="0/1", progress=Midway(intrude), **OPTIONS)
    assert visible_files(tmp_path) == expected


def test_a_part_of_a_replaced_job_writes_nothing(source, expected, tmp_path):
    replace = Midway(lambda: tokenize(source, tmp_path, part="0/2", overwrite=True, **OPTIONS))
    with pytest.raises(OutputError, match="another job has taken over"):
        tokenize(source, tmp_path, part="0/2", eos=False, progress=replace, **OPTIONS)
    tokenize(source, tmp_path, part="1/2", **OPTIONS)
    assert visible_files(tmp_path) == expected


def test_parts_replace_another_job_and_leave_none_of_it(source, tmp_path):
    clean = write(tmp_path / "clean.jsonl", jsonl(prose(300)) + jsonl([""] * 5000))
    tokenize(clean, tmp_path / "whole", **OPTIONS)
    tokenize(source, tmp_path / "out", **OPTIONS)
    for part in ("0/2", "0/2", "1/2"):
        tokenize(clean, tmp_path / "out", part=part, overwrite=True, **OPTIONS)
    assert visible_files(tmp_path / "out") == visible_files(tmp_path / "whole")


def test_parts_redo_everything_after_an_edit_between_the_samples(source, tmp_path):
    data = source.read_bytes()
    edited, out = write(tmp_path / "in.jsonl", data), tmp_path / "out"
    tokenize(edited, out, **OPTIONS)
    write(edited, data[:9000] + data[9000:].replace(b"fox", b"cat", 1))
    runs = [tokenize(edited, out, part=f"{n}/2", overwrite=True, **OPTIONS) for n in (1, 0)]
    assert [(run.tasks_run, run.complete) for run in runs] == [(3, False), (4, True)]
    assert "cat".encode("utf-16-le") in (out / "shard-00000.bin").read_bytes()


def test_max_errors_counts_the_rejects_of_all_parts(tmp_path):
    files = [write(tmp_path / f"{n}.jsonl", jsonl(prose(100, n)) + b"{bad\n") for n in range(2)]
    tokenize(files, tmp_path / "out", part="0/2", max_errors=1, **OPTIONS)
    with pytest.raises(InputError, match="--max-errors 1"):
        tokenize(files, tmp_path / "out", part="1/2", max_errors=1, **OPTIONS)
    assert not (tmp_path / "out/manifest.json").exists()


def test_criteo_takes_the_rounds_that_it_announces(dprep, tmp_path):
    days = write_days(tmp_path, [300, 200, 100])
    sizes = {"table_sizes": [50] * 26, "multi_hot_sizes": MULTI_HOT_SIZES}
    options = {"shuffle": True, "min_count": 100, "workers": 1} | sizes
    convert_criteo(days, tmp_path / "whole", **options)
    out = tmp_path / "out"
    rounds = convert_criteo(days, out, dry_run=True, **options).plan.rounds
    assert rounds == 5
    for left in range(rounds, 0, -1):
        reports = [convert_criteo(days, out, part=f"{n}/3", **options) for n in range(3)]
        assert all(report.complete or report.remaining.rounds <= left for report in reports)
        if reports[-1].complete:
            break
    assert visible_files(out) == visible_files(tmp_path / "whole")
    assert_tidy(out)
    said = dprep("criteo", "convert", *days, "-o", tmp_path / "cli", "--shuffle", "--part", "0/2")
    assert "1 parse task" in said.out
    assert "up to 4 more times" in said.out


def test_a_shuffle_that_runs_twice_with_other_memory_never_rewrites_a_file(tmp_path):
    days, out = write_days(tmp_path, [3000, 2000, 100]), tmp_path / "out"
    options = {"shuffle": True, "ids": "raw", "workers": 1}
    convert_criteo(days, tmp_path / "whole", **options)

    def runs():
        return {path: path.read_bytes() for path in out.glob(".dprep/scratch/part-00000/runs*")}

    def twin():
        convert_criteo(days, out, part="0/2", memory="1MB", **options)
        first.update(runs())

    first = {}
    convert_criteo(days, out, part="1/2", **options)
    convert_criteo(days, out, part="0/2", progress=Midway(twin, "scatter"), **options)
    assert first
    assert first.items() < runs().items()
    for part in ("1/2", "0/2"):
        convert_criteo(days, out, part=part, **options)
    assert visible_files(out) == visible_files(tmp_path / "whole")


def test_convert_shuffles_in_two_rounds_on_machines_of_any_size(source, expected, tmp_path):
    tokens, out = source.parent / "whole", tmp_path / "out"
    options = {"shuffle": True, "shard_size": "80kB", "workers": 1}
    convert(tokens, tmp_path / "whole", **options)
    twin = Midway(lambda: convert(tokens, out, part="0/2", memory="8MB", **options), "sort")
    assert convert(tokens, out, part="0/2", progress=twin, **options).remaining.rounds == 2
    assert len(list(out.glob(".dprep/scratch/shard-00000-*.keys"))) == 2
    assert convert(tokens, out, part="1/2", memory="1GB", **options).remaining.stage == "convert"
    assert convert(tokens, out, part="0/2", memory="2GB", **options).complete
    assert visible_files(out) == visible_files(tmp_path / "whole")


def test_a_late_part_removes_the_scratch_files_of_a_killed_publisher(source, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(storage, "remove_folder", lambda folder: None)
        tokenize(source, tmp_path, part="0/1", **OPTIONS)
    assert os.listdir(tmp_path / ".dprep/scratch")
    assert not tokenize(source, tmp_path, part="0/1", **OPTIONS).built
    assert_tidy(tmp_path)


def test_another_machines_receipts_are_seen_through_nfss_cache(source, tmp_path, monkeypatch):
    """A model of NFS: a name that was missed stays missing until its folder is opened."""
    missed, real_stat, real_open = set(), os.stat, os.open

    def stat(path, **options):
        if any(f"{path}/".startswith(f"{name}/") for name in missed):
            raise FileNotFoundError(path)
        try:
            return real_stat(path, **options)
        except FileNotFoundError:
            missed.add(str(path))
            raise

    def opened(path, flags, *arguments, **options):
        if flags & os.O_DIRECTORY:
            stat(path)
            missed.difference_update([name for name in missed if os.path.dirname(name) == path])
        return real_open(path, flags, *arguments, **options)

    def elsewhere():
        with monkeypatch.context() as patch:
            patch.setattr(local, "os", os)
            tokenize(source, tmp_path, part="1/2", **OPTIONS)

    nfs = SimpleNamespace(**vars(os) | {"stat": stat, "open": opened})
    monkeypatch.setattr(local, "os", nfs)
    monkeypatch.setattr(local, "sync_folder", lambda folder: None)
    assert tokenize(source, tmp_path, part="0/2", progress=Midway(elsewhere), **OPTIONS).built


def test_a_plan_that_another_machine_replaces_mid_read_is_read_again(tmp_path, monkeypatch):
    failures = [OSError(errno.ESTALE, "Stale file handle")] * 2

    def stale_at_first(*arguments):
        if failures:
            raise failures.pop()
        return open(*arguments)

    monkeypatch.setattr(local, "open", stale_at_first, raising=False)
    assert storage.read_if_present(str(write(tmp_path / "plan.json", "{}"))) == b"{}"


class Note(Task[int], frozen=True):
    def run(self, context) -> int:
        for name in self.outputs:
            context.create(name).write(b"x")
        return 0


def test_parts_with_overwrite_finish_a_job_in_a_cache(tmp_path):
    stage = Stage("note", [Note(name=name, outputs=(name,)) for name in "abc"])
    recipe = Recipe(job="notes", algorithm=1, options={}, inputs=[])
    job = Job(recipe, Output(str(tmp_path)), [stage], Note(name="z", outputs=()), in_cache=True)
    for number in range(2):
        outcome = run_part(job, RunOptions(workers=1, overwrite=True, part=JobPart(number, 2)))
    assert [file.name for file in outcome.files] == ["a", "b", "c"]


def test_two_whole_runs_without_locks_both_succeed(source, expected, tmp_path):
    overtake = Midway(lambda: tokenize(source, tmp_path, **OPTIONS))
    assert tokenize(source, tmp_path, progress=overtake, **OPTIONS).complete
    assert visible_files(tmp_path) == expected


@pytest.mark.parametrize("text", ["3/3", "1", "-1/2", "0/0", "a/b", "1/2/3", ""])
def test_a_malformed_part_is_bad_usage(dprep, source, tmp_path, text):
    ran = dprep("tokenize", source, "-o", tmp_path, *FLAGS, f"--part={text}")
    assert (ran.code, "I from 0" in ran.err, os.listdir(tmp_path)) == (2, True, [])


@pytest.mark.parametrize(
    ("array", "part"),
    [
        ({"ID": 4, "COUNT": 5, "MIN": 0, "MAX": 4, "STEP": 1}, (4, 5)),
        ({"ID": 14, "COUNT": 3, "MIN": 10, "MAX": 18, "STEP": 4}, (1, 3)),
        ({"ID": 7, "COUNT": 1, "MIN": 7, "MAX": 7, "STEP": 1}, (0, 1)),
        ({"ID": 2, "COUNT": 3, "MIN": 1, "MAX": 9, "STEP": 1}, "not evenly spaced"),
        ({}, "needs a Slurm array"),
    ],
)
def test_slurms_array_variables(monkeypatch, array, part):
    variables = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in array.items()}
    monkeypatch.setattr(os, "environ", variables)
    if isinstance(part, str):
        with pytest.raises(UsageError, match=part):
            JobPart.parse("auto")
    else:
        assert JobPart.parse("auto") == part
