"""Rendering holds Python's lock, so threads that would queue for it each get a process."""

import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from msgspec import msgpack

from dprep.formats.errors import DprepError
from dprep.preprocess.tokenizer.chat.records import RecordRenderer, RenderedBatch
from dprep.preprocess.tokenizer.chat.settings import ChatSettings

# The process ends when the parent's end of the pipe closes.
_PROGRAM = f"""
import sys
from dprep.preprocess.runner.process import tune
tune()
from {__name__} import serve
serve(int(sys.argv[1]))
"""


class ParallelRenderer:
    """One thread alone renders in this process. A thread's process ends with the thread."""

    def __init__(self, settings: ChatSettings, special_pattern: str, normalises: bool) -> None:
        setup = settings, special_pattern, normalises
        self._own, self._setup = RecordRenderer(*setup), msgpack.encode(setup)
        self._busy = threading.Lock()
        self._local, self._running = threading.local(), weakref.WeakSet[_Process]()

    def render(self, records: list[str]) -> RenderedBatch:
        if not self._running and self._busy.acquire(blocking=False):
            try:
                return self._own.render(records)
            finally:
                self._busy.release()
        if not hasattr(self._local, "process"):
            self._local.process = _Process(self._setup)
            self._running.add(self._local.process)
        process: _Process = self._local.process
        return process.render(records) or self._own.render(records)


class _Process:
    def __init__(self, setup: bytes) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        weakref.finalize(self, _end, process, self._connection)
        self._unsent = [setup]

    def render(self, records: list[str]) -> RenderedBatch | None:
        """None after an error that ends the job, which the caller then meets for itself."""
        messages, self._unsent = [*self._unsent, msgpack.encode(records)], []
        try:
            for message in messages:
                self._connection.send_bytes(message)
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise DprepError(
                "a process that renders conversations died",
                "Run the same command to resume. If memory ran out, lower --workers.",
            ) from None
        return msgpack.decode(reply, type=RenderedBatch) if reply else None


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def serve(descriptor: int) -> None:
    with suppress(EOFError, OSError), Connection(descriptor) as parent:
        renderer = RecordRenderer(
            *msgpack.decode(parent.recv_bytes(), type=tuple[ChatSettings, str, bool])
        )
        while True:
            records, reply = msgpack.decode(parent.recv_bytes()), b""
            with suppress(DprepError, MemoryError):
                reply = msgpack.encode(renderer.render(records))
            parent.send_bytes(reply)
