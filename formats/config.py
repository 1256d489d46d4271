"""YAML configs, read key by key so that every mistake is named with its line.

Scalars are kept as typed until a key says what they mean. YAML's own guesses would turn the
version 0.20 into 0.2, and a source called `no` into false.
"""

import re
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import TypeVar

import yaml

from dprep.formats import storage
from dprep.formats.errors import ConfigError, excerpt, list_choices
from dprep.formats.text import detect_encoding
from dprep.formats.units import MIB, format_size

Parsed = TypeVar("Parsed")

MAX_SIZE = 8 * MIB
MAX_NESTING = 20
_MAX_MERGES = 100
_NUMBER = re.compile(r"([\d_]{0,30}\.?\d{0,30}(?:e[-+]?\d{1,2})?) ?([kmbgt%]?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,6}")
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class Value:
    """A place in a config."""

    def __init__(self, file: str, name: str, node: yaml.Node) -> None:
        self._file = file
        self._name = name
        self._node = node

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    def error(self, problem: str, cure: str = "") -> ConfigError:
        place = f"{self._file}, line {self._node.start_mark.line + 1}"
        return ConfigError(": ".join(filter(None, (place, self._name, problem))), cure)

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode) or _is_null(self._node):
            raise self.error("expected a single value")
        return str(self._node.value)

    def number(self) -> Fraction:
        """Exactly as typed: `0.7`, `70%`, `1_000`, `1e9` or `5B`. Never negative."""
        match = _NUMBER.fullmatch(self.text().strip().lower())
        try:
            digits, unit = match.groups() if match else ("", "")
            return Fraction(digits.replace("_", "")) * _FACTORS.get(unit, Fraction(1, 100))
        except ValueError:
            raise self.error(f"expected a number from 0 up, found {excerpt(self.text())}") from None

    def count(self, least: int = 1, most: int = 2**53) -> int:
        # Only in a whole number can a comma not be a decimal mark.
        grouped = _GROUPED.fullmatch(self.text())
        number = Fraction(self.text().replace(",", "")) if grouped else self.number()
        if number.denominator != 1 or not least <= number <= most:
            raise self.error(
                f"expected a whole number from {least} to {most:,}, found {excerpt(self.text())}"
            )
        return int(number)

    def items(self) -> list["Value"]:
        """A list's items, or this value alone."""
        if not isinstance(self._node, yaml.SequenceNode):
            return [self]
        return [Value(self._file, self._name, node) for node in self._node.value]

    def split(self, separators: str) -> list["Value"]:
        """A list's items, or the parts of a value such as `98,1,1`."""
        if isinstance(self._node, yaml.SequenceNode):
            return self.items()
        parts, mark = re.split(separators, self.text().strip()), self._node.start_mark
        return [Value(self._file, self._name, yaml.ScalarNode("", part, mark)) for part in parts]

    def mapping(self, keys: Collection[str] | None = None) -> "Section":
        """The entries, which must all be among `keys` if those are given."""
        entries: dict[str, Value] = {}
        for key, node, merged in self._entries():
            name = key.text()
            if keys is not None and name not in keys:
                raise key.error(
                    f"unknown key {name!r}", f"The keys are: {list_choices(name, keys)}"
                )
            if name in entries and not merged:
                raise key.error(f"the key {name!r} is given twice", "Remove one of them.")
            entries.setdefault(name, Value(self._file, f"{self._name}.{name}".lstrip("."), node))
        return Section(
            self, {k: v for k, v in entries.items() if not keys or not _is_null(v._node)}
        )

    def _entries(self) -> Iterator[tuple["Value", yaml.Node, bool]]:
        """Its own entries, and then those that `<<` merges in."""
        mappings = [self]
        for number, mapping in enumerate(mappings):
            if not mapping.is_mapping:
                raise mapping.error("expected keys with values")
            if len(mappings) > _MAX_MERGES:
                raise self.error(f"more than {_MAX_MERGES} mappings are merged here")
            for key, node in mapping._node.value:
                if key.tag == "tag:yaml.org,2002:merge":
                    mappings += Value(self._file, self._name, node).items()
                else:
                    yield Value(self._file, self._name, key), node, number > 0


class Section:
    def __init__(self, place: Value, entries: dict[str, Value]) -> None:
        self.place = place
        self.entries = entries

    def __getitem__(self, key: str) -> Value:
        if key not in self.entries:
            raise self.place.error(f"the key {key!r} is missing")
        return self.entries[key]

    def get(self, key: str, parse: Callable[[Value], Parsed]) -> Parsed | None:
        return parse(self.entries[key]) if key in self.entries else None


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def read_config(path: str) -> Value:
    if (storage.file_size(path) or 0) > MAX_SIZE:
        raise ConfigError(f"{path} is over {format_size(MAX_SIZE)}, too large for a config")
    data = storage.read(path)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        text = data.decode(detect_encoding(data)).removeprefix("\ufeff")
        _limit_nesting(path, yaml.parse(text, loader))
        node = yaml.compose(text, loader)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8", "Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cure = "Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise ConfigError(f"{path}, line {line}: invalid YAML: {error.problem}", cure) from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not a YAML config: {error}") from error
    if node is None:
        raise ConfigError(f"{path} is empty")
    return Value(path, "", node)


def _limit_nesting(path: str, events: Iterator[yaml.Event]) -> None:
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise ConfigError(f"{path} is nested more than {MAX_NESTING} levels deep")
