"""What `dprep inspect --doc`, `--step` and `--find` print."""

import os
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from dprep.cli.drawing import columns, table
from dprep.cli.summaries import share_of
from dprep.formats.base.units import count_of

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.reports import DocumentReport
    from dprep.preprocess.inspecting.trace.find import FindReport, FoundDocument
    from dprep.preprocess.inspecting.trace.samples import StepsReport, TracedSample

EXCERPT = 400
"""The characters of each document that a terminal gets, without --full."""

_IDS_SHOWN = 32
_REPETITIVE_SHOWN = 5
_GUTTER = "    | "


def describe_document(report: "DocumentReport") -> str:
    """All that goes before its text."""
    ids = [str(token_id) for token_id in report.ids]
    if report.text is not None and len(ids) > _IDS_SHOWN:
        ids[_IDS_SHOWN - 4 : -4] = ["..."]
    mask, marked = report.loss_mask, ", shown as ⟦text⟧" * bool(report.trained_spans)
    rows = [
        ("source", report.file and f"{report.file}, {report.numbering} {report.line}"),
        ("shard", f"{report.shard}, document {report.document_in_shard}"),
        ("tokens", len(report.ids)),
        ("trained", None if mask is None else f"{share_of(sum(mask), len(mask))}{marked}"),
        ("ids", " ".join(ids)),
    ]
    return f"Document {report.document}\n{table(rows)}\n"


def describe_steps(report: "StepsReport", *, full: bool) -> str:
    lines = []
    for step, samples in groupby(report.samples, lambda sample: sample.step):
        own = list(samples)
        lines += [f"Step {step}: {count_of(len(own), 'sample')}", ""]
        for sample in own:
            lines += [*_sample(sample, full), ""]
    if len(report.samples) > _REPETITIVE_SHOWN:
        lines += ["Most repetitive", *_most_repetitive(report)]
    return "\n".join(lines).rstrip() or "These steps give this rank no samples."


def _sample(sample: "TracedSample", full: bool) -> Iterator[str]:
    facts = [f"Sample {sample.sample}", f"source {sample.source}"]
    if sample.rank is not None:
        facts.append(f"rank {sample.rank}")
    if sample.repetition is not None:
        facts.append(f"repetition {sample.repetition:.2f}")
    if sample.trained_spans is not None:
        facts.append(f"{sample.trained_tokens:,} trained, shown as ⟦text⟧")
    if sample.padding:
        facts.append(f"{sample.padding:,} of padding")
    yield f"  {', '.join(facts)}"
    for part in sample.documents:
        score = f", repetition {part.repetition:.2f}" * (len(sample.documents) > 1)
        yield f"    {part.place(os.getcwd())}, {part.extent()}{score}"
        text = "".join(f"⟦{run}⟧" if trained else run for run, trained in sample.runs(part))
        # The gutter keeps a document from passing for a line of this report.
        yield from (_GUTTER + line for line in (text if full else _shorten(text)).split("\n"))


def _shorten(text: str) -> str:
    if len(text) <= 1.2 * EXCERPT:
        return text
    head = EXCERPT * 3 // 4
    left_out = f"[{len(text) - EXCERPT:,} more characters: pass --full]"
    return f"{text[:head]}\n{left_out}\n{text[head - EXCERPT :]}"


def _most_repetitive(report: "StepsReport") -> Iterator[str]:
    for sample in report.most_repetitive(_REPETITIVE_SHOWN):
        place = sample.most_repetitive().place(os.getcwd())
        yield f"  {sample.repetition:.2f}  step {sample.step}, sample {sample.sample}: {place}"


def describe_found(report: "FindReport") -> str:
    return "\n\n".join(map(_found, report.documents))


def _found(document: "FoundDocument") -> str:
    steps = {each.step for each in document.samples}
    lines = [
        f"{document.place(os.getcwd())} is document {document.document} of source "
        f"{document.source}, with {count_of(document.tokens, 'token')}",
        f"It is trained on in {count_of(len(steps), 'step')}" if steps else "No step trains on it",
    ]
    lines[-1] += f": {document.note}." if document.note else "."
    if document.samples:
        ranked = document.samples[0].rank is not None
        rows = [
            [
                *(str(each.step), str(each.sample), *[str(each.rank)] * ranked),
                f"{each.offset:,} to {each.offset + each.length - 1:,}",
            ]
            for each in document.samples
        ]
        lines += ["", columns([["step", "sample", *["rank"] * ranked, "its tokens"], *rows])]
    return "\n".join(lines)
