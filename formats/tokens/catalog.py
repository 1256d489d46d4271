"""What a manifest says about tokenized data."""

import os
from typing import Any, Literal, Self

from msgspec import Struct

from dprep.formats.corpus.source import Numbering
from dprep.formats.manifest import Count
from dprep.formats.tokens.choices import FormatName
from dprep.formats.tokens.format import ShardLayout

TEXT_JOB = "convert --format jsonl"
EXPORT_JOB = "blend export"
PARQUET_JOB = "blend export --format parquet"

TokenizerKind = Literal["bytes", "huggingface", "sentencepiece", "numbers"]


class TokenizerInfo(Struct, frozen=True):
    name: str
    kind: TokenizerKind
    checksum: str
    """Of the tokenizer's content, wherever it was loaded from."""
    vocabulary: str
    """A checksum of which token has which id, whatever form the tokenizer was saved in."""
    vocab_size: Count
    """One more than the highest id."""
    bos_id: int | None
    """The id put before each document, if any."""
    eos_id: int | None
    """The id put after each document, if any."""
    file: str | None
    """The copy kept with the shards, so that they can be decoded anywhere."""


def loadable_name(tokenizer: str) -> str:
    """`AutoTokenizer` takes a tokenizer's folder, but not its file."""
    folder, file = os.path.split(tokenizer)
    usual = file in ("tokenizer.json", "tokenizer.model", "vocab.json")
    return folder if usual and os.path.isabs(folder) else tokenizer


class Stretch(Struct, frozen=True):
    """Consecutive documents of a shard that came from one input file."""

    input: Count
    documents: Count
    lines_before: int
    """To be added to the lines in the shard's origins file."""
    numbering: Numbering


class OriginFile(Struct, frozen=True):
    path: str
    numbering: Numbering


class ShardEntry(Struct, frozen=True):
    prefix: str
    documents: Count
    sequences: Count
    tokens: Count
    origins: str | None
    stretches: list[Stretch]


class ChatInfo(Struct, frozen=True):
    trained_tokens: Count
    left_out: dict[str, Count]
    """For each thing that the template has no place for, how many conversations held it."""


class TokenCatalog(Struct, frozen=True, kw_only=True):
    format: FormatName
    dtype: str
    read: Count
    """Records read: `documents` + `empty` + `rejected` + `filtered`, less empty documents."""
    documents: Count
    empty: Count = 0
    rejected: Count
    filtered: Count = 0
    tokens: Count
    engine: str = ""
    engine_note: str = ""
    """Why the fastest engine was not used."""
    versions: dict[str, str] = {}
    """Of the packages that decided the ids. Those of tasks that differ are joined by ` and `."""
    special_tokens: dict[str, Count] = {}
    """How often the text of each special token was met inside documents."""
    special_tokens_parsed: bool = False
    doubled: dict[str, Count] = {}
    """How many texts already had the `BOS`, or the `EOS`, that was added to them."""
    cut_short: list[str]
    """The input files that could not be read to their end."""
    rejects_file: str | None
    tokenizer: TokenizerInfo | None
    """None for converted shards that came without one."""
    shards: list[ShardEntry]
    masked: bool = False
    chat: ChatInfo | None = None
    pairs: bool = False
    """Whether documents 2i and 2i + 1 are the chosen and the rejected side of one pair."""
    tensors: tuple[str, ...] = ("input_ids",)
    """Fengshen's format may have more, of which the first is the tokens. The mask is not listed."""
    origin_files: list[OriginFile] | None = None
    """If set, the origins files hold places in these, and there are no stretches."""
    tokenizer_name: str | None = None
    """For shards converted from nanotron's, whose files give only their tokenizer's name."""
    keys_left_out: list[str] = []
    """The keys of imported records that were not stored."""

    @classmethod
    def planned(cls, layout: ShardLayout, **known: Any) -> Self:
        """The catalog before any shard is written."""
        known |= dict.fromkeys(["read", "documents", "rejected", "tokens"], 0)
        known |= {"format": layout.format, "dtype": layout.dtype, "masked": layout.masked}
        return cls(cut_short=[], rejects_file=None, shards=[], **known)


class TextCatalog(Struct, frozen=True):
    """The catalog of shards that were decoded to JSON Lines, or exported as Parquet."""

    documents: Count
    tokens: Count
    shards: list[str]
