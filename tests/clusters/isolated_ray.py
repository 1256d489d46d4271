"""Jobs on a real Ray cluster of two nodes give the bytes and the errors of one process."""

import os
import sys
import threading
import time
from contextlib import suppress

import pytest

from tests import isolation

if not isolation.is_inside():
    pytest.skip("test_isolated.py runs this in a namespace", allow_module_level=True)

import psutil
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

from dprep.formats.errors import InputError, OutputError
from dprep.formats.manifest import Output, Recipe
from dprep.preprocess import Progress, convert, convert_criteo, tokenize
from dprep.preprocess.runner.job import Job, RunOptions, Stage
from dprep.preprocess.runner.ray_cluster import connected
from dprep.preprocess.runner.ray_engine import RayEngine
from dprep.preprocess.runner.run import run_job
from dprep.preprocess.runner.task import JobFolder, Task
from tests.criteo_support import write_days
from tests.support import ROOT, jsonl, prose, visible_files, write

GB = 10**9


class Requested(Task[dict[str, float]], frozen=True):
    def run(self, context) -> dict[str, float]:
        return ray.get_runtime_context().get_assigned_resources()


class Process(Task[int], frozen=True):
    def run(self, context) -> int:
        return os.getpid()


class Nothing(Task[int], frozen=True):
    def run(self, context) -> int:
        return 0


@pytest.fixture(scope="module", autouse=True)
def few_daemons():
    """Each is an interpreter to start, and no task needs them."""
    with pytest.MonkeyPatch.context() as patch:
        for daemon in ("api_server", "monitor", "log_monitor"):
            patch.setattr(Node, f"start_{daemon}", lambda *arguments, **options: None)
        patch.setenv("PYTHONPATH", str(ROOT))  # for the tasks that this file defines
        yield


def job_of(stage, folder):
    recipe = Recipe(job="test", algorithm=1, options={}, inputs=[])
    return Job(recipe, Output(str(folder)), [stage], Nothing(name="summary", outputs=()))


def test_a_cluster_that_dprep_starts_serves_the_job_and_ends_with_it(tmp_path):
    seen = []

    def look(result):
        [raylet] = (p for p in psutil.Process().children() if p.name() == "raylet")
        [worker] = (p for p in raylet.children() if p.pid == result)
        seen.extend([raylet, raylet.environ()["HOME"], worker.nice()])

    stage = Stage("run", [Process(name="run", outputs=())], watch=look)
    run_job(job_of(stage, tmp_path), RunOptions(engine="ray", workers=1))
    raylet, home, niceness = seen
    assert ("dprep-ray-" in home, niceness) == (True, os.nice(0))
    assert os.path.exists(os.environ["AWS_CONFIG_FILE"]), "the real home lost its files"
    assert not raylet.is_running() or raylet.status() == psutil.STATUS_ZOMBIE


def test_a_cluster_that_dprep_starts_reports_nothing(monkeypatch):
    """Nothing is started here, since the namespace's own setting would hide dprep's."""
    seen = []

    def init(**settings):
        config = os.path.expanduser("~/ray_bootstrap_config.yaml")
        seen.extend([os.environ["RAY_USAGE_STATS_ENABLED"], os.path.isfile(config)])

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.setenv("HOME", "/nonexistent")
    RayEngine(RunOptions(engine="ray")).close()
    assert seen == ["0", True]
    assert "RAY_USAGE_STATS_ENABLED" not in os.environ


@pytest.mark.parametrize(
    ("flags", "installed", "code", "message"),
    [
        ("--engine ray --ray-address 127.0.0.1:9", True, 1, "no Ray cluster answers at 127.0.0.1"),
        ("--ray-address 127.0.0.1:9", True, 2, "needs --engine ray"),
        ("--engine ray", False, 1, "pip install '.[ray]'"),
    ],
)
def test_no_cluster_costs_no_output(dprep, tmp_path, monkeypatch, flags, installed, code, message):
    source, out = write(tmp_path / "in.jsonl", jsonl("a")), tmp_path / "out"
    tokenize(source, out, tokenizer="bytes")
    before = visible_files(out)
    if not installed:
        monkeypatch.setitem(sys.modules, "ray", None)
    ran = dprep("tokenize", source, "-o", out, "--tokenizer=bytes", "--overwrite", *flags.split())
    assert (ran.code, message in ran.err, visible_files(out)) == (code, True, before)


@pytest.fixture(scope="module")
def cluster():
    settings = {"worker_niceness": os.nice(0), "enable_worker_prestart": False}
    node = {"num_cpus": 1, "memory": 2 * GB, "object_store_memory": GB // 10}
    head = node | {"include_dashboard": False, "_system_config": settings}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**node)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def connection(cluster):
    """Kept from one job to the next, and with it the workers."""
    with connected(cluster.address, None):
        yield
    assert not ray.is_initialized()


