"""A whole page: for each thing in a report, its heading, its findings and its cards."""

import json
import os
from collections.abc import Iterator
from typing import TypeAlias

from dprep.formats import storage
from dprep.formats.base.units import KIB, count_of, format_size
from dprep.formats.errors import UsageError
from dprep.formats.findings import Verdict
from dprep.preprocess.inspecting import recognise as kinds
from dprep.preprocess.inspecting.figures import path_within
from dprep.preprocess.inspecting.html import charts, data, texts
from dprep.preprocess.inspecting.html.markup import Html, card, short, table, tag, tiles
from dprep.preprocess.inspecting.html.style import STYLE
from dprep.preprocess.inspecting.reports import DocumentReport
from dprep.preprocess.inspecting.speech.steps import SpeechStepsReport
from dprep.preprocess.inspecting.trace.find import FindReport
from dprep.preprocess.inspecting.trace.samples import StepsReport

Shown: TypeAlias = kinds.Report | StepsReport | SpeechStepsReport | FindReport | DocumentReport

_DOCTYPE = "<!DOCTYPE html>\n"
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta name="generator" content="dprep page 2"><meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_GENERATOR = b'<meta name="generator" content="dprep page '
_END = b"</html>"
_FINDINGS_SHOWN = 200
_CHARTED = 50
"""How many of a folder's children get charts."""


def write_page(
    report: Shown,
    file: str | os.PathLike[str],
    *,
    title: str | None = None,
    global_batch_size: int | None = None,
) -> None:
    """Chart what any of inspect's functions returned. Its files must still be there."""
    inspected = report.shard if isinstance(report, DocumentReport) else report.path
    place, title = page_path(file, inspected), title or inspected
    sections = [_section(report, title, global_batch_size, _findings(report))]
    if isinstance(report, kinds.FolderReport):
        charted = [each for each in _leaves(report) if _has_charts(each)][:_CHARTED]
        sections += [_section(each, each.path, global_batch_size) for each in charted]
    head = tag("head", None, _HEAD, tag("title", None, title), tag("style", None, Html(STYLE)))
    markup = _DOCTYPE + tag("html", None, head, tag("body", None, sections), lang="en")
    page = markup.encode(errors="backslashreplace")
    storage.make_folder(folder := os.path.dirname(place))
    staged = storage.StagedFile(place, folder)
    try:
        staged.write(page + _checksum_comment(page))
        staged.commit()
    finally:
        staged.discard()


def page_path(file: str | os.PathLike[str], inspected: str) -> str:
    """A page replaces only an empty file, or a page that is still as dprep wrote it."""
    if not (found := storage.stat(place := storage.absolute(file))):
        return place
    if storage.real_path(place) == storage.real_path(storage.absolute(inspected)):
        raise UsageError(f"--html {file} is the file that is inspected", "Name a new file.")
    if found.kind != "file" or (found.size and _GENERATOR not in storage.read(place, 0, KIB)):
        raise UsageError(
            f"--html {file} exists, and is not a page that dprep wrote", "Name a new file."
        )
    if found.size and not _is_unchanged(storage.read(place)):
        raise UsageError(
            f"--html {file} has been changed since dprep wrote it", "Name a new file, or delete it."
        )
    return place


def _checksum_comment(page: bytes) -> bytes:
    return f"<!-- xxh3_128 {storage.checksum_of(page)} -->".encode()


def _is_unchanged(content: bytes) -> bool:
    """A page of version 1 has no checksum, so only a change to its end can be seen."""
    page, end, rest = content.partition(_END)
    if _GENERATOR + b'1"' in page[:KIB]:
        return bool(end) and not rest
    return rest == _checksum_comment(page + end)


