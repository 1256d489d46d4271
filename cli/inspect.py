"""`dprep inspect`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from dprep import preprocess
from dprep.cli import inspect_trace, options, speech
from dprep.cli.drawing import highlight
from dprep.cli.output import Printer, log
from dprep.cli.parsing import INPUT, PRINTING, count, flag
from dprep.formats.base.units import parse_count
from dprep.formats.errors import UsageError, excerpt

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.html.page import Shown
    from dprep.preprocess.inspecting.reports import DocumentReport
    from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport
    from dprep.preprocess.inspecting.trace.samples import StepsReport

VERIFYING, TRACING = "Verifying", "Tracing"


def command(
    path: Annotated[str, Argument(metavar="PATH", help="A file, folder, prefix, glob or config.")],
    tokenizer: Annotated[
        str | None, flag(INPUT, "The tokenizer, for inputs that do not say.", takes="NAME")
    ] = None,
    verify: Annotated[
        bool, flag(VERIFYING, "Read every byte, and exit 1 if anything is wrong.", "--verify")
    ] = False,
    deep: Annotated[
        bool,
        flag(VERIFYING, "Also find duplicates, and held-out text that is trained on.", "--deep"),
    ] = False,
    vocab_size: Annotated[
        int | None, count(VERIFYING, "The number that every id must be below.", least=1)
    ] = None,
    memory: Annotated[
        str | None,
        flag(VERIFYING, "Spill to disk to stay in this.", takes="SIZE", default="256MiB"),
    ] = None,
    doc: Annotated[
        int | None, count(TRACING, "Show document N, from 0, and where it came from.", least=0)
    ] = None,
    step: Annotated[
        str | None, flag(TRACING, "Show training step N, from 1, or steps N to M.", takes="N[:M]")
    ] = None,
    find: Annotated[
        str | None, flag(TRACING, "List the steps that train on a document.", takes="FILE:LINE")
    ] = None,
    rank: Annotated[
        int | None, count(TRACING, "Only this data-parallel rank's samples, from 0.", least=0)
    ] = None,
    world_size: Annotated[
        int | None, count(TRACING, "The number of data-parallel ranks.", least=1)
    ] = None,
    micro_batch_size: Annotated[
        int | None, count(TRACING, "The samples that a rank takes at a time.", least=1)
    ] = None,
    global_batch_size: Annotated[
        int | None, count(TRACING, "The samples in a step, for a Megatron cache.", least=1)
    ] = None,
    full: Annotated[
        bool, flag(PRINTING, "With --step in a terminal, show long documents whole.", "--full")
    ] = False,
    html: Annotated[
        str | None, flag(PRINTING, "Also write one page with charts.", takes="FILE")
    ] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Describe or verify training data, whoever wrote it.

    \b
    Examples:
      dprep inspect tokens/web --verify
      dprep inspect tokens/web --doc 12
      dprep inspect blend.yaml --step 410:412
      dprep inspect blend.yaml --find part-1.jsonl:207
      dprep inspect blend.yaml --html blend.html
    """
    printer, verify = Printer(json, quiet), verify or deep
    asked = {"--step": step, "--find": find, "--doc": doc, "--verify": verify or None}
    if len(questions := [name for name, value in asked.items() if value is not None]) > 1:
        raise UsageError(f"{' and '.join(questions)} are separate questions", "Ask one at a time.")
    ranks = {"rank": rank, "world_size": world_size, "micro_batch_size": micro_batch_size}
    batching = ranks | {"global_batch_size": global_batch_size}
    if step is None and find is None:
        for name in (n for n, value in (ranks if html else batching).items() if value is not None):
            raise UsageError(f"--{name.replace('_', '-')} goes with --step or --find")
    if html is not None:
        from dprep.preprocess.inspecting.html.page import page_path

        page_path(html, path)  # before hours of verifying

    shown: Shown
    errors: list[str] = []
    if step is not None:
        first, last = _step_range(step)
        shown = preprocess.inspect_steps(path, first, last, **batching, tokenizer=tokenizer)
        _show_steps(printer, shown, full=full or not sys.stdout.isatty())
    elif find is not None:
        shown = preprocess.find_steps(path, find, **batching)
        printer.result(shown, inspect_trace.describe_found, shown.warnings)
    elif doc is not None:
        shown = preprocess.inspect_document(path, doc, tokenizer=tokenizer)
        _show_document(printer, shown)
    else:
        from dprep.cli.inspect_reports import describe
        from dprep.preprocess.inspecting.unfinished import UnfinishedError

        try:
            shown = preprocess.inspect(
                path,
                verify=verify,
                deep=deep,
                tokenizer=tokenizer,
                vocab_size=vocab_size,
                memory=memory,
                progress=printer.progress(),
            )
            errors = shown.verify.findings if shown.verify else []
        except UnfinishedError as error:
            shown = error.report
            errors = [str(error), *(shown.verify.findings[1:] if shown.verify else ())]
        printer.result(shown, describe, shown.warnings)
        for message in errors:
            log(f"error: {message}")
    if html is not None:
        preprocess.write_page(shown, html, title=path, global_batch_size=global_batch_size)
        printer.progress().note(f"Wrote {html}")
    if errors:
        raise typer.Exit(1)


def _step_range(text: str) -> tuple[int, int]:
    start, colon, end = text.partition(":")
    first, last = parse_count(start), parse_count(end if colon else start)
    if first is None or last is None or max(first, last) >= 10**18:
        raise UsageError(f"--step {excerpt(text)}: expected N or N:M, such as 4100:4110")
    return first, last


def _show_steps(printer: Printer, report: "StepsReport | SpeechStepsReport", *, full: bool) -> None:
    from dprep.preprocess.inspecting.trace.samples import StepsReport

    if isinstance(report, StepsReport):
        printer.result(report, partial(inspect_trace.describe_steps, full=full), report.warnings)
    else:
        printer.result(report, speech.describe_steps)


def _show_document(printer: Printer, report: "DocumentReport") -> None:
    printer.result(report, inspect_trace.describe_document)
    if not (printer.as_json or printer.quiet):
        text = "(pass --tokenizer to see the text)" if report.text is None else report.text
        print(highlight(text, report.trained_spans or ()), flush=True)
