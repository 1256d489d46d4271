"""What `dprep inspect` prints about each kind of data. It is imported once there is a report."""

import json
import os
from bisect import bisect_right
from collections.abc import Sequence

from dprep.cli import blend, criteo, speech, summaries
from dprep.cli.drawing import Fact, Row, columns, histogram, sparkline, table, tree
from dprep.formats.base.units import count_of, format_size
from dprep.preprocess.inspecting import figures
from dprep.preprocess.inspecting import recognise as kinds
from dprep.preprocess.inspecting.reports import CachedDatasetReport

_SHOWN = 20
"""Of a node's shards, or the sources of a mix."""
_MIX_WIDTH = 60
_LENGTHS = "Documents by length in tokens"


def describe(report: kinds.Report) -> str:
    if _is_damaged(report):
        return f"{report.path} is damaged"
    match report:
        case kinds.TokensReport():
            lines = _tokens(report)
        case kinds.BlendReport():
            title = f"{report.path} (blend)"
            lines = [blend.describe(title, report, guides=True), *_charts(report.path)]
        case kinds.MegatronCacheReport():
            lines = [*_heading(report, []), "", _cached_datasets(report), *_charts(report.path)]
        case kinds.CriteoReport():
            lines = [criteo.describe_inspection(report)]
        case kinds.SpeechReport():
            lines = [speech.describe(f"{report.path} (speech plan)", report)]
        case kinds.CorpusReport():
            lines = _corpus(report)
        case kinds.UnfinishedReport():
            written = f"{count_of(report.files_done, 'file')}, {format_size(report.bytes_done)}"
            lines = _heading(
                report, [("job", report.job), ("done", _size(report)), ("written", written)]
            )
        case kinds.FolderReport():
            lines = [*_heading(report, [("tokens", report.tokens or None)]), "", *_folder(report)]
        case kinds.OtherReport():
            lines = [f"{report.path} is {report.what}"]
    return "\n".join(lines)


def _heading(report: kinds.Report, rows: Sequence[Fact]) -> list[str]:
    rows = [*rows, summaries.verified_row(report.verify)]
    known = any(value is not None for _, value in rows)
    return [f"{report.path} ({report.kind})", *([table(rows)] if known else [])]


def _tokens(report: kinds.TokensReport) -> list[str]:
    lengths, inferred = report.lengths, " (inferred)" * report.inferred
    traits = {
        "sentences": report.sentence_level,
        "modes": report.multimodal,
        "a loss mask": report.masked,
    }
    rows = [
        ("shards", report.shards),
        ("documents", report.documents),
        ("sequences", report.sequences),
        ("tokens", report.tokens),
        ("dtype", report.dtype),
        ("with", ", ".join(name for name, present in traits.items() if present) or None),
        ("tokenizer", report.tokenizer),
        ("vocabulary", report.vocab_size),
        ("first id", None if report.bos_id is None else f"{report.bos_id}{inferred}"),
        ("separator", None if report.eos_id is None else f"{report.eos_id}{inferred}"),
        ("lengths", f"{lengths.min:,} to {lengths.max:,} tokens, mean {lengths.mean:,.1f}"),
    ]
    shards = figures.if_readable(figures.shard_tokens, report.path) if report.shards > 1 else None
    return [
        *_heading(report, rows),
        *_shards(shards or {}),
        *histogram(_LENGTHS, lengths.histogram),
    ]


def _shards(tokens: dict[str, int]) -> list[str]:
    if not tokens:
        return []
    top, total = os.path.commonpath([os.path.dirname(p) for p in tokens]), sum(tokens.values())
    named = [(os.path.relpath(prefix, top), count) for prefix, count in tokens.items()]
    if len(named) > _SHOWN:
        rest = named[_SHOWN - 1 :]
        named[_SHOWN - 1 :] = [(f"{len(rest):,} more", sum(count for _, count in rest))]
    branches = [[(name, count, f"{count / max(1, total):.2%}")] for name, count in named]
    return ["", columns(tree(["shard", "tokens", "share"], branches))]


def _charts(path: str) -> list[str]:
    if not (found := figures.if_readable(figures.run_figures, path)):
        return []
    title = _LENGTHS + ", from a sample" * found.lengths.estimated
    return [*_mix(found.mix), *histogram(title, found.lengths.summed())]


