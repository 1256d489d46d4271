"""The training data in a cache that Megatron wrote, as a blend that `SampleIndex` can read."""

import os

from dprep.formats import storage
from dprep.formats.blend import megatron_cache
from dprep.formats.blend.built import StoredBlend
from dprep.formats.blend.catalog import BlendCatalog, SourceEntry, SplitIndex, Stream
from dprep.formats.blend.megatron_cache import BLENDED, DESCRIPTION, GPT, CachedDataset
from dprep.formats.blend.sources import BlendSource, SourceShard
from dprep.formats.errors import InputError
from dprep.formats.manifest import Output
from dprep.formats.tokens.collection import ShardFinder

_RUNS_SHOWN = 10


def read_megatron_cache(place: str) -> tuple[StoredBlend, list[BlendSource]]:
    """`place` is a folder with one run's training data, or any file of that data."""
    run, finder = _training_run(place), ShardFinder()
    blended = run.kind == BLENDED
    members = run.children() if blended else [run]
    weights = run.blend().weights if blended else [1.0]
    if not members or len(members) != len(weights) or any(m.kind != GPT for m in members):
        raise InputError(f"{run.path(DESCRIPTION)} does not describe a blend of {GPT}s")
    sources, entries, streams = [], [], []
    warnings = [] if blended else _single_dataset_warnings(run)
    for number, (member, weight) in enumerate(zip(members, weights, strict=True)):
        shard = SourceShard(_prefix_of(member), finder)
        store, description = shard.open(), member.gpt()
        documents, _, _ = map(member.array, member.arrays)
        if not (own := len(description.sequences(store.sequences))) or documents.rows % own:
            warnings.append(
                f"{documents.path} has {documents.rows:,} entries, which is no whole number of "
                f"epochs of {own:,} sequences: {shard.prefix} may have changed since"
            )
        name = description.dataset_path
        sources.append(BlendSource(name, [shard], shard.fingerprint))
        entries.append(
            SourceEntry(
                name=name,
                paths=[shard.prefix],
                relative_paths=[],
                fingerprint=shard.fingerprint,
                weight=weight,
                eod_id=None,
                shard_documents=[store.documents],
            )
        )
        streams.append(Stream(files=member.files, source=number, shard=0))
    samples, first = run.samples(), members[0].gpt()
    asked = None if blended else first.num_samples
    catalog = BlendCatalog(
        key=run.key,
        config={"samples": min(samples, asked or samples), "global_batch_size": None},
        sequence_length=first.sequence_length,
        dtype=None,
        sources=entries,
        splits={"train": SplitIndex(samples=samples, files=run.files * blended, streams=streams)},
        index_bytes=0,
        megatron_flags=None,
        warnings=warnings,
    )
    return StoredBlend(Output(run.folder), catalog, []), sources


def _training_run(place: str) -> CachedDataset:
    runs = _runs(place)
    if not runs:
        raise InputError(f"{place} holds no training data of a {GPT}, or of a blend of them")
    if len(runs) > 1:
        choices = [f"  {run.path(DESCRIPTION)} ({_summary(run)})" for run in runs[:_RUNS_SHOWN]]
        if len(runs) > _RUNS_SHOWN:
            choices.append(f"  and {len(runs) - _RUNS_SHOWN:,} more")
        raise InputError(
            f"{place} holds the training data of {len(runs):,} runs",
            "\n".join(["Give the one whose hash is in your training log:", *choices]),
        )
    return runs[0]


def _runs(place: str) -> list[CachedDataset]:
    """The training datasets that no blend there draws from."""
    found = [each for each in megatron_cache.cached_datasets(place) if each.split == "train"]
    members = {member for each in found if each.kind == BLENDED for member in each.children()}
    return [each for each in found if each.kind in (GPT, BLENDED) and each not in members]


def _summary(run: CachedDataset) -> str:
    members = run.children() if run.kind == BLENDED else [run]
    facts = [f"{run.samples():,} samples"]
    if members and members[0].kind == GPT and storage.stat(members[0].path(DESCRIPTION)):
        first = members[0].gpt()
        others = f" and {len(members) - 1:,} more" * (len(members) > 1)
        facts += [f"seed {first.random_seed}", f"{first.dataset_path}{others}"]
    return ", ".join(facts)


def _single_dataset_warnings(run: CachedDataset) -> list[str]:
    if os.path.basename(run.folder) == f"{GPT}_indices":
        return [
            "without --data-cache-path, Megatron caches no blend's order: these are the "
            "run's steps only if it trained on this one dataset"
        ]
    if run not in _runs(run.folder):
        return ["a blend in this folder draws from this dataset, and that run's steps are others"]
    return []


def _prefix_of(member: CachedDataset) -> str:
    if (prefix := member.shard()) is None:
        raise InputError(
            f"{member.path(DESCRIPTION)} names the shard {member.gpt().dataset_path}, "
            "which is not there",
            "Restore it. If its path is relative, run this from the folder that training ran in.",
        )
    return prefix
