"""`dprep inspect`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dprep import preprocess
from dprep.cli import inspect_trace, options, speech
from dprep.cli.output import Console, share_of, show_highlighted, table
from dprep.formats.errors import UsageError, excerpt

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.recognise import Report
    from dprep.preprocess.inspecting.reports import DocumentReport
    from dprep.preprocess.inspecting.speech import SpeechStepsReport
    from dprep.preprocess.inspecting.trace import StepsReport
    from dprep.preprocess.page.page import Shown

_IDS_SHOWN = 32


def command(
    path: Annotated[str, Argument(metavar="PATH", help="A file, folder, prefix, glob or config.")],
    verify: Annotated[
        bool, Option("--verify", help="Read every byte, and exit 1 if anything is wrong.")
    ] = False,
    deep: Annotated[
        bool,
        Option("--deep", help="Verify, and find duplicates and held-out text that is trained on."),
    ] = False,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Spill to disk past this.", show_default="256MiB"),
    ] = None,
    doc: Annotated[
        int | None, Option(metavar="N", help="Show document N, from 0, and where it came from.")
    ] = None,
    step: Annotated[
        str | None, Option(metavar="N[:M]", help="Show training step N, from 1, or steps N to M.")
    ] = None,
    find: Annotated[
        str | None, Option(metavar="FILE:LINE", help="List the steps that train on a document.")
    ] = None,
    rank: Annotated[
        int | None, Option(metavar="N", help="Only this data-parallel rank's samples, from 0.")
    ] = None,
    world_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The number of data-parallel ranks.")
    ] = None,
    micro_batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The samples that a rank takes at a time.")
    ] = None,
    global_batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The samples in a step, for a Megatron cache.")
    ] = None,
    full: Annotated[
        bool, Option("--full", help="With --step in a terminal, show long documents whole.")
    ] = False,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Also write one page with charts.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The tokenizer, if dprep did not write the shards.")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The number that every id must be below.")
    ] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Describe or verify training data, whoever wrote it.

    \b
      dprep inspect tokens --verify
      dprep inspect blend.yaml --step 41200:41210
      dprep inspect blend.yaml --find web.jsonl:1207
      dprep inspect blend.yaml --html blend.html
      dprep inspect theirs/web_text_document --doc 12 --tokenizer openai-community/gpt2
    """
    console, verify = Console(json, quiet), verify or deep
    asked = {"--step": step, "--find": find, "--doc": doc, "--verify": verify or None}
    if len(questions := [flag for flag, value in asked.items() if value is not None]) > 1:
        raise UsageError(f"{' and '.join(questions)} are separate questions", "Ask one at a time.")
    ranks = {"rank": rank, "world_size": world_size, "micro_batch_size": micro_batch_size}
    batching = ranks | {"global_batch_size": global_batch_size}
    if step is None and find is None:
        for name in (n for n, value in (ranks if html else batching).items() if value is not None):
            raise UsageError(f"--{name.replace('_', '-')} goes with --step or --find")
    if html is not None:
        from dprep.preprocess.page.page import page_path

        page_path(html)  # before hours of verifying

    shown: Shown
    sound = True
    if step is not None:
        first, last = _step_range(step)
        shown = preprocess.inspect_steps(path, first, last, **batching, tokenizer=tokenizer)
        _show_steps(console, shown, full=full or not sys.stdout.isatty())
    elif find is not None:
        shown = preprocess.find_steps(path, find, **batching)
        console.result(shown, inspect_trace.describe_found(shown), shown.warnings)
    elif doc is not None:
        _show_document(
            console, shown := preprocess.inspect_document(path, doc, tokenizer=tokenizer)
        )
    else:
        from dprep.preprocess.inspecting.unfinished import UnfinishedError

        try:
            shown = preprocess.inspect(
                path,
                verify=verify,
                deep=deep,
                tokenizer=tokenizer,
                vocab_size=vocab_size,
                memory=memory,
                progress=console.progress(),
            )
            errors = shown.verify.findings if shown.verify else []
        except UnfinishedError as error:
            shown = error.report
            errors = [str(error), *(shown.verify.findings[1:] if shown.verify else ())]
        _show_report(console, shown, errors)
        sound = not errors
    if html is not None:
        preprocess.write_page(shown, html, title=path, global_batch_size=global_batch_size)
        console.progress().note(f"Wrote {html}")
    if not sound:
        raise typer.Exit(1)


def _step_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
        raise UsageError(f"--step {excerpt(text)}: expected N or N:M, such as 4100:4110")
    return int(match[1]), int(match[2] or match[1])


def _show_report(console: Console, report: "Report", errors: list[str]) -> None:
    from dprep.cli.inspect_reports import describe

    console.result(report, describe(report) if console.prints_text else "", report.warnings)
    console.findings(errors)


def _show_steps(console: Console, report: "StepsReport | SpeechStepsReport", *, full: bool) -> None:
    from dprep.preprocess.inspecting.trace import StepsReport

    if isinstance(report, StepsReport):
        text = inspect_trace.describe_steps(report, full=full) if console.prints_text else ""
        console.result(report, text, report.warnings)
    else:
        console.result(report, speech.describe_steps(report))


def _show_document(console: Console, document: "DocumentReport") -> None:
    text = _describe_document(document)
    if console.prints_text and document.trained_spans:
        head = len(text) - len(document.text or "")
        show_highlighted(text, [(head + a, head + b) for a, b in document.trained_spans])
    else:
        console.result(document, text)


def _trained(report: "DocumentReport") -> str | None:
    if (mask := report.loss_mask) is None:
        return None
    shown = ", shown as ⟦text⟧" if report.trained_spans else ""
    return f"{share_of(sum(mask), len(mask))}{shown}"


def _describe_document(report: "DocumentReport") -> str:
    ids = [str(token_id) for token_id in report.ids]
    if report.text is not None and len(ids) > _IDS_SHOWN:
        ids[_IDS_SHOWN - 4 : -4] = ["..."]
    rows = [
        ("source", report.file and f"{report.file}, {report.numbering} {report.line}"),
        ("shard", f"{report.shard}, document {report.document_in_shard}"),
        ("tokens", len(report.ids)),
        ("trained", _trained(report)),
        ("ids", " ".join(ids)),
    ]
    text = "(pass --tokenizer to see the text)" if report.text is None else report.text
    return f"Document {report.document}\n{table(rows)}\n\n{text}"
