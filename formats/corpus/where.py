"""Testing records against `--where`. As in SQL, a test of a null is neither true nor false."""

import datetime
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, reduce
from itertools import repeat
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.corpus.keys import kind_of, map_as_object, value_at
from dprep.formats.corpus.records import Records
from dprep.formats.corpus.where_syntax import Key, Logic, Node, Test, parse_where, spelt
from dprep.formats.errors import InputError, excerpt

Predicate = Callable[[Any], bool | None]
Columns = Mapping[str, list[Any]]
"""By key, its value in each record."""
Truths = npt.NDArray[np.uint8]
Bounds = Mapping[str, tuple[Any, Any]]
"""By key, the least and the greatest of its values, where those are known."""

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TRUE, _RANKS = 2, {False: 0, None: 1, True: 2}
"""In this order, `and` is the least of its parts and `or` the greatest."""
_NUMBER = int, float
_KINDS: dict[type, tuple[type, ...]] = {int: _NUMBER, float: _NUMBER, str: (str,), bool: (bool,)}
_SWITCHES = {"true": True, "false": False, "1": True, "0": False}
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
"""Of the strings that are not whole dates, only these can be compared with a date's text."""


class Where:
    def __init__(self, text: str) -> None:
        self._tree = parse_where(text)
        self._holds = _predicate(self._tree)
        self._truths = _column_predicate(self._tree)
        self.text = spelt(self._tree)
        self.keys = tuple(dict.fromkeys(_keys(self._tree)))

    def admits(
        self, records: Records, line: int, record: object, raw: bytes | memoryview = b""
    ) -> bool:
        """If not, the record is counted in `records`, as filtered or as rejected."""
        try:
            if self._holds(record):
                return True
            records.filtered.append(line)
        except InputError as error:
            records.reject(line, error, bytes(raw).strip() or str(record))
        return False

    def left_out(self, columns: Columns) -> list[int] | None:
        """The lines that it filters, of many records at once. None if it may reject any."""
        try:
            lines: list[int] = (np.flatnonzero(self._truths(columns) != _TRUE) + 1).tolist()
        except InputError:
            return None
        return lines

    def may_admit(self, bounds: Bounds) -> bool:
        return _may_be(True, self._tree, bounds)


@lru_cache(maxsize=4)
def where_of(text: str) -> Where:
    return Where(text)


def _keys(node: Node) -> Iterator[str]:
    if isinstance(node, Logic):
        yield from (key for part in node.parts for key in _keys(part))
    else:
        yield from (node.key, *([node.other.path] if isinstance(node.other, Key) else []))


def _predicate(node: Node) -> Predicate:
    if isinstance(node, Test):
        return _test(node)
    parts, decisive = list(map(_predicate, node.parts)), node.word == "or"
    if node.word == "not":
        return lambda record: None if (holds := parts[0](record)) is None else not holds

    def joined(record: object) -> bool | None:
        otherwise: bool | None = not decisive
        for part in parts:
            if (holds := part(record)) is decisive:
                return decisive
            if holds is None:
                otherwise = None
        return otherwise

    return joined


def _column_predicate(node: Node) -> Callable[[Columns], Truths]:
    if isinstance(node, Logic):
        parts = list(map(_column_predicate, node.parts))
        if node.word == "not":
            return lambda columns: _TRUE - parts[0](columns)
        join = np.minimum if node.word == "and" else np.maximum
        return lambda columns: reduce(join, (part(columns) for part in parts))
    (sign, key, other), test, keys = node, _test(node), list(_keys(node))
    examples = other if isinstance(other, list) else [other] * (sign != "has")
    kinds = {kind for example in examples for kind in _KINDS.get(type(example), ())}
    among = frozenset(examples)

    def truths(columns: Columns) -> Truths:
        found = set(map(type, values := columns[key]))
        if not found <= kinds or (float in found and any(map(operator.ne, values, values))):
            rows = zip(*(columns[each] for each in keys), strict=True)
            ranks = (_RANKS[test(dict(zip(keys, row, strict=True)))] for row in rows)
            return np.frombuffer(bytes(ranks), np.uint8)
        if sign == "in":
            holds = map(among.__contains__, values)
        else:
            holds = map(_OPERATORS[sign], values, repeat(other))
        return np.frombuffer(bytes(holds), np.uint8) * np.uint8(_TRUE)

    return truths