def tokenizer_file(path):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(prose(100), trainers.BpeTrainer(special_tokens=["<eos>"]))
    return write(path, tokenizer.to_str())


def test_two_nodes_and_a_worker_killed_midway(cluster, connection, tmp_path):
    source, out = write(tmp_path / "in.jsonl", jsonl(prose(2000)) * 16), tmp_path / "ray"
    tokenizer = tokenizer_file(tmp_path / "model/tokenizer.json")
    options = {"tokenizer": tokenizer, "eos_token": "<eos>", "shard_size": "200kB"}
    tokenize(source, tmp_path / "local", **options)
    raylets = [
        psutil.Process(n.all_processes["raylet"][0].process.pid) for n in cluster.list_all_nodes()
    ]
    done_meanwhile, finished = [], threading.Event()

    def is_writing(worker):
        return any("/staging/" in file.path for file in worker.open_files())

    def shards():
        return len(list(out.glob("*.idx")))

    def kill_a_worker_that_is_writing():
        while not finished.wait(0.002):
            for worker in (child for raylet in raylets for child in raylet.children()):
                with suppress(psutil.Error):
                    if is_writing(worker) and hold_and_kill(worker):
                        return

    def hold_and_kill(worker):
        """It holds its node's only CPU, so what is done meanwhile is done by the other node."""
        worker.suspend()
        if not is_writing(worker):
            worker.resume()
            return False
        before, deadline = shards(), time.monotonic() + 60
        while shards() < before + 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        done_meanwhile.append(shards() - before)
        worker.kill()
        return True

    class Bar(Progress):
        totals, done = (), 0

        def start(self, stage, total, done):
            tokenizer.unlink()  # the workers get it from the plan
            self.totals += (total,)

        def advance(self, amount):
            self.done += amount

    threading.Thread(target=kill_a_worker_that_is_writing, daemon=True).start()
    try:
        tokenize(source, out, engine="ray", progress=(bar := Bar()), **options)
    finally:
        finished.set()
    assert [count >= 2 for count in done_meanwhile] == [True]
    assert visible_files(out) == visible_files(tmp_path / "local")
    assert bar.totals == (bar.done,) == (source.stat().st_size,)
    assert not (out / ".dprep/staging").exists()


def test_criteos_stages(connection, tmp_path):
    days = write_days(tmp_path, [300, 100])
    convert_criteo(days, tmp_path / "local", shuffle=True, workers=1)
    convert_criteo(days, tmp_path / "ray", shuffle=True, engine="ray", workers=1)
    assert visible_files(tmp_path / "ray") == visible_files(tmp_path / "local")
    assert ray.is_initialized()


def test_converts_stages(connection, tmp_path):
    tokenize(write(tmp_path / "in.jsonl", jsonl(prose(600))), tmp_path / "in", tokenizer="bytes")
    options = {"format": "nanotron", "shuffle": True, "shard_size": "50kB", "workers": 1}
    for engine in ("local", "ray"):
        assert convert(tmp_path / "in", tmp_path / engine, engine=engine, **options).shards > 1
    assert visible_files(tmp_path / "ray") == visible_files(tmp_path / "local")


@pytest.mark.parametrize(
    ("cores", "memory", "given"), [(1, GB, GB), (64, 1000 * GB, 2 * GB)], ids=["fits", "too large"]
)
def test_tasks_ask_for_cores_and_memory_that_a_node_has(connection, tmp_path, cores, memory, given):
    seen = []
    stage = Stage("ask", [Requested(name="ask", outputs=())], cores, memory, seen.append)
    run_job(job_of(stage, tmp_path), RunOptions(engine="ray"))
    assert seen == [{"CPU": 1, "memory": pytest.approx(given, rel=0.01)}]


def test_a_worker_that_cannot_see_the_output(connection, tmp_path):
    task, site = Nothing(name="lost", outputs=()), JobFolder(Output(str(tmp_path / "unshared")), "")
    engine = RayEngine(RunOptions(engine="ray"))
    with pytest.raises(OutputError, match=r"(?s)cannot see .*unshared.*shared file system"):
        list(engine.run(Stage("lost", [task]), [task], site, print))


def test_a_bad_record_is_the_same_error_as_locally(connection, tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl(prose(700)) + b"{bad\n")
    errors = []
    for engine in ("local", "ray"):
        with pytest.raises(InputError, match=r"in\.jsonl, line 701") as failure:
            tokenize(source, tmp_path / engine, tokenizer="bytes", shard_size="50kB", engine=engine)
        errors.append(str(failure.value))
    assert errors[0] == errors[1]
