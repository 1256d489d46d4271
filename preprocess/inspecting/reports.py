"""What inspecting returns. The fields are the keys of `--json`."""

from typing import Any

from msgspec import Struct

from dprep.formats.corpus.source import Numbering
from dprep.formats.findings import Verdict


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


class TokensReport(Struct, frozen=True, kw_only=True):
    kind: str
    """The token format's name, or several joined by `+`."""
    path: str
    shards: int
    documents: int
    sequences: int
    tokens: int
    dtype: str
    lengths: Lengths
    tokenizer: str | None
    vocab_size: int | None
    sentence_level: bool = False
    """Whether a document may be several sequences."""
    multimodal: bool = False
    masked: bool = False
    bos_id: int | None = None
    eos_id: int | None = None
    """The separator: the id that ends each document."""
    inferred: bool = False
    """Whether both ids were inferred from the documents, since no manifest records them."""
    other_files: list[str] = []
    """The first of the files in the folder that belong to no shard."""
    warnings: list[str]
    verify: Verdict | None = None


class CachedDatasetReport(Struct, frozen=True, kw_only=True):
    key: str
    kind: str
    """Megatron's class."""
    split: str
    samples: int
    dataset_path: str | None = None
    """The shard's prefix, as given to Megatron. Only a GPTDataset has this and the next four."""
    shard: str | None = None
    """Where that shard was found, if it was."""
    sequence_length: int | None = None
    seed: int | None = None
    epochs: int | None = None
    """How many passes over its sequences it holds. None without the shard."""
    datasets: list[str] = []
    """The keys of the datasets that a BlendedDataset blends. Only it has `weights`."""
    weights: list[float] = []


class MegatronCacheReport(Struct, frozen=True, kw_only=True):
    kind: str = "megatron-cache"
    path: str
    datasets: list[CachedDatasetReport]
    warnings: list[str]
    verify: Verdict | None = None


class CorpusReport(Struct, frozen=True, kw_only=True):
    kind: str = "corpus"
    path: str
    size: int
    format: str
    compression: str | None
    encoding: str
    keys: list[str]
    """The first record's keys, with dots in nested ones. Plain text has none."""
    text_key: str | None
    """The likeliest one for --text-key."""
    sample: Any
    """The first record, with long texts and lists cut short."""
    records: int | None = None
    """Counted only by `--verify`."""
    warnings: list[str]
    verify: Verdict | None = None


class UnfinishedReport(Struct, frozen=True, kw_only=True):
    kind: str = "unfinished"
    path: str
    complete: bool = False
    job: str
    tasks: int
    tasks_done: int
    files_done: int
    bytes_done: int
    """Written by the tasks that are done."""
    inputs: int
    input_bytes: int
    error: str
    cure: str
    warnings: list[str]
    verify: Verdict | None = None


class OtherReport(Struct, frozen=True, kw_only=True):
    """Something that was not looked into (`other`), or could not be (`damaged`)."""

    kind: str = "other"
    path: str
    what: str
    warnings: list[str] = []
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
