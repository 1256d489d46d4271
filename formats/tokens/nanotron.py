"""The `.ds` files that datatrove writes and nanotron reads. docs/formats.md gives the layout."""

import os
import re
from collections.abc import Callable, Iterator, Set

import numpy as np

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.errors import OutputError
from dprep.formats.findings import Finding, Rule
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.offsets import OrderCheck
from dprep.formats.tokens.store import (
    COPY_AGAIN,
    ENTRIES,
    MASK_SUFFIX,
    Counts,
    Documents,
    FileMaker,
    Lookup,
    TokenStore,
    mask_of,
)

EXTENSION = ".ds"
SUFFIXES = "", ".index"
METADATA_SUFFIX = ".metadata"

_END = np.dtype("<i8")
_WIDTHS = 2, 4
_MAX_METADATA = 8192
_METADATA = re.compile(r"(?P<name>.*?)(?:\|[24])?\|(?P<width>[24])(?:\n(?P<tokens>\d{1,19}))?")
_UNKNOWN = "Unknown Tokenizer"
_FALLING = Rule(
    "offsets",
    "document",
    "document ends must not fall, but document {position} runs from token {expected} to {found}",
)


class NanotronWriter:
    def __init__(self, files: FileMaker, prefix: str, layout: ShardLayout) -> None:
        self.documents = self.sequences = self.tokens = 0
        self._dtype = np.dtype(layout.dtype).newbyteorder("<")
        self._tokenizer = layout.tokenizer or f"{_UNKNOWN}|{self._dtype.itemsize}"  # as datatrove
        # nanotron looks only for the `.ds`, so that is published last.
        self._mask = files.create(prefix + MASK_SUFFIX) if layout.masked else None
        self._metadata = files.create(prefix + METADATA_SUFFIX)
        self._index = files.create(f"{prefix}.index")
        self._data = files.create(prefix)

    def append(self, batch: Documents) -> None:
        self._data.write(np.ascontiguousarray(batch.tokens, self._dtype))
        self._index.write((self.tokens + batch.offsets()[1:]).astype(_END))
        if self._mask:
            self._mask.write(mask_of(batch))
        self.documents = self.sequences = self.documents + len(batch)
        self.tokens += len(batch.tokens)

    def finish(self) -> None:
        lines = f"{self._tokenizer}|{self._dtype.itemsize}", self.tokens, _readable(self.tokens)
        self._metadata.write("\n".join(map(str, lines)).encode())


def _readable(tokens: int) -> str:
    """Three digits and an SI prefix, as in `17.0 kT`."""
    power = (len(str(tokens)) - 1) // 3
    if float(f"{tokens / 1000**power:.3g}") >= 1000:
        power += 1
    value = tokens / 1000**power
    decimals = 3 - len(str(int(float(f"{value:.3g}"))))
    return f"{value:.{decimals}f} {['', *'kMGTPE'][power]}T"


