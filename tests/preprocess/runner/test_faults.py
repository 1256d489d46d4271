"""However a job is stopped, nothing passes for finished, and the same command completes it."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from dprep.formats import storage
from dprep.formats.errors import DprepError, StorageError
from dprep.preprocess import inspect, tokenize
from tests.support import DPREP, jsonl, prose, visible_files, write

pytestmark = pytest.mark.slow

PATIENCE = 60


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    source = write(folder / "in.jsonl", jsonl(prose(2000)) * 60)
    shards = tokenize(source, folder / "clean", tokenizer="bytes", shard_size="100kB").shards
    return source, visible_files(folder / "clean"), shards


def start(source, out, workers, **popen):
    flags = ["--tokenizer", "bytes", "--shard-size", "100kB", "--workers", str(workers)]
    return subprocess.Popen(
        [*DPREP, "tokenize", source, "-o", out, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, which a child would inherit.
        **{"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)} | popen,
    )


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_resumes(corpus, out):
    source, expected, shards = corpus
    with pytest.raises(DprepError, match="unfinished"):
        inspect(out)
    done = len(list(out.glob(".dprep/receipts/*")))
    assert tokenize(source, out, tokenizer="bytes", shard_size="100kB").tasks_run == shards - done
    assert visible_files(out) == expected
    assert not (out / ".dprep/staging").exists()


STOPS = {
    "kill -9": (lambda job, workers: job.kill(), -signal.SIGKILL, ""),
    "ctrl-c": (lambda job, workers: os.killpg(job.pid, signal.SIGINT), 130, "interrupted"),
    "dead worker": (lambda job, workers: workers[0].kill(), 1, "died (signal 9"),
}


@pytest.mark.parametrize(
    ("stop", "cores"), [("kill -9", 2), ("ctrl-c", 2), *((stop, 8) for stop in STOPS)]
)
def test_a_stopped_job_resumes(corpus, tmp_path, stop, cores):
    action, code, message = STOPS[stop]
    job = start(corpus[0], tmp_path, cores)
    wait_for((tmp_path / "shard-00004.idx").exists)
    workers = psutil.Process(job.pid).children()
    assert len(workers) == (2 if cores == 8 else 0)
    action(job, workers)
    # The pipes close only when every worker has gone too.
    _, errors = job.communicate(timeout=PATIENCE)
    assert job.returncode == code
    assert message in errors
    assert "Traceback" not in errors
    assert_resumes(corpus, tmp_path)


@pytest.mark.parametrize("cores", [2, 8])
def test_a_write_that_the_system_refuses(corpus, tmp_path, cores):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    job = start(corpus[0], tmp_path, cores, preexec_fn=limit)
    _, errors = job.communicate(timeout=PATIENCE)
    assert job.returncode == 1
    assert ".bin: File too large" in errors
    assert_resumes(corpus, tmp_path)


def test_two_runs_at_once_both_succeed(corpus, tmp_path):
    for job in [start(corpus[0], tmp_path, 2) for _ in range(2)]:
        job.communicate(timeout=PATIENCE)
        assert job.returncode == 0
    assert visible_files(tmp_path) == corpus[1]


def test_a_full_disk_at_every_step_of_replacing_an_output(tmp_path, monkeypatch):
    source = write(tmp_path / "in.jsonl", jsonl(prose(20)) + b"{bad\n")
    options = {"tokenizer": "bytes", "on_error": "skip", "overwrite": True, "workers": 1}
    tokenize(source, tmp_path / "old", shard_size=700, eos=False, **options)
    tokenize(source, tmp_path / "new", shard_size=1500, **options)
    whole = [visible_files(tmp_path / name) for name in ("old", "new")]
    explained = storage.explained

    for failing in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(failing))
        steps = itertools.count()

        def full(action, path, steps=steps, failing=failing):
            if action != "read" and next(steps) == failing:
                with explained(action, path):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return explained(action, path)

        with monkeypatch.context() as patch:
            for module in (storage.local, storage.staged):
                patch.setattr(module, "explained", full)
            try:
                tokenize(source, out, shard_size=1500, **options)
                break
            except StorageError as error:
                message = str(error)
        assert "Free some space" in message
        assert not (out / "manifest.json").exists() or visible_files(out) in whole
        tokenize(source, out, shard_size=1500, **options)
        assert visible_files(out) == whole[1]
    assert failing > 50
