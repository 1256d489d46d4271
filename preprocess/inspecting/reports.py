"""What inspecting returns. The fields are the keys of `--json`."""

from msgspec import Struct

from dprep.formats.corpus.source import Numbering


class LengthBin(Struct, frozen=True):
    """Documents of `low` to `high` tokens, both included."""

    low: int
    high: int
    documents: int


class Lengths(Struct, frozen=True):
    min: int
    mean: float
    max: int
    histogram: list[LengthBin]


class Verdict(Struct, frozen=True):
    ok: bool
    checked: list[str]
    findings: list[str]


class TokensReport(Struct, frozen=True, kw_only=True):
    kind: str
    path: str
    shards: int
    documents: int
    sequences: int
    tokens: int
    dtype: str
    lengths: Lengths
    tokenizer: str | None
    vocab_size: int | None
    warnings: list[str]
    verify: Verdict | None = None


class DocumentReport(Struct, frozen=True, kw_only=True):
    document: int
    shard: str
    document_in_shard: int
    ids: list[int]
    text: str | None
    """None if the tokenizer is not known."""
    file: str | None
    line: int | None
    numbering: Numbering | None
    """What `line` counts: lines, a table's rows, or the items of a one-line JSON array."""
    loss_mask: list[int] | None = None
    """For each id, 1 if it is trained on as a label. None if the shard has no mask."""
    trained_spans: list[tuple[int, int]] | None = None
    """The same, as starts and ends in `text`."""
