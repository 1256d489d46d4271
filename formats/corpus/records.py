"""The options, records and chunks that every corpus reader shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from dprep.formats.base.units import MIB, format_size
from dprep.formats.errors import InputError

if TYPE_CHECKING:
    from dprep.formats.corpus.packed import PackedTexts

InputFormat = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "tsv-raw", "text"]
TextUnit = Literal["line", "file"]

CHUNK_BYTES = MIB
"""Large enough to hide Python's overhead, and small enough to stay in a core's cache."""


class ReadOptions(Struct, frozen=True):
    text_key: str = "text"
    input_format: InputFormat | None = None
    text_unit: TextUnit = "line"
    max_record_size: int = 128 * MIB
    lists: bool = False
    """Whether the text may be a list of strings, as in Megatron's sentence-split files."""
    record_keys: tuple[str, ...] = ()
    """If any, a record's text is its own JSON. A table's row holds only these columns."""
    named_keys: tuple[tuple[str, str], ...] | None = None
    """For conversations: each flag that names a key, and that key, which a table must have."""
    packed: bool = False
    """Whether kernels should read the texts into `PackedTexts`, where they can."""
    where: str | None = None
    fields: tuple[str, ...] | None = None
    """If set, a record is read as a dict. A table's row has what these keys need, or all."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names to look for in a header."""
        return self.fields or self.record_keys or (self.text_key,)

    def too_large(self) -> InputError:
        return InputError(
            f"the record is larger than the limit of {format_size(self.max_record_size)}",
            "Split it. To read it whole, raise --max-record-size.",
        )


class Reject(NamedTuple):
    line: int
    reason: str
    cure: str
    record: str
    ends_file: bool = False
    """Whether nothing after it could be read."""


@dataclass
class Records:
    """A chunk's records. Lines count from 1 at the start of the chunk."""

    span: int = 0
    """How many lines the chunk covers."""
    texts: "list[str] | PackedTexts" = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    """Where each record starts."""
    lists: dict[int, int] = field(default_factory=dict)
    """For the records whose text is a list: their number, and how many of `texts` they own."""
    rejects: list[Reject] = field(default_factory=list)
    filtered: list[int] = field(default_factory=list)
    """The lines of those that `where` left out."""

    def __len__(self) -> int:
        return len(self.lines) + len(self.rejects) + len(self.filtered)

    def add(self, line: int, text: Any) -> None:
        """A text, a list of them, or with `fields` a dict."""
        assert isinstance(self.texts, list)
        if not isinstance(text, list):
            self.texts.append(text)
        else:
            self.lists[len(self.lines)] = len(text)
            self.texts += text
        self.lines.append(line)

    def reject(self, line: int, error: InputError, record: bytes | str = "") -> None:
        if isinstance(record, str):
            record = record.encode("utf-8", "surrogateescape")
        shown = record.decode("utf-8", "backslashreplace")
        self.rejects.append(Reject(line, error.message, error.cure, shown))

    def text_counts(self) -> list[int]:
        counts = [1] * len(self.lines)
        for number, count in self.lists.items():
            counts[number] = count
        return counts

    def values(self) -> list[tuple[int, str | list[str]]]:
        """Each record's line and text, as `add` took them."""
        texts = iter(self.texts)
        return [
            (line, [next(texts) for _ in range(self.lists[n])] if n in self.lists else next(texts))
            for n, line in enumerate(self.lines)
        ]

    def first(self, count: int) -> "Records":
        """Only the first `count` records, good or bad."""
        everything: list[tuple[int, Any]]
        everything = [*self.values(), *((reject.line, reject) for reject in self.rejects)]
        everything += ((line, None) for line in self.filtered[:count])
        kept = Records(self.span)
        for line, value in sorted(everything, key=lambda entry: entry[0])[:count]:
            if isinstance(value, Reject):
                kept.rejects.append(value)
            elif value is None:
                kept.filtered.append(line)
            else:
                kept.add(line, value)
        return kept

    def without(self, left_out: "Records") -> "Records":
        """With the lines that another has filtered or rejected counted so here too."""
        if not (gone := {*left_out.filtered, *(reject.line for reject in left_out.rejects)}):
            return self
        kept = [line not in gone for line in self.lines]
        texts = self.texts
        return Records(
            self.span,
            list(compress(texts, kept)) if isinstance(texts, list) else texts.select(kept),
            list(compress(self.lines, kept)),
            rejects=sorted([r for r in self.rejects if r.line not in gone] + left_out.rejects),
            filtered=left_out.filtered,
        )


class Chunk(NamedTuple):
    """Bytes that were read in order, and can be parsed on any thread."""

    size: int
    parse: Callable[[], Records]
    rows: int = 1
    """Known only for Arrow's batches."""

    @classmethod
    def parsed(cls, size: int, records: Records) -> "Chunk":
        return cls(size, lambda: records)

    @classmethod
    def rejected(cls, error: InputError, record: bytes = b"") -> "Chunk":
        records = Records(span=1)
        records.reject(1, error, record)
        return cls.parsed(len(record), records)