def _mix(mix: figures.Mix) -> list[str]:
    if not mix.phase_ends:  # then the shares say it all
        return []
    shares = mix.shares()
    names = sorted(shares, key=lambda name: -sum(mix.drawn[name]))[:_SHOWN]
    middles = ((at + 0.5) / _MIX_WIDTH * mix.edges[-1] for at in range(_MIX_WIDTH))
    stretches = [bisect_right(mix.edges, middle) - 1 for middle in middles]
    rows = [(name, sparkline([shares[name][at] for at in stretches])) for name in names]
    return ["", f"The mix from {mix.unit} 1 to {mix.edges[-1]:,.0f}", table(rows)]


def _cached_datasets(report: kinds.MegatronCacheReport) -> str:
    by_key = {each.key: each for each in report.datasets}
    blended = {key for each in report.datasets for key in each.datasets}

    def row(name: str, each: CachedDatasetReport, length: int | None, share: str) -> Row:
        tokens = each.samples * length if length else ""
        return [name, each.key, each.samples, tokens, share, each.epochs or ""]

    rows: list[Row] = [["dataset", "hash", "samples held", "tokens held", "share", "epochs"]]
    for each in (each for each in report.datasets if each.key not in blended):
        pairs = zip(each.datasets, each.weights, strict=False)
        members = [(by_key[key], weight) for key, weight in pairs if key in by_key]
        length = members[0][0].sequence_length if members else each.sequence_length
        parent = row(f"{each.split} {each.dataset_path or each.kind}", each, length, "")
        total = sum(each.weights) or 1
        branches = [[row(str(m.dataset_path), m, length, f"{w / total:.2%}")] for m, w in members]
        rows += tree(parent, branches)
    return columns(rows)


def _corpus(report: kinds.CorpusReport) -> list[str]:
    form = ", ".join(filter(None, [report.format, report.compression, report.encoding]))
    rows = [
        ("format", form),
        ("size", format_size(report.size)),
        ("records", report.records),
        ("keys", ", ".join(report.keys) or None),
        ("text key", report.text_key),
        ("sample", json.dumps(report.sample, ensure_ascii=False)),
    ]
    return _heading(report, rows)


def _folder(folder: kinds.FolderReport) -> list[str]:
    """A row without figures is a sentence, which may run across the columns."""
    rows = _entry_tree(["", "kind", "size", "share of tokens"], folder, folder.tokens)
    aligned = iter(columns([row for row in rows if len(row) > 1], "<<").split("\n"))
    return [next(aligned) if len(row) > 1 else f"  {row[0]}" for row in rows]


def _entry_tree(parent: Row, folder: kinds.FolderReport, total: int) -> list[Row]:
    branches: list[list[Row]] = []
    for child in folder.children:
        name = figures.path_within(folder.path, child.path)
        if isinstance(child, kinds.OtherReport):
            branches.append([[f"{name} is {child.what}"]])
            continue
        tokens = child.tokens if isinstance(child, kinds.TokensReport | kinds.FolderReport) else 0
        kind = child.kind + ", damaged" * _is_damaged(child)
        row = [name, kind, _size(child), f"{tokens / total:.2%}" if tokens else ""]
        branches.append(
            _entry_tree(row, child, total) if isinstance(child, kinds.FolderReport) else [row]
        )
    if folder.files_left_out:
        branches.append([[count_of(folder.files_left_out, "more file")]])
    return tree(parent, branches)


def _is_damaged(report: kinds.Report) -> bool:
    failed = report.verify is not None and not report.verify.ok
    return failed and report.kind not in ("folder", "unfinished")


def _size(report: kinds.Report) -> str:
    match report:
        case kinds.TokensReport() | kinds.FolderReport() if report.tokens:
            return count_of(report.tokens, "token")
        case kinds.BlendReport():
            return count_of(report.splits["train"].samples, "sample")
        case kinds.MegatronCacheReport():
            return count_of(len(report.datasets), "dataset")
        case kinds.CriteoReport():
            return count_of(report.rows, "row")
        case kinds.SpeechReport() if report.steps:
            return count_of(report.steps, "step")
        case kinds.CorpusReport():
            return format_size(report.size)
        case kinds.UnfinishedReport():
            return f"{report.tasks_done:,} of {count_of(report.tasks, 'task')}"
    return ""
