"""The `.ds` files that datatrove writes and nanotron reads. docs/formats.md gives the layout."""

import os
import re
from collections.abc import Callable, Iterator, Set

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.errors import OutputError
from dprep.formats.findings import Finding
from dprep.formats.tokens.format import ShardLayout, TokenFormat
from dprep.formats.tokens.offsets import END, EndsStore
from dprep.formats.tokens.store import COPY_AGAIN, MASK_SUFFIX, Documents, FileMaker, TokenWriter

EXTENSION = ".ds"
SUFFIXES = "", ".index"
METADATA_SUFFIX = ".metadata"

_MAX_METADATA = 8192
_METADATA = re.compile(r"(?P<name>.*?)(?:\|[24])?\|(?P<width>[24])(?:\n(?P<tokens>\d{1,19}))?")
_UNKNOWN = "Unknown Tokenizer"


class NanotronWriter(TokenWriter):
    def __init__(self, files: FileMaker, prefix: str, layout: ShardLayout) -> None:
        super().__init__(files, prefix, layout.dtype, masked=layout.masked)
        self._tokenizer = layout.tokenizer or f"{_UNKNOWN}|{self._dtype.itemsize}"  # as datatrove
        # nanotron looks only for the `.ds`, so that is published last.
        self._metadata = files.create(prefix + METADATA_SUFFIX)
        self._index = files.create(f"{prefix}.index")
        self._data = files.create(prefix)

    def _add_to_index(self, batch: Documents) -> None:
        self._index.write((self.tokens + batch.offsets()[1:]).astype(END))

    def finish(self) -> None:
        lines = f"{self._tokenizer}|{self._dtype.itemsize}", self.tokens, si_count(self.tokens)
        self._metadata.write("\n".join(map(str, lines)).encode())


def si_count(tokens: int) -> str:
    """Three digits and an SI prefix, as in `17.0 kT`."""
    power = (len(str(tokens)) - 1) // 3
    if float(f"{tokens / 1000**power:.3g}") >= 1000:
        power += 1
    value = tokens / 1000**power
    decimals = 3 - len(str(int(float(f"{value:.3g}"))))
    return f"{value:.{decimals}f} {['', *'kMGTPE'][power]}T"


class NanotronStore(EndsStore):
    kind = "nanotron"

    def __init__(self, prefix: str) -> None:
        self.data_path, self.index_path = (prefix + suffix for suffix in SUFFIXES)
        self._ends_path, self._metadata_path = self.index_path, prefix + METADATA_SUFFIX
        size, index_size = self._size_of(self.data_path), self._size_of(self.index_path)
        if index_size % END.itemsize:
            problem = f"its size is {index_size:,} bytes, not a multiple of 8"
            raise self._damaged("size", problem, found=index_size)
        self._set_counts(index_size // END.itemsize)
        self.tokenizer_name, width, self._stated_tokens = self._read_metadata()
        self._set_dtype(size, width)
        self._find_byte_mask(prefix + MASK_SUFFIX)

    def index_findings(self) -> Iterator[Finding]:
        yield from super().index_findings()
        if (stated := self._stated_tokens) not in (None, self.tokens):
            problem = f"it gives {stated:,} tokens, but the index has {self.tokens:,}"
            path = self._metadata_path
            yield Finding.of("metadata", path, problem, found=stated, expected=self.tokens)

    def _read_metadata(self) -> tuple[str | None, int | None, int | None]:
        """The tokenizer's name, the bytes in a token and the token count, as far as given."""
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
