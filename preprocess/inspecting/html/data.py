"""The cards of each kind of prepared data."""

import os
from collections.abc import Iterator, Mapping
from functools import partial

from dprep.formats.base.units import format_size
from dprep.preprocess.blending.report import BlendReport
from dprep.preprocess.inspecting import figures
from dprep.preprocess.inspecting.criteo.describe import CriteoReport
from dprep.preprocess.inspecting.figures import Mix, SourceLengths, if_readable
from dprep.preprocess.inspecting.html import charts
from dprep.preprocess.inspecting.html.charts import Bar, Colours, percent
from dprep.preprocess.inspecting.html.markup import Html, card, short, table, tiles
from dprep.preprocess.inspecting.html.speech_figures import speech_figures
from dprep.preprocess.inspecting.reports import LengthBin, MegatronCacheReport, TokensReport
from dprep.preprocess.speech.report import SpeechReport


def tokens(report: TokensReport) -> Iterator[Html]:
    yield tiles(
        [
            ("Tokens", report.tokens),
            ("Documents", report.documents),
            ("Mean length", f"{report.lengths.mean:,.1f}"),
            ("Longest", report.lengths.max),
            ("Type", report.dtype),
            ("Tokenizer", report.tokenizer and os.path.basename(report.tokenizer)),
        ]
    )
    yield _lengths({"documents": report.lengths.histogram}, "Documents of each length")
    if shards := if_readable(figures.shard_tokens, report.path):
        total = max(1, sum(shards.values()))
        rows = [
            Bar(os.path.basename(prefix), count, f"{short(count)} · {percent(count / total)}")
            for prefix, count in shards.items()
        ]
        yield card("Shards", "Tokens in each", charts.bars(rows))


def blend(report: BlendReport, global_batch_size: int | None) -> Iterator[Html]:
    train, length = report.splits["train"], report.sequence_length
    found = _run_figures(report.path, global_batch_size)
    steps = round(found.mix.edges[-1]) if found and found.mix.unit == "step" else None
    yield tiles(
        [
            ("Training tokens", short(train.samples * length)),
            ("Steps", steps),
            ("Samples", train.samples),
            ("Sequence length", length),
            ("Sources", len(train.sources)),
            ("Index size", format_size(report.index_bytes)),
        ]
    )
    colours = charts.colours_of({use.name: use.samples for use in train.sources})
    yield _mix(found.mix, colours, "samples") if found else _unreadable()
    yield _epochs({use.name: use.epochs for use in train.sources}, colours)
    if found:
        yield _source_lengths(found.lengths, colours)
    packed = any(use.padding is not None for use in train.sources)
    header = ["source", "split", "tokens available", "tokens drawn", "share", "epochs"]
    rows = (
        [
            *(use.name, name, use.tokens_available, use.tokens_drawn),
            *(f"{use.share:.2%}", f"{use.epochs:,.2f}", *[f"{use.padding or 0:.3%}"] * packed),
        ]
        for name, split in report.splits.items()
        for use in split.sources
    )
    yield card("Sources", None, table(header + ["padding"] * packed, rows), wide=True)


def megatron_cache(report: MegatronCacheReport, global_batch_size: int | None) -> Iterator[Html]:
    if found := _run_figures(report.path, global_batch_size):
        drawn = {name: sum(counts) for name, counts in found.mix.drawn.items()}
        colours = charts.colours_of(drawn)
        yield tiles([("Training samples", sum(drawn.values())), ("Shards", len(drawn))])
        yield _mix(found.mix, colours, "samples")
        epochs = {
            each.dataset_path: drawn[each.dataset_path] * each.epochs / max(1, each.samples)
            for each in report.datasets
            if each.split == "train" and each.epochs and each.dataset_path in drawn
        }
        yield _epochs(epochs, colours)
        yield _source_lengths(found.lengths, colours)
    advice = "For charts, give one run's description.txt, with its shards in place."
    note = None if found else advice
    rows = ([d.dataset_path or d.kind, d.split, d.samples, d.key] for d in report.datasets)
    yield card("Datasets", note, table(["shard", "split", "samples", "hash"], rows), wide=True)