def _section(report: Shown, title: str, batch: int | None, findings: Html | None = None) -> Html:
    verdict: Verdict | None = getattr(report, "verify", None)
    pills = [tag("span", "pill c0", getattr(report, "kind", "document"))]
    if verdict:
        look, word = ("pill good", "verified") if verdict.ok else ("pill error", "damaged")
        pills.append(tag("span", look, word))
    name = os.path.basename(storage.absolute(title)) or title
    path = storage.absolute(getattr(report, "path", title))
    header = tag("header", None, tag("h1", None, name, pills), tag("p", "note", _from_here(path)))
    cards = list(_cards(report, batch))
    # Errors come first, since the charts of damaged files may mislead.
    cards.insert(0 if verdict and not verdict.ok else len(cards), findings or Html())
    return tag("main", None, header, cards)


def _from_here(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _cards(report: Shown, batch: int | None) -> Iterator[Html]:
    match report:
        case kinds.TokensReport():
            yield from data.tokens(report)
        case kinds.BlendReport():
            yield from data.blend(report, batch)
        case kinds.MegatronCacheReport():
            yield from data.megatron_cache(report, batch)
        case kinds.CriteoReport():
            yield from data.criteo(report)
        case kinds.SpeechReport():
            yield from data.speech(report)
        case kinds.FolderReport():
            yield from _folder(report)
        case kinds.CorpusReport():
            facts = {"Format": report.format, "Size": format_size(report.size)}
            yield tiles(
                [*facts.items(), ("Records", report.records), ("Text key", report.text_key)]
            )
            sample = json.dumps(report.sample, ensure_ascii=False, indent=2)
            yield card("First record", None, tag("pre", None, sample), wide=True)
        case kinds.UnfinishedReport():
            done = f"{report.tasks_done:,} of {report.tasks:,}"
            written = format_size(report.bytes_done)
            yield tiles([("Job", report.job), ("Tasks done", done), ("Written", written)])
        case StepsReport():
            yield from texts.steps(report)
        case SpeechStepsReport():
            yield from texts.speech_steps(report)
        case FindReport():
            yield from texts.found(report)
        case DocumentReport():
            yield from texts.document(report)


def _folder(report: kinds.FolderReport) -> Iterator[Html]:
    leaves = [(path_within(report.path, e.path), e) for e in _leaves(report)]
    rows = [
        charts.Bar(name, each.tokens, f"{short(each.tokens)} · {charts.percent(share)}")
        for name, each in leaves
        if isinstance(each, kinds.TokensReport)
        for share in [each.tokens / max(1, report.tokens)]
    ]
    listed = ([n, e.what if isinstance(e, kinds.OtherReport) else e.kind] for n, e in leaves)
    yield card("Contents", None, table(["path", "kind"], listed), wide=not rows)
    if rows:
        yield card("Tokens", "In each set of shards", charts.bars(rows))


def _leaves(folder: kinds.FolderReport) -> Iterator[kinds.Report]:
    for child in folder.children:
        yield from _leaves(child) if isinstance(child, kinds.FolderReport) else [child]


def _has_charts(report: kinds.Report) -> bool:
    return not isinstance(report, kinds.CorpusReport | kinds.OtherReport)


def _findings(report: Shown) -> Html | None:
    verdict: Verdict | None = getattr(report, "verify", None)
    found = [("error", message) for message in (verdict.findings if verdict else ())]
    found += [("warning", message) for message in getattr(report, "warnings", ())]
    if not (found or hasattr(report, "verify")):
        return None
    note = f"Checked: {', '.join(verdict.checked)}" if verdict else None
    if not verdict and hasattr(report, "verify"):
        note = "Not verified: pass --verify to read every byte"
    items = [
        tag("li", None, tag("span", f"pill {severity}", severity), message)
        for severity, message in found[:_FINDINGS_SHOWN]
    ]
    if len(found) > len(items):
        items.append(tag("li", None, f"and {count_of(len(found) - len(items), 'more finding')}"))
    if verdict and not found:
        items.append(tag("li", None, tag("span", "pill good", "sound"), "Nothing is wrong."))
    return card("Findings", note, tag("ul", None, items) if items else None, wide=True)
