"""Describe or verify shards of tokens."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.findings import Verdict
from dprep.formats.tokens.collection import ShardCollection
from dprep.formats.tokens.store import Counts
from dprep.preprocess.inspecting.inspection import InspectedShard, Inspection
from dprep.preprocess.inspecting.reports import LengthBin, Lengths, TokensReport
from dprep.preprocess.inspecting.tokens.verify import SHARD_CHECKS, separators_of, verify_shards


def inspect_tokens(path: str, collection: ShardCollection, inspection: Inspection) -> TokensReport:
    infos = [job.catalog.tokenizer for job in collection.jobs]
    agreed = all(collection.shards.values()) and len({i and i.vocabulary for i in infos}) == 1
    known = inspection.tokenizer or (infos[0] if agreed else None)
    vocab_size = inspection.vocab_size or (known.vocab_size if known else None)
    verdict = None
    if inspection.verify:
        found, shards = verify_shards(collection, inspection)
        checked = [*SHARD_CHECKS, "id range" if vocab_size else "no negative ids"]
        verdict = Verdict.of(checked + ["checksums"] * bool(collection.jobs), found)
        inspection.standalone_shards.extend(shards)
    else:
        shards = list(InspectedShard.all_in(collection))
    stores = [shard.store for shard in shards]
    dtypes = {store.dtype.name for store in stores} | {job.catalog.dtype for job in collection.jobs}
    kinds = {store.kind for store in stores} | {job.catalog.format for job in collection.jobs}
    names = {store.tokenizer_name for store in stores}
    lengths = _lengths(block for store in stores for block in store.document_lengths())
    separators, inferred = separators_of(shards, inspection)
    return TokensReport(
        kind="+".join(sorted(kinds or {s.format.name for s in InspectedShard.all_in(collection)})),
        path=path,
        shards=len(collection.shards),
        documents=sum(store.documents for store in stores),
        sequences=sum(store.sequences for store in stores),
        tokens=sum(store.tokens for store in stores),
        dtype="+".join(sorted(dtypes)),
        lengths=lengths,
        tokenizer=known.name if known else names.pop() if len(names) == 1 else None,
        vocab_size=vocab_size,
        sentence_level=any(store.sequences > store.documents for store in stores),
        multimodal=any(store.has_modes for store in stores),
        masked=any(store.has_mask for store in stores),
        bos_id=separators.bos_id,
        eos_id=separators.eos_id,
        inferred=inferred,
        warnings=_warnings(collection, shards) + (verdict.warnings if verdict else []),
        verify=verdict,
    )


def count_by_bits(lengths: Counts) -> Counts:
    """How many of the lengths have each bit length, from 0 to 64."""
    return np.bincount(np.frexp(lengths)[1], minlength=65)


def length_bins(by_bits: npt.NDArray[Any], used: range) -> list[LengthBin]:
    return [LengthBin((1 << bits) // 2, (1 << bits) - 1, round(by_bits[bits])) for bits in used]


def _lengths(blocks: Iterable[Counts]) -> Lengths:
    by_bits, tokens = np.zeros(65, np.int64), 0
    extremes: list[int] = []
    for lengths in blocks:
        by_bits += count_by_bits(lengths)
        extremes = [min([int(lengths.min()), *extremes]), max([int(lengths.max()), *extremes])]
        tokens += int(lengths.sum())
    if not extremes:
        return Lengths(0, 0.0, 0, [])
    shortest, longest = extremes
    histogram = length_bins(by_bits, range(shortest.bit_length(), longest.bit_length() + 1))
    return Lengths(shortest, tokens / int(by_bits.sum()), longest, histogram)


def _warnings(collection: ShardCollection, shards: list[InspectedShard]) -> list[str]:
    warnings = [
        f"{s.store.data_path} is empty, and trainers cannot open an empty {s.store.kind} shard"
        for s in shards
        if not (s.store.tokens or s.format.may_be_empty)
    ]
    infos = [job.catalog.tokenizer for job in collection.jobs]
    if len(names := {info.vocabulary: info.name for info in infos if info}) > 1:
        warnings.append(f"the shards come from different tokenizers: {', '.join(names.values())}")
    elif len({shard.store.dtype for shard in shards}) > 1:
        warnings.append("the shards differ in dtype, so they may come from different tokenizers")
    warnings += [f"{path} is not in the manifest, and was left out" for path in collection.unlisted]
    return warnings
