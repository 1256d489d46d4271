"""Describe or verify shards of tokens."""

from collections.abc import Iterable

import numpy as np

from dprep.formats.findings import Verdict
from dprep.formats.tokens.collection import ShardCollection
from dprep.formats.tokens.registry import format_of
from dprep.formats.tokens.store import Counts, TokenStore
from dprep.preprocess.inspecting.inspection import Inspection
from dprep.preprocess.inspecting.reports import LengthBin, Lengths, TokensReport
from dprep.preprocess.inspecting.verify import SHARD_CHECKS, framing_of, open_shard, verify_shards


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
        inspection.loose.extend(shards)
    else:
        shards = [open_shard(collection, prefix) for prefix in collection.shards]
    stores = [shard.store for shard in shards]
    dtypes = {store.dtype.name for store in stores} | {job.catalog.dtype for job in collection.jobs}
    kinds = {store.kind for store in stores} | {job.catalog.format for job in collection.jobs}
    names = {store.tokenizer_name for store in stores}
    lengths = _lengths(block for store in stores for block in store.document_lengths())
    framing, inferred = framing_of(shards, inspection)
    return TokensReport(
        kind="+".join(sorted(kinds or {format_of(prefix).name for prefix in collection.shards})),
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
        bos_id=framing.bos_id,
        eos_id=framing.eos_id,
        inferred=inferred,
        warnings=_warnings(collection, stores) + (verdict.warnings if verdict else []),
        verify=verdict,
    )


def _lengths(blocks: Iterable[Counts]) -> Lengths:
    by_bits = np.zeros(65, np.int64)
    extremes: list[int] = []
    tokens = 0
    for lengths in blocks:
        by_bits += np.bincount(np.frexp(lengths)[1], minlength=len(by_bits))
        extremes = [min([int(lengths.min()), *extremes]), max([int(lengths.max()), *extremes])]
        tokens += int(lengths.sum())
    if not extremes:
        return Lengths(0, 0.0, 0, [])
    shortest, longest = extremes
    histogram = [
        LengthBin((1 << bits) // 2, (1 << bits) - 1, int(by_bits[bits]))
        for bits in range(shortest.bit_length(), longest.bit_length() + 1)
    ]
    return Lengths(shortest, tokens / int(by_bits.sum()), longest, histogram)


def _warnings(collection: ShardCollection, stores: list[TokenStore]) -> list[str]:
    warnings = [
        f"{s.data_path} is empty, so {s.kind.title()} cannot open it"
        for s in stores
        if not s.tokens and not format_of(s.data_path).may_be_empty
    ]
    infos = [job.catalog.tokenizer for job in collection.jobs]
    if len(names := {info.vocabulary: info.name for info in infos if info}) > 1:
        warnings.append(f"the shards come from different tokenizers: {', '.join(names.values())}")
    elif len({store.dtype for store in stores}) > 1:
        warnings.append("the shards differ in dtype, so they may come from different tokenizers")
    warnings += [f"{path} is not in the manifest, and was left out" for path in collection.strays]
    return warnings
