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

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_MOST_PARTS = 100
_DOTTED = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def spelling_among(name: str, names: Collection[str]) -> str | None:
    """An accent is one character or two, which look the same."""
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return next((spelling for spelling in spellings if spelling in names), None)


class Value:
    """A place in a config."""

    def __init__(self, file: str, name: str, node: yaml.Node) -> None:
        self._file = file
        self._name = name
        self._node = node

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def place(self) -> str:
        return f"{self._file}, line {self._node.start_mark.line + 1}"

    @property
    def unquoted(self) -> str | None:
        """The text, if it is one whose type YAML would guess."""
        node = self._node
        return node.value if isinstance(node, yaml.ScalarNode) and not node.style else None

    def error(self, problem: str, cure: str = "") -> ConfigError:
        return ConfigError(": ".join(filter(None, (self.place, self._name, problem))), cure)

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode) or _is_null(self._node):
            raise self.error("expected a single value")
        if "\0" in self._node.value:
            raise self.error(r"\0 in double quotes is a NUL", "Write the backslash twice.")
        return str(self._node.value)

    def switch(self) -> bool:
        if (value := SWITCHES.get(self.text().lower())) is None:
            raise self.error(f"expected true or false, found {excerpt(self.text())}")
        return value

    def number(self) -> Fraction:
        if (number := parse_number(self.text())) is None:
            comma = re.fullmatch(r"\d+,\d+%?", self.text())
            raise self.error(
                f"expected a number from 0 up, found {excerpt(self.text())}",
                "A comma could group digits or mark decimals: write 1000 or 0.5." if comma else "",
            )
        return number

    def count(self, least: int = 1, most: int = 2**53) -> int:
        if doubt := doubt_of_count(self.text()):
            raise self.error(*doubt)
        number = parse_count(self.text()) or self.number()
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
        parts = re.split(separators, self.text().strip(), maxsplit=_MOST_PARTS)
        mark = self._node.start_mark
        return [Value(self._file, self._name, yaml.ScalarNode("", part, mark)) for part in parts]

    def mapping(self, keys: Collection[str] | None = None) -> "Section":
        """The entries, which must all be among `keys` if those are given."""
        entries: dict[str, Value] = {}
        for key, node, merged in self._entries():
            name = key.text() if keys is None else key.among(keys, "key")
            if name in entries and not merged:
                raise key.error(f"the key {name!r} is given twice", "Remove one of them.")
            entries.setdefault(name, Value(self._file, f"{self._name}.{name}".lstrip("."), node))
        return Section(
            self, {k: v for k, v in entries.items() if not keys or not _is_null(v._node)}
        )

    def among(self, names: Collection[str], noun: str) -> str:
        if (name := spelling_among(typed := self.text(), names)) is not None:
            return name
        cure = f"The {noun}s are: {list_choices(typed, names)}"
        if re.fullmatch(r"\d+%?", typed):
            cure += "\nBetween braces, a comma ends a value: write 1000 or 0.5."
        raise self.error(f"unknown {noun} {excerpt(typed)}", cure)

    def children(self) -> dict[str, "Value"]:
        """A mapping's entries, unchecked, for a reader that has its own rules."""
        entries = reversed([*self._entries()] if self.is_mapping else [])
        return {
            str(key._node.value): Value(self._file, self._name, node) for key, node, _ in entries
        }

    def _entries(self) -> Iterator[tuple["Value", yaml.Node, bool]]:
        """Its own entries, and then those that `<<` merges in."""
        mappings = [self]
        for number, mapping in enumerate(mappings):
            if not mapping.is_mapping:
                raise mapping.error("expected keys with values")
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


def doubt_of_count(text: str) -> tuple[str, str] | None:
    """The problem and the cure, if a full stop may be grouping digits."""
    if not _DOTTED.fullmatch(text):
        return None
    return f"{text} could be {float(text):g} or {text.replace('.', '')}", "Write the one you mean."


def read_config(path: str) -> Value:
    return Value(path, "", read_yaml(path).root)
