"""Describe or verify a folder of Megatron's index cache."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from dprep.formats.blend.config import Split
from dprep.formats.blend.megatron_cache import (
    BLENDED,
    DESCRIPTION,
    GPT,
    CachedDataset,
    cache_output,
    key_of,
)
from dprep.formats.errors import DprepError
from dprep.formats.findings import Finding, Verdict
from dprep.formats.manifest import Output, OutputFile
from dprep.formats.storage.npy import Array
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens.collection import ShardCollection, ShardFinder
from dprep.formats.tokens.megatron import MegatronStore
from dprep.preprocess.inspecting.blend import orders
from dprep.preprocess.inspecting.blend.permutations import check_distinct, check_permutation
from dprep.preprocess.inspecting.checksums import check_files
from dprep.preprocess.inspecting.inspection import InspectedShard, Inspection
from dprep.preprocess.inspecting.reports import CachedDatasetReport, MegatronCacheReport
from dprep.preprocess.inspecting.tokens.duplicates import (
    DEEP_CHECKS,
    SplitDocuments,
    find_duplicates,
)
from dprep.preprocess.inspecting.tokens.verify import SHARD_CHECKS, verify_shards

_BLOCK = 1 << 18


def inspect_megatron_cache(
    path: str, datasets: list[CachedDataset], inspection: Inspection
) -> MegatronCacheReport:
    found: list[Finding] = []
    described: dict[CachedDataset, CachedDatasetReport] = {}
    for dataset in datasets:
        with inspection.collect_errors(found, dataset.path(DESCRIPTION)):
            described[dataset] = _describe(dataset)
    not_found = {r.dataset_path: None for r in described.values() if r.dataset_path and not r.shard}
    warnings = [
        f"the shard {prefix} was not found, so nothing shows that its indices still fit it"
        for prefix in not_found
    ]
    folder = datasets[0].folder
    verdict = _verdict(folder, described, found, inspection) if inspection.verify else None
    return MegatronCacheReport(
        path=path,
        datasets=list(described.values()),
        warnings=warnings + (verdict.warnings if verdict else []),
        verify=verdict,
    )


def _describe(dataset: CachedDataset) -> CachedDatasetReport:
    # Each of these raises if its file is missing or damaged.
    dataset.description()
    first, *_ = map(dataset.array, dataset.arrays if dataset.kind == GPT else dataset.arrays[:1])
    report = CachedDatasetReport(
        key=dataset.key, kind=dataset.kind, split=dataset.split, samples=dataset.samples()
    )
    if dataset.kind == BLENDED:
        keys = [child.key for child in dataset.children()]
        return replace(report, datasets=keys, weights=dataset.blend().weights)
    if dataset.kind != GPT:
        return report
    config, shard = dataset.gpt(), dataset.shard()
    try:
        sequences = len(config.sequences(MegatronStore(shard).sequences)) if shard else 0
    except DprepError:  # verifying the shard reports it
        sequences = 0
    return replace(
        report,
        dataset_path=config.dataset_path,
        shard=shard,
        sequence_length=config.sequence_length,
        seed=config.random_seed,
        epochs=first.rows // sequences if sequences else None,
    )


def _verdict(
    folder: str,
    described: dict[CachedDataset, CachedDatasetReport],
    found: list[Finding],
    inspection: Inspection,
) -> Verdict:
    finder = ShardFinder()
    jobs = {r.shard: finder.provenance(r.shard) for r in described.values() if r.shard}
    of_shards, sound = verify_shards(ShardCollection.of(jobs), inspection)
    shards = {shard.prefix: shard for shard in sound}
    with inspection.stage("indices", sum(report.samples for report in described.values()) * 16):
        for dataset, report in described.items():
            with inspection.collect_errors(found, dataset.path(DESCRIPTION)):
                found += _check_key(dataset)
                if dataset.kind == BLENDED:
                    found += _check_blend(dataset, described)
                elif dataset.kind == GPT:
                    found += check_gpt(dataset, shards.get(report.shard or ""), inspection)
            inspection.progress.advance(report.samples * 16)
    with inspection.collect_errors(found, folder):
        found += check_files(_recorded_files(cache_output(folder), described), inspection)
    checked = ["descriptions", "permutations", "sample spans"]
    checked += [f"shards' {check}" for check in SHARD_CHECKS if shards]
    if inspection.deep:
        checked += DEEP_CHECKS
        for parts in _parts_by_run(described, shards):
            found += find_duplicates(parts, inspection)
    return Verdict.of(checked, [*found, *of_shards])


def _recorded_files(output: Output, datasets: Iterable[CachedDataset]) -> dict[str, OutputFile]:
    """The manifest lists only the latest run's files, and receipts list those of earlier runs."""
    own = dict.fromkeys(dataset.files.removesuffix("-") for dataset in datasets)
    listed: list[OutputFile] = []
    for name in own:
        with suppress(DprepError):  # a damaged receipt says nothing about the files
            listed += receipt.files if (receipt := output.read_receipt(name)) else []
    listed += manifest.files if (manifest := output.read_manifest()) else []
    return {output.path(f.name): f for f in listed if f.name.rpartition("-")[0] in own}


