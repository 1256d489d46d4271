"""`dprep inspect --doc`: one document's ids, text and origin."""

import os
from collections.abc import Iterator

from dprep.formats import storage
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import natural_key
from dprep.formats.tokens import registry
from dprep.formats.tokens.collection import ShardCollection, ShardFinder
from dprep.preprocess.inspecting.files import is_shard
from dprep.preprocess.inspecting.inspection import InspectedShard
from dprep.preprocess.inspecting.reports import DocumentReport
from dprep.preprocess.inspecting.tokens.decoding import recorded_tokenizer, trained_spans
from dprep.preprocess.runner.choices import PathLike
from dprep.preprocess.tokenizer import load


def inspect_document(
    path: PathLike, number: int, *, tokenizer: PathLike | None = None
) -> DocumentReport:
    """Document `number`, counting from 0 through the shards in order."""
    shard, within = _locate(storage.absolute(path), number)
    prefix, job, stored = shard.prefix, shard.provenance, shard.store.read(within, within + 1)
    ids, mask = stored.tokens, stored.loss_mask
    if ids.dtype.kind == "f":
        raise InputError(f"{prefix} holds {ids.dtype.name} values, not token ids")
    model = (
        load.load_tokenizer(tokenizer) if tokenizer else recorded_tokenizer(job) if job else None
    )
    origin = job.origin(prefix, within) if job else None
    spans = trained_spans(model, ids.tolist(), mask) if model and mask is not None else None
    return DocumentReport(
        document=number,
        shard=prefix,
        document_in_shard=within,
        ids=ids.tolist(),
        text=model.decode(ids.tolist()) if model else None,
        file=origin.file if origin else None,
        line=origin.line if origin else None,
        numbering=origin.numbering if origin else None,
        loss_mask=None if mask is None else mask.astype(int).tolist(),
        trained_spans=spans,
    )


def _locate(place: str, number: int) -> tuple[InspectedShard, int]:
    first = 0
    for collection in _collections(place):
        for shard in InspectedShard.all_in(collection):
            job = shard.provenance
            count = (job.shards[shard.prefix] if job else shard.store).documents
            if 0 <= number - first < count:
                return shard, number - first
            first += count
    raise InputError(f"there is no document {number}: there are {first:,}, counted from 0")


def _collections(place: str) -> Iterator[ShardCollection]:
    """In the order in which the report on the same path lists them."""
    plain_folder = storage.is_folder(place) and not registry.is_shard(place)
    under = _under(place, ShardFinder(), ()) if plain_folder else iter(())
    yield next(under, None) or ShardCollection.at(place)
    yield from under


def _under(folder: str, finder: ShardFinder, above: tuple[str, ...]) -> Iterator[ShardCollection]:
    if (real := storage.real_path(folder)) in above:  # a link may lead back up
        return
    if job := finder.of_job(Output(folder)):
        yield ShardCollection.of(dict.fromkeys(job.shards, job))
        return
    if prefixes := list(filter(is_shard, finder.in_folder(folder))):
        yield ShardCollection.of({prefix: finder.provenance(prefix) for prefix in prefixes})
    for name in sorted(storage.list_folder(folder), key=natural_key):
        if not name.startswith(".") and storage.is_folder(inner := os.path.join(folder, name)):
            yield from _under(inner, finder, (*above, real))
