"""The cards that show documents."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from dprep.preprocess.inspecting.html import charts
from dprep.preprocess.inspecting.html.markup import Html, card, short, table, tag, tiles
from dprep.preprocess.inspecting.reports import DocumentReport
from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport
from dprep.preprocess.inspecting.tokens.decoding import split_by_marks
from dprep.preprocess.inspecting.trace.find import FindReport
from dprep.preprocess.inspecting.trace.samples import StepsReport, TracedSample

_SAMPLES_SHOWN = 500
_OPENED = 3


def steps(report: StepsReport) -> Iterator[Html]:
    if not (samples := report.samples):
        return
    first, last = samples[0].step, samples[-1].step
    worst = dict.fromkeys(range(first, last + 1), 0.0)
    for step, own in groupby(samples, lambda sample: sample.step):
        worst[step] = max(sample.repetition or 0 for sample in own)
    span = f"{first:,}" + f" to {last:,}" * (last > first)
    highest = f"{max(worst.values()):.2f}"
    yield tiles([("Steps", span), ("Samples", len(samples)), ("Highest repetition", highest)])
    if last > first:
        edges = [*range(first - 1, last, -(-len(worst) // 500)), last]
        peaks = [max(worst[step + 1] for step in range(*ends)) for ends in pairwise(edges)]
        chart = charts.timeline(edges, {"repetition": peaks}, "step", top=1, format=short)
        yield card("Repetition", "Of each step's most repetitive sample", chart, wide=True)
    shown = report.most_repetitive(_SAMPLES_SHOWN)
    note = "The most repetitive come first"
    if len(shown) < len(samples):
        note += f". These are {len(shown):,} of the {len(samples):,}"
    drawn = (_sample(sample, opened=at < _OPENED) for at, sample in enumerate(shown))
    yield card("Samples", note, drawn, wide=True)


def _sample(sample: TracedSample, *, opened: bool) -> Html:
    score = sample.repetition or 0
    facts = f" Step {sample.step}, sample {sample.sample}, source {sample.source}"
    facts += "" if sample.rank is None else f", rank {sample.rank}"
    pill = tag("span", f"pill {'error' if score >= 0.5 else 'c0'}", f"{score:.2f}")
    parts = (
        (tag("p", "note", f"{part.place(os.getcwd())}, {part.extent()}"), _text(sample.runs(part)))
        for part in sample.documents
    )
    summary = tag("summary", None, pill, facts)
    return tag("details", None, summary, parts, open="" if opened else None)


def _text(runs: Iterable[tuple[str, bool]]) -> Html:
    # A browser drops a newline that comes straight after <pre>.
    marked = (tag("mark", None, text) if trained else text for text, trained in runs)
    return tag("pre", None, "\n", marked)


def found(report: FindReport) -> Iterator[Html]:
    for each in report.documents:
        note = f"Document {each.document:,} of source {each.source}, with {each.tokens:,} tokens"
        rows = ([str(s.step), s.sample, s.rank, s.offset, s.length] for s in each.samples)
        listed = table(["step", "sample", "rank", "from its token", "tokens"], rows)
        note += f": {each.note}" if each.note else ""
        yield card(each.place(os.getcwd()), note, listed if each.samples else None, wide=True)


def document(report: DocumentReport) -> Iterator[Html]:
    text = " ".join(map(str, report.ids)) if report.text is None else report.text
    note = report.file and f"{report.file}, {report.numbering} {report.line}"
    runs = split_by_marks(text, (0, len(text)), report.trained_spans or ())
    yield card(f"Document {report.document}", note, _text(runs), wide=True)


def speech_steps(report: SpeechStepsReport) -> Iterator[Html]:
    rows = (
        [cut.text, cut.step, cut.rank, f"{cut.duration:.2f}", f"{origin.file}:{origin.line}"]
        for cut in report.samples
        for origin in cut.documents
    )
    yield card("Cuts", None, table(["text", "step", "rank", "seconds", "from"], rows), wide=True)