def _check_key(dataset: CachedDataset) -> Iterator[Finding]:
    if (key := key_of(dataset.description())) != dataset.key:
        problem = f"its MD5 checksum is {key}, but its name gives {dataset.key}"
        path = dataset.path(DESCRIPTION)
        yield Finding.of("checksum", path, problem, found=key, expected=dataset.key)


def _check_blend(
    dataset: CachedDataset, described: dict[CachedDataset, CachedDatasetReport]
) -> Iterator[Finding]:
    chosen, numbers = map(dataset.array, dataset.arrays)
    if (size := dataset.blend().size) not in (None, chosen.rows):
        problem = f"it has {chosen.rows:,} entries, but its description gives {size:,}"
        yield Finding.of("shape", chosen.path, problem, found=chosen.rows, expected=size)
    sizes: list[int | None] = []
    for child in dataset.children():
        try:
            sizes.append(described[child].samples if child in described else child.samples())
        except DprepError as error:
            sizes.append(None)
            yield from Finding.from_error(error, child.path(DESCRIPTION))
    if dataset.steered:  # it is padded to Megatron's size, with entries that are never read
        yield from orders.check_range(chosen, range(len(sizes)))
    else:
        yield from orders.check_draws(chosen, numbers, sizes, chosen.rows, in_turn=True)


def check_gpt(
    dataset: CachedDataset, shard: InspectedShard | None, inspection: Inspection
) -> Iterator[Finding]:
    """Without the shard, the arrays can only be checked against each other."""
    config, (documents, rows, shuffle) = dataset.gpt(), map(dataset.array, dataset.arrays)
    samples, stride, steered = max(0, rows.rows - 1), config.sequence_length, dataset.steered
    if steered:
        yield from check_distinct(shuffle, samples, inspection.memory)
    else:
        yield from check_permutation(shuffle, [(0, samples)])
    if not (extremes := [(int(b.min()), int(b.max())) for b in documents.blocks(_BLOCK)]):
        yield from orders.check_positions(rows, int(steered))
        return
    yield from (unordered := orders.check_positions(rows, documents.rows))
    held = range(min(low for low, _ in extremes), max(high for _, high in extremes) + 1)
    if not (shard and isinstance(store := shard.store, MegatronStore)):
        yield from () if steered else _check_epochs(documents, held)
        return
    own = config.sequences(store.sequences)
    if steered:
        yield from orders.check_range(documents, own)
    # One stray entry is damage, but a whole other range is a shard that has changed.
    elif (
        not own
        or documents.rows % len(own)
        or (held != own and not any(_check_epochs(documents, held)))
    ):
        found, expected = (f"{span.start} to {span.stop - 1}" for span in (held, own))
        problem = f"{orders.STALE}: its {documents.rows:,} entries hold the sequences {found}, "
        problem += f"but the {dataset.split} split of {shard.prefix} is now {expected}"
        yield Finding.of("stale-index", documents.path, problem, found=found, expected=expected)
        return
    else:
        yield from _check_epochs(documents, own)
    lengths = orders.DocumentLengths(own, store.sequence_lengths, inspection.memory)
    tokens = documents.rows // max(1, len(own)) * lengths.tokens
    if not steered and abs(tokens - samples * stride) > stride:
        fitting = max(0, tokens - 1) // stride
        problem = f"{orders.STALE}: it has {samples:,} samples, "
        problem += f"but the tokens of {shard.prefix} give {fitting:,}"
        yield Finding.of("stale-index", rows.path, problem, found=samples, expected=fitting)
    if not unordered and own.start <= held.start and held.stop <= own.stop:
        yield from orders.check_spans(documents, rows, lengths, stride, restarts=steered)


def documents_of(dataset: CachedDataset, shard: InspectedShard) -> range:
    """The documents of the dataset's split. Megatron itself splits by sequences."""
    store = shard.store
    span = dataset.gpt().sequences(store.sequences)
    if store.sequences == store.documents:
        return span
    lookup = store.lookup(RandomAccess(use_mmap=False), by_sequence=True)
    edges = span.start, span.stop
    return range(
        *(lookup.document_of(n)[0] if n < store.sequences else store.documents for n in edges)
    )


def _check_epochs(documents: Array, sequences: range) -> Iterator[Finding]:
    """Every epoch holds each of the sequences once."""
    epochs = max(1, documents.rows // (sequences.stop - sequences.start))
    return check_permutation(documents, [(sequences.start, sequences.stop)], epochs)


def _parts_by_run(
    described: dict[CachedDataset, CachedDatasetReport], shards: dict[str, InspectedShard]
) -> Iterator[list[SplitDocuments]]:
    """Runs that split the data differently may share a folder, and are not compared."""
    runs: dict[str | None, dict[tuple[Split, str], SplitDocuments]] = {}
    for dataset, report in described.items():
        if shard := shards.get(report.shard or ""):
            part = SplitDocuments(shard, documents_of(dataset, shard), dataset.split)
            runs.setdefault(dataset.gpt().split, {})[dataset.split, shard.prefix] = part
    return (list(parts.values()) for parts in runs.values())
