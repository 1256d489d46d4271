"""YAML configs, read key by key so that every mistake is named with its line.

Scalars are kept as typed until a key says what they mean. YAML's own guesses would turn the
version 0.20 into 0.2, and a source called `no` into false.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import TypeVar

import yaml

from dprep.formats.base.units import parse_count, parse_number
from dprep.formats.config.yaml_file import read_yaml
from dprep.formats.errors import ConfigError, excerpt, list_choices

Parsed = TypeVar("Parsed")

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_MOST_PARTS = 100
_DOTTED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_COMMA = re.compile(r"\d+,\d+%?")


class Value:
    """A place in a config."""

    def __init__(self, file: str, name: str, node: yaml.Node) -> None:
        self.file = file
        self._name = name
        self._node = node

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def is_null(self) -> bool:
        return _is_null(self._node)

    @property
    def place(self) -> str:
        mark = self._node.start_mark
        return f"{self.file}, line {mark.line + 1}" if mark else self.file

    @property
    def unquoted(self) -> str | None:
        """The text as typed, if YAML would guess its type and it holds no `${...}`."""
        plain = isinstance(self._node, yaml.ScalarNode) and not self._node.style
        return self._node.value if plain and "${" not in self._node.value else None

    def error(self, problem: str, cure: str = "") -> ConfigError:
        return ConfigError(": ".join(filter(None, (self.place, self._name, problem))), cure)

    def text(self) -> str:
        if "\0" in (text := self._scalar()):
            raise self.error(r"\0 in double quotes is a NUL", "Write the backslash twice.")
        return text

    def typed(self) -> object:
        """All of it, with each scalar as its text."""
        if self.is_mapping:
            return {key: value.typed() for key, value in self.mapping().entries.items()}
        if isinstance(self._node, yaml.SequenceNode):
            return [item.typed() for item in self.items()]
        return self._node.value

    def switch(self) -> bool:
        if (value := _SWITCHES.get(self._scalar().lower())) is None:
            raise self._expected("true or false")
        return value

    def number(self) -> Fraction:
        if (number := parse_number(text := self._scalar())) is None:
            cure = "A comma could group digits or mark decimals: write 1000 or 0.5."
            raise self._expected("a number from 0 up", cure if _COMMA.fullmatch(text) else "")
        return number

    def positive_number(self) -> Fraction:
        if not (number := self.number()):
            raise self.error("expected a number above 0")
        return number

    def shares(self, parts: Collection["Value"]) -> list[Fraction]:
        """Some of its parts as numbers, which must all be percentages if one is."""
        if len({"%" in part.text() for part in parts if part.number()}) > 1:
            raise self.error(
                "some shares are percentages, and some are not", "Write them all alike."
            )
        return [part.number() for part in parts]

    def count(self, least: int = 1, most: int = 2**53) -> int:
        if _DOTTED.fullmatch(typed := self.unquoted or self._scalar()):
            doubt = f"{typed} could be {float(typed):g} or {typed.replace('.', '')}"
            raise self.error(doubt, "Write the one you mean.")
        number = parse_count(self._scalar()) or self.number()
        if number.denominator != 1 or not least <= number <= most:
            raise self._expected(f"a whole number from {least} to {most:,}")
        return int(number)

    def items(self) -> list["Value"]:
        """A list's items, or this value alone."""
        if not isinstance(self._node, yaml.SequenceNode):
            return [self]
        return [Value(self.file, self._name, node) for node in self._node.value]

    def split(self, separators: str) -> list["Value"]:
        """A list's items, or the parts of a value such as `98,1,1`."""
        if isinstance(self._node, yaml.SequenceNode):
            return self.items()
        parts = re.split(separators, self.text().strip(), maxsplit=_MOST_PARTS)
        mark = self._node.start_mark
        return [Value(self.file, self._name, yaml.ScalarNode("", part, mark)) for part in parts]

    def mapping(self, keys: Collection[str] | None = None) -> "Section":
        """The entries, which must all be among `keys` if those are given."""
        entries: dict[str, Value] = {}
        for key, node, merged in self._entries():
            name = key.text() if keys is None else key.among(keys, "key")
            if name in entries and not merged:
                raise key.error(f"the key {name!r} is given twice", "Remove one of them.")
            entries.setdefault(name, Value(self.file, f"{self._name}.{name}".lstrip("."), node))
        return Section(self, {k: v for k, v in entries.items() if not keys or not v.is_null})

    def among(self, names: Collection[str], noun: str) -> str:
        typed = self.text()
        # An accent is one character or two, which look the same.
        for name in typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed):
            if name in names:
                return name
        cure = f"The {noun}s are: {list_choices(typed, names)}"
        if re.fullmatch(r"\d+%?", typed):
            cure += "\nBetween braces, a comma ends a value: write 1000 or 0.5."
        raise self.error(f"unknown {noun} {excerpt(typed)}", cure)

    def _scalar(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode) or _is_null(self._node):
            raise self.error("expected a single value")
        return str(self._node.value)

    def _expected(self, what: str, cure: str = "") -> ConfigError:
        return self.error(f"expected {what}, found {excerpt(self._scalar())}", cure)

    def _entries(self) -> Iterator[tuple["Value", yaml.Node, bool]]:
        """Its own entries, and then those that `<<` merges in."""
        mappings = [self]
        for number, mapping in enumerate(mappings):
            if not isinstance(mapping._node, yaml.MappingNode):
                raise mapping.error("expected keys with values")
            for key, node in mapping._node.value:
                if key.tag == "tag:yaml.org,2002:merge":
                    mappings += Value(self.file, self._name, node).items()
                else:
                    yield Value(self.file, self._name, key), node, number > 0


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

    def one_of(self, keys: Collection[str]) -> str | None:
        """Which of some keys that exclude each other is there."""
        if len(given := [key for key in keys if key in self.entries]) > 1:
            *others, last = keys
            problem = f"expected one of {', '.join(others)} and {last}, found {' and '.join(given)}"
            raise self.place.error(problem)
        return given[0] if given else None


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def read_config(path: str) -> Value:
    return Value(path, "", read_yaml(path).root)