def criteo(report: CriteoReport) -> Iterator[Html]:
    columns, sizes = report.sparse_columns, report.table_sizes
    yield tiles(
        [
            ("Rows", report.rows),
            ("Days", len(report.days)),
            ("Click rate", None if report.click_rate is None else f"{report.click_rate:.2%}"),
            ("Ids", report.ids),
            ("Embedding rows", sizes and sum(sizes)),
        ]
    )
    if columns:
        counted = all(column.distinct is not None for column in columns)
        values = {c.name: (c.distinct or 0) if counted else c.max - c.min + 1 for c in columns}
        note = "Distinct values in each sparse column"
        if not counted:
            note = "At most this many values in each sparse column: the range of the ids examined"
        chart = charts.log_columns(values, "sparse column")
        yield card("Cardinalities", f"{note}, on a logarithmic scale", chart, wide=True)
    days = [
        Bar(day.name, day.rows, f"{short(day.rows)} · {rate}")
        for day in report.days
        for rate in ["no labels" if day.click_rate is None else f"{day.click_rate:.2%}"]
    ]
    yield card("Days", "Rows, and the click rate", charts.bars(days))
    rows = (
        [c.name, *(None if v is None else f"{v:.3f}" for v in (c.min, c.mean, c.max, c.std))]
        for c in report.dense_columns
    )
    yield card("Dense columns", None, table(["column", "min", "mean", "max", "std"], rows))


def speech(report: SpeechReport) -> Iterator[Html]:
    if not report.sets:
        return
    schedule = next(iter(report.sets.values()))
    yield tiles(
        [
            ("Steps", schedule.steps),
            ("World size", report.world_size),
            ("Hours drawn", f"{sum(use.drawn_hours for use in schedule.sources):,.1f}"),
            ("Padding", f"{schedule.padding:.1%}"),
            ("Sources", len(schedule.sources)),
        ]
    )
    colours = charts.colours_of({use.name: use.drawn for use in schedule.sources})
    if found := if_readable(speech_figures, report.path):
        note = f"Its share of the batches' seconds, in {found.set}"
        chart = charts.timeline(found.mix.edges, {"padding": found.padding}, "step", wide=False)
        yield card("Padding over steps", note, chart)
        edges, series = list(map(short, found.seconds)), {"padding": found.padding_by_seconds}
        chart = charts.histogram(edges, series, "a batch's longest cut, in seconds", format=percent)
        yield card("Padding by duration", note, chart)
        yield _mix(found.mix, colours, "cuts")
    else:
        yield _unreadable()
    yield _epochs({use.name: use.repeats for use in schedule.sources}, colours)
    rows = (
        [name, each.steps, each.batches, f"{each.padding:.1%}"]
        for name, each in report.sets.items()
    )
    yield card("Sets", None, table(["set", "steps", "batches", "padding"], rows))


def _run_figures(path: str, global_batch_size: int | None) -> figures.RunFigures | None:
    return if_readable(partial(figures.run_figures, global_batch_size=global_batch_size), path)


def _unreadable() -> Html:
    note = "Files that they need are missing or damaged, which --verify names"
    return card("Some charts are left out", note, wide=True)


def _mix(mix: Mix, colours: Colours, drawn: str) -> Html:
    chart = charts.timeline(
        mix.edges, mix.shares(), mix.unit, colours, breaks=mix.phase_ends, top=1
    )
    note = f"Each source's share of the {drawn}"
    if any(mix.phase_ends):
        note += ". A dashed line ends a phase"
    return card(f"The mix over training {mix.unit}s", note, chart, wide=True)


def _epochs(epochs: Mapping[str, float], colours: Colours) -> Html:
    rows = [
        Bar(name, epochs[name], f"{epochs[name]:,.2f}", colours.get(name, "other"))
        for name in {**colours, **epochs}
        if name in epochs
    ]
    note = "How often training goes through it. The dashed line is once"
    return card("Epochs per source", note, charts.bars(rows, mark=1))


def _source_lengths(lengths: SourceLengths, colours: Colours) -> Html:
    note = "Documents of each length, in all splits" + ", from a sample" * lengths.estimated
    return _lengths(lengths.histograms, note, colours)


def _lengths(
    histograms: Mapping[str, list[LengthBin]], note: str, colours: Colours | None = None
) -> Html:
    bins = next(iter(histograms.values()), [])
    edges = [each.low for each in bins] + [each.high + 1 for each in bins[-1:]] or [0]
    series = {name: [each.documents for each in own] for name, own in histograms.items()}
    chart = charts.histogram(list(map(_power_of_two, edges)), series, "tokens", colours)
    return card("Document lengths", note, chart)


def _power_of_two(number: int) -> str:
    """As context lengths are written: 512, 1K, 2M."""
    scale = min(3, max(0, number.bit_length() - 1) // 10)
    return f"{number >> 10 * scale}{' KMG'[scale]}".strip()
