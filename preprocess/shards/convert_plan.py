"""What is read, by which task, and as what it is written."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import name_files
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.source import Piece
from dprep.formats.errors import InputError, UsageError, excerpt, list_choices
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import FoundFile, InputFile, identify
from dprep.formats.tokens.catalog import OriginFile
from dprep.formats.tokens.collection import NoShardsError, ShardFinder, StoredShard, hold_pairs
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.left_out import left_out_warnings
from dprep.formats.tokens.registry import DEFAULT_FORMAT
from dprep.formats.tokens.store import MASK, TOKENS, TokenStore
from dprep.preprocess.runner.inputs import input_warnings
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.shards.corpus import find_sources, refuse_unreadable
from dprep.preprocess.shards.id_encoder import IdEncoder, find_tensors
from dprep.preprocess.shards.identity import ShardsTokenizer, identify_tokenizer
from dprep.preprocess.shards.record_feed import RecordFeed
from dprep.preprocess.shards.rows import IdRange
from dprep.preprocess.shards.shard_feed import OriginFiles, ShardFeed, ShardSlice
from dprep.preprocess.shards.targets import INDEX_BYTES, ShardTarget
from dprep.preprocess.tokenizer.model import TokenizerModel

MAX_TENSORS = 32
_TENSOR_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True)
class ConvertRequest:
    places: list[str]
    output: Output
    format: TokenFormat | None
    """None for text."""
    tensors: Sequence[str]
    dtype: str | None
    tokenizer: TokenizerModel | None
    shard_size: int
    max_record_size: int
    policy: RejectPolicy


@dataclass(frozen=True)
class Conversion:
    feeds: Sequence[ShardFeed | RecordFeed]
    target: ShardTarget
    identity: ShardsTokenizer
    files: list[InputFile]
    origin_files: list[OriginFile]
    shards: dict[str, StoredShard]
    output_bytes: int
    """An estimate."""
    warnings: list[str]


def plan_conversion(request: ConvertRequest) -> Conversion:
    finder = ShardFinder(*request.tensors)
    prefixes, others = [], []
    for place in request.places:
        try:
            prefixes += finder.prefixes(place)
        except NoShardsError:
            others.append(place)
    if not others:
        return _from_shards(request, prefixes, finder)
    if prefixes and not any(map(storage.glob, others)):
        raise InputError(f"{others[0]} does not exist", "Check the path.")
    if prefixes:
        raise InputError(
            f"{others[0]} holds no shards, unlike the other inputs",
            "Convert tokenized records by themselves first, then merge the two.",
        )
    return _from_records(request)


def _from_shards(request: ConvertRequest, prefixes: list[str], finder: ShardFinder) -> Conversion:
    if inside := [p for p in prefixes if os.path.dirname(p) == request.output.folder]:
        raise InputError(f"the input {inside[0]} lies in the output", "Choose another output.")
    shards = {prefix: finder.shard(prefix) for prefix in prefixes}
    warnings = [
        *_input_warnings(request, prefixes, shards),
        *left_out_warnings(request.places),
    ]
    identity = identify_tokenizer(shards, request.tokenizer, warnings)
    present = {prefix: finder.tensors(prefix) for prefix in shards}
    names = _shared_tensors(request, present, shards)
    width = max((shard.store.dtype.itemsize for shard in shards.values()), default=2)
    target, ids = _target(request, names, identity, width, warnings)

    if target.layout.masked and names[0] != TOKENS:
        raise InputError(
            f"among shards, a {MASK} belongs to {TOKENS}, and cannot mask {names[0]}",
            f"Pass --format fengshen, or leave the mask out with --tensor {names[0]}",
        )
    origins = OriginFiles()
    slices: list[ShardSlice] = []
    paths, output_bytes, unit = [], 0, 1 + hold_pairs(shards.values())
    for prefix in prefixes:
        main, own = shards[prefix].store, shards[prefix].provenance
        tensors = tuple(present[prefix][name] for name in target.tensors)
        stores = [main if tensor == prefix else finder.open(tensor) for tensor in tensors]
        for store in stores:
            main.require_as_long(store)
            paths += store.paths
            output_bytes += store.tokens * np.dtype(target.layout.dtype).itemsize
            output_bytes += store.sequences * INDEX_BYTES
        slices += _cut(prefix, tensors, stores, request.shard_size, origins.add(own), unit)
    layout = target.layout
    feeds = [
        ShardFeed([slices[number] for number in group], ids, layout.dtype, layout.masked)
        for group in _fill([part.size for part in slices], request.shard_size)
    ]
    files = list(map(identify, paths))
    return Conversion(feeds, target, identity, files, origins.files, shards, output_bytes, warnings)


def _from_records(request: ConvertRequest) -> Conversion:
    if request.format is None:
        raise InputError(f"{request.places[0]} holds no shards, so there is nothing to decode")
    reading = ReadOptions(
        max_record_size=request.max_record_size, record_keys=tuple(request.tensors) or (TOKENS,)
    )
    sources, warnings = find_sources(request.places, reading, request.output, "convert")
    if request.policy.on_error == "fail":
        refuse_unreadable(sources)
    pieces = [Piece(source, number, 0, source.file.size) for number, source in enumerate(sources)]
    identity = identify_tokenizer({}, request.tokenizer, warnings)
    names = list(request.tensors) or find_tensors(pieces, reading)
    target, ids = _target(request, names, identity, 4, warnings)
    reading, layout = replace(reading, record_keys=tuple(target.names)), target.layout
    encoder = IdEncoder(
        reading.record_keys, ids, layout.dtype, layout.masked, bool(request.tensors)
    )
    feed, scratch = RecordFeed(reading, (), encoder, request.policy), request.output.scratch
    feeds = [
        replace(feed, pieces=[pieces[n] for n in own], rejects_file=f"{scratch}/{own[0]}.rejects")
        for own in _fill([piece.size for piece in pieces], request.shard_size)
    ]
    # An id takes about five characters, and an archive holds about three times its size.
    values = sum(source.file.size * (3 if source.compression else 1) for source in sources) // 5
    return Conversion(
        feeds,
        target,
        identity,
        [replace(source.file, read_as=str(source)) for source in sources],
        [OriginFile(source.file.path, source.numbering) for source in sources],
        {},
        values * np.dtype(target.layout.dtype).itemsize,
        warnings,
    )


def _input_warnings(
    request: ConvertRequest, prefixes: list[str], shards: dict[str, StoredShard]
) -> Iterator[str]:
    stores = [shard.store for shard in shards.values()]
    if floats := next((store for store in stores if store.dtype.kind == "f"), None):
        raise InputError(f"{floats.data_path} holds {floats.dtype.name} values, not token ids")
    yield from input_warnings([FoundFile(shards[p].store.data_path, False, None) for p in prefixes])
    split = [store.data_path for store in stores if store.sequences > store.documents]
    if split and request.format and not request.format.has_sentences:
        yield f"{request.format.name} has no sentences, so those of {name_files(split)} are joined"
    if multimodal := [store.index_path for store in stores if store.has_modes]:
        yield f"the modes in {name_files(multimodal)} are left out: merge-datasets keeps them"


def _shared_tensors(
    request: ConvertRequest, present: dict[str, dict[str, str]], shards: dict[str, StoredShard]
) -> list[str]:
    """A shard without a mask may join ones that have it, and is then trained on throughout."""
    masked = [MASK] * any(shard.store.has_mask for shard in shards.values())
    own = {
        prefix: [name for name in names if not (name == MASK and shards[prefix].store.has_mask)]
        for prefix, names in present.items()
    }
    wanted = list(request.tensors) or [*next(iter(own.values()), [TOKENS]), *masked]
    for prefix, names in own.items():
        missing = [name for name in wanted if name not in [*names, *masked]]
        if missing or (not request.tensors and {*names} - {*wanted}):
            raise InputError(
                f"{prefix} has the tensors {list_choices([*missing, ''][0], names)}, "
                f"and {', '.join(wanted)} are wanted",
                "Name those that all inputs have with --tensor.",
            )
        if MASK in wanted[1:] and wanted[0] == TOKENS and MASK in names:
            raise InputError(
                f"{present[prefix][MASK]}.bin is not as long as the tokens that it masks",
                "Name the other tensors with --tensor.",
            )
    return wanted


def _target(
    request: ConvertRequest,
    names: list[str],
    identity: ShardsTokenizer,
    width: int,
    warnings: list[str],
) -> tuple[ShardTarget, IdRange]:
    """`width` is the inputs' bytes to an id, which stands in for an unknown vocabulary."""
    if len(names) > MAX_TENSORS or len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"expected up to {MAX_TENSORS} different tensors: {excerpt(str(names))}")
    if odd := [name for name in names if not _TENSOR_NAME.fullmatch(name)]:
        raise InputError(
            f"the tensor {excerpt(odd[0])} cannot be part of a file's name",
            "Rename it, or name the others with --tensor.",
        )
    format = request.format or DEFAULT_FORMAT
    if request.format is None:
        warnings += [f"text has no place for {', '.join(names[1:])}"] * bool(names[1:])
        names = names[:1]
    masked = MASK in names[1:] and (names[0] == TOKENS or not format.has_tensors)
    tensors = [name for name in names if not (masked and name == MASK)]
    if not format.has_tensors and tensors[1:]:
        raise InputError(
            f"{format.name}'s files hold tokens and a {MASK}, and have no place for "
            f"{', '.join(tensors[1:])}",
            f"Pass --format fengshen, or keep only the tokens with --tensor {tensors[0]}"
            + f" --tensor {MASK}" * masked,
        )
    size = identity.vocab_size
    dtype = format.choose_dtype(size - 1 if size else 2 ** min(8 * width, 31) - 1, request.dtype)
    limits, lowest = np.iinfo(dtype), np.iinfo(np.int64).min if format.has_tensors else 0
    if size and size <= limits.max + 1:
        why, cure = f"the tokenizer's ids run from 0 to {size - 1:,}", "Check the tokenizer."
        ids = IdRange(lowest, size - 1, why, cure)
    else:
        why = f"{format.name}'s {dtype} ids run from 0 to {limits.max:,}"
        ids = IdRange(lowest, limits.max, why, "Choose a wider --dtype, or --format fengshen.")
    layout = ShardLayout(format.name, dtype, masked, identity.name)
    return ShardTarget(layout, tuple(tensors)), ids


def _cut(
    shard: str,
    prefixes: tuple[str, ...],
    stores: list[TokenStore],
    size: int,
    first_origin_file: int,
    unit: int,
) -> Iterator[ShardSlice]:
    """Into equal parts of up to about `size` bytes, and a multiple of `unit` documents."""

    def bytes_before(document: int) -> int:
        return sum(store.tokens_before(document) * store.dtype.itemsize for store in stores)

    documents, first = stores[0].documents, 0
    parts = max(1, -(-(total := bytes_before(documents)) // size))
    while first < documents:
        goal = -(-total * (bytes_before(first) * parts // max(1, total) + 1) // parts)
        last = documents
        if goal < total:
            last = bisect_left(range(documents), goal, first + 1, key=bytes_before)
            last += -last % unit
        part = bytes_before(last) - bytes_before(first)
        yield ShardSlice(shard, prefixes, first, last, part, first_origin_file)
        first = last


def _fill(sizes: list[int], room: int) -> list[list[int]]:
    """Consecutive items, as many together as fit."""
    groups: list[list[int]] = []
    left = 0
    for number, size in enumerate(sizes):
        if not groups or size > max(0, left):
            groups.append([])
            left = room
        groups[-1].append(number)
        left -= size
    return groups
