"""What a built blend trains on, read back through its index."""

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex


def index_of(path, split="train", **options):
    blend, sources = find_blend(path)
    return SampleIndex(blend, sources or blend.current_sources(), split, **options)


def rows_of(path, split="train", **options):
    index = index_of(path, split, **options)
    return list(map(tuple, index.read(range(len(index)))[0].tolist()))


def documents_of(path, split="train"):
    """Pairs of a source's name and a document's number."""
    index = index_of(path, split)
    spans = (span for sample in range(len(index)) for span in index.spans(sample))
    return {(index.catalog.sources[span.source].name, span.document) for span in spans}


def uses(report, split="train"):
    return {use.name: use for use in report.splits[split].sources}
