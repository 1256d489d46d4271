"""Results go to stdout, and everything else to stderr. Users' text is only ever shown as text."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

from dprep.formats.base.units import UNLIMITED, count_of, format_size
from dprep.formats.errors import DprepError, harmless
from dprep.preprocess.runner.progress import Progress

if TYPE_CHECKING:
    from dprep.preprocess.runner.parts import Remaining
    from dprep.preprocess.runner.run import StagePreview

_LOG_SECONDS = 15
_PARTS_SHOWN = 20


def show(text: str, stream: TextIO | None = None) -> None:
    _print(harmless(text), stream or sys.stdout)


def show_highlighted(text: str, spans: Iterable[tuple[int, int]]) -> None:
    """The spans go between brackets, and on a terminal in colour too."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opening, closing = ("\x1b[1;32m⟦", "⟧\x1b[0m") if coloured else ("⟦", "⟧")
    parts: list[str] = []
    last = 0
    for start, end in spans:
        parts += harmless(text[last:start]), opening, harmless(text[start:end]), closing
        last = end
    _print("".join([*parts, harmless(text[last:])]), sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    # A job must not die because nobody reads its progress any more.
    with suppress(OSError) if stream is sys.stderr else nullcontext():
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def table(rows: Iterable[tuple[str, object]]) -> str:
    """Labels and values in two columns. Rows without a value are left out."""
    shown = [(label, f"{v:,}" if type(v) is int else v) for label, v in rows if v is not None]
    width = max(len(label) for label, _ in shown)
    return "\n".join(f"  {label:<{width}}  {value}" for label, value in shown)


def share_of(part: int | None, whole: int) -> str | None:
    return None if part is None else f"{part:,} ({part / max(1, whole):.0%})"


def columns(rows: Iterable[Iterable[object]], left: int = 1) -> str:
    """Names on the left, and figures to the right."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    return "\n".join(
        "".join(
            f"  {fit(cell, n)}" for fit, cell, n in zip(aligns, row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def stage_rows(stages: Iterable["StagePreview"]) -> list[tuple[str, object]]:
    return [
        (
            stage.name,
            f"{count_of(stage.tasks, 'task')}, {stage.done:,} done; "
            f"{stage.processes} at a time on {count_of(stage.threads, 'core')}",
        )
        for stage in stages
    ]


def nanotron_row(tokenizer: str | None) -> tuple[str, object]:
    return "nanotron", tokenizer and f"set tokenizer_name_or_path: {tokenizer}"


def cache_title(path: str, *, built: bool, kept: bool) -> str:
    return f"{'Built' if built else 'Cached:' if kept else 'Would build'} {path}"


def describe_disk(needed: int, free: int) -> str:
    room = " in the bucket" if free == UNLIMITED else f", {format_size(free)} free"
    return f"about {format_size(needed)} needed{room}"


def describe_remaining(path: str, left: "Remaining") -> str:
    """What a command says when its `--part` is done and the job is not."""
    owners = ", ".join(map(str, left.parts[:_PARTS_SHOWN]))
    if (more := len(left.parts) - _PARTS_SHOWN) > 0:
        owners += f" and {more:,} more"
    rounds = f"run all the parts up to {left.rounds} more times, one round after another"
    rows = [
        ("remaining", count_of(left.tasks, f"{left.stage} task")),
        ("for parts" if len(left.parts) > 1 else "for part", owners),
        ("rounds", rounds if left.rounds > 1 else None),
    ]
    ran = count_of(left.tasks_run, "task")
    return f"Part {left.part} ran {ran}, and {path} is not complete yet\n{table(rows)}"


@dataclass(frozen=True)
class Console:
    as_json: bool = False
    quiet: bool = False
    _warned: set[str] = field(default_factory=set)

    @property
    def prints_text(self) -> bool:
        return not (self.as_json or self.quiet)

    def progress(self) -> Progress:
        kind = _Quiet if self.quiet else _Bar if sys.stderr.isatty() else _Log
        return kind(self)

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            show(f"warning: {warning}", sys.stderr)

    def result(self, report: object, text: str, warnings: Iterable[str] = ()) -> None:
        if self.as_json:
            _show_json(report)
        elif not self.quiet:
            show(text)
        for warning in warnings:
            self.warn(warning)

    def findings(self, findings: Iterable[str]) -> None:
        for finding in findings:
            show(f"error: {finding}", sys.stderr)

    def fail(self, error: DprepError) -> None:
        show(f"error: {error}", sys.stderr)
        if self.as_json:
            _show_json({"complete": False, "error": error.message, "cure": error.cure})


def _show_json(report: object) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(report)), flush=True)


class _Quiet(Progress):
    def __init__(self, console: Console) -> None:
        self._console = console

    def warn(self, warning: str) -> None:
        self._console.warn(warning)


class _Log(_Quiet):
    """A line now and then, for a log file."""

    def start(self, stage: str, total: int, done: int) -> None:
        self._stage, self._total, self._done, self._done_before = stage, total, done, done
        self._started = self._last_line = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) - self._last_line >= _LOG_SECONDS and amount:
            self._last_line = now
            rate = (self._done - self._done_before) / (now - self._started)
            minutes = (self._total - self._done) / rate / 60
            self.note(
                f"{self._stage}: {self._done / self._total:.0%} of {format_size(self._total)}, "
                f"{format_size(rate)}/s, {minutes:,.1f} min left"
            )

    def note(self, message: str) -> None:
        show(message, sys.stderr)


class _Bar(_Log):
    _bar: Any = None

    def start(self, stage: str, total: int, done: int) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc=stage, total=total, initial=done, unit="B", unit_scale=True, leave=False
        )

    def advance(self, amount: int) -> None:
        self._bar.update(amount)

    def finish(self) -> None:
        self._bar.close()
