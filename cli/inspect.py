"""`dprep inspect`."""

import re
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dprep import preprocess
from dprep.cli import blend, criteo, options, speech
from dprep.cli.output import Console, share_of, show_highlighted, table
from dprep.formats.errors import UsageError, excerpt

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.recognise import Report
    from dprep.preprocess.inspecting.reports import DocumentReport, Lengths, TokensReport

_BAR_WIDTH = 40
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
      dprep inspect theirs/web_text_document --doc 12 --tokenizer openai-community/gpt2
    """
    console, verify = Console(json, quiet), verify or deep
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
    from dprep.preprocess.inspecting.unfinished import UnfinishedError

    try:
        report = preprocess.inspect(
            path,
            verify=verify,
            deep=deep,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            memory=memory,
            progress=console.progress(),
        )
    except UnfinishedError as error:
        console.result(error.report, _describe(error.report))
        console.findings(
            [str(error), *(error.report.verify.findings[1:] if error.report.verify else ())]
        )
        raise typer.Exit(1) from error
    console.result(report, _describe(report), report.warnings)
    if report.verify and not report.verify.ok:
        console.findings(report.verify.findings)
        raise typer.Exit(1)


def _step_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
        raise UsageError(f"--step {excerpt(text)}: expected N or N:M, such as 4100:4110")
    return int(match[1]), int(match[2] or match[1])


def _describe(report: "Report") -> str:
    from dprep.preprocess.inspecting import recognise as kinds

    if report.verify and not report.verify.ok and report.kind not in ("folder", "unfinished"):
        return f"{report.path} is damaged"
    rows: list[tuple[str, object]]
    match report:
        case kinds.TokensReport():
            return _describe_tokens(report)
        case kinds.CriteoReport():
            return criteo.describe_inspection(report)
        case kinds.SpeechReport():
            return speech.describe(f"{report.path} (speech plan)", report)
        case kinds.BlendReport():
            return blend.describe(f"{report.path} (blend)", report)
        case kinds.FolderReport():
            return "\n\n".join([f"{report.path} (folder)", *map(_describe, report.children)])
        case kinds.OtherReport():
            return f"{report.path} is {report.what}"
        case kinds.MegatronCacheReport():
            rows = [
                (f"{d.key} {d.split}", f"{d.samples:,} samples of {d.dataset_path or d.kind}")
                for d in report.datasets
            ]
        case kinds.CorpusReport():
            rows = [
                ("format", ", ".join(filter(None, [report.format, report.compression]))),
                ("records", report.records),
                ("keys", ", ".join(report.keys) or None),
                ("sample", dumps(report.sample, ensure_ascii=False)),
            ]
        case kinds.UnfinishedReport():
            rows = [
                ("job", report.job),
                ("done", f"{report.tasks_done:,} of {report.tasks:,} tasks"),
            ]
    rows.append(("verified", ", ".join(report.verify.checked) if report.verify else None))
    return f"{report.path} ({report.kind})\n{table(rows)}"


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
        (
            "separator",
            f"{report.eos_id}{' (inferred)' * report.inferred}"
            if report.eos_id is not None
            else None,
        ),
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