def _test(node: Test) -> Predicate:
    sign, key, other = node
    if other is None:
        return lambda record: (_plain(value_at(record, key)) is None) == (sign == "==")
    if isinstance(other, Key):
        return lambda record: _between_keys(
            node, value_at(record, key), value_at(record, other.path)
        )
    if sign == "has":
        return lambda record: _has(key, value_at(record, key), other)
    examples: list[Any] = other if isinstance(other, list) else [other]
    kinds = {kind for example in examples for kind in _KINDS[type(example)]}
    compare, against = _OPERATORS.get(sign), frozenset(examples) if sign == "in" else other
    compare = compare or (lambda value, among: value in among)
    moments = None
    with suppress(TypeError, ValueError):
        moments = [_moment(datetime.datetime.fromisoformat(each)) for each in examples]

    def test(record: object) -> bool | None:
        value = value_at(record, key)
        if type(value) not in kinds or value != value:  # only NaN differs from itself
            if isinstance(value, datetime.date):
                if moments:
                    return compare(_moment(value), moments if sign == "in" else moments[0])
                if not all(_YEAR_OR_MONTH.fullmatch(str(each)) for each in examples):
                    cure = 'Compare it with a time in ISO 8601, such as "2024-02-01 13:00".'
                    raise InputError(f"--where found a date at {key!r}", cure)
            value = _like(examples[0], key, value) if examples else _plain(value)
            if value is None:
                return None
        return bool(examples) and compare(value, against)

    return test


def _between_keys(node: Test, left: object, right: object) -> bool | None:
    assert isinstance(node.other, Key)
    if isinstance(left, datetime.date) and isinstance(right, datetime.date):
        return _OPERATORS[node.sign](_moment(left), _moment(right))
    # A table's cells are all text, so those that read as numbers are compared as numbers.
    left, right = (_as_number(_plain(value)) for value in (left, right))
    if left is None or right is None:
        return None
    if type(right) not in _KINDS:
        raise _mismatch(node.other.path, right, "a number or a string")
    left = _like(right, node.key, left)
    return None if left is None else _OPERATORS[node.sign](left, right)


def _has(key: str, holder: object, item: object) -> bool | None:
    if (holder := map_as_object(_plain(holder))) is None:
        return None
    if isinstance(holder, list | dict) or (isinstance(holder, str) and isinstance(item, str)):
        return item in holder
    raise _mismatch(key, holder, "a list" + " or a string" * isinstance(item, str))


def _plain(value: object) -> object:
    """As JSON would have it. pandas writes NaN for a missing value."""
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if isinstance(value, float) and value != value else value


def _moment(when: datetime.date) -> datetime.datetime:
    """A date is its midnight, and a time without a zone is in UTC."""
    if not isinstance(when, datetime.datetime):
        when = datetime.datetime.combine(when, datetime.time())
    return when if when.tzinfo else when.replace(tzinfo=datetime.UTC)


def _as_number(value: object) -> object:
    if isinstance(value, str):
        for kind in _NUMBER:
            with suppress(ValueError):
                return _plain(kind(value))
    return value


def _like(example: object, key: str, value: object) -> object:
    """The value as one of the example's kind, or None for a null."""
    value = _plain(value)
    if not isinstance(example, str) and isinstance(value, str | int):
        if isinstance(example, bool):
            value = _SWITCHES.get(str(value).strip().lower(), value)
        elif isinstance(value, bool):
            return int(value)
        else:
            value = _as_number(value)
        if isinstance(value, str) and not value.strip():
            return None
    if value is None or type(value) in _KINDS[type(example)]:
        return value
    raise _mismatch(
        key, value, f"something like {excerpt(example) if isinstance(example, str) else example}"
    )


def _mismatch(key: str, value: object, expected: str) -> InputError:
    cure = "In --where, a string goes in quotes, and a number does not."
    if isinstance(value, str):
        cure += " In the data, write a number as 3.5, and leave a missing one empty."
    return InputError(f"--where expects {expected} at {key!r}, found {kind_of(value)}", cure)


def _may_be(wanted: bool, node: Node, bounds: Bounds) -> bool:
    """Whether any values within the bounds could make it true, or false."""
    if isinstance(node, Logic):
        if node.word == "not":
            return _may_be(not wanted, node.parts[0], bounds)
        each = (_may_be(wanted, part, bounds) for part in node.parts)
        return all(each) if wanted == (node.word == "and") else any(each)
    sign, key, other = node
    low, high = bounds.get(key, (None, None))
    constants: list[Any] = other if isinstance(other, list) else [other]
    if sign == "has" or not all(type(low) in _KINDS.get(type(each), ()) for each in constants):
        return True
    if sign not in ("==", "!=", "in"):
        return wanted in (_OPERATORS[sign](edge, other) for edge in (low, high))
    if wanted == (sign != "!="):
        return any(low <= each <= high for each in constants)
    return not (low == high and low in constants)
