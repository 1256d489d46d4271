"""The Ray engine: each task is a Ray task, which Ray runs again if its worker or node dies."""

import gc
import socket
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import DprepError, OutputError
from dprep.formats.manifest import Output
from dprep.formats.storage import redact
from dprep.preprocess.runner.job import PROCESS_BYTES, RunOptions, Stage
from dprep.preprocess.runner.ray_cluster import connected
from dprep.preprocess.runner.task import JobFolder, Task
from dprep.preprocess.runner.threads import Threads
from dprep.preprocess.runner.worker import Failed, Reply, TaskMessage

RETRIES = 3

# More than can run, so that no core waits and an autoscaler sees the demand. Not all of them,
# since each message holds a tokenizer.
_QUEUED_PER_SLOT, _LEAST_QUEUED = 2, 16
_PATIENCE_SECONDS = 60
_INSTALL_CURE = "Install the same dprep, with the same extras, on every node."


class _Request(NamedTuple):
    cores: int
    memory: int
    at_once: int
    """How many such tasks Ray is given at a time."""


class RayEngine:
    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._stack = ExitStack()
        self._ray = self._stack.enter_context(connected(options.ray_address, options.workers))
        self._remote = self._ray.remote(max_retries=RETRIES)(_run_message)
        self._version = version("dprep")

    def run(
        self,
        stage: Stage[Any],
        tasks: Sequence[Task[Any]],
        folder: JobFolder,
        advance: Callable[[int], None],
    ) -> Generator[Task[Any], None, None]:
        waiting, running = deque(tasks), dict[Any, Task[Any]]()
        memory = max(stage.memory_per_task, PROCESS_BYTES + max(task.memory for task in tasks))
        try:
            while waiting or running:
                if waiting:  # anew each time, as the cluster may grow
                    request = self._request(stage.threads_per_task, memory)
                while waiting and len(running) < request.at_once:
                    task = waiting.popleft()
                    running[self._submit(task, folder, request)] = task
                done, _ = self._ray.wait(list(running), timeout=_PATIENCE_SECONDS)
                if not done and not self._ray.cluster_resources().get("CPU"):
                    self._options.progress.note("waiting for the Ray cluster to get a CPU")
                for promise in done:
                    self._hear(promise, task := running.pop(promise))
                    advance(task.size)
                    yield task
        except self._ray.exceptions.RayError as error:
            raise DprepError(
                f"the Ray cluster failed: {_gist(error)}", "Run the same command to resume."
            ) from error
        finally:
            for promise in running:
                with suppress(Exception):  # the cluster may be what failed
                    self._ray.cancel(promise, force=True)

    def close(self) -> None:
        self._stack.close()

    def _request(self, cores: int, memory: int) -> _Request:
        """Never more than the largest node has, or Ray would wait for ever."""
        alive = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        nodes = [(int(n["CPU"]), int(n.get("memory", 0))) for n in alive if n.get("CPU", 0) >= 1]
        limit = self._options.workers
        cores = min(cores, limit or cores)
        if nodes:
            memory = min(memory, max(held for _, held in nodes))
            cores = min(cores, max(count for count, held in nodes if held >= memory))
        slots = sum(count // cores for count, _ in nodes)
        at_once = limit // cores if limit else max(_QUEUED_PER_SLOT * slots, _LEAST_QUEUED)
        return _Request(cores, memory // MIB * MIB, at_once)

    def _submit(self, task: Task[Any], folder: JobFolder, request: _Request) -> Any:
        placed = self._remote.options(
            name=f"dprep {task.name}", num_cpus=request.cores, memory=request.memory
        )
        return placed.remote(TaskMessage.encode(task, folder), request.cores, self._version)

    def _hear(self, promise: Any, task: Task[Any]) -> None:
        errors = self._ray.exceptions
        try:
            reply: Reply = msgspec.msgpack.decode(self._ray.get(promise), type=Reply)
        except errors.RayTaskError as error:
            # `_run_message` returns its own failures, so it cannot have loaded.
            reason = redact(str(error).strip().splitlines()[-1])
            raise DprepError(f"a Ray worker cannot load dprep: {reason}", _INSTALL_CURE) from error
        except errors.RayError as error:
            raise DprepError(
                f"Ray gave up on {task.name}, which it tries {RETRIES + 1} times: {_gist(error)}",
                "Run the same command to resume. If memory ran out, lower --workers or --memory.",
            ) from error
        if isinstance(reply, Failed):
            raise reply.error()


def _gist(error: Exception) -> str:
    return redact(str(error).strip().partition("\n")[0])


def _run_message(message: bytes, cores: int, driver_version: str) -> bytes:
    """On a worker. A failure is returned, so that Ray neither retries nor rewords it."""
    reply: Reply
    gc.set_threshold(100_000)  # as in dprep's own processes
    try:
        if (own := version("dprep")) != driver_version:
            raise DprepError(f"a Ray worker has dprep {own}, not {driver_version}", _INSTALL_CURE)
        decoded = msgspec.msgpack.decode(message, type=TaskMessage)
        _require_shared(decoded.folder.output)
        reply = decoded.run(_threads(cores), lambda amount: None)
    except DprepError as error:
        reply = Failed.of(error)
    return msgspec.msgpack.encode(reply)


def _require_shared(output: Output) -> None:
    if storage.stat(output.plan_path) is None:
        raise OutputError(
            f"the Ray worker on {socket.gethostname()} cannot see {output.folder}",
            "Put the inputs and the output where every node finds them: on a shared file system "
            "under the same path, or in an object store.",
        )


@cache
def _threads(count: int) -> Threads:
    return Threads(count)
