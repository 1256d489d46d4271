"""Reading every byte of some shards, to name each rule that they break."""

from collections.abc import Iterator

import numpy as np

from dprep.formats import storage
from dprep.formats.errors import DamagedError
from dprep.formats.manifest import OutputFile
from dprep.formats.tokens.collection import Collection
from dprep.formats.tokens.store import TokenStore
from dprep.preprocess.inspecting.reports import Verdict
from dprep.preprocess.progress import Progress


def verify_shards(
    collection: Collection, vocab_size: int | None, progress: Progress
) -> tuple[Verdict, list[TokenStore]]:
    """The verdict, and the shards whose index is sound."""
    findings: list[str] = []
    stores: list[TokenStore] = []
    for prefix in collection.shards:
        try:
            stores.append(collection.open(prefix))
        except DamagedError as error:
            findings.append(error.message)
    recorded = collection.recorded_files()
    checksums: dict[str, str] = {}
    sound = []
    progress.start("verify", sum(store.tokens * store.dtype.itemsize for store in stores), 0)
    try:
        for store in stores:
            broken = list(store.check_index())
            sound += [] if broken else [store]
            checksum = storage.Checksum()
            findings += [*broken, *_check_ids(store, vocab_size, checksum, progress)]
            checksums[store.data_path] = str(checksum)
    finally:
        progress.finish()
    for path, file in recorded.items():
        findings += check_file(path, file, checksums.get(path))
    checked = ["structure", "sizes", "id range" if vocab_size else "no negative ids"]
    return Verdict(not findings, checked + ["checksums"] * bool(recorded), findings), sound


def check_file(path: str, recorded: OutputFile, checksum: str | None = None) -> Iterator[str]:
    """Hold a file to its entry in a manifest."""
    if (size := storage.file_size(path)) is None:
        yield f"{path}: the manifest lists it, but it is missing"
    elif size != recorded.size:
        yield f"{path}: its size is {size:,} bytes, but the manifest gives {recorded.size:,}"
    elif (checksum := checksum or storage.checksum_file(path)) != recorded.xxh3_128:
        yield f"{path}: its checksum is {checksum}, but the manifest gives {recorded.xxh3_128}"


def _check_ids(
    store: TokenStore, vocab_size: int | None, checksum: storage.Checksum, progress: Progress
) -> Iterator[str]:
    limit = vocab_size or np.inf
    position = wrong = 0
    first = ""
    for block in store.token_blocks():
        checksum.update(block)
        if block.dtype.kind != "f" and (block.min() < 0 or int(block.max()) >= limit):
            places = np.flatnonzero((block < 0) | (block >= limit))
            wrong += len(places)
            first = first or f"{block[places[0]]}, at token {position + places[0]:,}"
        position += len(block)
        progress.advance(block.nbytes)
    if wrong:
        valid = f"0 to {vocab_size - 1:,}" if vocab_size else "0 and up"
        yield (
            f"{store.data_path}: ids outside the vocabulary's range of {valid}: {wrong:,}. "
            f"The first is {first}"
        )
