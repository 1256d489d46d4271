"""The local engine: a few cores share one process, and more cores run tasks side by side."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.connection import Pipe, wait
from queue import SimpleQueue
from threading import Event
from typing import Any

import msgspec

from dprep.formats.errors import DprepError
from dprep.preprocess.runner.job import RunOptions, Stage
from dprep.preprocess.runner.task import JobFolder, Task, execute
from dprep.preprocess.runner.threads import Threads
from dprep.preprocess.runner.worker import Advanced, Failed, Reply, TaskMessage

# Ctrl-C is the parent's to handle, from before the worker's slow imports.
_WORKER_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from dprep.preprocess.runner.process import tune
tune()
from dprep.preprocess.runner.worker import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""


def share_cores(stage: Stage[Any], tasks: int, options: RunOptions) -> list[int]:
    """How many threads each process gets."""
    cores = options.cores()
    processes = max(1, min(tasks, math.ceil(cores / stage.threads_per_task)))
    processes = max(1, min(processes, options.memory_allowed() // max(1, stage.memory_per_task)))
    if options.memory:
        cores = min(cores, processes * stage.threads_per_task)
    return [len(range(process, cores, processes)) for process in range(processes)]


class LocalEngine:
    def __init__(self, options: RunOptions) -> None:
        self._options = options

    def run(
        self,
        stage: Stage[Any],
        tasks: Sequence[Task[Any]],
        folder: JobFolder,
        advance: Callable[[int], None],
    ) -> Generator[Task[Any], None, None]:
        shares = share_cores(stage, len(tasks), self._options)
        if len(shares) > 1:
            return _run_in_workers(tasks, folder, shares, advance)
        if stage.tasks_at_once > 1:
            return _run_in_threads(tasks, folder, stage.tasks_at_once, advance)
        return _run_in_turn(tasks, folder, shares[0], advance)

    def close(self) -> None:
        """Its workers end with their stage."""


def _run_in_turn(
    tasks: Sequence[Task[Any]], folder: JobFolder, cores: int, advance: Callable[[int], None]
) -> Generator[Task[Any], None, None]:
    with closing(Threads(cores)) as threads:
        for task in tasks:
            execute(task, folder, threads, advance)
            yield task


def _run_in_workers(
    tasks: Sequence[Task[Any]], folder: JobFolder, shares: list[int], advance: Callable[[int], None]
) -> Generator[Task[Any], None, None]:
    waiting = iter(tasks)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker(share))) for share in shares]
        for worker in workers:
            worker.take(next(waiting, None), folder)
        while busy := [worker for worker in workers if worker.task]:
            ready = wait([worker.connection for worker in busy])
            for worker in busy:
                if worker.connection in ready and (done := worker.hear(advance)):
                    worker.take(next(waiting, None), folder)
                    yield done


def _run_in_threads(
    tasks: Sequence[Task[Any]], folder: JobFolder, at_once: int, advance: Callable[[int], None]
) -> Generator[Task[Any], None, None]:
    """Side by side, without the second that it takes to start a worker."""
    events, stopped = SimpleQueue[int | Future[Task[Any]]](), Event()

    def report(amount: int) -> None:
        if stopped.is_set():
            raise CancelledError
        events.put(amount)

    def run(task: Task[Any]) -> Task[Any]:
        with closing(Threads(1)) as threads:
            execute(task, folder, threads, report)
        return task

    pool = ThreadPoolExecutor(at_once)
    try:
        for task in tasks:
            pool.submit(run, task).add_done_callback(events.put)
        for _ in tasks:
            while isinstance(event := events.get(), int):
                advance(event)
            yield event.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


class _Worker:
    def __init__(self, threads: int) -> None:
        self.task: Task[Any] | None = None
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM, str(theirs.fileno()), str(threads)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )

    def take(self, task: Task[Any] | None, folder: JobFolder) -> None:
        self.task = task
        if task:
            try:
                self.connection.send_bytes(TaskMessage.encode(task, folder))
            except OSError:
                raise self._died() from None

    def hear(self, advance: Callable[[int], None]) -> Task[Any] | None:
        """Handle one reply, and return the task if it is finished."""
        try:
            reply: Reply = msgspec.msgpack.decode(self.connection.recv_bytes(), type=Reply)
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(reply, Failed):
            raise reply.error()
        if isinstance(reply, Advanced):
            advance(reply.amount)
            return None
        return self.task

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self.connection.close()

    def _died(self) -> DprepError:
        assert self.task
        self._process.kill()
        code = self._process.wait()
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return DprepError(
            f"the worker for {self.task.name} died ({how})",
            "Run the same command to resume. If memory ran out, lower --workers.",
        )