class NanotronStore(TokenStore):
    kind = "nanotron"

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        self._metadata_path = prefix + METADATA_SUFFIX
        size, index_size = self._size_of(self.data_path), self._size_of(self.index_path)
        if index_size % _END.itemsize:
            problem = f"its size is {index_size:,} bytes, not a multiple of 8"
            raise self._damaged("size", problem, found=index_size)
        self.documents = self.sequences = index_size // _END.itemsize
        self.tokens = int(self._ends(self.documents, self.documents)[0])
        self.tokenizer_name, width, self._stated_tokens = self._read_metadata()
        widths = [width] if width else _WIDTHS
        if not (fitting := [width for width in widths if width * self.tokens == size]):
            expected = " or ".join(f"{width * self.tokens:,}" for width in widths)
            raise self._wrong_data_size(size, widths[0] * self.tokens, COPY_AGAIN, expected)
        self.dtype = np.dtype(f"<u{fitting[0]}")
        self._find_byte_mask(prefix + MASK_SUFFIX)

    def offsets(self, first: int, last: int) -> Counts:
        return self._ordered(self._ends(first, last))

    def lookup(self, files: RandomAccess, *, by_sequence: bool = False) -> Lookup:
        ends = files.values(self.index_path, 0, self.documents, _END)
        return Lookup(
            files.values(self.data_path, 0, self.tokens, self.dtype),
            self.dtype,
            lambda unit: (ends[unit - 1] if unit else 0, ends[unit]),
            lambda unit: (unit, ends[unit - 1] if unit else 0),
            self._mask_lookup(files),
        )

    def index_findings(self) -> Iterator[Finding]:
        order = OrderCheck(self.index_path, _FALLING)
        for first in range(0, self.documents, ENTRIES):
            ends = self._ends(first, min(first + ENTRIES, self.documents))
            order.check(first, ends[:-1], ends[1:])
        yield from order
        if (stated := self._stated_tokens) not in (None, self.tokens):
            problem = f"it gives {stated:,} tokens, but the index has {self.tokens:,}"
            path = self._metadata_path
            yield Finding.of("metadata", path, problem, found=stated, expected=self.tokens)

    def _ends(self, first: int, last: int) -> Counts:
        """The file lacks the 0 at which the first document starts."""
        ends = np.zeros(last - first + 1, _END)
        storage.read_into(self.index_path, max(0, first - 1) * 8, ends[first == 0 :])
        return ends

    def _read_metadata(self) -> tuple[str | None, int | None, int | None]:
        """The tokenizer, the bytes in a token and the tokens, where there is such a file."""
        if storage.stat(self._metadata_path) is None:
            return None, None, None
        text = decode_text(storage.read(self._metadata_path, 0, _MAX_METADATA), "replace")
        lines = "\n".join(line.strip() for line in text.strip().splitlines()[:2]).strip()
        if not (found := _METADATA.fullmatch(lines)):
            # Before datatrove had wide tokens, it gave no width.
            name = lines.partition("\n")[0]
            if name and name.isprintable() and "|" not in name:
                return None if name == _UNKNOWN else name, None, None
            problem = "expected TOKENIZER|2 or TOKENIZER|4, then a token count"
            raise Finding.of("metadata", self._metadata_path, problem).error(COPY_AGAIN)
        named = None if found["name"] == _UNKNOWN else found["name"]
        return named, int(found["width"]), int(found["tokens"]) if found["tokens"] else None


class NanotronFormat(TokenFormat):
    name, open, writer = "nanotron", NanotronStore, NanotronWriter
    suffixes, dtypes, extension = SUFFIXES, ("uint16", "uint32"), EXTENSION
    names_tokenizer = may_be_empty = True
    bos_warning = (
        "documents start with the tokenizer's BOS, which datatrove leaves out when it adds EOS: "
        "pass --no-bos for its bytes, or --bos to keep it"
    )

    def owns(self, prefix: str) -> bool:
        return prefix.endswith(EXTENSION)

    def prefix_of(self, path: str) -> str | None:
        return prefix if self.owns(prefix := path.removesuffix(".index")) else None

    def outputs(self, prefix: str, *, masked: bool) -> list[str]:
        return [*super().outputs(prefix, masked=masked), prefix + METADATA_SUFFIX]

    def check_output(
        self, folder: str, tokenizer: str | None, own_files: Callable[[], Set[str]]
    ) -> Iterator[str]:
        # nanotron trains on every `.ds` in a folder, whatever a manifest says.
        paths = {os.path.join(folder, name) for name in storage.list_folder(folder)}
        if others := sorted(filter(self.owns, paths - own_files())):
            raise OutputError(
                f"{others[0]} is not dprep's, and nanotron would read it along with the new shards",
                "Move it, or choose another output.",
            )
        # It passes the name in the metadata to `AutoTokenizer`.
        is_file = tokenizer and os.path.isabs(tokenizer) and not storage.is_folder(tokenizer)
        if is_file or tokenizer in (None, "bytes"):
            yield (
                f"nanotron will not be able to load the tokenizer that .ds.metadata names "
                f"({tokenizer or _UNKNOWN}): give --tokenizer a hub name or a folder"
            )


FORMAT = NanotronFormat()
