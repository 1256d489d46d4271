"""Timing whole processes, in turns, so that a noisy machine treats them all alike."""

import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.warm import warm_memory

DPREP = [str(Path(sys.executable).with_name("dprep"))]


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


@dataclass
class Case:
    name: str
    command: Sequence[object]
    output: Path | None = None
    """Removed before each run, outside the timing."""
    rounds: int | None = None
    runs: list[Run] = field(default_factory=list)

    @property
    def best(self) -> Run:
        return min(self.runs, key=lambda run: run.seconds)

    @property
    def median_seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    @property
    def peak_mb(self) -> float:
        return max(run.peak_mb for run in self.runs)

    def clear(self) -> None:
        if self.output:
            shutil.rmtree(self.output, ignore_errors=True)


def python(module: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", module, *arguments]


def measure(command: Sequence[object]) -> Run:
    """Peak memory is that of the largest process, or of the whole tree if that is more."""
    finished, peaks = threading.Event(), []

    def watch(root: psutil.Process) -> None:
        while not finished.wait(0.2):
            with suppress(psutil.Error, OSError):
                tree = sum(p.memory_info().rss for p in [root, *root.children(True)])
                peaks.append(max(tree, _own_peak(root.pid)))

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=stdout, stderr=stderr)
        threading.Thread(target=watch, args=[psutil.Process(process.pid)], daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        finished.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{process.args} failed:\n{stderr.read()}")
        # A child's `ru_maxrss` starts at its parent's peak, so up to there it says nothing.
        if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss or not peaks:
            peaks.append(usage.ru_maxrss * 1024)
        return Run(seconds, usage.ru_utime + usage.ru_stime, max(peaks) / 1e6, stdout.read())


def _own_peak(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def run_in_turns(cases: Sequence[Case], rounds: int) -> None:
    with warm_memory():
        for turn in range(rounds):
            for case in cases:
                if turn < (case.rounds or rounds):
                    case.clear()
                    case.runs.append(measure(case.command))
                    print(f"{case.name}: {case.runs[-1].seconds:.2f} s", file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def print_cases(cases: Sequence[Case]) -> None:
    print_table(
        ["Case", "Runs", "Best s", "Median s", "Cores busy", "Peak MB"],
        [
            [
                case.name,
                len(case.runs),
                f"{case.best.seconds:.2f}",
                f"{case.median_seconds:.2f}",
                f"{case.best.cpu_seconds / case.best.seconds:.2f}",
                f"{case.peak_mb:.0f}",
            ]
            for case in cases
        ],
    )
