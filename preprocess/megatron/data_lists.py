"""Megatron's lists of weights and prefixes, on a command line or in a file."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.base.text import decode_text
from dprep.formats.base.units import MIB, format_size
from dprep.formats.blend.config import SPLITS
from dprep.formats.errors import ConfigError

MAX_SIZE = 64 * MIB


class DataList(NamedTuple):
    prefixes: list[str]
    """As typed, since that is how they are hashed."""
    weights: list[float] | None


def parse_list(words: Sequence[str], origin: str) -> DataList:
    if not words:
        raise ConfigError(f"{origin} lists no data")
    numbers = [_number(word) for word in words[::2]]
    weights = [number for number in numbers if number is not None]
    if not weights or len(words) == 1:
        return DataList([word.strip() for word in words], None)
    if len(words) % 2 or len(weights) < len(numbers):
        raise ConfigError(f"{origin}: expected a weight before every prefix, or before none")
    for weight, prefix in zip(weights, words[1::2], strict=True):
        if not 0 < weight < math.inf:
            raise ConfigError(
                f"{origin}: Megatron needs weights above 0, and {prefix} has {weight}"
            )
    return DataList([word.strip() for word in words[1::2]], weights)


def read_list(path: str) -> tuple[DataList, str | None]:
    """The list in a file, and a copy that Megatron can read if it cannot read the file."""
    text, plain = _read(path)
    rows = [row for line in text.splitlines() if (row := line.split())]
    named = all(
        len(row) == 3 and _number(row[0]) is not None and _number(row[2]) is None for row in rows
    )
    rows = [row[:2] for row in rows] if named else rows
    copy = "".join(" ".join(row) + "\n" for row in rows)
    found = parse_list([word for row in rows for word in row], path)
    return found, copy if named or not plain else None


def read_split_lists(path: str) -> list[DataList | None]:
    text, plain = _read(path)
    if not plain:
        raise ConfigError(f"Megatron cannot read {path}", "Save it as UTF-8 without a BOM.")
    try:
        lists = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    found: list[DataList | None] = []
    for split in SPLITS:
        if not isinstance(lists, dict) or split not in lists:
            raise ConfigError(f"{path} has no key {split!r}", "Give all three splits, or null.")
        words = lists[split].split() if isinstance(lists[split], str) else lists[split]
        if words is not None and not isinstance(words, list):
            raise ConfigError(f"{path}: expected a list or a string at {split!r}")
        found.append(None if words is None else parse_list(list(map(str, words)), path))
    return found


def _read(path: str) -> tuple[str, bool]:
    """The text, and whether it is the plain UTF-8 that Megatron expects."""
    if (storage.file_size(path := storage.absolute(path)) or 0) > MAX_SIZE:
        raise ConfigError(f"{path} is over {format_size(MAX_SIZE)}, too large for a list")
    data = storage.read(path)
    text = decode_text(data, "replace")
    return text, text.encode() == data


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None
