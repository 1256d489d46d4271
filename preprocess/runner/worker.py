"""A worker process, and the messages that it trades with its parent. Nothing is pickled."""

import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import msgspec
from msgspec import Raw, Struct

from dprep.formats import errors
from dprep.preprocess.runner.task import JobFolder, Task, execute
from dprep.preprocess.runner.threads import Threads


class TaskMessage(Struct):
    folder: JobFolder
    task_type: str
    task: Raw

    @classmethod
    def encode(cls, task: Task[Any], folder: JobFolder) -> bytes:
        task_type = f"{type(task).__module__}:{type(task).__qualname__}"
        return msgspec.msgpack.encode(cls(folder, task_type, Raw(msgspec.msgpack.encode(task))))

    def run(self, threads: Threads, advance: Callable[[int], None]) -> "Finished | Failed":
        try:
            task = msgspec.msgpack.decode(self.task, type=pkgutil.resolve_name(self.task_type))
            execute(task, self.folder, threads, advance)
        except Exception as error:
            return Failed.of(error)
        return Finished()


class Advanced(Struct, tag=True):
    amount: int


class Finished(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    kind: str
    message: str
    cure: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        if isinstance(error, errors.DprepError):
            return cls(type(error).__name__, error.message, error.cure)
        if isinstance(error, MemoryError):
            return cls("", "a worker ran out of memory", "Lower --workers, and run it again.")
        return cls("", "a worker met a bug in dprep", "".join(traceback.format_exception(error)))

    def error(self) -> errors.DprepError:
        kind: type[errors.DprepError] = getattr(errors, self.kind, errors.DprepError)
        return kind(self.message, self.cure)


Reply = Advanced | Finished | Failed


def serve(descriptor: int, thread_count: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    parent, threads = Connection(descriptor), Threads(thread_count)

    def reply(message: Reply) -> None:
        parent.send_bytes(msgspec.msgpack.encode(message))

    try:
        while True:
            message = msgspec.msgpack.decode(parent.recv_bytes(), type=TaskMessage)
            reply(message.run(threads, lambda amount: reply(Advanced(amount))))
    except (EOFError, OSError):
        os._exit(1)


def _die_with_parent() -> NoReturn:
    # The parent never writes to this pipe, so the read ends only when the parent does.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
