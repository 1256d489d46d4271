"""`dprep inspect`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dprep import preprocess
from dprep.cli import blend, criteo, options, speech
from dprep.cli.output import Console, share_of, show_highlighted, table
from dprep.formats.errors import UsageError, excerpt

if TYPE_CHECKING:
    from dprep.preprocess.blending.report import BlendReport
    from dprep.preprocess.inspecting.criteo import CriteoReport
    from dprep.preprocess.inspecting.reports import DocumentReport, Lengths, TokensReport
    from dprep.preprocess.speech.report import SpeechReport

_BAR_WIDTH = 40
_IDS_SHOWN = 32


def command(
    path: Annotated[str, Argument(metavar="PATH", help="Shards, or a blend's config or folder.")],
    verify: Annotated[
        bool, Option("--verify", help="Read every byte, and exit 1 if anything is wrong.")
    ] = False,
    doc: Annotated[
        int | None, Option(metavar="N", help="Show document N, from 0, and where it came from.")
    ] = None,
    step: Annotated[
        str | None, Option(metavar="N[:M]", help="Show training step N, from 1, or steps N to M.")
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
    """Describe or verify a built blend or speech plan, or shards, whoever wrote them.

    \b
      dprep inspect tokens --verify
      dprep inspect theirs/web_text_document --doc 12 --tokenizer openai-community/gpt2
    """
    console = Console(json, quiet)
    if step is not None:
        if verify or doc is not None:
            raise UsageError("--step is a question of its own", "Ask one at a time.")
        steps = preprocess.inspect_steps(path, *_step_range(step))
        console.result(steps, speech.describe_steps(steps))
        return
    if doc is not None:
        if verify:
            raise UsageError("--doc and --verify are separate questions", "Ask one at a time.")
        document = preprocess.inspect_document(path, doc, tokenizer=tokenizer)
        if json or quiet or not document.trained_spans:
            console.result(document, _describe_document(document))
        else:
            head = len(text := _describe_document(document)) - len(document.text or "")
            show_highlighted(text, [(head + a, head + b) for a, b in document.trained_spans])
        return
    report = preprocess.inspect(
        path, verify=verify, tokenizer=tokenizer, vocab_size=vocab_size, progress=console.progress()
    )
    console.result(report, _describe(report), report.warnings)
    if report.verify and not report.verify.ok:
        console.findings(report.verify.findings)
        raise typer.Exit(1)


def _step_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
        raise UsageError(f"--step {excerpt(text)}: expected N or N:M, such as 4100:4110")
    return int(match[1]), int(match[2] or match[1])


def _describe(report: "TokensReport | BlendReport | CriteoReport | SpeechReport") -> str:
    from dprep.preprocess.inspecting.criteo import CriteoReport
    from dprep.preprocess.inspecting.reports import TokensReport
    from dprep.preprocess.speech.report import SpeechReport

    if report.verify and not report.verify.ok:
        return f"{report.path} is damaged"
    if isinstance(report, TokensReport):
        return _describe_tokens(report)
    if isinstance(report, CriteoReport):
        return criteo.describe_inspection(report)
    if isinstance(report, SpeechReport):
        return speech.describe(f"{report.path} (speech plan)", report)
    return blend.describe(f"{report.path} (blend)", report)


def _describe_tokens(report: "TokensReport") -> str:
    lengths, verdict = report.lengths, report.verify
    rows = [
        ("shards", report.shards),
        ("documents", report.documents),
        ("sequences", report.sequences),
        ("tokens", report.tokens),
        ("dtype", report.dtype),
        ("tokenizer", report.tokenizer),
        ("vocabulary", report.vocab_size),
        ("lengths", f"{lengths.min:,} to {lengths.max:,} tokens, mean {lengths.mean:,.1f}"),
        ("verified", ", ".join(verdict.checked) if verdict else None),
    ]
    return "\n".join([f"{report.path} ({report.kind})", table(rows), *_histogram(lengths)])


def _histogram(lengths: "Lengths") -> list[str]:
    if not (bins := lengths.histogram):
        return []
    most = max(each.documents for each in bins)
    edge, count = len(f"{bins[-1].high:,}"), len(f"{most:,}")
    return ["", "Documents by length in tokens"] + [
        f"  {each.low:>{edge},} - {each.high:>{edge},}  {each.documents:>{count},}  "
        + "#" * -(-each.documents * _BAR_WIDTH // most)
        for each in bins
    ]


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
